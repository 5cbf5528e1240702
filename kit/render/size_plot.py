"""Which sizes of an axis a model takes."""

from collections.abc import Mapping

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from kit.render.figures import BLUE, INK, RED, new_figure


def size_strip(works: Mapping[int, bool], current: int, label: str) -> Figure:
    good = [size for size, ok in works.items() if ok]
    bad = [size for size, ok in works.items() if not ok]
    with new_figure(9.5, 1.7) as figure:
        axes = figure.subplots()
        axes.scatter(good, [1] * len(good), color=BLUE, s=26)
        axes.scatter(bad, [0] * len(bad), color=RED, s=18, marker="x", linewidths=1)
        axes.axvline(current, color=INK, linestyle=":", label=f"now: {current}")
        axes.set(title="Which sizes work", xlabel=label, ylim=(-0.6, 1.6))
        axes.set_yticks([0, 1], ["fails", "works"])
        if 1 < len(good) <= 20 and bad:
            axes.set_xticks(good)
        else:
            axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        figure.legend(loc="outside upper right", fontsize=8)
    return figure
