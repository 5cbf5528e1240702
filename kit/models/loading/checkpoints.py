"""Finding the model or its weights in a checkpoint, and fitting weights to an architecture."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from kit.core.errors import KitError
from kit.core.specs import shape_text
from kit.models.calling.borrowing import float_type_of, unwrap
from kit.render.blocks import count, listed

Weights = dict[str, torch.Tensor]
_WRAPPER = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod)\.")
_AVERAGED = re.compile(r"(?<![a-z])ema(?![a-z])")


def _parts(saved: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """A checkpoint's entries by key, the averaged weights first, since those are deployed."""
    if isinstance(saved, Mapping) and len(place) < 3:
        keys = [key for key in saved if "optim" not in str(key)]
        for key in sorted(
            keys, key=lambda key: (not _AVERAGED.search(str(key)), "model" not in str(key))
        ):
            if not isinstance(saved[key], torch.Tensor):
                yield from _parts(saved[key], (*place, str(key)))
    yield ".".join(place), saved


def weight_sets(saved: Any) -> Iterator[tuple[str, Weights]]:
    for key, part in _parts(saved):
        entries = part.state_dict() if isinstance(part, nn.Module) else part
        if isinstance(entries, Mapping):
            tensors = {key: value for key, value in entries.items() if torch.is_tensor(value)}
            weights = {_WRAPPER.sub("", str(key)): tensor for key, tensor in tensors.items()}
            if weights:
                yield key, weights


def _choose(names: list[str], prefix: str | None, file_name: str, notes: list[str]) -> str:
    """The set of weights that `prefix` names, or else the first. A choice made unasked is noted."""
    listing = listed([repr(name) for name in names])
    if prefix is None:
        if len(names) > 1:
            notes.append(
                f"{file_name} holds the weights {listing}, and {names[0]!r} was used. "
                f"To use another, pass prefix={names[1]!r} (--prefix)."
            )
        return names[0]
    wanted = prefix.strip(".")
    matches = [n for n in names if n == wanted] or [n for n in names if f".{wanted}." in f".{n}."]
    if not (matches or wanted):  # names with no prefix, under any key
        return min(names, key=lambda name: name.count("."))
    if not matches:
        raise KitError(f"{file_name} has no weights {prefix!r} that fit. It has {listing}.")
    return matches[0]


def model_in(saved: Any, file_name: str, prefix: str | None, notes: list[str]) -> nn.Module:
    models = {key: part for key, part in _parts(saved) if isinstance(part, nn.Module)}
    if models:
        model = unwrap(models[_choose(list(models), prefix, file_name, notes)])
        # Half precision is how it was stored. A graph with fixed types has to stay as it is.
        stored_small = float_type_of(model) in (torch.float16, torch.bfloat16)
        is_graph = isinstance(model, torch.jit.ScriptModule | torch.fx.GraphModule)
        return model.float() if stored_small and not is_graph else model
    weights = max((weights for _, weights in weight_sets(saved)), key=len, default=None)
    if weights is None:
        raise KitError(
            f"{file_name} holds a {type(saved).__name__} with no model or weights in it."
        )
    raise KitError(
        f"{file_name} holds weights ({_some(list(weights))}) and no architecture. "
        "Name the code too: "
        f'load_model("model.py:Net", weights={file_name!r}), or a zoo name such as '
        '"torchvision:resnet18".'
    )


def load_weights(
    model: nn.Module, saved: Any, file_name: str, prefix: str | None, notes: list[str]
) -> None:
    """Load every weight of `model`, or none."""
    state = model.state_dict()
    real_names = {_WRAPPER.sub("", name): name for name in state}
    own = {name: state[real] for name, real in real_names.items() if torch.is_tensor(state[real])}
    fitting: dict[str, Weights] = {}
    problems = []
    for key, weights in weight_sets(saved):
        options = {p: _under(p, weights, own) for p in _prefixes(own, weights, prefix)}
        misfits = {p: _mismatches(own, option) for p, option in options.items()}
        problems += [(len(own.keys() & options[p].keys()), misfits[p]) for p in options]
        fit = sorted((p for p in options if not misfits[p]), key=lambda p: not _AVERAGED.search(p))
        rivals = [p for p in fit if _AVERAGED.search(p)] or fit
        if len(rivals) > 1 and prefix is None and not fitting:
            raise KitError(
                f"{file_name} holds several sets of weights that fit: {', '.join(rivals)} "
                f"Choose one with prefix={rivals[0]!r}."
            )
        fitting |= {f"{key}.{p}".strip("."): options[p] for p in fit}
    if fitting:
        chosen = fitting[_choose(list(fitting), prefix, file_name, notes)]
        # Into the model's own record, whose version numbers some layers insist on.
        state.update({real_names[name]: weight for name, weight in chosen.items()})
        model.load_state_dict(state, strict=False)
        return
    if not problems:
        raise KitError(f"{file_name} holds no weights.")
    lines = max(problems, key=lambda problem: problem[0])[1]
    raise KitError(
        "\n  ".join([f"The weights in {file_name} don't fit {type(model).__name__}.", *lines])
        + "\nBuild the model as it was trained: the same class, and the same constructor "
        "arguments, such as num_classes."
    )


def _prefixes(own: Weights, weights: Weights, given: str | None) -> list[str]:
    """What a training wrapper, such as Lightning's `self.model`, put before every name."""
    found = {"", f"{given.rstrip('.')}."} if given else {""}
    for wanted in (*list(own)[:1], *list(own)[-1:]):
        found.update(name.removesuffix(wanted) for name in weights if name.endswith(f".{wanted}"))
    return sorted(found)


def _under(prefix: str, weights: Weights, own: Weights) -> Weights:
    found = {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}
    first = next(iter(found), "")
    # The other way round: the model is the wrapper, and the file holds its inside.
    outer = next((name.removesuffix(first) for name in own if name.endswith(f".{first}")), "")
    if found.keys().isdisjoint(own) and outer:
        return {outer + name: weight for name, weight in found.items()}
    return {name: weight for name, weight in found.items() if name in own or name != "n_averaged"}


def _mismatches(own: Weights, weights: Weights) -> list[str]:
    loaded = {
        own[name].data_ptr() for name in weights if name in own
    }  # tied weights are saved once
    missing = [
        name
        for name, tensor in own.items()
        if name not in weights
        and tensor.data_ptr() not in loaded
        and "num_batches_tracked" not in name
    ]
    extra = [name for name in weights if name not in own]
    lines = [
        f"{name} is {shape_text(weight.shape)} in the file "
        f"and {shape_text(own[name].shape)} in the model"
        for name, weight in weights.items()
        if name in own and weight.shape != own[name].shape
    ]
    lines = lines[:3] + [f"and {count(len(lines) - 3, 'more shape')}"] * (len(lines) > 3)
    lines += [f"missing from the file: {_some(missing)}"] * bool(missing)
    return lines + [f"not in the model: {_some(extra)}"] * bool(extra)


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
