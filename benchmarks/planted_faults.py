"""How often one planted fault is noticed, traced to its node, and repaired.

python benchmarks/planted_faults.py [--faults 5] [--seed 0] [--hub] [--verbose] [MODEL.onnx ...]

The files are PyTorch exports and the published files. A fault counts if ONNX Runtime then refuses
the file, or if an output no longer has a size that the file states. `fix` gets no reference, and
its file is right if ONNX Runtime gives the healthy file's numbers with it. For that the optimiser
is off, since stored shapes let it fuse other nodes, which in int8 round differently.
"""

import argparse
import multiprocessing
import os
import random
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import torchvision
from _published import published
from _schema_faults import Planted, planted_faults
from torch import nn

import kit
from kit.graph.onnx_file import OnnxFile
from kit.graph.walk import name_nodes
from kit.parity.trials.file_inputs import signature_of
from kit.runtimes.onnx_runtime import ort  # imported by the kit, with telemetry off

COLUMNS = ("noticed", "given sizes", "cause first", "repaired", "after a pick", "wrong, passed")
TRIES_PER_FAULT = 12
SLOW = ("whisper80",)  # its STFT takes ONNX Runtime seconds for each run
NETWORKS = (
    "resnet18",
    "googlenet",
    "squeezenet1_1",
    "mobilenet_v3_small",
    "shufflenet_v2_x0_5",
    "lraspp_mobilenet_v3_large",
    "unet",
    "transformer",
    "listener",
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


class Listener(nn.Module):
    """Causal 1-D convolutions, an LSTM, and attention by Einsum."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv1d(1, 8, 4, stride=2, padding=1)
        self.convs = nn.ModuleList(nn.Conv1d(8, 8, 3, dilation=step) for step in (1, 2, 4))
        self.lstm = nn.LSTM(8, 6, batch_first=True, bidirectional=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.stem(x)
        for conv in self.convs:
            x = x + conv(nn.functional.pad(x, (2 * conv.dilation[0], 0))).tanh()
        x = self.lstm(x.transpose(1, 2))[0]
        return torch.einsum("bij,bjd->bid", torch.einsum("bid,bjd->bij", x, x).softmax(-1), x)


def network(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    if name == "unet":
        return UNet(), (1, 3, 64, 64)
    if name == "listener":
        return Listener(), (1, 1, 80)
    if name == "transformer":
        model = torchvision.models.VisionTransformer(48, 16, 2, 4, 32, 64)
        model.heads = nn.Linear(32, 10)  # its own starts as zeros
        return model, (1, 3, 48, 48)
    options: dict[str, Any] = {"weights_backbone": None} if "lraspp" in name else {}
    options |= {"init_weights": False} if name == "googlenet" else {}
    return torchvision.models.get_model(name, **options), (1, 3, 112, 112)


def export(name: str, folder: Path, dynamo: bool) -> Path:
    path = folder / f"{name}.onnx"
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        model, shape = network(name)
        # With the first statistics, an untrained network's output hardly depends on its input.
        batches = [torch.randn(4, *shape[1:])]
        torch.optim.swa_utils.update_bn(batches, model)
        torch.onnx.export(model.eval(), (torch.rand(shape),), path, dynamo=dynamo, verbose=False)
    return path


def _run(path: Path, feeds: Any, optimise: bool = True) -> list[Any] | None:
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimise:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        outputs = ort.InferenceSession(path, options, enable_fallback=False).run(None, feeds)
    except Exception:
        return None
    return [output for output in outputs if isinstance(output, np.ndarray)]


def outputs_of(path: Path, feeds: Any, optimise: bool = False) -> list[Any] | None:
    """None if ONNX Runtime refuses. It runs in a process of its own, since a fault may crash it."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(_run, path, feeds, optimise).result()
    except BrokenProcessPool:
        return None


def same(got: list[Any] | None, wanted: list[Any]) -> bool:
    return got is not None and all(
        a.shape == b.shape and np.allclose(a, b, 1e-3, 1e-4 * np.abs(b).max(initial=0))
        for a, b in zip(got, wanted, strict=True)
    )


def stated_sizes(file: OnnxFile, outputs: list[Any]) -> list[Any]:
    """Each output's rank, and its sizes where the file states a number."""
    return [
        (
            array.ndim,
            [n for n, dim in zip(array.shape, port.shape, strict=False) if type(dim) is int],
        )
        for port, array in zip(file.outputs, outputs, strict=False)
        if port.shape is not None
    ]


def faults_in(
    path: Path, faults: int, seed: int, broken: Path
) -> Iterator[tuple[Planted, Any, Any]]:
    """Those that count, each saved as `broken`, with the inputs and the healthy outputs."""
    file, model = OnnxFile.open(path), onnx.load(path)
    feeds = {tensor.name: tensor.example for tensor in signature_of(file)}
    healthy = outputs_of(path, feeds)
    if not healthy or not same(outputs_of(path, feeds), healthy):
        print(f"{path.stem} is left out: on made-up inputs it fails, or gives random numbers")
        return
    name_nodes(model)
    drawn = planted_faults(model, random.Random(f"{seed} {path.stem}"))
    for fault in islice(drawn, faults * TRIES_PER_FAULT):
        onnx.save(fault.model, broken)
        outputs = outputs_of(broken, feeds, optimise=True)
        if outputs is None or stated_sizes(file, outputs) != stated_sizes(file, healthy):
            yield fault, feeds, healthy
            if not (faults := faults - 1):
                return


def score(broken: Path, node: str, feeds: Any, healthy: Any) -> tuple[list[bool], str]:
    """One answer for each of COLUMNS, and what the kit said."""
    try:
        result = kit.fix(broken)
    except kit.KitError as error:
        errors = kit.check(broken).errors
        is_first = bool(errors) and errors[0].cause == node
        return [bool(errors), bool(errors), is_first, False, False, False], str(error)
    cause = next((error.cause for error in result.before.errors), None)
    right = result.status != "failed" and same(outputs_of(result.path, feeds), healthy)
    picked = (kit.fix(broken, pick=candidate.pick) for candidate in result.candidates[1:])
    reachable = right or any(same(outputs_of(other.path, feeds), healthy) for other in picked)
    # A file may be sound at other sizes, so that only the failing input can show its fault.
    sizes = {name: array.shape for name, array in feeds.items()}
    shows = cause is not None or bool(kit.check(broken, inputs=sizes).errors)
    answers = [cause is not None, shows, cause == node, result.ok and right, reachable]
    return [*answers, result.ok and not right], f"{cause=}, {result.status}, {result.changes[:2]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--faults", type=int, default=5, help="for each file")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--hub", action="store_true", help="also the large published files")
    parser.add_argument("--smallest", type=int, metavar="N", help="only N of the published files")
    parser.add_argument("--no-exports", action="store_true", help="only published files")
    parser.add_argument("--verbose", action="store_true", help="list every fault")
    options = parser.parse_args()
    rows: dict[str, Counter[str]] = defaultdict(Counter)
    with tempfile.TemporaryDirectory() as folder:
        exports = (export(n, Path(folder), dynamo=i % 2 == 1) for i, n in enumerate(NETWORKS))
        theirs = sorted((path for _, path in published(options.hub)), key=os.path.getsize)
        theirs = [path for path in theirs if path.stem not in SLOW][: options.smallest]
        broken = Path(folder, "broken.onnx")
        for path in options.models or chain(() if options.no_exports else exports, theirs):
            for fault, *run in faults_in(path, options.faults, options.seed, broken):
                answers, said = score(broken, fault.node, *run)
                for row in (fault.kind, "~all", *["~but weights"] * (fault.kind != "weights")):
                    rows[row].update(dict(zip(COLUMNS, map(int, answers), strict=True)), faults=1)
                if options.verbose:
                    marks = "".join(str(int(answer)) for answer in answers)
                    where = f"{path.stem}: {fault.kind} of {fault.node}"
                    print(f"{marks} {where}, {fault.change}: {said}", flush=True)
    print(f"{'changed':<12}{'faults':>8}" + "".join(f"{column:>15}" for column in COLUMNS))
    for row, found in sorted(rows.items()):
        cells = (f"{found[column]} {found[column] / found['faults']:4.0%}" for column in COLUMNS)
        print(f"{row.strip('~'):<12}{found['faults']:>8}" + "".join(f"{c:>15}" for c in cells))


if __name__ == "__main__":
    main()
