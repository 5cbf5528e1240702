"""What an exporter is asked to do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from torch import nn

from kit.exporting.rewrites.record import Carried
from kit.models.calling import trees
from kit.models.calling.torch_runner import TorchRunner

ROOT = "kit_root"  # the model's name inside the wrapper, removed from the file afterwards


class Flat(nn.Module):
    """The model with tensors for arguments and tensors for results, which both exporters take."""

    def __init__(self, runner: TorchRunner) -> None:
        super().__init__()
        self.add_module(ROOT, runner.model)
        self.training = False
        self._call_on, self._paths = runner.inputs.call, runner.output_paths

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        result = self._call_on(getattr(self, ROOT), tensors)
        return tuple(trees.at(result, path) for path in self._paths)

    def train(self, mode: bool = True) -> "Flat":
        return self  # the model is in eval mode already, and an exported program has no modes


@dataclass
class Job:
    runner: TorchRunner
    tensors: tuple[torch.Tensor, ...]
    axes: list[dict[int, str]]
    input_names: list[str]
    output_names: list[str]
    opset: int | None
    scratch: Path
    enlarged: str = ""  # says so, if `tensors` are larger than the example given
    exporter: str | None = None  # the only one to use
    patient: bool = False  # go on capturing, however long the formulas for sizes grow
    length_readers: Sequence[dict[str, Any]] = ()  # globals of code whose len() stays dynamic
    initial: dict[tuple[str, str], Any] = field(default_factory=dict)  # attributes before any call
    last_edit: Callable[[ir.Graph], None] | None = None  # of the graph, before it is verified
    state: Sequence[Carried] = ()  # the last of the inputs, and of the outputs

    @property
    def sizes(self) -> dict[str, int]:
        pairs = zip(self.tensors, self.axes, strict=True)
        return {name: tensor.shape[a] for tensor, axes in pairs for a, name in axes.items()}

    def fresh_tensors(self) -> tuple[torch.Tensor, ...]:
        return tuple(tensor.clone() for tensor in self.tensors)
