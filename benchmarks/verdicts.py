"""Both error rates of `kit.compare`: wrong files that pass, and right files that don't.

Usage: verdicts.py [--mutants N] [--seed S] [NAME ...]. Nothing is downloaded.

Each architecture is exported by plain torch.onnx.export. That file, and ONNX Runtime's optimised
form of it, are right files if plain PyTorch agrees with them. A mutant has one operator, attribute,
constant or weight changed. It counts only if a search that doesn't use the kit finds an input on
which it differs from its original by more than 1% of the largest output.
"""

import argparse
import copy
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
import transformers
from onnx import AttributeProto, ModelProto, numpy_helper
from sweep import build, tensors

import kit
from kit.runtimes.onnx_runtime import ort  # imported by the kit, with telemetry off

PICTURE, TEXT = [(2, 3, 64, 64)], [(2, 12), (2, 12)]
SOURCES = {
    **dict.fromkeys(["gallery:cnn", "gallery:unet"], PICTURE),
    "gallery:lstm": [(2, 9, 6)],
    "gallery:mlp": [(2, 20)],
    "gallery:digits": [(2, 1, 28, 28)],
    **{
        f"torchvision:{name}": PICTURE
        for name in ("squeezenet1_1", "shufflenet_v2_x0_5", "mobilenet_v2", "mobilenet_v3_small")
    },
    **{
        f"timm:{name}": PICTURE
        for name in ("test_byobnet", "test_convnext", "test_efficientnet", "test_resnet")
    },
    **dict.fromkeys(["timm:test_nfnet", "timm:test_mambaout", "timm:lcnet_035"], PICTURE),
    "timm:test_vit": [(2, 3, 160, 160)],
    **{
        f"transformers:{name}": TEXT
        for name in (
            "BertForSequenceClassification",
            "RobertaForMaskedLM",
            "ElectraForTokenClassification",
            "MPNetModel",
            "GPTNeoXForCausalLM",
            "LlamaForCausalLM",
        )
    },
    "transformers:Wav2Vec2ForCTC": [(2, 1600)],
}
LOOKALIKES = [
    ["Add", "Sub", "Mul", "Div"],
    ["Relu", "Sigmoid", "Tanh", "Erf", "Softplus", "HardSwish", "Identity", "Abs", "Sin", "Cos"],
    ["Softmax", "LogSoftmax"],
    ["GlobalAveragePool", "GlobalMaxPool"],
    ["ReduceMean", "ReduceMax"],
    ["Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal"],
    ["And", "Or"],
]
SHOWS = 0.01


class Plain(torch.nn.Module):
    """Tensors in and tensors out."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> tuple:
        result = self.model(x) if mask is None else self.model(x, attention_mask=mask)
        return tuple(tensors(result)[:1])


def searched_inputs(shapes: list[tuple[int, ...]], seed: int) -> Iterator[list[np.ndarray]]:
    rng = np.random.default_rng(seed)
    for scale in (1, 1, 0.02, 0.3, 3, 10, 30, 1, 1, 3):
        shape = (int(rng.integers(1, 7)), *shapes[0][1:])
        if shapes is TEXT:
            lengths = rng.integers(1, shape[1] + 1, (shape[0], 1))
            yield [rng.integers(0, 200, shape), (np.arange(shape[1]) < lengths).astype(np.int64)]
        else:
            yield [(scale * (rng.normal(size=shape) + rng.normal())).astype(np.float32)]


def answers(model: ModelProto, inputs: list[list[np.ndarray]]) -> list[np.ndarray]:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    session = ort.InferenceSession(model.SerializeToString(), options)
    names = [value.name for value in session.get_inputs()]
    return [session.run(None, dict(zip(names, arrays, strict=True)))[0] for arrays in inputs]


def gap(ours: list[np.ndarray], theirs: list[np.ndarray]) -> float:
    """The largest difference, as a share of that input's largest output."""
    gaps = [
        np.abs(a - b).max() / np.abs(a).max() if a.shape == b.shape else np.inf
        for a, b in zip(ours, theirs, strict=True)
    ]
    return float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max())


