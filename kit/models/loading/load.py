"""`load_model`."""

import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import nn

from kit.core import progress
from kit.core.errors import KitError, did_you_mean, first_line
from kit.core.files import PathLike, as_path, existing_file, unquote
from kit.models import untrained
from kit.models.calling.borrowing import seeded
from kit.models.darknet import load_darknet
from kit.models.loading.catalog import list_models
from kit.models.loading.checkpoints import load_weights, model_in
from kit.models.loading.code import from_code, names_code
from kit.models.loading.saved import read_saved
from kit.models.loading.zoos import ZOOS, Zoo
from kit.render.calls import recorded

_LONGEST_NAME = 255


@recorded
def load_model(
    source: Any,
    *,
    weights: PathLike | None = None,
    trust: bool = False,
    pretrained: bool = False,
    prefix: str | None = None,
    repository: PathLike | None = None,
    **arguments: Any,
) -> nn.Module:
    """A model in eval mode, from a zoo's name, `file.py:Name`, a Darknet cfg or a saved model.

    `weights` is a checkpoint, and `prefix` picks one of several sets of weights in it. A pickle is
    opened only with `trust`; `repository` is the folder with the classes that it names. Other
    keyword arguments go to the constructor. With no weights, they are random and repeatable.
    """
    if not isinstance(source, str | Path):
        raise KitError(f"load_model takes a name or a path, not a {type(source).__name__}.")
    text = unquote(str(source))
    scheme, _, name = (part.strip() for part in text.partition(":"))
    zoo = next((zoo for zoo in ZOOS if zoo.prefix == scheme.lower() and name), None)
    if zoo and weights in ("DEFAULT", "pretrained"):  # as torchvision spells it
        weights, pretrained = None, True
    if pretrained and not zoo:
        raise KitError("pretrained=True is for zoo names. For your own model, pass weights=FILE.")
    folder = as_path(repository) if repository else None
    weights_file = None if weights is None else existing_file(weights)
    with progress.shown(), seeded():
        progress.step(f"{'Fetching' if pretrained else 'Loading'} {name if zoo else text}")
        is_saved = False
        if zoo:
            model = _from_zoo(zoo, name, pretrained, arguments)
        elif text.lower().endswith(".cfg"):
            model, weights_file = load_darknet(text, weights_file), None
        elif names_code(text):
            model = from_code(text, arguments)
        else:
            path, is_saved = _saved_file(text), True
            model = model_in(read_saved(path, trust, folder), path.name)
        if weights_file:
            load_weights(model, read_saved(weights_file, trust, folder), weights_file.name, prefix)
        with suppress(NotImplementedError):  # an exported program has no modes
            model.eval()
        if not (pretrained or weights or is_saved):
            _mark_untrained(model, zoo, text)
    return model


def _from_zoo(zoo: Zoo, name: str, pretrained: bool, arguments: dict[str, Any]) -> nn.Module:
    try:
        return zoo.build(name, pretrained, **arguments)
    except KitError:
        raise
    except Exception as error:
        raise KitError(f"Can't load {zoo.prefix}:{name}: {first_line(error)}") from error


def _saved_file(text: str) -> Path:
    path = as_path(text)
    if path.suffix or os.path.lexists(path) or len(path.parts) > 1 or len(text) > _LONGEST_NAME:
        return existing_file(path)
    sources = [entry.source for entry in list_models()]
    same = [known for known in sources if known.partition(":")[2] == text.lower()]
    raise KitError(
        f"{text!r} is no file and names no model. Start with gallery:, torchvision:, timm: or hf:."
        + (f" Did you mean {' or '.join(same)}?" if same else did_you_mean(text, sources))
    )


def _mark_untrained(model: nn.Module, zoo: Zoo | None, source: str) -> None:
    if zoo is None and next(model.parameters(), None) is not None:
        warnings.warn(
            f"No weights= was given, so {source} has the weights that its constructor made, "
            "which are usually random.",
            stacklevel=3,
        )
    elif zoo and zoo.prefix != "gallery":
        untrained.wake(model)
    untrained.remember(model)
