"""Plots of the error by depth, and of one layer."""

from collections.abc import Sequence

import numpy as np

from kit.parity.layers.rows import LayerComparison
from kit.render.figures import BLUE, INK, ORANGE, RED, Figure, new_figure, plain_log_axis

_MARKS = {
    "matches": (BLUE, "o", "rounding"),
    "local": (INK, "s", "differs, and leaves no trace"),
    "inherits": (ORANGE, "^", "inherits the error"),
    "diverges": (RED, "X", "first to diverge"),
}


def by_depth(rows: Sequence[LayerComparison], limit: float) -> Figure:
    errors = np.array([row.relative_error for row in rows])
    floor = min(limit / 1e4, 1e-8)
    errors = np.clip(np.nan_to_num(errors, posinf=1e3), floor, 1e3)
    with new_figure(9.5, 3.2) as figure:
        axes = figure.subplots()
        axes.plot(errors, color=INK, linewidth=0.6, zorder=0)
        for verdict, (colour, marker, label) in _MARKS.items():
            if places := [index for index, row in enumerate(rows) if row.verdict == verdict]:
                first = verdict == "diverges"
                label += f": {rows[places[0]].label[-48:]}" if first else ""
                size = 90 if first else 16
                axes.scatter(places, errors[places], size, colour, marker=marker, label=label)
        axes.axhline(limit, color=RED, linestyle="--", label="tolerance")
        axes.set(yscale="log", title="Error by depth", ylabel="relative error")
        axes.set_xlabel("layer, in the order of running")
        axes.set_ylim(floor / 2, max(errors.max(initial=0), limit) * 10)
        axes.locator_params("x", integer=True)
        plain_log_axis(axes.yaxis)
        figure.legend(loc="outside lower center", ncols=5, fontsize=8)
    return figure


def one_layer(row: LayerComparison, reference: str, candidate: str) -> Figure:
    ours, theirs = row.pictures
    finite = np.concatenate([side[np.isfinite(side)] for side in (ours, theirs)])
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    sides = ((reference, ours), (candidate, theirs))
    panels = [(title, values, "cividis", low, high) for title, values in sides]
    if row.other_shape is None:
        with np.errstate(invalid="ignore"):
            difference = theirs - ours
        reach = np.abs(difference[np.isfinite(difference)]).max(initial=0) or 1
        panels.append(("Difference", difference, "PuOr_r", -reach, reach))
    with new_figure(9.5, 2.9) as figure:
        where = f", plane {row.view}" if row.view else ""
        measure = "relative error " * (row.other_shape is None)
        figure.suptitle(f"{row.label}{where}: {measure}{row.gap}", x=0.01, ha="left")
        for place, (title, picture, colours, bottom, top) in enumerate(panels, 1):
            axes = figure.add_subplot(1, len(panels), place)
            image = axes.imshow(
                picture, colours, aspect="auto", interpolation="nearest", vmin=bottom, vmax=top
            )
            figure.colorbar(image, ax=axes, format="%.2g")
            axes.set(title=title, xticks=[], yticks=[])
    return figure
