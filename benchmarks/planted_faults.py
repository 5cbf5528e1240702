"""How often `kit.check` ranks the cause first, when one fault is planted in a real export.

python benchmarks/planted_faults.py [--faults 40] [--seed 0] [--verbose] [MODEL.onnx ...]

A fault counts if ONNX Runtime then refuses the file, or gives outputs of another shape. Each is
tried twice: with the shapes that were stored before the fault, and with none.
"""

import argparse
import random
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import torchvision
from onnx import ModelProto
from torch import nn

import kit
from kit.course.puzzles.mistakes import shuffled_faults
from kit.runtimes.onnx_runtime import ort  # imported by the kit, with telemetry off

NETWORKS = (
    "resnet18",
    "googlenet",
    "squeezenet1_1",
    "mobilenet_v3_small",
    "shufflenet_v2_x0_5",
    "lraspp_mobilenet_v3_large",
    "unet",
    "transformer",
)


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(nn.Conv2d(c, 8, 3, padding=1) for c in (3, 8, 8, 8))
        self.up = nn.ModuleList(nn.Conv2d(16, 8, 3, padding=1) for _ in range(3))
        grow = [nn.Upsample(None, 2), nn.ConvTranspose2d(8, 8, 2, 2), nn.Upsample(None, 2)]
        self.grow = nn.ModuleList(grow)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = [self.down[0](x).relu()]
        for conv in self.down[1:]:
            skips.append(conv(torch.max_pool2d(skips[-1], 2)).relu())
        x = skips.pop()
        for grow, conv in zip(self.grow, self.up, strict=True):
            x = conv(torch.cat([grow(x), skips.pop()], 1)).relu()
        return x


def network(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    if name == "unet":
        return UNet(), (1, 3, 64, 64)
    if name == "transformer":
        return torchvision.models.VisionTransformer(48, 16, 2, 4, 32, 64), (1, 3, 48, 48)
    options: dict[str, Any] = {"weights_backbone": None} if "lraspp" in name else {}
    options |= {"init_weights": False} if name == "googlenet" else {}
    return torchvision.models.get_model(name, **options), (1, 3, 224, 224)


def export(name: str, folder: Path, dynamo: bool) -> Path:
    path = folder / f"{name}.onnx"
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        model, shape = network(name)
        torch.onnx.export(model.eval(), (torch.rand(shape),), path, dynamo=dynamo, verbose=False)
    return path


def output_shapes(model: ModelProto) -> list[tuple[int, ...]] | None:
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = ort.InferenceSession(model.SerializeToString(), options, enable_fallback=False)
        feeds = {value.name: np.zeros(value.shape, np.float32) for value in session.get_inputs()}
        return [output.shape for output in session.run(None, feeds)]
    except Exception:
        return None


def trials(path: Path, faults: int, seed: int) -> Iterator[tuple[str, bool, str, str | None]]:
    """For each fault: its kind, whether shapes were stored, its node, and the node blamed."""
    model = onnx.load(path)
    stored = list(onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info)
    model.graph.ClearField("value_info")
    healthy = output_shapes(model)
    for fault in shuffled_faults(model, random.Random(seed)):
        if not faults:
            break
        broken = fault.planted_in(model)
        if output_shapes(broken) == healthy:
            continue
        faults -= 1
        for shapes in ([], stored):
            broken.graph.value_info.extend(shapes)
            with tempfile.TemporaryDirectory() as folder:
                onnx.save(broken, Path(folder, "broken.onnx"))
                errors = kit.check(Path(folder, "broken.onnx")).errors
            blamed = errors[0].cause if errors else None
            yield fault.kind, bool(shapes), model.graph.node[fault.position].name, blamed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--faults", type=int, default=40, help="for each model")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="list the misses")
    options = parser.parse_args()
    tried: Counter[tuple[str, bool]] = Counter()
    right: Counter[tuple[str, bool]] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        exports = (export(n, Path(folder), dynamo=i % 2 == 1) for i, n in enumerate(NETWORKS))
        for path in options.models or exports:
            for kind, stored, cause, blamed in trials(path, options.faults, options.seed):
                for row in (kind, "~all"):
                    tried[row, stored] += 1
                    right[row, stored] += blamed == cause
                if options.verbose and blamed != cause:
                    print(f"{path.stem}: {kind} in {cause}, {stored=}: {blamed=}", flush=True)
    print(f"{'cause ranked first':<20}{'no stored shapes':>20}{'stored shapes':>20}")
    for row in sorted({row for row, _ in tried}):
        scores = ((right[row, stored], tried[row, stored]) for stored in (False, True))
        cells = (f"{hits}/{total} {hits / total:4.0%}" for hits, total in scores)
        print(f"{row.strip('~'):<20}" + "".join(f"{cell:>20}" for cell in cells))


if __name__ == "__main__":
    main()
