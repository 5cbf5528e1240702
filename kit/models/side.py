"""A model as the reference for a file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn

from kit.core.signature import Signature
from kit.graph.onnx_file import OnnxFile
from kit.models.calling.borrowing import borrowed, parameters_of
from kit.models.calling.torch_runner import TorchRunner
from kit.models.loading.load import load_model
from kit.models.probing.example import runner_for
from kit.parity.trials.file_inputs import axis_names, signature_of


@contextmanager
def model_side(side: Any, file: OnnxFile, inputs: Any) -> Iterator[tuple[TorchRunner, Signature]]:
    """The borrowed model's runner, and its inputs with the axes that the file leaves dynamic."""
    with borrowed(load_model(side) if isinstance(side, str | Path) else side) as model:
        runner = runner_for(model, _declared_by(file, model) if inputs is None else inputs)
        paired = len(file.inputs) == len(runner.signature)
        axes = map(axis_names, file.inputs) if paired else None
        yield runner, runner.signature.freed(axes).with_usual_batch()


def _declared_by(file: OnnxFile, model: nn.Module) -> Any:
    """The file's own example, by name if the model knows those names."""
    declared = signature_of(file)
    if {parameter.name for parameter in parameters_of(model)}.issuperset(declared.names):
        return dict(zip(declared.names, declared.examples, strict=True))
    return declared.examples
