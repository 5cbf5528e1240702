"""One layer's two activations, reduced to figures and a small picture."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from kit.core.specs import shape_text
from kit.render.result import NOT_JSON

_PICTURE_SIDE = 128
_SAMPLE = 4096


@dataclass
class LayerComparison:
    name: str  # a module's qualified name ("" is the model's own forward), or a node's
    kind: str
    members: list[str]  # several, where the exporter fused layers
    value: str  # the candidate's value that it was compared with
    nodes: list[str]  # the candidate's nodes that compute it
    shape: tuple[int, ...]
    relative_error: float  # the norm of the error over the norm of the reference
    max_abs_error: float
    not_finite: tuple[int, int]  # NaN and Inf in the reference, and in the candidate
    other_shape: tuple[int, ...] | None = None  # the candidate's, where it differs
    before: str = ""  # set if this is code of `name` that runs before that child
    # "local": it differs, and the next layers are back at rounding error.
    verdict: Literal["matches", "diverges", "inherits", "local"] = "matches"
    view: str = field(default="", metadata=NOT_JSON)  # which part the pictures show
    pictures: tuple[np.ndarray, ...] = field(default=(), metadata=NOT_JSON, repr=False)

    @property
    def label(self) -> str:
        name = " + ".join(self.members) if self.members[1:] else self.name or "the model's forward"
        return f"{name}, before {self.before}" if self.before else name

    @property
    def gap(self) -> str:
        if self.other_shape is None:
            return f"{self.relative_error:.1e}"
        return f"{shape_text(self.other_shape)} in place of {shape_text(self.shape)}"


def is_float(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.size > 0


def relative_error(reference: np.ndarray, candidate: np.ndarray) -> float:
    with np.errstate(all="ignore"):
        ours = reference.astype(np.promote_types(reference.dtype, "float32"), copy=False).ravel()
        error = ours - candidate.ravel()
        squares = np.einsum("i,i", error, error), np.einsum("i,i", ours, ours)
    if np.isfinite(squares).all():
        return float(np.sqrt(squares[0] / squares[1])) if squares[1] else float(squares[0] > 0)
    ours, theirs = reference.astype(np.float64).ravel(), candidate.astype(np.float64).ravel()
    finite = np.isfinite(ours) & np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return np.inf
    size = np.linalg.norm(ours[finite])
    return float(np.linalg.norm(ours[finite] - theirs[finite]) / size) if size else 0.0


def closest(
    reference: np.ndarray, names: Iterable[str], values: dict[str, np.ndarray]
) -> str | None:
    """Of the named values with the reference's shape, the nearest, judged on a sample."""
    fitting = [name for name in names if name in values and values[name].shape == reference.shape]
    if len(fitting) < 2:
        return next(iter(fitting), None)
    places = np.linspace(0, reference.size - 1, min(reference.size, _SAMPLE)).astype(int)
    sample = reference.flat[places]
    return min(fitting, key=lambda name: relative_error(sample, values[name].flat[places]))


def compare_layer(
    name: str, kind: str, reference: np.ndarray, value: str, candidate: np.ndarray, nodes: list[str]
) -> LayerComparison:
    row = LayerComparison(name, kind, [name], value, nodes, reference.shape, np.inf, np.inf, (0, 0))
    if reference.shape != candidate.shape:  # then there is no error to measure
        row.other_shape = candidate.shape
        row.pictures = tuple(_picture(s, (0,) * (s.ndim - 2)) for s in (reference, candidate))
        return row
    row.relative_error = relative_error(reference, candidate)
    with np.errstate(all="ignore"):
        error = reference - candidate
        np.abs(error := np.atleast_1d(error), out=error)
    worst = int(error.argmax())
    row.max_abs_error = float(error.flat[worst]) if row.relative_error else 0.0
    if not np.isfinite(error.flat[worst]):
        row.not_finite = int((~np.isfinite(reference)).sum()), int((~np.isfinite(candidate)).sum())
    lead = np.unravel_index(worst, error.shape)[:-2]  # the plane with the worst value
    row.view = f"[{', '.join([*map(str, lead), ':', ':'])}]" if lead else ""
    row.pictures = _picture(reference, lead), _picture(candidate, lead)
    return row


def _picture(activation: np.ndarray, lead: tuple[Any, ...]) -> np.ndarray:
    plane = np.atleast_2d(np.atleast_1d(activation)[lead])
    steps = [-(-size // _PICTURE_SIDE) if len(plane) > 8 else 1 for size in plane.shape]
    return plane[:: steps[0], :: max(steps[1], plane.shape[1] // 4096)].astype(np.float32)
