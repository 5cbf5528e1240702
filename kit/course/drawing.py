"""What `pictures` and `diagrams` are both made of."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

T = TypeVar("T")


def panels(
    figure: Figure,
    titled: Iterable[tuple[str, T]],
    stacked: bool = False,
    axes: bool = True,
    **options: Any,
) -> Iterator[tuple[Axes, T]]:
    """A panel for each thing, under its title. They stand side by side unless `stacked`."""
    things = list(titled)
    grid = (len(things), 1) if stacked else (1, len(things))
    made = figure.subplots(*grid, squeeze=False, **options).flat
    for panel, (title, thing) in zip(made, things, strict=True):
        panel.set_title(title)
        panel.axison = axes
        yield panel, thing


def cell(
    panel: Axes, x: float, y: float, colour: str, text: object, ink: str = "black", width: float = 1
) -> None:
    panel.add_patch(Rectangle((x, y), width, 1, facecolor=colour, edgecolor="white", linewidth=2))
    panel.text(x + width / 2, y + 0.5, str(text), ha="center", va="center", color=ink)


def label_cells(axis: Any, labels: Iterable[object], **style: Any) -> None:
    """Name the rows or the columns of cells."""
    texts = list(map(str, labels))
    axis.set_ticks([place + 0.5 for place in range(len(texts))], texts, **style)
