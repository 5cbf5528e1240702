"""`Inputs`: a model's arguments as users give and get them."""

from dataclasses import dataclass, field
from typing import Any

import torch

from kit.core.signature import Shape, Signature
from kit.models.calling.arguments import Arguments
from kit.render.blocks import Block, Code, Note, Table, Verdict
from kit.render.result import NOT_JSON, Result, Status


@dataclass(repr=False, eq=False)
class Inputs(Result):
    """`model(*inputs.args, **inputs.kwargs)` runs."""

    status: Status = field(default="passed", kw_only=True)
    args: tuple[Any, ...] = field(default=(), metadata=NOT_JSON)
    kwargs: dict[str, Any] = field(default_factory=dict, metadata=NOT_JSON)
    tensors: Signature = field(default_factory=Signature)
    call: str = ""  # the call as Python

    @property
    def arguments(self) -> Arguments:
        return Arguments(tuple(self.args), self.kwargs, self.tensors)

    @property
    def values(self) -> list[torch.Tensor]:
        return self.arguments.values

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return self.tensors.shapes

    def blocks(self) -> list[Block]:
        rows = [
            (tensor.name, f"{index} ({axis.name})", tensor.shape[index], axis.kind, axis.why)
            for tensor in self.tensors
            for index, axis in enumerate(tensor.axes)
        ]
        ranges = [
            Note(f"{tensor.name} holds indices from 0 to {tensor.index_limit - 1:,}.")
            for tensor in self.tensors
            if tensor.index_limit
        ]
        table = [Table(["input", "axis", "size", "kind", "why"], rows)] if rows else []
        verdict = Verdict(self.status, f"The model takes {self.tensors or 'no tensors'}.")
        return [verdict, Code(self.call), *table, *ranges]
