"""The last result, and whether it is stale."""

from collections.abc import Sequence
from typing import Any

import ipywidgets as widgets

from kit.render.blocks import Verdict
from kit.widgets.parts import (
    Message,
    column,
    error_blocks,
    replace_children,
    section,
    set_visible,
    styled,
)
from kit.widgets.result_views import VIEWS, Run


class ResultPanel(widgets.VBox):
    def __init__(self) -> None:
        self._notice = Message()
        self._sections = styled(column(), "kit-sections")
        super().__init__([self._notice, self._sections])
        styled(self, "kit-column", "kit-result")
        set_visible(self, False)

    def show(self, run: Run) -> None:
        sections = [styled(Message(*run.export.summary()), "kit-outcome")]
        for title, build in VIEWS:
            try:
                body = build(run)
            except Exception as error:  # one view's failure must not cost the file
                body = Message(*error_blocks(error))
            if body is not None:
                sections.append(section(title, body))
        self.show_sections(sections)

    def show_sections(self, sections: Sequence[Any]) -> None:
        replace_children(self._sections, sections)
        set_visible(self, bool(sections))

    def mark_stale(self, stale: bool, verb: str) -> None:
        if stale:
            self._notice.show(
                Verdict("stale", f"This result is for earlier settings. {verb} again.")
            )
            self.add_class("kit-faded")
        else:
            self._notice.show()
            self.remove_class("kit-faded")
