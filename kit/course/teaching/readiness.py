"""The set-up check that students run before the day."""

import importlib
import os
import platform
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import psutil

from kit.core.errors import KitError, first_line
from kit.core.files import PathLike, as_path, staging
from kit.render.blocks import Block, Fields, Table, Verdict, listed
from kit.render.result import Result
from kit.targets import TARGETS

_PACKAGES = ("torch", "torchvision", "onnx", "onnxruntime", "onnxscript", "netron", "anywidget")
_MEMORY, _DISK = 1.9e9, 1e9  # what the largest lesson needs, with its server


@dataclass
class Item:
    name: str
    ok: bool
    detail: str


@dataclass(repr=False, eq=False)
class Readiness(Result):
    items: list[Item]
    system: str
    converters: list[str]

    def blocks(self) -> list[Block]:
        failed = [item.name for item in self.items if not item.ok]
        headline = "This machine is ready for the course."
        if failed:
            headline = f"Not ready: {listed(failed)}. Send this whole result to your instructor."
        rows = [(item.name, "ok" if item.ok else "FAILED", item.detail) for item in self.items]
        converters = ", ".join(self.converters) or "none (every lesson runs without them)"
        facts = Fields([("system", self.system), ("converters", converters)])
        return [Verdict(self.status, headline), Table(("check", "result", "detail"), rows), facts]


def check_setup(folder: PathLike = ".") -> Readiness:
    """Try what the lessons need: packages, memory, a `folder` to write in, and both exporters."""
    place = as_path(folder)
    steps: dict[str, Callable[[], str]] = {name: partial(_package, name) for name in _PACKAGES}
    steps |= {"memory": _memory, "disk": partial(_disk, place)}
    steps |= {f"{name} export": partial(_export, name, place) for name in ("dynamo", "torchscript")}
    items = [_try(name, step) for name, step in steps.items()]
    return Readiness(
        "passed" if all(item.ok for item in items) else "failed",
        items,
        f"Python {platform.python_version()}, {platform.system()} {platform.machine()}",
        [target.title for target in TARGETS if target.installed],
    )


def _try(name: str, step: Callable[[], str]) -> Item:
    try:
        return Item(name, True, step())
    except Exception as error:  # a broken installation can raise anything
        return Item(name, False, first_line(error))


def _package(name: str) -> str:
    importlib.import_module(name)
    return version(name)


def _memory() -> str:
    # JupyterHub and Binder state a user's share of the machine in MEM_LIMIT.
    total = int(os.environ.get("MEM_LIMIT") or psutil.virtual_memory().total)
    if total < _MEMORY:
        raise KitError(f"{total / 1e9:.1f} GB, and the lessons need 2 GB")
    return f"{total / 1e9:.1f} GB"


def _disk(folder: Path) -> str:
    with staging(folder / "a file") as scratch:
        free = shutil.disk_usage(scratch).free
    if free < _DISK:
        raise KitError(f"{free / 1e9:.1f} GB free, and the lessons need 1 GB")
    return f"{free / 1e9:.0f} GB free"


def _export(exporter: str, folder: Path) -> str:
    from kit.exporting.export import export

    with staging(folder / "a file") as scratch:
        result = export("gallery:mlp", "1x20", scratch / "mlp.onnx", exporter=exporter)
    if not result.ok:
        raise KitError(result.message)
    return "a small model matches PyTorch"
