"""The verbs that start from an ONNX file."""

import argparse
from typing import Any

import kit
from kit.cli.options import add_inputs, add_model_options, add_verb, inputs_from, model_from
from kit.render.result import Result


def add_to(verbs: Any) -> None:
    compare = add_verb(verbs, "compare", "compare a model or a file with a file", _compare)
    compare.add_argument("reference", help="a model, or an .onnx file")
    compare.add_argument("candidate", help="an .onnx file")
    add_inputs(compare)
    add_model_options(compare)
    compare.add_argument(
        "--tolerance", nargs=2, type=float, metavar=("RTOL", "ATOL"), help="instead of the type's"
    )
    compare.add_argument("--plot", metavar="PICTURE", help="save the plots, as .png, .svg or .pdf")


def _reference(source: str, options: argparse.Namespace) -> Any:
    from kit.workflows.compare import is_onnx_file

    return source if is_onnx_file(source) else model_from(source, options)


def _compare(options: argparse.Namespace) -> Result:
    from kit.render.figures import save_figure

    result = kit.compare(
        _reference(options.reference, options),
        options.candidate,
        inputs_from(options),
        tolerance=options.tolerance and kit.Tolerance(*options.tolerance),
    )
    if options.plot and result.outputs:
        save_figure(result.plot(), options.plot)
    return result