def mutate(model: ModelProto, kind: str, rng: random.Random) -> str:
    """Change one thing, and say what."""
    graph = model.graph
    if kind == "operator":
        node, group = rng.choice([(n, g) for n in graph.node for g in LOOKALIKES if n.op_type in g])
        old, node.op_type = node.op_type, rng.choice([op for op in group if op != node.op_type])
        return f"{node.name}: {old} became {node.op_type}"
    if kind == "attribute":
        numeric = (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT)
        node, it = rng.choice(
            [(n, a) for n in graph.node for a in n.attribute if a.type in numeric]
        )
        if it.type == AttributeProto.FLOAT:
            it.f *= rng.choice([0.5, 1.2, 100])
        elif it.type == AttributeProto.INT:
            it.i += rng.choice([-1, 1])
        else:
            it.ints[:] = rng.choice([it.ints[::-1], [*it.ints[1:], it.ints[0] + 1]])
        return f"{node.name}: {it.name}"
    stored = [(t.name, t) for t in graph.initializer]
    stored += [(n.name, a.t) for n in graph.node for a in n.attribute if a.HasField("t")]
    name, tensor = rng.choice(
        [(n, t) for n, t in stored if (np.prod(t.dims) > 8) == (kind == "weight")]
    )
    array = numpy_helper.to_array(tensor).copy()
    if array.dtype.kind != "f":
        array.flat[rng.randrange(array.size)] += 1
    elif kind == "constant":
        array = array * np.array(rng.choice([0.5, 1.1, 2, 100]), array.dtype)
    elif rng.random() < 0.5:
        array[rng.randrange(len(array))] *= -1
    else:
        array.flat[rng.randrange(array.size)] += 3 * (array.std() or 1)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(array), tensor.name))
    return name


def mutants(
    original: ModelProto, inputs: list, wanted: int, seed: int
) -> Iterator[tuple[str, Any]]:
    rng, truth, kinds = random.Random(seed), answers(original, inputs), Counter[str]()
    for turn in range(12 * wanted):
        kind = ("operator", "attribute", "constant", "weight")[turn % 4]
        if kinds.total() < wanted and kinds[kind] < wanted / 4 + (turn > 6 * wanted) * wanted:
            try:
                what = mutate(mutant := copy.deepcopy(original), kind, rng)
                shows = gap(truth, answers(mutant, inputs)) > SHOWS
            except Exception:  # one that doesn't run is too easy
                continue
            if shows:
                kinds[kind] += 1
                yield f"{kind} {what}", mutant


def score(source: str, folder: Path, wanted: int, seed: int) -> Counter[str]:
    torch.manual_seed(seed)
    model, tally = Plain(build(source)).eval(), Counter[str]()
    inputs = list(searched_inputs(SOURCES[source], seed))
    example = tuple(map(torch.from_numpy, next(a for a in inputs if len(a[0]) > 1)))
    path, optimised, names = folder / "right.onnx", folder / "optimised.onnx", ["x", "mask"]
    axes = {name: {0: "batch"} for name in names[: len(example)]}
    torch.onnx.export(model, example, path, dynamo=False, input_names=list(axes), dynamic_axes=axes)
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(optimised), 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    ort.InferenceSession(path, options)
    with torch.no_grad():
        truth = [model(*map(torch.from_numpy, arrays))[0].numpy() for arrays in inputs]
    if gap(truth, answers(original := onnx.load(path), inputs)) > SHOWS / 10:
        print(f"{source}: left out, as its plain export is wrong")
        return tally
    tally["exports"] += 1
    for reference, right in ((model, path), (model, optimised), (path, optimised)):
        result = kit.compare(reference, right, example)
        tally.update(["right", f"right {result.status}"])
        if not result.ok:
            print(f"{source}: {right.name} is {result.status}. {result.message}")
    for index, (what, mutant) in enumerate(mutants(original, inputs, wanted, seed)):
        onnx.save(mutant, wrong := folder / "mutant.onnx")
        status = kit.compare(path if index % 2 else model, wrong, example).status
        tally.update(["mutants", f"mutants {status}"])
        if status != "failed":
            print(f"{source}: {status} with the {what}")
    return tally


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="*")
    parser.add_argument("--mutants", type=int, default=8, help="for each export")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    total = Counter[str]()
    for source in SOURCES:
        if any(word in source for word in options.names or [""]):
            with tempfile.TemporaryDirectory() as folder:
                total += score(source, Path(folder), options.mutants, options.seed)
    print(f"From {total['exports']} exports:")
    for group in ("mutants", "right"):
        counts = (f"{total[f'{group} {s}']} {s}" for s in ("passed", "inconclusive", "failed"))
        print(f"  {total[group]} {group}: {', '.join(counts)}")


if __name__ == "__main__":
    main()
