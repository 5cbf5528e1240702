"""Files made from a result: a plot, a Markdown summary, or an HTML page that stands alone."""

import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from html import escape
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from kit.core.errors import KitError
from kit.core.files import PathLike, as_path, replacing
from kit.render.blocks import Block, Code, Fields, Table, Verdict, listed, to_html
from kit.render.figures import Figure

_PACKAGES = ["onnx-export-kit", "torch", "torchvision"]
_PACKAGES += ["onnx", "onnxscript", "onnxruntime", "numpy"]
_PICTURE = re.compile(r'( src="data:image/png;base64,[^"]*")')
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
:root {{ color-scheme: light dark; }}
body {{ max-width: 980px; margin: 24px auto; padding: 0 16px; font-family: system-ui, sans-serif; }}
h1 {{ font-size: 20px; }} h2 {{ font-size: 15px; margin-top: 28px; }}
</style></head>
<body><h1>{title}</h1>
{body}
</body></html>
"""


def path_ending(suffixes: Sequence[str], path: PathLike) -> Path:
    """Only these endings are taken, so that a slip can't write over a model."""
    if (destination := as_path(path)).suffix.lower() not in suffixes:
        endings = listed([*filter(None, suffixes)], "or")
        raise KitError(f"The name needs to end in {endings}, and {destination.name!r} doesn't.")
    return destination


report_path = partial(path_ending, [".html", ".htm"])
figure_path = partial(path_ending, [".png", ".svg", ".pdf", ".jpg"])
markdown_path = partial(path_ending, [".md", ""])  # GitHub's own file for summaries has no suffix


def save_figure(figure: Figure, path: PathLike) -> None:
    with replacing(figure_path(path)) as staged:
        figure.savefig(staged, dpi=150)


def report_html(status: str, blocks: Sequence[Block], code: str, folders: set[Path]) -> str:
    """`code` makes the result again. `folders` are the user's own, which the page leaves out."""
    body = to_html(blocks)
    if code:
        body += f"<h2>To reproduce</h2>{to_html([Code(code)])}"
    body += f"<h2>Versions</h2>{to_html([Fields(_versions())])}"
    verb = re.search(r"^result = (kit\.\w+)", code, re.MULTILINE)
    title = f"ONNX Export Kit: {verb[1] if verb else 'result'}, {status}"
    return _PAGE.format(title=escape(title), body=_without_folders(body, folders))


def _versions() -> list[tuple[str, str]]:
    system = f"{platform.system()} {platform.machine()}"
    found = [("Python", platform.python_version()), ("system", system)]
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found.append((package, version(package)))
    return found


def _without_folders(html: str, folders: set[Path]) -> str:
    """Cut the user's own folders. A pattern for any path would also cut names like /conv1/Conv."""
    folders = {*folders, Path.cwd(), Path.home()}
    folders |= {folder.resolve() for folder in folders}
    names = sorted((escape(str(f)) for f in folders if f != f.parent), key=len, reverse=True)
    if not names:
        return html
    pattern = re.compile(rf"(?<![\w/<])(?:{'|'.join(map(re.escape, names))})(?:[\\/]|(?![\w-]))")
    parts = _PICTURE.split(html)
    parts[::2] = [pattern.sub("", part) for part in parts[::2]]
    return "".join(parts)


def add_markdown(blocks: Sequence[Block], path: PathLike) -> None:
    """At the end of the file, so that several commands can share it."""
    (destination := markdown_path(path)).parent.mkdir(parents=True, exist_ok=True)
    with destination.open("a", encoding="utf-8", errors="backslashreplace") as stream:
        stream.writelines(f"{text}\n\n" for text in map(_markdown, blocks) if text)


def _markdown(block: Block) -> str:
    if isinstance(block, Verdict):
        return f"**{(block.label or block.status).upper()}** {_plain(block.headline)}"
    if isinstance(block, Fields):
        return "\n".join(f"- **{_plain(k)}**: {_plain(value)}" for k, value in block.pairs if value)
    if isinstance(block, Table):
        rows = (block.header, ["---"] * len(block.header), *block.rows)
        return "\n".join(f"| {' | '.join(map(_plain, row))} |" for row in rows)
    return _plain(block.text())


def _plain(value: object) -> str:
    """A name stays text: no markup, and no link, mention or reference to an issue."""
    escaped = re.sub(r"[\\`*_\[\]<>|~&$#@]", r"\\\g<0>", str(value).strip())
    return "<br>".join(re.sub(r"[@#]|:(?=//)|www(?=\.)", "\\g<0>\u200b", escaped).splitlines())
