"""Models by name. Only `pretrained=True`, and an `hf:` name's configuration, use the network."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from torch import nn

from kit.core.errors import KitError, did_you_mean, require
from kit.models.gallery import GALLERY


@dataclass(frozen=True)
class Zoo:
    prefix: str
    title: str
    names: Callable[[], dict[str, str]]  # with a few words about each
    build: Callable[..., nn.Module]


def _known(name: str, zoo: str, names: Any) -> str:
    if name.lower() not in names:
        raise KitError(f"{zoo} has no model {name!r}.{did_you_mean(name.lower(), names)}")
    return name.lower()


def _gallery(name: str, pretrained: bool, **arguments: Any) -> nn.Module:
    if pretrained:
        raise KitError("The gallery's models are untrained. Leave out pretrained=True.")
    return GALLERY[_known(name, "The gallery", GALLERY)][0](**arguments)


def _torchvision_names() -> dict[str, str]:
    from torchvision import models

    def task(name: str) -> str:
        package = models.get_model_builder(name).__module__.split(".")[2:-1]
        return package[0].replace("_", " ") if package else "classification"

    return {name: task(name) for name in models.list_models() if task(name) != "quantization"}


def _torchvision(name: str, pretrained: bool, **arguments: Any) -> nn.Module:
    from torchvision import models

    name = _known(name, "torchvision", models.list_models())
    task = _torchvision_names().get(name)
    if not pretrained and task in ("detection", "segmentation"):
        arguments.setdefault("weights_backbone", None)  # the default downloads one
    return models.get_model(name, weights="DEFAULT" if pretrained else None, **arguments)


def _timm_names() -> dict[str, str]:
    names = require("timm", "timm:").list_models() if find_spec("timm") else []
    return dict.fromkeys(names, "classification")


def _timm(name: str, pretrained: bool, **arguments: Any) -> nn.Module:
    timm = require("timm", f"timm:{name}")
    name = name.removeprefix("timm/")
    _known(name.partition(".")[0], "timm", timm.list_models())
    return timm.create_model(name.lower(), pretrained=pretrained, **arguments)


def _hugging_face(name: str, pretrained: bool, **arguments: Any) -> nn.Module:
    if name.startswith("timm/"):
        return _timm(name, pretrained, **arguments)
    transformers = require("transformers", f"hf:{name}")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **arguments)
    # The class that the checkpoint was saved from has its head; AutoModel would drop it.
    saved_as = getattr(transformers, (config.architectures or [""])[0], None)
    if pretrained:
        return (saved_as or transformers.AutoModel).from_pretrained(name, config=config)
    return saved_as(config) if saved_as else transformers.AutoModel.from_config(config)


ZOOS = (
    Zoo(
        "gallery",
        "Gallery",
        lambda: {name: about for name, (_, about) in GALLERY.items()},
        _gallery,
    ),
    Zoo("torchvision", "torchvision", _torchvision_names, _torchvision),
    Zoo("timm", "timm", _timm_names, _timm),
    Zoo("hf", "Hugging Face", dict, _hugging_face),
)
