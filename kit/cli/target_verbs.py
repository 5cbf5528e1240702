"""The verbs for TensorRT, LiteRT, Core ML and OpenVINO."""

import argparse
import re
from typing import Any

import kit
from kit.cli.options import (
    MODEL_HELP,
    Listing,
    add_inputs,
    add_model_options,
    add_verb,
    inputs_from,
    model_from,
)
from kit.core import progress
from kit.core.errors import KitError
from kit.render.result import Result


def add_to(verbs: Any) -> None:
    convert = add_verb(verbs, "convert", "convert for another runtime, and prove it", _convert)
    convert.add_argument("source", help=f"an .onnx file; or {MODEL_HELP}")
    convert.add_argument("target", help="tensorrt, litert, coreml or openvino")
    convert.add_argument("-o", "--output", help="the file to write (default: beside the source)")
    add_inputs(convert)
    add_model_options(convert)
    convert.add_argument(
        "--profile", action="append", metavar="AXIS=MIN,OPT,MAX", help="for TensorRT: batch=1,8,16"
    )
    convert.add_argument(
        "--tolerance", nargs=2, type=float, metavar=("RTOL", "ATOL"), help="instead of the type's"
    )
    convert.add_argument("--time-limit", type=float, metavar="SECONDS")
    convert.add_argument("-v", "--verbose", action="store_true", help="print the converter's log")

    targets = add_verb(verbs, "targets", "ask every installed target about a file", _targets)
    targets.add_argument("file")
    add_inputs(targets)

    setup = add_verb(verbs, "setup", "download onnx2tf into an environment of its own", _setup)
    setup.add_argument("target", choices=["litert", "tflite"], type=str.lower)
    setup.add_argument("--python", help="a Python 3.12 (default: one on PATH, or from conda-forge)")


def _convert(options: argparse.Namespace) -> Result:
    from kit.parity.sides import is_onnx_file
    from kit.targets import target_named
    from kit.targets.convert import TIME_LIMIT
    from kit.targets.sources import default_stem

    target, source, path = target_named(options.target), options.source, options.output
    target.require()
    if not is_onnx_file(source):
        source, path = model_from(source, options), path or default_stem(source)
    return kit.convert(
        source,
        target.name,
        path,
        inputs=inputs_from(options),
        profile=dict(map(_axis_range, options.profile or ())),
        tolerance=options.tolerance and kit.Tolerance(*options.tolerance),
        time_limit=TIME_LIMIT if options.time_limit is None else options.time_limit,
    )


def _axis_range(text: str) -> tuple[str, tuple[int, ...]]:
    found = re.fullmatch(r"\s*(.+?)\s*[=:]\s*(\d+)[\s,:/]+(\d+)[\s,:/]+(\d+)\s*", text)
    if not found:
        raise KitError(f"--profile takes AXIS=MIN,OPT,MAX, such as batch=1,8,16, not {text!r}.")
    return found[1], tuple(map(int, found.groups()[1:]))


def _targets(options: argparse.Namespace) -> Result:
    return kit.check_targets(options.file, inputs=inputs_from(options))


def _setup(options: argparse.Namespace) -> Result:
    from kit.targets.known import litert

    with progress.shown():
        folder = litert.make_environment(options.python)
    return Listing("passed", {"installed": litert.REQUIREMENT, "in": folder})
