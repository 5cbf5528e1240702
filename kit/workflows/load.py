"""`load_model`."""

from typing import Any

from torch import nn

from kit.core import progress
from kit.core.errors import KitError, did_you_mean, first_line
from kit.core.files import unquote
from kit.models.borrowing import seeded
from kit.models.catalog import list_models
from kit.models.untrained import wake
from kit.models.zoos import ZOOS


def load_model(source: Any, *, pretrained: bool = False, **arguments: Any) -> nn.Module:
    """A model in eval mode, from `gallery:NAME`, `torchvision:NAME`, `timm:NAME` or `hf:NAME`.

    Without `pretrained`, the weights are random, and the same on every call. Other keyword
    arguments go to the model's constructor.
    """
    if isinstance(source, nn.Module):
        return source
    prefix, _, name = (part.strip() for part in unquote(str(source)).partition(":"))
    zoo = next((zoo for zoo in ZOOS if zoo.prefix == prefix.lower()), None)
    if zoo is None or not name:
        sources = [entry.source for entry in list_models()]
        same = [known for known in sources if known.partition(":")[2] == (name or prefix).lower()]
        raise KitError(
            f"{source!r} names no model. Start with gallery:, torchvision:, timm: or hf:."
            + (
                f" Did you mean {' or '.join(same)}?"
                if same
                else did_you_mean(str(source), sources)
            )
        )
    with progress.shown(), seeded():
        progress.step(f"{'Fetching' if pretrained else 'Building'} {name}")
        try:
            model = zoo.build(name, pretrained, **arguments).eval()
        except KitError:
            raise
        except Exception as error:
            raise KitError(f"Can't load {source}: {first_line(error)}") from error
        if not pretrained and zoo.prefix != "gallery":
            wake(model)
    return model
