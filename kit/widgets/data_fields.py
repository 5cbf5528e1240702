"""Naming your own data in a widget: by its path, or by a variable of the notebook."""

import os
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
from IPython import get_ipython

from kit.core.errors import KitError
from kit.core.files import as_path, unquote
from kit.widgets.parts import label, row, styled
from kit.widgets.recipe import Named


class DataFields(widgets.VBox):
    def __init__(self, caption: str, on_change: Callable[[], None]) -> None:
        self.data = widgets.Text(placeholder="A folder, a file, or a variable's name")
        self.preprocess = widgets.Text(placeholder="Optional: the name of a function")
        fields = {caption: self.data, "Preprocess": self.preprocess}
        super().__init__(
            [row(label(text, "kit-caption"), styled(f, "kit-path")) for text, f in fields.items()]
        )
        styled(self, "kit-column", "kit-close")
        for field in fields.values():
            field.observe(lambda _: on_change(), "value")

    def options(self, keyword: str) -> dict[str, Any]:
        """The data as the argument `keyword`, with any `preprocess`."""
        variables = getattr(get_ipython(), "user_ns", {})
        options: dict[str, Any] = {}
        if text := self.data.value.strip():
            options[keyword] = _data(text, variables)
        if name := self.preprocess.value.strip():
            if not callable(variables.get(name)):
                raise KitError(f"This notebook has no function named {name}.")
            options["preprocess"] = Named(name, variables[name])
        return options


def _data(text: str, variables: dict[str, Any]) -> Named | str:
    on_disk = os.path.lexists(as_path(text))
    if text in variables and on_disk:
        raise KitError(
            f"{text} is both a variable and a path. "
            f"Type ./{text} for the path, or give the variable another name."
        )
    if text in variables:
        return Named(text, variables[text])
    if text.isidentifier() and not on_disk:
        raise KitError(f"There is no variable, folder or file named {text}.")
    return unquote(text)
