"""Models whose `forward` ends in Python that no graph can hold, and that offer a way round it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn


@dataclass(frozen=True)
class EntryPoint:
    call: Callable[..., Any]
    note: str = ""


def entry_point(model: nn.Module) -> EntryPoint:
    """What to call when exporting and comparing: the model itself, as a rule."""
    inference = getattr(model, "inference", None)
    if inspect.ismethod(inference) and "do_postprocess" in inspect.signature(inference).parameters:
        # detectron2's convention. Its post-processing loops over the detections.
        return EntryPoint(
            partial(inference, do_postprocess=False),
            "The file is model.inference(..., do_postprocess=False): boxes are in the input's "
            "pixels, and masks are small squares, still to be pasted into their boxes.",
        )
    return EntryPoint(model)
