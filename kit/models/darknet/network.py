"""The network that a .cfg describes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kit.core.errors import did_you_mean
from kit.core.specs import shape_text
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
        net.require_floats(math.prod(shapes[0]), f"an image of {shape_text(shapes[0])}", "width")
        fields = set()
        for section in rest:
            if section.kind not in LAYERS:
                raise section.error(
                    f"this section isn't supported.{did_you_mean(section.kind, LAYERS)} Those of "
                    "YOLOv3, v3-tiny, v3-SPP and v4-tiny are."
                )
            layers.append(layer := LAYERS[section.kind](section, shapes))
            shapes.append(layer.shape)
            made = f"its {shape_text(layer.shape)} output, from a {shape_text(shapes[0])} image,"
            section.require_floats(math.prod(layer.shape), made)
            if isinstance(layer, Yolo):
                fields.add(layer.fields)
            if len(fields) > 1:
                raise section.error("classes differs from the [yolo] section before.", "classes")
        self.layers = nn.ModuleList(layers)
        self._sources = [layer.sources for layer in layers]
        self._routed = {source for sources in self._sources for source in sources}

    def forward(self, images: Tensor) -> Tensor:
        seen, boxes = [images], []
        for layer, sources in zip(self.layers, self._sources, strict=True):
            result = layer(*(seen[source] for source in sources))
            if isinstance(layer, Yolo):
                boxes.append(result)
                result = seen[-1]
            if len(seen) - 1 not in self._routed:
                seen[-1] = images  # nothing reads that output again, so its memory is let go
            seen.append(result)
        return torch.cat(boxes, 1) if boxes else seen[-1]
