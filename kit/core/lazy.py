"""Names that a package imports on first use."""

import importlib
import re
from collections.abc import Callable
from importlib.resources import files
from typing import Any


def lazy_names(package: str) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """A package's `__getattr__`, `__dir__` and `__all__`, from the imports of its __init__.pyi."""
    stub = files(package).joinpath("__init__.pyi").read_text("utf-8")
    homes = {name: home for home, name in re.findall(r"(?m)^from (\S+) import (\w+)", stub)}

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(homes[name]), name)

    return find, lambda: list(homes), list(homes)
