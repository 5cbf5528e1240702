"""Naming your own data in a widget: by its path, or by a variable of the notebook."""

import os
from typing import Any

from kit.core.errors import KitError
from kit.core.files import as_path, unquote
from kit.render.calls import Named
from kit.widgets.choice import notebook_variables
from kit.widgets.common.parts import Action, Column, captioned, text_field, watch


class DataFields(Column):
    def __init__(self, caption: str, on_change: Action) -> None:
        self.data = text_field("A folder, a file, or a variable's name")
        self.preprocess = text_field("Optional: the name of a function")
        lines = captioned(caption, self.data), captioned("Preprocess", self.preprocess)
        super().__init__(lines, "kit-close")
        watch(on_change, self.data, self.preprocess)

    def options(self, keyword: str) -> dict[str, Any]:
        """The data as the argument `keyword`, with any `preprocess`."""
        variables = notebook_variables()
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
