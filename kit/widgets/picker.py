"""Choosing a model: from the notebook's variables, the gallery, the zoos, or a path."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as widgets
import traitlets
from IPython import get_ipython
from torch import nn

from kit.core.files import unquote
from kit.graph.walk import unused_name
from kit.models.loading.catalog import list_models
from kit.render.blocks import count
from kit.widgets.load_options import LoadOptions
from kit.widgets.netron_bundle import static
from kit.widgets.parts import label, set_visible, styled
from kit.widgets.recipe import Choice
from kit.widgets.uploading import Upload

_MOST_LISTED = 200
_TYPED_SOURCE = re.compile(
    r"(?!gallery:|torchvision:)[\w.]+:.+"  # hf:NAME, or package.module:Name
    r"|.*[/\\].*|.+\.(py|pth?|pt2|onnx|cfg|ckpt|safetensors|bin|pkl|tar|torchscript)(:.+)?",
    re.IGNORECASE,
)


def notebook_models() -> dict[str, nn.Module]:
    variables = dict(getattr(get_ipython(), "user_ns", {}))
    return {
        name: value
        for name, value in variables.items()
        if isinstance(value, nn.Module) and not name.startswith("_")
    }


def choice_of(model: nn.Module | str | os.PathLike[str]) -> Choice:
    """A module goes by the name of its variable, if it has one."""
    if not isinstance(model, nn.Module):
        return Choice(unquote(os.fspath(model)))
    variables = notebook_models()
    names = (name for name, value in variables.items() if value is model)
    return Choice(next(names, unused_name("model", set(variables))), model)


class Matches(anywidget.AnyWidget):
    """ipywidgets' Select reports a position, which is another model once a search has ended."""

    _esm = static("matches.js")
    rows = traitlets.List().tag(sync=True)  # each a name and its text
    chosen = traitlets.Unicode().tag(sync=True)


class Picker(widgets.VBox):
    """Calls `on_choice` whenever `choice` changes."""

    def __init__(self, on_choice: Callable[[], None]) -> None:
        self.choice: Choice | None = None
        self._on_choice = on_choice
        self._marking = ""  # a row that Python is marking, which is no click
        self._given: dict[str, nn.Module] = {}
        self._shell = get_ipython()
        self.search = widgets.Text(placeholder="Search, or type a path or hf:NAME")
        self.matches = Matches()
        self.pretrained = widgets.Checkbox(
            description="Download pretrained weights", indent=False, disabled=True
        )
        self.loading = LoadOptions(self._reload)
        self.upload = Upload(self._uploaded)
        self._tally = label("", "kit-hint")
        heading = label("Model", "kit-heading")
        finding = [self.search, self.matches, self._tally, self.upload]
        super().__init__([heading, *finding, self.pretrained, self.loading])
        set_visible(self.loading, False)
        styled(self, "kit-column", "kit-card", "kit-picker")
        self._list()
        self.search.observe(lambda _: self._list(), "value")
        self.matches.observe(self._picked, "chosen")
        self.pretrained.observe(lambda _: self._reload(), "value")
        if self._shell:
            self._shell.events.register("post_run_cell", self._follow_variables)

    def choose(self, model: nn.Module | str | os.PathLike[str]) -> None:
        choice = choice_of(model)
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

    def _choose(self, choice: Choice) -> None:
        if self.choice is None or self.choice.name != choice.name:
            self.loading.reset()
        set_visible(self.loading, choice.module is None and not choice.is_onnx)
        self.pretrained.disabled = not choice.in_zoo
        options = {"pretrained": True} if choice.in_zoo and self.pretrained.value else {}
        self.choice = Choice(
            choice.name, choice.module, options | self.loading.options, self.loading.arguments.value
        )
        self._marking = choice.name
        self.matches.chosen = choice.name
        self._marking = ""
        self._on_choice()

    def _picked(self, change: Any) -> None:
        if change.new and change.new != self._marking:
            self._choose(Choice(change.new, self._variables().get(change.new)))

    def _uploaded(self, files: list[Path]) -> None:
        """An ONNX file opens at once. Anything else may be code, so it waits for a click."""
        order = (".onnx", ".py", ".cfg")
        ranked = (file for kind in order for file in files if file.suffix.lower() == kind)
        first = next(ranked, files[0])
        self.search.value = str(first)
        if Choice(str(first)).is_onnx:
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
                self._choose(Choice(self.choice.name, now))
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
