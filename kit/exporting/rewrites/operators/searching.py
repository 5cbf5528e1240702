"""Searching, selecting and counting."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kit.exporting.rewrites.operators.family import Family, bits_of, positions, repeat

SEARCHING = Family("written with comparisons, gathers and sums")
_EDGES = "A value within rounding of a bin's edge may be counted in the next bin."


@SEARCHING.translates("searchsorted")
def _searchsorted(
    edges: Tensor, x: Any, out_int32: bool = False, right: bool = False, **options: Any
) -> Tensor:
    """PyTorch's own binary search, so that the two agree even on edges that aren't sorted."""
    x = torch.as_tensor(x, device=edges.device)
    if (sorter := options.get("sorter")) is not None:
        edges = edges.gather(-1, sorter)
    is_before = torch.lt if right or options.get("side") == "right" else torch.le

    def halve(_: Tensor, low: Tensor, high: Tensor, edges: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        middle = (low + high) // 2
        edge = edges.gather(-1, middle.clamp(max=edges.shape[-1] - 1))
        stays = is_before(x, edge) | (low == high)
        return torch.where(stays, low, middle + 1), torch.where(stays, middle, high), edges, x

    rows, length = x.flatten() if edges.ndim == 1 else x, edges.shape[-1]
    low = torch.zeros_like(rows, dtype=torch.int64)
    found = repeat(bits_of(length), halve, low, low + length, edges, rows)[0]
    return found.reshape(x.shape).to(torch.int32 if out_int32 else torch.int64)


SEARCHING.add("bucketize", lambda x, boundaries, **how: _searchsorted(boundaries, x, **how))


@SEARCHING.translates("bincount")
def _bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    if weights is None:
        return NotImplemented
    weights = weights if weights.dtype == torch.float32 else weights.double()
    zeros = torch.bincount(x, minlength=minlength).mul(0).to(weights.dtype)
    return zeros.scatter_add(0, x.long(), weights)


@SEARCHING.translates("histogram", _EDGES)
def _histogram(
    x: Tensor, bins: Any = 100, range: Any = None, weight: Any = None, density: bool = False
) -> tuple[Tensor, Tensor]:
    x = x.flatten()
    if not isinstance(bins, Tensor):
        low, high = x.new_tensor(range) if range else (x.min(), x.max())
        margin = (low == high) * 0.5
        share = torch.arange(bins + 1, device=x.device).to(x.dtype) / bins
        bins = (low - margin) * (1 - share) + (high + margin) * share
    index = (_searchsorted(bins, x, right=True) - 1).clamp(0, bins.shape[0] - 2)
    inside = ((x >= bins[0]) & (x <= bins[-1])).to(x.dtype)
    weight = inside if weight is None else inside * weight.flatten()
    counts = torch.zeros_like(bins[1:]).scatter_add(0, index, weight)
    return counts / counts.sum() / (bins[1:] - bins[:-1]) if density else counts, bins


@SEARCHING.translates("histc", _EDGES)
def _histc(x: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    return _histogram(x, bins, None if min == max else (min, max))[0]


@SEARCHING.translates("unique_consecutive")
def _unique_consecutive(
    x: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    rows = x.flatten() if dim is None else x.movedim(dim, 0)
    at = positions(rows, 0).flatten()
    changes = (rows != rows.index_select(0, (at - 1).clamp(min=0)))[..., None].flatten(1).any(1)
    starts, run = (changes | (at == 0)).nonzero()[:, 0], changes.cumsum(0)
    counts = torch.zeros_like(starts).scatter_add(0, run, torch.ones_like(run))
    kept = rows.index_select(0, starts).movedim(0, dim or 0)
    return kept, run.view(x.shape) if dim is None else run, counts


@SEARCHING.translates("masked_select")
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten().index_select(0, mask.flatten().nonzero()[:, 0])


@SEARCHING.translates("nonzero_static")
def _nonzero_static(x: Tensor, size: int, fill_value: int = -1) -> Tensor:
    padded = F.pad(x.nonzero(), (0, 0, 0, size), value=fill_value)
    return padded.index_select(0, torch.arange(size, device=x.device))


@SEARCHING.translates("combinations", "The input must keep the example's length.")
def _combinations(x: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    choose = itertools.combinations_with_replacement if with_replacement else itertools.combinations
    chosen = torch.tensor(list(choose(range(len(x)), r)), dtype=torch.int64, device=x.device)
    return x[chosen.reshape(-1, r)]
