"""The network that a .cfg describes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kit.core.errors import did_you_mean
from kit.models.darknet.cfg import Section
from kit.models.darknet.layers import LAYERS, Yolo


class Darknet(nn.Module):
    """Takes RGB from 0 to 1, and gives batch x boxes x (5 + classes) for all [yolo] layers.

    A box is its centre x and y, width and height as fractions of the image, its objectness, and a
    score for each class. A network with no [yolo] layer gives its last layer's output.
    `layers[n]` is Darknet's layer n.
    """

    def __init__(self, sections: Sequence[Section]) -> None:
        super().__init__()
        net, *rest = sections
        self.input_size = (net.integer("channels", 3), net.integer("height"), net.integer("width"))
        shapes, layers = [self.input_size], []
        for section in rest:
            if section.kind not in LAYERS:
                raise section.error(
                    f"this section isn't supported.{did_you_mean(section.kind, LAYERS)} Those of "
                    "YOLOv3, v3-tiny, v3-SPP and v4-tiny are."
                )
            layers.append(LAYERS[section.kind](section, shapes))
            shapes.append(layers[-1].shape)
            if len({layer.fields for layer in layers if isinstance(layer, Yolo)}) > 1:
                raise section.error("classes differs from the [yolo] section before.", "classes")
        self.layers = nn.ModuleList(layers)
        self._sources = [layer.sources for layer in layers]

    def forward(self, images: Tensor) -> Tensor:
        seen, boxes = [images], []
        for layer, sources in zip(self.layers, self._sources, strict=True):
            result = layer(*(seen[source] for source in sources))
            if isinstance(layer, Yolo):
                boxes.append(result)
                result = seen[-1]
            seen.append(result)
        return torch.cat(boxes, 1) if boxes else seen[-1]
