"""The pieces that a result is made of. Each writes itself as text and as escaped HTML."""

import base64
import io
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from importlib.resources import files
from typing import Protocol

from kit.render.figures import Figure

STYLE = f"<style>{files('kit.render').joinpath('results.css').read_text('utf-8')}</style>"


class Block(Protocol):
    def text(self) -> str: ...
    def html(self) -> str: ...


@dataclass
class Verdict:
    status: str
    headline: str
    label: str = ""  # shown in place of the status

    def text(self) -> str:
        return f"{(self.label or self.status).upper()}  {self.headline}"

    def html(self) -> str:
        status, label = escape(self.status), escape(self.label or self.status)
        inside = f'<b class="kit-badge">{label}</b> <span>{escape(self.headline)}</span>'
        return f'<div class="kit-verdict kit-{status}">{inside}</div>'


@dataclass
class Note:
    words: str

    def text(self) -> str:
        return self.words

    def html(self) -> str:
        return f'<div class="kit-note">{escape(self.words)}</div>'


@dataclass
class Code:
    code: str

    def text(self) -> str:
        return textwrap.indent(self.code, "    ")

    def html(self) -> str:
        return f'<pre class="kit-code">{escape(self.code)}</pre>'


@dataclass
class Fields:
    """Labelled lines. Those with no value are left out."""

    pairs: Sequence[tuple[str, object]]

    def text(self) -> str:
        shown = [(label, str(value)) for label, value in self.pairs if value]
        width = max((len(label) for label, _ in shown), default=0) + 2
        return "\n".join(
            label.ljust(width) + value.replace("\n", "\n" + " " * width) for label, value in shown
        )

    def html(self) -> str:
        # GitHub drops the style sheet, so the markup alone has to keep the lines apart.
        lines = ((escape(k), escape(str(v)).replace("\n", "<br>")) for k, v in self.pairs if v)
        cells = (f"<div><b>{label}</b> <span>{value}</span></div>" for label, value in lines)
        return f'<div class="kit-fields">{"".join(cells)}</div>'


@dataclass
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[object]]

    def text(self) -> str:
        lines = [[str(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)

    def html(self) -> str:
        def row(cells: Sequence[object], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{escape(str(cell))}</{tag}>' for cell in cells)}</tr>"

        body = "".join(row(cells, "td") for cells in self.rows)
        inside = f"<thead>{row(self.header, 'th')}</thead><tbody>{body}</tbody>"
        return f'<div class="kit-table"><table>{inside}</table></div>'


@dataclass
class Folded:
    """Detail that a page hides behind a click, and that plain text leaves out."""

    title: str
    blocks: Sequence[Block]

    def text(self) -> str:
        return ""

    def html(self) -> str:
        inside = "".join(block.html() for block in self.blocks)
        return f"<details><summary>{escape(self.title)}</summary>{inside}</details>"


@dataclass
class Plot:
    """A figure, drawn only when a page needs it."""

    description: str
    draw: Callable[[], Figure]

    def text(self) -> str:
        return ""

    def html(self) -> str:
        png = io.BytesIO()
        with warnings.catch_warnings():
            # A name may have letters that the font lacks. The page has it as text beside the plot.
            warnings.filterwarnings("ignore", "(?s)Glyph |.* not support .* natively", UserWarning)
            self.draw().savefig(png, format="png", dpi=130, transparent=True)
        data = base64.b64encode(png.getvalue()).decode()
        label = escape(self.description)
        return f'<img class="kit-plot" alt="{label}" src="data:image/png;base64,{data}">'


class Showable:
    """Shows its blocks as HTML in a notebook, and as plain text elsewhere."""

    def blocks(self) -> list[Block]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return to_text(self.blocks())

    def _repr_html_(self) -> str:
        return to_html(self.blocks())


def to_text(blocks: Sequence[Block]) -> str:
    return "\n\n".join(text for block in blocks if (text := block.text()))


def to_html(blocks: Sequence[Block]) -> str:
    inside = "".join(block.html() for block in blocks)
    # The two "ignore" classes keep MathJax from reading a name with $ in it as a formula.
    return f'{STYLE}<div class="kit tex2jax_ignore mathjax_ignore">{inside}</div>'


def megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Sequence[object], last: str = "and") -> str:
    words = [str(item) for item in items]
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)


def some(items: Sequence[object], most: int, where: str = "") -> list[str]:
    """The first few, and then how many more there are, and `where` to find them."""
    more = f"{len(items) - most:,} more{where and f' in .{where}'}"
    return [*map(str, items[:most]), more] if len(items) > most else [*map(str, items)]
