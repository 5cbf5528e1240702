"""Finding the tensors in nested arguments and results, depth first."""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any

import torch

Path = tuple[Any, ...]
_ATOMS = {int, float, bool, str, slice, type(None)}  # most arguments, which are passed over quickly


def _branches(tree: Any, any_object: bool) -> dict[Any, Any]:
    if isinstance(tree, list | tuple):
        names = getattr(tree, "_fields", None) if isinstance(tree, tuple) else None
        return dict(enumerate(tree) if names is None else zip(names, tree, strict=True))
    if isinstance(tree, Mapping):
        return dict(tree)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        return {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    return dict(vars(tree)) if any_object and is_object(tree) else {}


def is_object(value: Any) -> bool:
    """Whether it is an instance that may hold tensors, as a cache or a batch of graphs does."""
    containers = torch.Tensor | Mapping | list | tuple
    is_code = isinstance(value, torch.nn.Module | type | ModuleType) or inspect.isroutine(value)
    is_container = isinstance(value, containers) or dataclasses.is_dataclass(value)
    return hasattr(value, "__dict__") and not (is_code or is_container)


def leaves(
    tree: Any,
    path: Path = (),
    any_object: bool = False,
    kind: type = torch.Tensor,
    above: Path = (),
) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, kind):
        yield path, tree
    elif type(tree) not in _ATOMS and len(path) < 12 and id(tree) not in above:  # against cycles
        for key, branch in _branches(tree, any_object).items():
            yield from leaves(branch, (*path, key), any_object, kind, (*above, id(tree)))


def tensors(tree: Any) -> list[torch.Tensor]:
    return [tensor for _, tensor in leaves(tree)]


def result_leaves(result: Any) -> list[tuple[Path, torch.Tensor]]:
    """Other objects, such as a cache, are left out, unless they hold the only tensors."""
    return list(leaves(result)) or list(leaves(result, any_object=True))


def at(tree: Any, path: Path) -> Any:
    for key in path:
        tree = _branches(tree, any_object=True)[key]
    return tree


def map_tensors(tree: Any, change: Callable[[torch.Tensor], Any], any_object: bool = False) -> Any:
    """A copy of `tree` in which each tensor is changed, in the order of `leaves`."""
    if isinstance(tree, torch.Tensor):
        return change(tree)
    if any_object and is_object(tree):
        new = {id(tensor): change(tensor) for _, tensor in leaves(tree, any_object=True)}
        new |= {id(layer): layer for _, layer in leaves(tree, (), True, torch.nn.Module)}
        with suppress(TypeError):  # it holds a lock or an open file, say
            return copy.deepcopy(tree, new)  # also an empty cache, which a call would fill
    branches = _branches(tree, any_object=False)
    changed = {key: map_tensors(part, change, any_object) for key, part in branches.items()}
    if not changed:
        return tree
    if isinstance(tree, list | tuple):
        kind: Any = type(tree)
        return kind(**changed) if hasattr(tree, "_fields") else kind(changed.values())
    twin = copy.copy(tree)
    for key, value in changed.items():
        if isinstance(tree, Mapping):
            twin[key] = value
        else:
            object.__setattr__(twin, key, value)
    return twin


def holding(tree: Any, others: Iterable[Any], any_object: bool = False) -> Any:
    """The same structure, with `others` in place of its tensors."""
    supply = iter(others)
    return map_tensors(tree, lambda _: next(supply), any_object)


def names_for(paths: list[Path], default: str) -> list[str]:
    """The last key of each path where that tells them apart, else the whole path."""

    def whole(path: Path) -> list[str]:
        words = [str(key) for key in path if not str(key).startswith("_") and key != "tensor"]
        return words if not all(word.isdigit() for word in words) else [default, *words]

    def short(path: Path) -> str:
        words = whole(path)
        return "_".join(words[max(i for i, word in enumerate(words) if not word.isdigit()) :])

    shorts = [short(path) for path in paths]
    pairs = zip(shorts, paths, strict=True)
    return [name if shorts.count(name) == 1 else "_".join(whole(path)) for name, path in pairs]
