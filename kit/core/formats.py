"""Telling a file's format from its first bytes, to say what was given in place of what."""

import re
from enum import Enum
from pathlib import Path


class Format(Enum):
    """Each value completes the sentence "it is ..."."""

    EMPTY = "empty"
    LFS_POINTER = "a Git LFS pointer. Fetch the real file with: git lfs pull"
    WEB_PAGE = "a web page. Download the raw file, not the page that shows it"
    JSON = "JSON text, such as a configuration or a server's refusal"
    GZIP = "a gzip archive. Unpack it first"
    ZIP = "a zip archive, such as a PyTorch checkpoint. Unpack it, or export it first"
    PICKLE = "a Python pickle, such as a PyTorch checkpoint. Export it first"
    SAFETENSORS = "a safetensors checkpoint. Load it into its model with weights=, and export that"
    FLATBUFFER = "a LiteRT or .ort model. Use the file that it was converted from"
    ONNX = "already ONNX. Open it with kit.check or kit.view"


CHECKPOINTS = (Format.ZIP, Format.PICKLE, Format.SAFETENSORS)
FAILED_DOWNLOADS = (Format.LFS_POINTER, Format.WEB_PAGE)
_BLANK = rb"(\xef\xbb\xbf)?\s*"
_STARTS = (
    (Format.EMPTY, rb"\Z"),
    (Format.SAFETENSORS, rb'.{4}\0{4}\{\s*"'),  # first, since its length can look like anything
    (Format.LFS_POINTER, _BLANK + rb"version https://git-lfs"),
    (Format.WEB_PAGE, _BLANK + rb"(?i:<(!doctype|!--|\?xml|html|head|body|div|meta|script))"),
    (Format.JSON, _BLANK + rb'\{\s*"'),
    (Format.GZIP, rb"\x1f\x8b"),
    (Format.ZIP, rb"PK(\x03\x04|\x05\x06)"),
    (Format.PICKLE, rb"\x80[\x02-\x05]"),
    (Format.FLATBUFFER, rb".{4}(TFL3|ORTM)"),
    (Format.ONNX, rb"\x08([\x01-\x7f]([\x12\x1a\x22\x28\x32\x3a\x42]|\Z)|\Z)"),
)


def format_of(path: Path) -> Format | None:
    with path.open("rb") as file:
        head = file.read(512)
    return next((kind for kind, start in _STARTS if re.match(start, head, re.DOTALL)), None)
