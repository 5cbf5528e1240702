"""Choosing a model: from the notebook's variables, the gallery, the zoos, or a path."""

import os
import re
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as widgets
import traitlets
from IPython import get_ipython
from torch import nn

from kit.core.files import unquote
from kit.models.loading.catalog import list_models
from kit.render.blocks import count
from kit.widgets.choice import ModelChoice, choice_of, notebook_models
from kit.widgets.common.parts import (
    Action,
    Column,
    checkbox,
    hidden,
    label,
    set_visible,
    static,
    watch,
)
from kit.widgets.panels.load_options import LoadOptions
from kit.widgets.panels.uploading import Upload

_MOST_LISTED = 200
_TYPED_SOURCE = re.compile(
    r"(?!gallery:|torchvision:)[\w.]+:.+"  # hf:NAME, or package.module:Name
    r"|.*[/\\].*|.+\.(py|pth?|pt2|onnx|cfg|ckpt|safetensors|bin|pkl|tar|torchscript)(:.+)?",
    re.IGNORECASE,
)


class Matches(anywidget.AnyWidget):
    """ipywidgets' Select reports a position, which is another model once a search has ended."""

    _esm = static("matches.js")
    rows = traitlets.List().tag(sync=True)  # each a name and its text
    chosen = traitlets.Unicode().tag(sync=True)


class Picker(Column):
    """Calls `on_choice` whenever `choice` changes."""

    def __init__(self, on_choice: Action) -> None:
        self.choice: ModelChoice | None = None
        self._on_choice = on_choice
        self._marking = ""  # a row that Python is marking, which is no click
        self._given: dict[str, nn.Module] = {}
        self._shell = get_ipython()
        self.search = widgets.Text(placeholder="Search, or type a path or hf:NAME")
        self.matches = Matches()
        self.pretrained = checkbox("Download pretrained weights", disabled=True)
        self.loading = hidden(LoadOptions(self._reload))
        self.upload = Upload(self._uploaded)
        self._tally = label("", "kit-hint")
        heading = label("Model", "kit-heading")
        finding = [self.search, self.matches, self._tally, self.upload]
        loading = [self.pretrained, self.loading]
        super().__init__([heading, *finding, *loading], "kit-card", "kit-picker")
        self._list()
        watch(self._list, self.search)
        self.matches.observe(self._picked, "chosen")
        watch(self._reload, self.pretrained)
        if self._shell:
            self._shell.events.register("post_run_cell", self._follow_variables)

    def choose(self, model: nn.Module | str | os.PathLike[str]) -> None:
        choice = choice_of(model, "The Workbench")
        if choice.module is not None and choice.name not in notebook_models():
            self._given = {choice.name: choice.module}
        self._choose(choice)
        self._list()

    def offer_again(self) -> None:
        """Unmark a choice that couldn't be loaded, so that a click on it tries again."""
        self.matches.chosen = ""

    def close(self) -> None:
        if self._shell:
            self._shell.events.unregister("post_run_cell", self._follow_variables)
            self._shell = None
        super().close()

    def _choose(self, choice: ModelChoice) -> None:
        if self.choice is None or self.choice.name != choice.name:
            self.loading.reset()
        set_visible(self.loading, choice.module is None and not choice.is_onnx)
        self.pretrained.disabled = not choice.in_zoo
        options = {"pretrained": True} if choice.in_zoo and self.pretrained.value else {}
        self.choice = ModelChoice(
            choice.name, choice.module, options | self.loading.options, self.loading.arguments.value
        )
        self._marking = choice.name
        self.matches.chosen = choice.name
        self._marking = ""
        self._on_choice()

    def _picked(self, change: Any) -> None:
        if change.new and change.new != self._marking:
            self._choose(ModelChoice(change.new, self._variables().get(change.new)))

    def _uploaded(self, files: list[Path]) -> None:
        """An ONNX file opens at once. Anything else may be code, so it waits for a click."""
        order = (".onnx", ".py", ".cfg")
        ranked = (file for kind in order for file in files if file.suffix.lower() == kind)
        first = next(ranked, files[0])
        self.search.value = str(first)
        if ModelChoice(str(first)).is_onnx:
            self.choose(first)

    def _reload(self) -> None:
        if self.choice:
            self._choose(self.choice)

    def _follow_variables(self, _result: Any) -> None:
        """A cell may have defined a model, or given the chosen one's name to another."""
        if self._shell is None:  # closed by an earlier listener to the same event
            return
        if self.choice and self.choice.module is not None:
            now = self._variables().get(self.choice.name)
            if now is not None and now is not self.choice.module:
                self._choose(ModelChoice(self.choice.name, now))
        self._list()

    def _variables(self) -> dict[str, nn.Module]:
        return notebook_models() | self._given

    def _search(self, query: str) -> list[list[str]]:
        found = []
        own = {
            name: f"{name} ({type(module).__name__}, in this notebook)"
            for name, module in self._variables().items()
        }
        files = sorted(path.name for path in Path().glob("*.[oO][nN][nN][xX]"))
        for name, text in (own | {name: f"{name} (file)" for name in files}).items():
            if all(word in text.lower() for word in query.lower().split()):
                found.append([name, text])
        entries = list_models(query)
        # Names that start with the query come before those that only hold it.
        entries.sort(key=lambda entry: f":{query.lower()}" not in entry.source)
        sources = [entry.source for entry in entries]
        if _TYPED_SOURCE.fullmatch(query) and query not in (*sources, *files):
            found.append([query, f"Load {query}"])
        return found + [[source, source] for source in sources]

    def _list(self) -> None:
        found = self._search(unquote(self.search.value))
        self.matches.rows = shown = found[:_MOST_LISTED]
        more = f" Search to see past the first {len(shown)}." if len(found) > len(shown) else ""
        self._tally.value = f"{count(len(found), 'model')}.{more}"
