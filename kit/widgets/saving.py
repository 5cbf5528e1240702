"""Keeping an exported file: on the notebook's machine, or through the browser."""

import base64
import os
import shutil
from pathlib import Path
from typing import Any

import anywidget
import ipywidgets as widgets
import traitlets

from kit.core.errors import KitError
from kit.core.files import as_path, publish, staging
from kit.graph.onnx_file import OnnxFile
from kit.render.blocks import Note, Verdict
from kit.widgets.netron_bundle import static
from kit.widgets.parts import Message, error_blocks, row, set_visible, styled

_CHUNK_BYTES = 3 * 2**20


def _with_weights(file: Path) -> list[Path]:
    return [file, *file.parent.glob("*.data")]


class Download(anywidget.AnyWidget):
    """A button that pulls files a chunk at a time, so that they are never widget state."""

    _esm = static("download.js")
    _files = traitlets.List().tag(sync=True)

    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths
        super().__init__(_files=[[path.name, path.stat().st_size] for path in paths])
        self.on_msg(self._send_chunk)

    def _send_chunk(self, _widget: Any, request: dict[str, Any], _buffers: Any) -> None:
        try:
            with self._paths[request["file"]].open("rb") as stream:
                stream.seek(request["offset"])
                reply = {"data": base64.b64encode(stream.read(_CHUNK_BYTES)).decode()}
        except OSError as error:
            reply = {"error": str(error.strerror)}
        self.send({"id": request["id"]} | reply)


class SaveBar(widgets.VBox):
    """Copies `file`, which stands alone in a temporary folder, to a path that the user names."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self.path = styled(widgets.Text(file.name, placeholder="Where to save"), "kit-path")
        self.save = widgets.Button(description="Save")
        self.replace = widgets.Button(description="Replace", button_style="warning")
        self.message = Message()
        controls = row(self.path, self.save, self.replace, Download(_with_weights(file)))
        super().__init__([controls, self.message])
        styled(self, "kit-column")
        set_visible(self.replace, False)
        self.save.on_click(lambda _: self._save(overwrite=False))
        self.replace.on_click(lambda _: self._save(overwrite=True))
        self.path.observe(lambda _: self._reset(), "value")

    def _reset(self) -> None:
        set_visible(self.replace, False)
        self.message.show()

    def _save(self, overwrite: bool) -> None:
        self._reset()
        try:
            target = self._target()
            written = [target]
            if split := len(_with_weights(self._file)) > 1:
                written.append(target.with_name(f"{target.name}.data"))
            if not overwrite and (taken := next(filter(os.path.lexists, written), None)):
                self.message.show(Verdict("warning", f"{taken} exists. Rename or replace it."))
                set_visible(self.replace, True)
                return
            with staging(target) as folder:
                if split:  # the file names its weights, so it is written anew
                    OnnxFile.open(self._file).save(folder / target.name)
                else:
                    shutil.copyfile(self._file, folder / target.name)
                publish(folder / target.name, target)
            self.message.show(Note(f"Saved to {target.absolute()}"))
        except (KitError, OSError, ValueError) as error:
            self.message.show(*error_blocks(error))

    def _target(self) -> Path:
        text = self.path.value.strip()
        if not text:
            raise KitError("Type the path to save to.")
        path = as_path(text)
        return path / self._file.name if path.is_dir() or text.endswith(("/", os.sep)) else path
