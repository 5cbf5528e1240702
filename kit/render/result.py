"""What every result has in common."""

import dataclasses
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np

from kit.core.files import PathLike, check_destination, replacing
from kit.render.blocks import Showable
from kit.render.report import report_html, report_path

Status = Literal["passed", "failed", "inconclusive"]
NOT_JSON = {"json": False}  # field metadata for arrays, models and logs


def worst(statuses: Iterable[Status]) -> Status:
    order: list[Status] = ["passed", "inconclusive", "failed"]
    return max(statuses, key=order.index, default="inconclusive")


@dataclasses.dataclass(repr=False, eq=False)
class Result(Showable):
    status: Status
    # The Python that makes this result again, and the user's folders that it leaves out.
    code: str = dataclasses.field(default="", kw_only=True, metadata=NOT_JSON)
    folders: set[Path] = dataclasses.field(default_factory=set, kw_only=True, metadata=NOT_JSON)

    @property
    def ok(self) -> bool:
        return self.status == "passed"

    def to_dict(self) -> dict[str, Any]:
        """The result as plain JSON values. A number that isn't finite becomes None."""
        return {"status": self.status, "ok": self.ok} | _fields(self)

    def save_report(self, path: PathLike) -> Path:
        """Write one HTML page with the result, its plots, its code and the packages' versions."""
        destination = report_path(path)
        files = [value for value in vars(self).values() if isinstance(value, Path)]
        check_destination(destination, files)
        folders = self.folders | {file.absolute().parent for file in files}
        page = report_html(self.status, self.blocks(), self.code, folders)
        with replacing(destination) as staged:
            staged.write_text(page, "utf-8", "backslashreplace")
        return destination


def _fields(value: Any) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(value) if field.metadata != NOT_JSON]
    return {name: plain(getattr(value, name)) for name in names}


def plain(value: Any) -> Any:
    if isinstance(value, Result):
        return value.to_dict()
    if dataclasses.is_dataclass(value):
        return _fields(value)
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value
