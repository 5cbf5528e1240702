"""What a widget leaves in a notebook for pages that can't run it, such as GitHub's."""

import uuid
from typing import Any

from IPython.display import DisplayHandle, display

from kit.render.blocks import Block, to_html, to_text
from kit.widgets.common.parts import NO_MATHS, close_all, styled
from kit.widgets.common.reruns import tie_to_cell

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


class Still:
    """Shows a widget as two outputs: itself, and plain HTML that hides while it is on the page.

    One output with both would not do. nbconvert picks the widget whenever its state was saved,
    and then shows nothing without a CDN.
    """

    model_id: str
    add_class: Any
    layout: Any
    _still_id = ""

    def __init__(self, *children: Any, **state: Any) -> None:
        super().__init__(*children, **state)
        styled(self, *NO_MATHS)  # Notebook 6 typesets a whole output, even the rows of a list
        tie_to_cell(self)

    def close(self) -> None:
        """Close the widget and all its parts, and delete its temporary files."""
        if getattr(self, "comm", None) is not None:  # a widget that was refused is closed too
            close_all(getattr(self, "children", ()))
            self.layout.close()
        super().close()  # type: ignore[misc]

    def _outline(self) -> list[Block]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return to_text(self._outline())

    def _ipython_display_(self, **_options: Any) -> None:
        tie_to_cell(self)
        self._still_id = self._still_id or uuid.uuid4().hex
        self.add_class(f"kit-live-{self._still_id}")
        view = {"version_major": 2, "version_minor": 0, "model_id": self.model_id}
        # Colab marks an output for its custom widget manager only if it goes through display().
        display({WIDGET_VIEW: view, "text/plain": ""}, raw=True)
        DisplayHandle(self._still_id).display(self._still(), raw=True)

    def _refresh_still(self) -> None:
        if self._still_id:
            DisplayHandle(self._still_id).update(self._still(), raw=True)

    def _still(self) -> dict[str, str]:
        blocks, still = self._outline(), f"kit-still-{self._still_id}"
        hidden = f".{still}, .jp-OutputArea-child:has(.{still}), .output_area:has(.{still})"
        style = f":root:has(.kit-live-{self._still_id}) :is({hidden}) {{ display: none; }}"
        html = f'<style>{style}</style><div class="{still}">{to_html(blocks)}</div>'
        return {"text/html": html, "text/plain": to_text(blocks)}
