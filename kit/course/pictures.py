"""The lessons' drawings. Each is a plain picture, so it also shows without a live front end."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

_BLUE, _ORANGE, _GREY = "#9ecae9", "#f5b971", "#e6e6e6"


def _panels(count: int, width: float, height: float, **options: Any) -> list[Axes]:
    figure = plt.figure(figsize=(width, height), layout="constrained")
    return list(figure.subplots(1, count, squeeze=False, **options)[0])


def _box(panel: Axes, x: float, y: float, width: float, colour: str, text: str = "") -> None:
    panel.add_patch(Rectangle((x, y), width, 1, facecolor=colour, edgecolor="white", linewidth=2))
    panel.text(x + width / 2, y + 0.5, text, ha="center", va="center", color="black")


def accepted_shapes(
    files: Mapping[str, Any], batches: Sequence[int], sides: Sequence[int], channels: int = 3
) -> None:
    """Run each file on square pictures of every batch and side, and show which it takes."""
    from kit.graph.onnx_file import OnnxFile
    from kit.runtimes.onnx_runtime import OrtRunner
    from kit.runtimes.runner import RunError

    for panel, (title, path) in zip(_panels(len(files), 8, 2.2), files.items(), strict=True):
        runner = OrtRunner(OnnxFile.open(path))
        for x, batch in enumerate(batches):
            for y, side in enumerate(sides):
                try:
                    runner.run([np.zeros((batch, channels, side, side), np.float32)])
                    _box(panel, x, y, 1, _BLUE, "runs")
                except RunError:
                    _box(panel, x, y, 1, _GREY, "refused")
        panel.set_xticks(np.arange(len(batches)) + 0.5, map(str, batches))
        panel.set_yticks(np.arange(len(sides)) + 0.5, [f"{side}x{side}" for side in sides])
        panel.set(title=title, xlabel="batch", xlim=(0, len(batches)), ylim=(0, len(sides)))
    plt.show()


def owners(results: Mapping[str, np.ndarray]) -> None:
    """Batches of boxes, in which each box holds the number of the picture that it came from."""
    widths = [result.shape[1] for result in results.values()]
    rows = max(len(result) for result in results.values())
    panels = _panels(len(results), 9, 2, width_ratios=widths)
    for panel, (title, result) in zip(panels, results.items(), strict=True):
        for (y, x), owner in np.ndenumerate(result[..., 0].astype(int)):
            _box(panel, x, y, 1, (_BLUE, _ORANGE, "#b8dfae", "#d9c2e6")[owner % 4], str(owner))
        panel.set_yticks(np.arange(len(result)) + 0.5, map(str, range(len(result))))
        panel.set(title=title, xlabel="boxes", xticks=[], frame_on=False)
        panel.set(xlim=(0, result.shape[1]), ylim=(rows, 0))
    panels[0].set_ylabel("batch")
    plt.show()


def heights(by_node: Mapping[str, int]) -> None:
    """One bar for each node, in the order that they run."""
    (panel,) = _panels(1, 8, 0.8 + 0.23 * len(by_node))
    panel.bar_label(panel.barh(list(by_node), list(by_node.values()), color=_BLUE), padding=3)
    panel.set(xlabel="height of the result")
    panel.invert_yaxis()
    plt.show()


def windows(size: int, kernel: int, stride: int, pads: Sequence[tuple[int, int]]) -> None:
    """Every place of a window along one row, for each (before, after) padding."""
    panels = _panels(len(pads), 8, 2.6, sharex=True, sharey=True)
    for panel, (before, after) in zip(panels, pads, strict=True):
        for x in range(-before, size + after):
            inside = 0 <= x < size
            _box(panel, x, 0, 1, _GREY if inside else _ORANGE, str(x + 1) if inside else "pad")
        starts = range(-before, size + after - kernel + 1, stride)
        for number, x in enumerate(starts, 1):
            _box(panel, x, number + 0.2, kernel, _BLUE, f"output {number}")
        panel.set_title(f"padding {before} + {after}: {size} in, {len(starts)} out")
        panel.set_axis_off()
        panel.autoscale()
    panels[0].invert_yaxis()
    plt.show()


def maps(by_title: Mapping[str, Any]) -> None:
    """Feature maps, side by side."""
    panels = _panels(len(by_title), 7, 2.5)
    for panel, (title, values) in zip(panels, by_title.items(), strict=True):
        panel.imshow(values, cmap="cividis")
        panel.set(title=title, xticks=range(values.shape[1]), yticks=range(values.shape[0]))
    plt.show()


def branch_sizes(sides: Sequence[int], branches: Callable[[int], tuple[int, int]]) -> None:
    """The sizes that two branches reach for each side of the picture, and where they agree."""
    (panel,) = _panels(1, 9, 1.7)
    for x, side in enumerate(sides):
        sizes = branches(side)
        for y, size in enumerate(sizes):
            _box(panel, x, y, 1, _BLUE if sizes[0] == sizes[1] else _ORANGE, str(size))
    panel.set_xticks(np.arange(len(sides)) + 0.5, map(str, sides))
    panel.set_yticks([0.5, 1.5], ["fine branch", "coarse, doubled"])
    panel.set(xlabel="side of the picture", xlim=(0, len(sides)), ylim=(2, 0), frame_on=False)
    plt.show()


def steps(code: Sequence[str], by_title: Mapping[str, Sequence[str]]) -> None:
    """What an argument is at each piece of code. A value that names an error stands out."""
    panels = _panels(len(by_title), 8, 0.4 + 0.5 * len(code), sharey=True)
    for panel, (title, values) in zip(panels, by_title.items(), strict=True):
        for y, value in enumerate(values):
            _box(panel, 0, y, 1, _ORANGE if "Error" in value else _BLUE, value)
        panel.set_yticks(np.arange(len(code)) + 0.5, code, family="monospace")
        panel.set(title=title, xticks=[], ylim=(len(code), 0), frame_on=False)
        panel.tick_params(length=0)
    plt.show()
