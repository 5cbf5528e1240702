"""Packed sequences. ONNX's LSTM, GRU and RNN take a padded batch and its lengths instead."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from kit.exporting.rewrites.operators.family import Family, is_fixed, positions
from kit.models.calling import torch_internals

RECURRENT = Family("run on the padded batch, with the lengths as an input of the recurrent node")
# Packed data and batch sizes are computed as PyTorch has them. These remember what they came from,
# so that they drop out of the graph unless the model itself reads them.
_PADDED, _LENGTHS = WeakIdKeyDictionary(), WeakIdKeyDictionary()
_GATES = {"LSTM": (0, 3, 1, 2), "GRU": (1, 0, 2), "RNN": (0,)}  # PyTorch's, in ONNX's order


def _packed(padded: Tensor, lengths: Tensor) -> Tensor:
    data = padded[positions(padded, 0).view(-1, 1) < lengths]
    _PADDED[data] = padded
    return data


def _padded(data: Tensor, batch_sizes: Tensor) -> Tensor:
    """Time first. What lies beyond a sequence's length means nothing."""
    if data in _PADDED:
        return _PADDED[data]
    index = (batch_sizes.cumsum(0) - batch_sizes)[:, None] + positions(_LENGTHS[batch_sizes])
    return data[index.clamp(max=data.shape[0] - 1)]


@RECURRENT.translates("_pack_padded_sequence")
def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    padded, longest = x.transpose(0, 1) if batch_first else x, lengths.max().item()
    for fact in (longest >= 1, longest <= padded.shape[0]):
        torch_internals.assume(fact)
    batch_sizes = (torch.arange(longest)[:, None] < lengths).sum(1)
    _LENGTHS[batch_sizes] = lengths = lengths.to(x.device).expand(padded.shape[1])
    return _packed(padded, lengths), batch_sizes


@RECURRENT.translates("_pad_packed_sequence")
def _unpack(data: Tensor, batch_sizes: Tensor, batch_first: bool, filler: float, total: Any) -> Any:
    if batch_sizes not in _LENGTHS:
        return NotImplemented
    padded, lengths = _padded(data, batch_sizes), _LENGTHS[batch_sizes]
    steps = torch.arange(total, device=data.device)
    beyond = (steps[:, None] >= lengths)[(..., *[None] * (data.ndim - 1))]
    padded = padded[steps.clamp(max=padded.shape[0] - 1)].masked_fill(beyond, filler)
    return padded.transpose(0, 1) if batch_first else padded, lengths


@RECURRENT.translates("__getitem__")
def _batch_size(x: Tensor, index: Any) -> Any:
    """The layers size their first state by batch_sizes[0]."""
    is_first = x in _LENGTHS and isinstance(index, int) and index == 0
    return _LENGTHS[x].shape[0] if is_first else NotImplemented


def _recurrent(op: str, attributes: dict[str, Any], x: Tensor, *args: Any) -> Any:
    if is_packed := isinstance(args[3], bool):
        batch_sizes, state, weights, biased, layers, _, _, both_ways = args
        x, lengths, batch_first = _padded(x, batch_sizes), _LENGTHS[batch_sizes].int(), False
    else:
        state, weights, biased, layers, _, _, both_ways, batch_first = args
        x, lengths = x.transpose(0, 1) if batch_first else x, None
    state, ways = list(state) if op == "LSTM" else [state], 1 + both_ways
    each = 4 if biased else 2
    if len(weights) != layers * ways * each or (not is_packed and is_fixed(*x.shape)):
        return NotImplemented  # it has a projection, which ONNX lacks; or it needs no help
    hidden, ends = state[0].shape[-1], []
    attributes = {name: value * ways for name, value in attributes.items()}
    attributes |= {"hidden_size": hidden, "direction": "bidirectional" if both_ways else "forward"}
    attributes |= {"linear_before_reset": 1} if op == "GRU" else {}
    weights = [torch.cat([w.split(hidden)[gate] for gate in _GATES[op]]) for w in weights]
    for layer in range(layers):
        own = weights[layer * ways * each : (layer + 1) * ways * each]
        w, r, *biases = (torch.stack(own[kind::each]) for kind in range(each))
        starts = [part[layer * ways : (layer + 1) * ways] for part in state]
        x, *end = torch.onnx.ops.symbolic_multi_out(
            op,
            [x, w, r, torch.cat(biases, 1) if biased else None, lengths, *starts],
            attributes,
            dtypes=[x.dtype] * (1 + len(state)),
            shapes=[(x.shape[0], ways, x.shape[1], hidden), *(part.shape for part in starts)],
        )
        x = x.transpose(1, 2).flatten(2)
        ends.append(end)
    x = _packed(x, lengths) if lengths is not None else x.transpose(0, 1) if batch_first else x
    return x, *map(torch.cat, zip(*ends, strict=True))


RECURRENT.add("lstm", partial(_recurrent, "LSTM", {}))
RECURRENT.add("gru", partial(_recurrent, "GRU", {}))
RECURRENT.add("rnn_tanh", partial(_recurrent, "RNN", {}))
RECURRENT.add("rnn_relu", partial(_recurrent, "RNN", {"activations": ["Relu"]}))
