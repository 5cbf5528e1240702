"""Operators that are a short formula of others."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kit.exporting.rewrites.operators.family import Family

FORMULAS = Family("written out as its formula")


def _extreme(reduce: Any, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    return reduce(x, list(range(x.ndim)), keepdim) if dim in (None, (), []) else NotImplemented


@FORMULAS.translates("cdist")
def _cdist(x1: Tensor, x2: Tensor, p: float = 2, compute_mode: Any = None) -> Tensor:
    return torch.linalg.vector_norm(x1[..., :, None, :] - x2[..., None, :, :], p, -1)


@FORMULAS.translates("scaled_dot_product_attention")
def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    if query.ndim >= 4:
        return NotImplemented
    q, k, v = (part[(None,) * (4 - part.ndim)] for part in (query, key, value))
    return F.scaled_dot_product_attention(q, k, v, *args, **kwargs)[(0,) * (4 - query.ndim)]


@FORMULAS.translates("hamming_window")
def _hamming(
    size: Any, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, **kind: Any
) -> Any:
    """ONNX's HammingWindow has other constants."""
    steps = torch.arange(size, device=kind.get("device")).to(kind.get("dtype") or torch.float32)
    return alpha - beta * (steps * (2 * math.pi) / (size - int(not periodic))).cos()


def _promoted(operator: Any, x: Any, other: Any, **how: Any) -> Any:
    """The exporter brings two types together only under an operator's short name."""
    is_mixed = getattr(x, "dtype", None) != getattr(other, "dtype", None)
    return operator(x, other, **how) if is_mixed else NotImplemented


FORMULAS.add("amax", partial(_extreme, torch.amax))
FORMULAS.add("amin", partial(_extreme, torch.amin))
_SHORT_NAMES = {"divide": "div", "true_divide": "div", "multiply": "mul", "subtract": "sub"}
_SHORT_NAMES |= {"greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le"}
for _alias, _name in (_SHORT_NAMES | {"not_equal": "ne"}).items():
    FORMULAS.add(_alias, partial(_promoted, getattr(torch, _name)))
