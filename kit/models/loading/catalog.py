"""The models that can be loaded by name."""

import re
from dataclasses import dataclass

from kit.models.loading.zoos import ZOOS


@dataclass(frozen=True)
class ListedModel:
    source: str  # what load_model takes
    group: str
    about: str


def list_models(query: str = "") -> list[ListedModel]:
    """Models of the gallery and the installed zoos that match every word of `query`."""

    def letters(text: str) -> str:  # so that "ResNet-18" finds resnet18
        return re.sub(r"[-_]", "", text.lower())

    words = letters(query).split()
    named = ((zoo, name, about) for zoo in ZOOS for name, about in zoo.names().items())
    entries = [ListedModel(f"{zoo.prefix}:{name}", zoo.title, about) for zoo, name, about in named]
    return [e for e in entries if all(word in letters(f"{e.source} {e.about}") for word in words)]
