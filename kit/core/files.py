"""Paths as people type them, and writing that never leaves half a file."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kit.core.errors import KitError

PathLike = str | os.PathLike[str]
_QUOTES = ('""', "''", "“”", "‘’")
ZIP = "a zip archive, such as a PyTorch checkpoint. Unpack it, or export it first"
PICKLE = "a Python pickle, such as a PyTorch checkpoint. Export it first"
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the model with: git lfs pull",
    b"<": "a web page. Download the raw file, not the page that shows it",
    b"PK\x03\x04": ZIP,
    b"\x80": PICKLE,
    b"\x1f\x8b": "a gzip archive. Unpack it first",
}


def unquote(text: str) -> str:
    text = text.strip()
    return text[1:-1] if len(text) > 1 and text[0] + text[-1] in _QUOTES else text


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise KitError(f"Expected a path, and got a {type(path).__name__}.")
    return Path(os.path.expanduser(unquote(os.fspath(path))))  # noqa: PTH111 (never raises)


def existing_file(path: PathLike) -> Path:
    found = as_path(path)
    if found.is_dir():
        raise KitError(f"{found} is a folder, not a file.")
    if not found.exists():
        where = "" if found.is_absolute() else f" in {Path.cwd()}"
        raise KitError(f"There is no file {found}{where}.")
    return found


def lookalike(path: Path) -> str | None:
    """What a file is, if it is one of the things that people mistake for a model."""
    with path.open("rb") as file:
        head = file.read(200)
    start = head.lstrip(b"\xef\xbb\xbf \r\n\t")
    return (
        next((what for k, what in _LOOKALIKES.items() if start.startswith(k)), None)
        if head
        else "empty"
    )


@contextmanager
def staging(destination: Path) -> Iterator[Path]:
    """A scratch folder on the destination's disk, from which `publish` is a rename."""
    if destination.is_dir():
        raise KitError(f"{destination} is a folder. Give the name of the file to write.")
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(
            prefix=".kit-", dir=destination.parent, ignore_cleanup_errors=True
        ) as folder:
            yield Path(folder).absolute()
    except OSError as error:
        raise KitError(f"Can't write {destination}: {error.strerror or error}.") from error


def publish(staged: Path, destination: Path) -> None:
    """Move a finished file into place, after any weights file that stands beside it."""
    for weights in staged.parent.glob("*.data"):
        weights.replace(destination.with_name(weights.name))
    staged.replace(destination)
