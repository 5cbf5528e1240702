"""The `onnx-kit` command: one verb for each function."""

import argparse
import io
import json
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.metadata import version

from kit.cli import file_verbs, model_verbs, notebook_verbs, target_verbs
from kit.cli.destinations import check_destinations
from kit.core.errors import ExportError, KitError
from kit.core.files import system_errors_explained

PASSED, NOT_PASSED, UNUSABLE_INPUT, INTERRUPTED = 0, 1, 2, 130


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="onnx-kit",
        description="Export PyTorch models to ONNX, and prove the result.",
        epilog="Exit status: 0 passed, 1 failed or inconclusive, 2 input that can't be used.",
    )
    parser.add_argument("--version", action="version", version=version("onnx-export-kit"))
    verbs = parser.add_subparsers(dest="verb", required=True, metavar="VERB")
    for group in (notebook_verbs, model_verbs, file_verbs, target_verbs):
        group.add_to(verbs)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names may not fit the locale
    parser = build_parser()
    options, rest = parser.parse_known_args(argv)
    if options.verb == "lab":
        return notebook_verbs.lab(options.folder, rest)
    if rest:
        parser.error(f"unrecognised arguments: {' '.join(rest)}")
    try:
        # What a model prints must not spoil the JSON.
        with system_errors_explained(), redirect_stdout(sys.stderr):
            check_destinations(options)
            result = options.run(options)
            if options.report is not None:
                result.save_report(options.report)
    except KitError as error:
        return _report(error, options)
    except KeyboardInterrupt:
        return INTERRUPTED
    if getattr(options, "verbose", False):
        print(result.log, file=sys.stderr)
    _print(json.dumps(result.to_dict(), indent=2) if options.json else result)
    return PASSED if result.ok else NOT_PASSED


def _print(text: object) -> None:
    try:
        print(text, flush=True)
    except BrokenPipeError:  # `head` has seen enough; keep Python's last flush from failing too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _report(error: KitError, options: argparse.Namespace) -> int:
    if options.json:
        _print(json.dumps({"status": "failed", "ok": False, "error": str(error)}, indent=2))
    else:
        print(error, file=sys.stderr)
    if not isinstance(error, ExportError):
        return UNUSABLE_INPUT
    if options.verbose:
        print(error.log, file=sys.stderr)
    return NOT_PASSED
