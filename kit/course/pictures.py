"""The lessons' drawings. Each is a plain picture, so it also shows without a live front end."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure

from kit.course.drawing import cell, label_cells, panels
from kit.graph.onnx_file import OnnxFile
from kit.runtimes.onnx_runtime import OrtRunner
from kit.runtimes.runner import RunError

_BLUE, _ORANGE, _GREY = "#9ecae9", "#f5b971", "#e6e6e6"


@contextmanager
def _shown(width: float, height: float) -> Iterator[Figure]:
    yield plt.figure(figsize=(width, height), layout="constrained")
    plt.show()


def accepted_shapes(
    files: Mapping[str, Any], batches: Sequence[int], sides: Sequence[int], channels: int = 3
) -> None:
    """Run each file on square pictures of every batch and side, and show which it takes."""
    with _shown(8, 2.2) as figure:
        for panel, path in panels(figure, files.items()):
            runner = OrtRunner(OnnxFile.open(path))
            for x, y in np.ndindex(len(batches), len(sides)):
                try:
                    runner.run([np.zeros((batches[x], channels, sides[y], sides[y]), np.float32)])
                    cell(panel, x, y, _BLUE, "runs")
                except RunError:
                    cell(panel, x, y, _GREY, "refused")
            label_cells(panel.xaxis, batches)
            label_cells(panel.yaxis, (f"{side}x{side}" for side in sides))
            panel.set(xlabel="batch", xlim=(0, len(batches)), ylim=(0, len(sides)))


def owners(results: Mapping[str, np.ndarray]) -> None:
    """Batches of boxes, in which each box holds the number of the picture that it came from."""
    widths = [result.shape[1] for result in results.values()]
    rows = max(len(result) for result in results.values())
    with _shown(9, 2) as figure:
        for panel, result in panels(figure, results.items(), width_ratios=widths):
            for (y, x), owner in np.ndenumerate(result[..., 0].astype(int)):
                cell(panel, x, y, (_BLUE, _ORANGE, "#b8dfae", "#d9c2e6")[owner % 4], owner)
            label_cells(panel.yaxis, range(len(result)))
            panel.set(xlabel="boxes", xticks=[], frame_on=False)
            panel.set(xlim=(0, result.shape[1]), ylim=(rows, 0))
        figure.axes[0].set_ylabel("batch")


def heights(by_node: Mapping[str, int]) -> None:
    """One bar for each node, in the order that they run."""
    with _shown(8, 0.8 + 0.23 * len(by_node)) as figure:
        panel = figure.subplots()
        panel.bar_label(panel.barh(list(by_node), list(by_node.values()), color=_BLUE), padding=3)
        panel.set(xlabel="height of the result")
        panel.invert_yaxis()


def windows(size: int, kernel: int, stride: int, pads: Sequence[tuple[int, int]]) -> None:
    """Every place of a window along one row, for each (before, after) padding."""
    titled = [("", pad) for pad in pads]
    with _shown(8, 2.6) as figure:
        for panel, (before, after) in panels(figure, titled, axes=False, sharex=True, sharey=True):
            for x in range(-before, size + after):
                inside = 0 <= x < size
                cell(panel, x, 0, _GREY if inside else _ORANGE, x + 1 if inside else "pad")
            starts = range(-before, size + after - kernel + 1, stride)
            for number, x in enumerate(starts, 1):
                cell(panel, x, number + 0.2, _BLUE, f"output {number}", width=kernel)
            panel.set_title(f"padding {before} + {after}: {size} in, {len(starts)} out")
            panel.autoscale()
        figure.axes[0].invert_yaxis()


def maps(by_title: Mapping[str, Any]) -> None:
    """Feature maps, side by side."""
    with _shown(7, 2.5) as figure:
        for panel, values in panels(figure, by_title.items()):
            panel.imshow(values, cmap="cividis")
            panel.set(xticks=range(values.shape[1]), yticks=range(values.shape[0]))


def branch_sizes(sides: Sequence[int], branches: Callable[[int], tuple[int, int]]) -> None:
    """The sizes that two branches reach for each side of the picture, and where they agree."""
    with _shown(9, 1.7) as figure:
        panel = figure.subplots()
        for x, sizes in enumerate(map(branches, sides)):
            for y, size in enumerate(sizes):
                cell(panel, x, y, _BLUE if sizes[0] == sizes[1] else _ORANGE, size)
        label_cells(panel.xaxis, sides)
        label_cells(panel.yaxis, ["fine branch", "coarse, doubled"])
        panel.set(xlabel="side of the picture", xlim=(0, len(sides)), ylim=(2, 0), frame_on=False)


def steps(code: Sequence[str], by_title: Mapping[str, Sequence[str]]) -> None:
    """What an argument is at each piece of code. A value that names an error stands out."""
    with _shown(8, 0.4 + 0.5 * len(code)) as figure:
        for panel, values in panels(figure, by_title.items(), sharey=True):
            for y, value in enumerate(values):
                cell(panel, 0, y, _ORANGE if "Error" in value else _BLUE, value)
            label_cells(panel.yaxis, code, family="monospace")
            panel.set(xticks=[], ylim=(len(code), 0), frame_on=False)
            panel.tick_params(length=0)
