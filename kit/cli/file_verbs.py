"""The verbs that start from an ONNX file."""

import argparse
from typing import Any

import kit
from kit.cli.options import (
    DATA_HELP,
    add_inputs,
    add_model_options,
    add_precision,
    add_verb,
    inputs_from,
    model_from,
    precision_from,
)
from kit.render.result import Result


def add_to(verbs: Any) -> None:
    check = add_verb(verbs, "check", "find what is wrong with a file, and its cause", _check)
    check.add_argument("file")
    add_inputs(check)
    check.add_argument("--target", help="also ask tensorrt, litert, coreml or openvino")
    check.add_argument("--scan-weights", action="store_true", help="look for NaN in large ones too")

    fix = add_verb(verbs, "fix", "write a repaired copy of a file, and prove it", _fix)
    fix.add_argument("file")
    fix.add_argument("-o", "--output", help="the file to write (default: NAME.fixed.onnx)")
    fix.add_argument(
        "--batch",
        type=lambda text: int(text) if text.isdecimal() else text,
        help="a number, or dynamic",
    )
    add_inputs(fix)
    fix.add_argument("--reference", help="a model or file that the result must equal")
    add_model_options(fix)
    fix.add_argument("--opset", type=int)
    fix.add_argument("--simplify", action="store_true")
    add_precision(fix)

    compare = add_verb(verbs, "compare", "compare a model or a file with a file", _compare)
    compare.add_argument("reference", help="a model, or an .onnx file")
    compare.add_argument("candidate", help="an .onnx file")
    add_inputs(compare)
    add_model_options(compare)
    compare.add_argument(
        "--tolerance", nargs=2, type=float, metavar=("RTOL", "ATOL"), help="instead of the type's"
    )
    compare.add_argument("--layers", action="store_true", help="find the first layer that differs")
    compare.add_argument("--data", help=DATA_HELP)
    compare.add_argument("--plot", metavar="PICTURE", help="save the plots, as .png, .svg or .pdf")

    time = add_verb(verbs, "time", "time a file by batch size, alone or beside a model", _time)
    time.add_argument("reference", nargs="?", help="a model, or an .onnx file")
    time.add_argument("file", help="an .onnx file")
    add_inputs(time)
    add_model_options(time)
    time.add_argument("--batches", nargs="+", type=int, metavar="N", help="default: 1 2 4 8")
    time.add_argument("--warmup", type=int, default=3, help="calls that are not timed")
    time.add_argument("--runs", type=int, default=30, help="the most calls to time at each size")
    time.add_argument("--plot", metavar="PICTURE", help="save the plot, as .png, .svg or .pdf")


def _time(options: argparse.Namespace) -> Result:
    from kit.render.figures import save_figure

    result = kit.time_it(
        options.reference and _reference(options.reference, options),
        options.file,
        inputs_from(options),
        batches=options.batches,
        warmup=options.warmup,
        runs=options.runs,
    )
    if options.plot and result.rows:
        save_figure(result.plot(), options.plot)
    return result


def _check(options: argparse.Namespace) -> Result:
    return kit.check(
        options.file,
        inputs=inputs_from(options),
        target=options.target,
        scan_weights=options.scan_weights,
    )


def _fix(options: argparse.Namespace) -> Result:
    return kit.fix(
        options.file,
        options.output,
        batch=options.batch,
        inputs=inputs_from(options),
        reference=options.reference and _reference(options.reference, options),
        opset=options.opset,
        simplify=options.simplify,
        **precision_from(options),
    )


def _reference(source: str, options: argparse.Namespace) -> Any:
    from kit.parity.sides import is_onnx_file

    return source if is_onnx_file(source) else model_from(source, options)


def _compare(options: argparse.Namespace) -> Result:
    from kit.render.figures import save_figure

    result = kit.compare(
        _reference(options.reference, options),
        options.candidate,
        inputs_from(options),
        layers=options.layers,
        data=options.data,
        tolerance=options.tolerance and kit.Tolerance(*options.tolerance),
    )
    if options.plot and result.outputs:
        save_figure(result.plot_layers() if result.layers else result.plot(), options.plot)
    return result
