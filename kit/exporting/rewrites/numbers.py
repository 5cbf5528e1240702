"""Python's `len`, `int` and `float` turn a dynamic size into a fixed number. These don't."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any

import numpy as np
import torch

from kit.core.source import is_model_code, source_of_frame
from kit.exporting.job import Job
from kit.exporting.rewrites.record import Rewrite
from kit.exporting.rewrites.rewriter import Rewriter
from kit.models.calling.borrowing import state_restored
from kit.runtimes.runner import RunError

Users = dict[tuple[int, str], dict[str, Any]]  # by their id and a name that their code uses
SYMBOLIC = (torch.SymInt, torch.SymFloat)


def names_in_use(job: Job) -> Users:
    """The globals of the model's own code, from one call of it."""
    users: Users = {}

    def entered(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and is_model_code(frame.f_code.co_filename):
            names = frame.f_code.co_names
            users.update({(id(frame.f_globals), name): frame.f_globals for name in names})

    with state_restored(job.runner.model), ExitStack() as undo, suppress(RunError):
        undo.callback(sys.setprofile, sys.getprofile())
        sys.setprofile(entered)
        job.runner.call(job.fresh_tensors())
    return users


@contextmanager
def shadowed(users: Users, stand_ins: Mapping[str, Any]) -> Iterator[None]:
    """The model's code finds `stand_ins` in place of the built-ins of those names."""
    with ExitStack() as undo:
        for (_, name), namespace in users.items():
            if name in stand_ins and name not in namespace:
                undo.callback(namespace.pop, name, None)
                namespace[name] = stand_ins[name]
        yield


def stand_in(kind: type, make: Callable[..., Any]) -> type:
    """A class whose call is `make`, and which `isinstance` and NumPy take for `kind`."""
    behaviour = {
        "__call__": lambda _, *args, **kwargs: make(*args, **kwargs),
        "__instancecheck__": lambda _, value: isinstance(value, kind),
    }
    return type("StandIn", (type,), behaviour)(kind.__name__, (), {"dtype": np.dtype(kind)})


class Numbers(Rewriter):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.users = names_in_use(job)

    def while_running(self) -> AbstractContextManager:
        whole = stand_in(int, partial(self._converted, int, torch.sym_int))
        real = stand_in(float, partial(self._converted, float, torch.sym_float))
        return shadowed(self.users, {"len": self._length, "int": whole, "float": real})

    def _length(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._noted("len", value.shape[0])
        own = getattr(type(value), "__len__", len)  # len() itself refuses a symbolic answer
        return self._noted("len", own(value))

    def _converted(self, kind: type, convert: Callable[[Any], Any], *args: Any, **kw: Any) -> Any:
        value = next(iter(args), 0)
        value = value.item() if isinstance(value, torch.Tensor) else value
        if isinstance(value, SYMBOLIC):
            return self._noted(kind.__name__, convert(value))
        return kind(*args, **kw)

    def _noted(self, function: str, number: Any) -> Any:
        if isinstance(number, SYMBOLIC):
            what = f"The result of {function}() is computed in the graph"
            why = "Python would keep the number that the example gave"
            self.note(Rewrite("number", what, why, source_of_frame(sys._getframe())))
        return number
