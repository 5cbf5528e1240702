"""Small pieces that the widgets' panels share."""

from collections.abc import Iterable
from html import escape
from typing import Any

import ipywidgets as widgets

from kit.core.errors import KitError, first_line
from kit.core.source import source_of_error
from kit.render.blocks import Block, Code, Folded, Verdict, to_html
from kit.widgets.netron_bundle import static

NO_MATHS = ("tex2jax_ignore", "mathjax_ignore")  # or MathJax reads a name with $ as a formula


def styled(widget: Any, *classes: str) -> Any:
    for name in classes:
        widget.add_class(name)
    return widget


def row(*children: Any) -> Any:
    return styled(widgets.HBox(children), "kit-row")


def column(*children: Any) -> Any:
    return styled(widgets.VBox(children), "kit-column")


def label(text: str, kind: str) -> Any:
    """Plain text. A widget's own label or description would read it as HTML or as maths."""
    return styled(widgets.HTML(escape(text)), kind, *NO_MATHS)


def section(title: str, body: Any) -> Any:
    return column(label(title, "kit-heading"), body)


def style_sheet() -> Any:
    sheet = widgets.HTML(f"<style>{static('workbench.css')}</style>")
    set_visible(sheet, False)
    return sheet


def set_visible(widget: Any, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


class Message(widgets.HTML):
    """Blocks on the page, which take no room while there are none."""

    def __init__(self, *blocks: Block) -> None:
        super().__init__()
        self.show(*blocks)

    def show(self, *blocks: Block) -> None:
        self.value = to_html(blocks) if blocks else ""
        self.blocks = blocks
        set_visible(self, bool(blocks))

    def close(self) -> None:
        self.value = ""  # nbconvert saves the last state of a closed widget too
        super().close()


def error_text(error: BaseException) -> str:
    if isinstance(error, KitError):
        return str(error)
    if isinstance(error, KeyboardInterrupt):
        return "Interrupted."
    return f"{type(error).__name__}: {first_line(error)}"


def error_blocks(error: BaseException) -> list[Block]:
    headline, _, detail = error_text(error).partition("\n")
    if not isinstance(error, KitError | KeyboardInterrupt):
        detail = str(source_of_error(error) or "")
    blocks: list[Block] = [Verdict("error", headline)]
    if detail:
        blocks.append(Code(detail))
    if log := getattr(error, "log", ""):
        blocks.append(Folded("Full log", [Code(log)]))
    return blocks


def close_all(closing: Iterable[Any]) -> None:
    """Close widgets and all that they hold, so that a notebook's saved state doesn't grow."""
    for widget in closing:
        close_all(getattr(widget, "children", ()))
        for part in (widget, widget.layout, getattr(widget, "style", None)):
            if part is not None:
                part.close()


def replace_children(box: Any, children: Iterable[Any]) -> None:
    replaced, box.children = box.children, tuple(children)
    close_all(replaced)
