"""Bringing files from the reader's computer to the notebook's machine."""

import base64
import itertools
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anywidget

from kit.core.errors import KitError
from kit.core.files import staging
from kit.widgets.netron_bundle import static
from kit.widgets.parts import new_folder


class Upload(anywidget.AnyWidget):
    """A button that sends files in chunks of text. ipywidgets' own sends one binary message,
    which Colab and Jupyter drop when it is large."""

    _esm = static("requests.js") + static("upload.js")

    def __init__(self, on_upload: Callable[[list[Path]], None]) -> None:
        self._on_upload = on_upload
        self._parts: list[Path] = []
        super().__init__()
        self.on_msg(self._answer)

    def _answer(self, _widget: Any, request: dict[str, Any], _buffers: Any) -> None:
        arrived, reply = [], {"data": "ok"}
        try:
            if "names" in request:
                self._begin(request["names"])
            elif "file" in request:
                with self._parts[request["file"]].open("ab") as stream:
                    stream.write(base64.b64decode(request["chunk"]))
            else:
                arrived = self._finish()
        except (KitError, OSError) as error:
            reply = {"error": str(getattr(error, "strerror", error))}
        self.send({"id": request["id"]} | reply)
        if arrived:
            self._on_upload(arrived)

    def _begin(self, names: list[str]) -> None:
        for name in names:
            if name in ("", "..") or Path(name).name != name:
                raise KitError(f"{name!r} is no file's name.")
        self._folder = new_folder()
        self._parts = [Path(self._folder.name, name) for name in names]
        for part in self._parts:
            part.touch()

    def _finish(self) -> list[Path]:
        """Files keep their names, since a model names its weights. So a clash takes a folder."""
        folder = Path()
        if any(os.path.lexists(part.name) for part in self._parts):
            folders = (Path(f"upload-{number}") for number in itertools.count(2))
            folder = next(path for path in folders if not os.path.lexists(path))
        for part in self._parts:
            with staging(folder / part.name) as scratch:
                shutil.move(part, scratch / part.name)
                (scratch / part.name).replace(folder / part.name)
        return [folder / part.name for part in self._parts]
