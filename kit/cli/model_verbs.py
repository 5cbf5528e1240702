"""The verbs that start from a PyTorch model."""

import argparse
from typing import Any

import kit
from kit.cli.options import (
    MODEL_HELP,
    Listing,
    add_inputs,
    add_model_options,
    add_precision,
    add_verb,
    inputs_from,
    model_from,
    precision_from,
)
from kit.core.errors import KitError
from kit.render.result import Result


def add_to(verbs: Any) -> None:
    models = add_verb(verbs, "models", "list the models that load by name", _models)
    models.add_argument("query", nargs="*", help="words to search for")

    load = add_verb(verbs, "load", "load a model and describe it", _load)
    inputs = add_verb(verbs, "inputs", "find the input that a model wants", _inputs)
    export = add_verb(verbs, "export", "export a model and verify the file", _export)
    shapes = add_verb(verbs, "shapes", "show each layer's shape at a size of input", _shapes)
    for parser in (load, inputs, shapes, export):
        parser.add_argument("model", help=MODEL_HELP)
        add_model_options(parser)

    add_inputs(shapes)
    add_inputs(export)
    export.add_argument("-o", "--output", help="the file to write")
    export.add_argument(
        "--dynamic",
        action="append",
        metavar="AXES",
        help="batch (the default), none, or [INPUT:]AXIS=NAME,... such as x:0=batch,2=height",
    )
    export.add_argument("--opset", type=int)
    export.add_argument("--exporter", choices=["dynamo", "torchscript"], help="use only this one")
    add_precision(export)
    export.add_argument("-v", "--verbose", action="store_true", help="print the exporters' log")


def _models(options: argparse.Namespace) -> Result:
    entries = kit.list_models(" ".join(options.query))
    if not entries:
        raise KitError("No model matches. Any Hugging Face model loads as hf:NAME.")
    return Listing("passed", {entry.source: entry.about for entry in entries})


def _load(options: argparse.Namespace) -> Result:
    model = model_from(options.model, options)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return Listing("passed", {"class": type(model).__name__, "parameters": parameters})


def _inputs(options: argparse.Namespace) -> Result:
    return kit.infer_inputs(model_from(options.model, options))


def _shapes(options: argparse.Namespace) -> Result:
    return kit.trace_shapes(model_from(options.model, options), inputs_from(options))


def _export(options: argparse.Namespace) -> Result:
    from kit.exporting.export import default_path

    dynamic = _dynamic(options.dynamic or ["batch"])
    return kit.export(
        model_from(options.model, options),
        inputs_from(options),
        options.output or default_path(options.model),
        dynamic=dynamic,
        opset=options.opset,
        exporter=options.exporter,
        **precision_from(options),
    )


def _dynamic(words: list[str]) -> Any:
    if len(words) == 1 and words[0].lower() in ("batch", "none"):
        return "batch" if words[0].lower() == "batch" else None
    mapping: dict[Any, Any] = {}
    for word in words:
        name, _, pairs = word.rpartition(":")
        for pair in pairs.split(","):
            axis, _, label = (part.strip() for part in pair.partition("="))
            if not (axis.removeprefix("-").isdecimal() and label):
                raise KitError(f"--dynamic takes batch, none or x:0=batch,2=height, not {word!r}.")
            (mapping.setdefault(name, {}) if name else mapping)[int(axis)] = label
    return mapping
