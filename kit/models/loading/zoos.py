"""Models by name. Only `pretrained=True`, and an `hf:` name's configuration, use the network."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

from torch import nn

from kit.core.errors import KitError, did_you_mean, require
from kit.models.gallery import GALLERY
from kit.models.loading.hugging_face import from_transformers

_WITHOUT_EPSILON = [
    f"{kind}_resnet50_fpn" for kind in ("fasterrcnn", "maskrcnn", "keypointrcnn", "retinanet")
]


@dataclass(frozen=True)
class Request:
    name: str
    pretrained: bool
    arguments: dict[str, Any]  # for the constructor
    stored: list[str]  # the names in the user's own checkpoint, if there is one
    notes: list[str]  # a zoo adds what the user should know of the weights


@dataclass(frozen=True)
class Zoo:
    prefix: str
    title: str
    names: Callable[[], dict[str, str]]  # with a few words about each
    build: Callable[[Request], nn.Module]


def _known(name: str, zoo: str, names: Any) -> str:
    if name.lower() not in names:
        raise KitError(f"{zoo} has no model {name!r}.{did_you_mean(name.lower(), names)}")
    return name.lower()


def _gallery(request: Request) -> nn.Module:
    if request.pretrained:
        raise KitError("The gallery's models are untrained. Leave out pretrained=True.")
    return GALLERY[_known(request.name, "The gallery", GALLERY)][0](**request.arguments)


def _torchvision_names() -> dict[str, str]:
    from torchvision import models

    def task(name: str) -> str:
        package = models.get_model_builder(name).__module__.split(".")[2:-1]
        return package[0].replace("_", " ") if package else "classification"

    return {name: task(name) for name in models.list_models() if task(name) != "quantization"}


def _torchvision(request: Request) -> nn.Module:
    """Its builders change a network when they load their own weights. So must this, for a file."""
    from torchvision import models

    name = _known(request.name, "torchvision", models.list_models())
    task, stored = _torchvision_names().get(name), request.stored
    arguments: dict[str, Any] = {"weights": "DEFAULT" if request.pretrained else None}
    if not request.pretrained and task in ("detection", "segmentation"):
        arguments["weights_backbone"] = None  # the default downloads one
    side_head = any("aux" in key.lower() for key in stored)
    if side_head and task == "segmentation":
        arguments["aux_loss"] = True
    if stored and not request.pretrained and name in ("googlenet", "inception_v3"):
        arguments |= {"transform_input": True, "aux_logits": side_head, "init_weights": False}
        if "transform_input" not in request.arguments:
            request.notes.append(
                "The network rescales its input, as torchvision's trained one does. If these "
                "weights were trained from scratch without that, pass transform_input=False."
            )
    model = models.get_model(name, **arguments | request.arguments)
    frozen = stored and not any("num_batches_tracked" in key for key in stored)
    if frozen and name in _WITHOUT_EPSILON:
        for norm in (layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)):
            norm.eps = 1e-30  # they were trained with none, and BatchNorm2d needs some
    return model


def _timm_names() -> dict[str, str]:
    names = require("timm", "timm:").list_models() if find_spec("timm") else []
    return dict.fromkeys(names, "classification")


def _timm(request: Request) -> nn.Module:
    timm = require("timm", f"timm:{request.name}")
    name = request.name.removeprefix("timm/")
    _known(name.partition(".")[0], "timm", timm.list_models())
    return timm.create_model(name.lower(), pretrained=request.pretrained, **request.arguments)


def _hugging_face(request: Request) -> nn.Module:
    if request.name.startswith("timm/"):
        return _timm(request)
    return from_transformers(request.name, request.pretrained, request.arguments, request.notes)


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
