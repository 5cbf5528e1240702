"""Options that several verbs share."""

import argparse
import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import kit
from kit.core.errors import KitError
from kit.render.blocks import Block, Fields
from kit.render.result import Result

MODEL_HELP = (
    "gallery:, torchvision:, timm: or hf: and a name; file.py:Name; or a saved model or cfg"
)
DATA_HELP = "a folder of pictures or arrays, or one .npy or .npz file of samples"


@dataclass(repr=False, eq=False)
class Listing(Result):
    """What a verb prints when its function returns no result of its own."""

    facts: dict[str, Any]

    def blocks(self) -> list[Block]:
        return [Fields(list(self.facts.items()))]


def add_verb(
    verbs: Any, name: str, about: str, run: Callable[[argparse.Namespace], Result]
) -> argparse.ArgumentParser:
    parser = verbs.add_parser(name, help=about, description=about)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--report", metavar="FILE", help="also save the result as one .html page")
    parser.set_defaults(run=run)
    return parser


def add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i",
        "--input",
        "--inputs",
        action="append",
        nargs="+",
        metavar="SPEC",
        help="1x3x224x224, images:1x3x640x640:float16, or an image, .npy or .npz file; "
        "once for each input",
    )


def inputs_from(options: argparse.Namespace) -> list[str] | None:
    """The shell splits `1 3 224 224` into words, and `a.npy b.npy` too."""
    specs: list[str] = []
    for words in options.input or ():
        are_files = all("." in word and word[-1].isalpha() for word in words)
        specs += words if are_files else [" ".join(words)]
    return specs or None


def add_precision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--precision", choices=["fp32", "fp16", "int8"], type=str.lower)
    parser.add_argument("--calibration", metavar="DATA", help=DATA_HELP)
    parser.add_argument(
        "--keep-fp32", action="extend", nargs="+", metavar="LAYER", help="layers not to convert"
    )


def precision_from(options: argparse.Namespace) -> dict[str, Any]:
    names = ("precision", "calibration", "keep_fp32")
    return {name: getattr(options, name) for name in names if getattr(options, name)}


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", metavar="FILE", help="a checkpoint for the model")
    parser.add_argument("--prefix", help="which of the checkpoint's sets of weights")
    parser.add_argument("--trust", action="store_true", help="let a pickle run its code")
    parser.add_argument("--repository", metavar="DIR", help="the code that a pickle needs")
    parser.add_argument("--pretrained", action="store_true", help="download trained weights")
    parser.add_argument(
        "--arg", action="append", metavar="NAME=VALUE", help="an argument for the constructor"
    )


def model_from(source: str, options: argparse.Namespace) -> Any:
    arguments = {}
    for pair in options.arg or ():
        name, equals, text = pair.partition("=")
        if not equals:
            raise KitError(f"--arg takes NAME=VALUE, not {pair!r}.")
        try:
            arguments[name] = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            arguments[name] = text
    shared = ("weights", "prefix", "trust", "repository", "pretrained")
    return kit.load_model(source, **{name: getattr(options, name) for name in shared} | arguments)
