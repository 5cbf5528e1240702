"""Puts the translations in place of their operators, while torch.export runs the model."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from onnxscript import opset18
from torch import nn
from torch.overrides import TorchFunctionMode

from kit.core.source import source_of_frame
from kit.exporting.rewrites.operators.formulas import FORMULAS
from kit.exporting.rewrites.operators.linalg import LINALG, PRODUCTS
from kit.exporting.rewrites.operators.numpy_calls import NUMPY, from_numpy
from kit.exporting.rewrites.operators.order import ORDER, RUNNING
from kit.exporting.rewrites.operators.pooling import POOLING
from kit.exporting.rewrites.operators.recurrent import RECURRENT
from kit.exporting.rewrites.operators.scatter import SCATTER
from kit.exporting.rewrites.operators.searching import SEARCHING
from kit.exporting.rewrites.operators.spectral import COMPLEX, FOURIER, INVERSE_STFT
from kit.exporting.rewrites.record import Rewrite
from kit.exporting.rewrites.rewriter import Rewriter

FAMILIES = (
    ORDER,
    RUNNING,
    SCATTER,
    SEARCHING,
    FOURIER,
    INVERSE_STFT,
    COMPLEX,
    LINALG,
    PRODUCTS,
    POOLING,
    FORMULAS,
    RECURRENT,
    NUMPY,
)
_SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "input": "x"}
_WHY = "the exporters lack it or get it wrong in some uses"


class Translating(Rewriter):
    @contextmanager
    def while_running(self) -> Iterator[None]:
        with ExitStack() as undo:
            # A mode would see only torch's Python wrappers, and not the operators that they call.
            for module in (torch.functional, nn.functional):
                for name in [name for name in vars(module) if "has_torch_function" in name]:
                    undo.enter_context(patch.object(module, name, lambda *_: False))
            # These fix the size of a packed batch. The model has passed them on the example.
            for layer in (nn.RNNBase, nn.LSTM):
                undo.enter_context(patch.object(layer, "check_forward_args", lambda *_: None))
            undo.enter_context(patch.object(torch, "from_numpy", from_numpy))
            undo.enter_context(_Translating(self))
            yield

    def translations(self) -> dict[Any, Any]:
        return {torch.ops.aten.sym_stride.int: _stride}


def _stride(x: Any, dim: int) -> Any:
    """Inside a loop, torch may read a size off a stride. A loop's state is contiguous."""
    return opset18.ReduceProd(opset18.Shape(x, start=dim + 1), keepdims=0)


class _Translating(TorchFunctionMode):
    def __init__(self, rewriter: Rewriter) -> None:
        super().__init__()
        self.rewriter = rewriter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        called, kwargs = getattr(func, "__name__", "").partition(".")[0], kwargs or {}
        is_in_place = called.endswith("_") and not called.endswith("__")
        name = called[:-1] if is_in_place else called
        is_torch = getattr(func, "namespace", "aten") in ("aten", "torch_nn")  # not a namesake
        result = self._translated(name, args, kwargs) if is_torch else NotImplemented
        if result is NotImplemented:
            return func(*args, **kwargs)
        if isinstance(result, tuple) and hasattr(torch.return_types, name):
            return getattr(torch.return_types, name)(result)
        return args[0].copy_(result) if is_in_place else result

    def _translated(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        for translation in (f.translations[name] for f in FAMILIES if name in f.translations):
            given = {_SYNONYMS.get(k, k): v for k, v in kwargs.items() if (k, v) != ("out", None)}
            try:
                inspect.signature(translation.write).bind(*args, **given)
            except TypeError:
                continue  # a form of the call that has no translation, such as one with out=
            if (result := translation.write(*args, **given)) is not NotImplemented:
                what = f"{name.strip('_')} is {translation.how}"
                rewrite = Rewrite("operator", what, _WHY, source_of_frame(sys._getframe()))
                rewrite.approximate, rewrite.limits = translation.approximate, translation.limit
                self.rewriter.note(rewrite)
                return result
        return NotImplemented
