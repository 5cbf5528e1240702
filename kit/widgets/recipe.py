"""What the Workbench is asked to do, as calls to make and as the Python that makes them."""

import re
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

from torch import nn

from kit.workflows.export import export
from kit.workflows.export_result import Export
from kit.workflows.load import load_model

Dynamic = str | dict[str, dict[int, str]] | None


@dataclass(frozen=True)
class Choice:
    """A model to load from `name` with `options`, or the `module` of the variable `name`."""

    name: str
    module: nn.Module | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def load(self) -> nn.Module:
        return load_model(self.name, **self.options) if self.module is None else self.module

    @property
    def in_zoo(self) -> bool:
        """Whether pretrained weights can be asked for."""
        return self.name.startswith(("torchvision:", "timm:", "hf:"))

    @property
    def file_name(self) -> str:
        last = PureWindowsPath(self.name).name.rpartition(":")[2]
        stem = re.sub(r"\.(py|pth?|pt2)$", "", last)
        return (re.sub(r"[^\w.-]+", "_", stem).strip("._") or "model") + ".onnx"


@dataclass(frozen=True)
class Settings:
    """The arguments of `kit.export`."""

    inputs: dict[str, str] | str | None
    dynamic: Dynamic
    opset: int | None

    @property
    def options(self) -> dict[str, Any]:
        return {"dynamic": self.dynamic} | ({"opset": self.opset} if self.opset else {})


@dataclass(frozen=True)
class Recipe:
    choice: Choice
    settings: Settings

    def run(self, model: nn.Module, folder: Path) -> Export:
        path = folder / self.choice.file_name
        return export(model, self.settings.inputs, path, **self.settings.options)

    def code(self) -> str:
        choice, settings = self.choice, self.settings
        lines, model = ["import kit", ""], choice.name
        if choice.module is None:
            lines.append(_call("model = kit.load_model", [repr(choice.name)], choice.options))
            model = "model"
        else:
            lines.append(f"# {model} is your {type(choice.module).__name__!r} module.")
        options = {"inputs": settings.inputs, "path": choice.file_name} | settings.options
        result = "exported" if model == "result" else "result"
        lines.append(_call(f"{result} = kit.export", [model], options))
        return "\n".join([*lines, result])


def _call(head: str, arguments: list[str], options: dict[str, Any]) -> str:
    words = [*arguments, *(f"{key}={value!r}" for key, value in options.items())]
    line = f"{head}({', '.join(words)})"
    return line if len(line) <= 88 else f"{head}(\n" + "".join(f"    {w},\n" for w in words) + ")"
