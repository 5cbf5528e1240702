"""Export the operators of PyTorch's test database, with kit.export and with torch.onnx.export.

    python benchmarks/operators.py [--some N] [NAME ...]

Each operator becomes a model of one call, on the first of PyTorch's samples that has data in it.
A file is right if ONNX Runtime matches PyTorch on that sample and on a shrunken copy.
Needs expecttest, and a system that can fork.
"""

import argparse
import collections
import contextlib
import io
import logging
import multiprocessing
import random
import re
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import kit  # isort: skip (it turns ONNX Runtime's telemetry off)
import numpy as np
import onnxruntime as ort
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

SECONDS = 180
LEFT_OUT = {
    "random": r"rand|normal($|\.)|bernoulli|multinomial|uniform|exponential|geometric|cauchy"
    r"|dropout|rrelu|fractional|lowrank",
    "reads no values": r"empty|_like$|^new_|^zero_",
    "internal": r"^_[^_]|^torch\.|jiterator|sparse|resize_|hash|strided|native_|_backward"
    r"|batch_norm_with",
    "several right answers": r"(svd|qr|eig|eigh|eigvals|lu)$|geqrf|(lu|ldl)_factor|lstsq",
}


class OneCall(torch.nn.Module):
    """Floating tensors become inputs, and all other arguments stay as the sample has them."""

    def __init__(self, function: Callable[..., Any], sample: Any) -> None:
        super().__init__()
        self.function, self.arguments = function, ((sample.input, *sample.args), sample.kwargs)
        self.eval()

    def inputs(self, scale: float = 1) -> tuple[torch.Tensor, ...]:
        given = filter(is_input, tree_leaves(self.arguments))
        return tuple((x.detach() * scale).contiguous() for x in given)

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        rest = iter(inputs)
        args, kwargs = tree_map(lambda x: next(rest) if is_input(x) else x, self.arguments)
        found = filter(torch.is_tensor, tree_leaves(self.function(*args, **kwargs)))
        return tuple(torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in found)


def is_input(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point()


def model_of(operator: Any) -> OneCall | None:
    torch.manual_seed(0)
    for sample in operator.sample_inputs("cpu", torch.float32):
        model = OneCall(operator.op, sample)
        with contextlib.suppress(Exception):
            tensors = [*model.inputs(), *(outputs := model(*model.inputs(0.9)))]
            if outputs and model.inputs()[0].numel() > 2 and all(x.numel() for x in tensors):
                return model
    return None


def matches(model: OneCall, path: Path) -> bool:
    with contextlib.suppress(Exception):
        session = ort.InferenceSession(path)
        names = [port.name for port in session.get_inputs()]
        for scale in (1, 0.9):
            inputs = model.inputs(scale)
            if len(names) < len(inputs):  # unread ones were dropped; a name ends in its position
                inputs = tuple(inputs[int(name.rpartition("_")[2])] for name in names)
            got = session.run(None, {n: x.numpy() for n, x in zip(names, inputs, strict=True)})
            for answer, tensor in zip(got, model(*model.inputs(scale)), strict=True):
                wanted = tensor.detach().double().numpy()
                margin = 1e-7 + 1e-4 * np.abs(np.nan_to_num(wanted, posinf=0, neginf=0)).max()
                assert answer.shape == wanted.shape
                assert np.allclose(answer, wanted, 1e-3, margin, equal_nan=True)
        return True
    return False


def with_kit(model: OneCall, path: Path) -> str:
    try:
        result = kit.export(model, model.inputs(), path, dynamic=None)
    except kit.KitError:
        return "refused"
    if matches(model, result.path):
        return "right" if result.ok else "right, but not passed"
    return "wrong" if result.ok else "refused"


def with_torch(model: OneCall, path: Path) -> str:
    try:
        torch.onnx.export(model, model.inputs(), path, verbose=False)
    except Exception:
        return "refused"
    return "right" if matches(model, path) else "wrong"


def in_child(side: Callable[[OneCall, Path], str], model: OneCall) -> str:
    """An operator that takes the process down costs only its own point."""
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()

    def work(path: Path) -> None:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            answers.put(side(model, path))

    with tempfile.TemporaryDirectory() as folder:
        child = context.Process(target=work, args=(Path(folder, "model.onnx"),))
        child.start()
        child.join(SECONDS)
        child.kill()
    return "crashed" if answers.empty() else answers.get()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--some", type=int, help="a seeded choice of this many operators")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    ort.set_default_logger_severity(4)
    torch.set_num_threads(1)  # a pool of threads doesn't survive a fork
    operators = [
        operator
        for operator in op_db
        if operator.full_name in (options.names or [operator.full_name])
        and not re.search("|".join(LEFT_OUT.values()), operator.full_name)
        and torch.float32 in operator.supported_dtypes("cpu")
    ]
    if options.some:
        operators = random.Random(0).sample(operators, min(options.some, len(operators)))
    with tempfile.TemporaryDirectory() as folder:  # so that no child pays for the imports
        kit.export(torch.nn.ReLU(), torch.randn(2, 3), Path(folder, "first.onnx"))
    sides = {"kit.export": with_kit, "torch.onnx.export": with_torch}
    scores = {label: collections.Counter[str]() for label in sides}
    for operator in operators:
        if (model := model_of(operator)) is None:
            continue
        ends = {label: in_child(side, model) for label, side in sides.items()}
        for label, end in ends.items():
            scores[label][end] += 1
        if set(ends.values()) != {"right"}:
            print(f"{operator.full_name:50}", *(f"{end:22}" for end in ends.values()), flush=True)
    for label, score in scores.items():
        share = score["right"] / max(score.total(), 1)
        print(f"{label}: {score['right']} of {score.total()} right ({share:.0%}); {dict(score)}")


if __name__ == "__main__":
    main()
