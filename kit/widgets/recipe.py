"""What the Workbench is asked to do, as calls to make and as the Python that makes them."""

import ast
import inspect
import re
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from torch import nn

from kit.core.errors import KitError
from kit.diagnosis.check import check
from kit.diagnosis.report import Report
from kit.exporting.export import export
from kit.exporting.result import Export
from kit.models.loading.load import load_model
from kit.repairs.fix import fix
from kit.repairs.result import Fix

Dynamic = str | dict[str, dict[int, str]] | None


@dataclass(frozen=True, repr=False)
class Named:
    """A value that the Python shown refers to by `code`, such as a variable's name."""

    code: str
    value: Any = field(compare=False)

    def __repr__(self) -> str:
        return self.code


def value_of(argument: Any) -> Any:
    return argument.value if isinstance(argument, Named) else argument


def values_of(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value_of(argument) for name, argument in options.items()}


@dataclass(frozen=True)
class Choice:
    """A model to load from `name` with `options`, or the `module` of the variable `name`."""

    name: str
    module: nn.Module | None = None
    options: dict[str, Any] = field(default_factory=dict)
    arguments: str = ""  # for the constructor, as typed

    def load(self) -> nn.Module:
        return load_model(self.name, **self._keywords()) if self.module is None else self.module

    def code(self) -> tuple[list[str], str]:
        """The first lines of a script, and the name of the model in it."""
        lines = ["import kit", ""]
        if self.module is not None:
            about = f"# {self.name} is your {type(self.module).__name__!r} module."
            return [*lines, about], self.name
        load = call_text("model = kit.load_model", [repr(self.name)], self._keywords())
        return [*lines, load], "model"

    def _keywords(self) -> dict[str, Any]:
        return _constructor_arguments(self.arguments) | self.options

    @property
    def is_onnx(self) -> bool:
        return self.module is None and self.name.lower().endswith(".onnx")

    @property
    def in_zoo(self) -> bool:
        """Whether pretrained weights can be asked for."""
        return self.name.startswith(("torchvision:", "timm:", "hf:"))

    @property
    def file_name(self) -> str:
        last = PureWindowsPath(self.name).name.rpartition(":")[2]
        stem = re.sub(r"\.(py|pth?|pt2|cfg|ckpt)$", "", last)
        return (re.sub(r"[^\w.-]+", "_", stem).strip("._") or "model") + ".onnx"


@dataclass(frozen=True)
class Settings:
    """The arguments of `kit.export`."""

    inputs: dict[str, str] | str | None
    dynamic: Dynamic
    opset: int | None
    precision: dict[str, Any] = field(default_factory=dict)

    @property
    def options(self) -> dict[str, Any]:
        opset = {"opset": self.opset} if self.opset else {}
        return {"dynamic": self.dynamic} | opset | self.precision


@dataclass(frozen=True)
class Recipe:
    choice: Choice
    settings: Settings

    def run(self, model: nn.Module, folder: Path) -> Export:
        path = folder / self.choice.file_name
        return export(model, self.settings.inputs, path, **values_of(self.settings.options))

    def code(self) -> str:
        result = "exported" if self.choice.code()[1] == "result" else "result"
        return "\n".join([*self.script(f"{result} = "), result])

    def script(self, assignment: str = "") -> list[str]:
        choice, settings = self.choice, self.settings
        lines, model = choice.code()
        options = {"inputs": settings.inputs, "path": choice.file_name} | settings.options
        return [*lines, call_text(f"{assignment}kit.export", [model], options)]


@dataclass(frozen=True)
class FileRecipe:
    """The arguments of `kit.check`, and the further `options` of `kit.fix`."""

    file: str
    inputs: dict[str, str]
    options: dict[str, Any] = field(default_factory=dict)

    def check(self) -> Report:
        return check(self.file, **self._sizes)

    def fix(self, folder: Path) -> Fix:
        return fix(self.file, folder / self._fixed_name, **self._sizes, **values_of(self.options))

    def code(self, fixing: bool) -> str:
        return "\n".join([*self.script(fixing, "result = "), "result"])

    def script(self, fixing: bool, assignment: str = "") -> list[str]:
        options = self._sizes | ({"path": self._fixed_name} | self.options if fixing else {})
        head = f"{assignment}kit.{'fix' if fixing else 'check'}"
        return ["import kit", "", call_text(head, [repr(self.file)], options)]

    @property
    def _sizes(self) -> dict[str, Any]:
        return {"inputs": self.inputs} if self.inputs else {}

    @property
    def _fixed_name(self) -> str:
        return f"{Path(self.file).stem}.fixed.onnx"


def _constructor_arguments(text: str) -> dict[str, Any]:
    text = text.strip()
    advice = (
        f"Can't read the arguments {text}. Name each, with a plain value: classes=10, act='relu'"
    )
    try:
        call: Any = ast.parse(f"f{text}" if text[:1] == "(" else f"f({text})", mode="eval").body
        given = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError, AttributeError) as error:
        raise KitError(advice) from error
    if call.args or None in given:
        raise KitError(advice)
    if taken := sorted(given.keys() & inspect.signature(load_model).parameters.keys()):
        raise KitError(
            f"{taken[0]}= is an option of the loader, with a control of its own. "
            f"To give it to a constructor, put it in the source: net.py:Net({taken[0]}=...)."
        )
    return given


def call_text(head: str, arguments: list[str], options: dict[str, Any]) -> str:
    words = [*arguments, *(f"{key}={value!r}" for key, value in options.items())]
    line = f"{head}({', '.join(words)})"
    return line if len(line) <= 88 else f"{head}(\n" + "".join(f"    {w},\n" for w in words) + ")"
