"""The verbs for the course, and those that lead to a browser."""

import argparse
import sys
from typing import Any

from kit import course
from kit.cli.options import Listing, add_verb
from kit.core.errors import KitError
from kit.render.result import Result


def add_to(verbs: Any) -> None:
    about = "copy the notebooks into a folder and start JupyterLab, which gets any other options"
    parser = verbs.add_parser("lab", help=about, description=about, allow_abbrev=False)
    parser.add_argument("folder", nargs="?", default="onnx-kit-notebooks", metavar="DIR")

    handout = add_verb(
        verbs, "handout", "write student and solution copies of the course", _handout
    )
    handout.add_argument("folder", metavar="DIR")
    handout.add_argument("--repo", metavar="URL", help="your copy of this project, for the links")
    handout.add_argument("--ref", help="its branch, tag or commit (default: main)")
    handout.add_argument("--force", action="store_true", help="replace files that differ")

    add_verb(verbs, "ready", "check that this machine can run the course", _ready)

    view = add_verb(verbs, "view", "write a page that shows a file's graph in Netron", _view)
    view.add_argument("file")
    view.add_argument("-o", "--output", help="the page to write (default: FILE.html)")


def lab(folder: str, jupyter_arguments: list[str]) -> int:
    from kit.course.lab import start_lab

    try:
        return start_lab(folder, jupyter_arguments)
    except KitError as error:
        print(error, file=sys.stderr)
        return 2


def _handout(options: argparse.Namespace) -> Result:
    return course.handout(options.folder, options.repo, ref=options.ref, force=options.force)


def _ready(options: argparse.Namespace) -> Result:
    return course.check_setup()


def _view(options: argparse.Namespace) -> Result:
    from kit.widgets.page import write_page

    return Listing("passed", {"page": write_page(options.file, options.output)})
