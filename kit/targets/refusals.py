"""Turning what a converter said into a finding: the node, its cause and its line of Python."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kit.core import foreign_text
from kit.core.findings import Finding
from kit.core.source import SourceLine
from kit.graph.onnx_file import OnnxFile
from kit.graph.provenance import module_of, source_of
from kit.graph.walk import all_nodes
from kit.runtimes.runner import RunError
from kit.targets.preparing import ABOUT_ONNX_RUNTIME
from kit.targets.target import Target

_NOISE = re.compile(
    r"Exception from src/\S+|Check '[^\n]*?' failed at \S+|FrontEnd API failed with \w+:"
    r"|Register a custom lowering.*",
    re.DOTALL,
)
_MAX_SAID = 700


@dataclass(frozen=True)
class Place:
    """A node of the graph that a converter was given."""

    name: str
    op: str
    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    source: SourceLine | None = None
    module: str | None = None


def places_in(file: OnnxFile) -> list[Place]:
    return [
        Place(
            node.name, node.op_type, [*node.input], [*node.output], source_of(node), module_of(node)
        )
        for node in all_nodes(file.model)
    ]


def explain(
    target: Target, error: RunError, places: list[Place], diagnosis: list[Finding]
) -> Finding:
    said = " ".join(_NOISE.sub("", str(error)).split())
    said = said if len(said) <= _MAX_SAID else f"{said[: _MAX_SAID - 1]}…"
    code = getattr(error, "code", "target-refuses")
    if code == "time-limit":
        advice = "raise time_limit= (on the command line: --time-limit)"
        return Finding(code, "error", "", "", f"{target.title}: {said}", suggestion=advice)
    place = _place_named(str(error), places)
    ours = _behind(place, places, diagnosis)
    if ours and not place:
        place = next((other for other in places if other.name == ours.node), None)
    message = f"{target.title} says: {said}"
    if place:
        message = f'at {place.op} "{place.name}": {message}'
    if ours:
        node, reason = place.name if place else ours.node, ours.reason or ours.message
        return replace(ours, code=code, node=node, message=message, reason=reason)
    reason = f"the kit finds no fault behind this, so it is a limit of {target.title}'s converter"
    if not place:
        return Finding(code, "error", "", "", message, reason, "read the converter's log, in .log")
    advice = f"write this {place.op} with other operations, or move it out of the model"
    return Finding(
        code, "error", place.name, place.name, message, reason, advice, place.source, place.module
    )


def _behind(place: Place | None, places: list[Place], diagnosis: list[Finding]) -> Finding | None:
    """The kit's finding about this node, or else about a wrong shape that flows into it."""
    for finding in diagnosis:
        if place and place.name in (finding.node, finding.cause, *finding.path):
            return finding
    faults = [finding for finding in diagnosis if finding.code not in ABOUT_ONNX_RUNTIME]
    if place is None:
        return next(iter(faults), None)
    upstream = {place.name, *place.inputs}
    for other in reversed(places):
        if upstream.intersection(other.outputs):
            upstream.update((other.name, *other.inputs))
    return next((finding for finding in faults if finding.cause in upstream), None)


def _place_named(text: str, places: list[Place]) -> Place | None:
    """The first one mentioned: by its name or an output's, else by its operator."""
    searches = (
        lambda place: [foreign_text.where_named(text, n) for n in (place.name, *place.outputs)],
        lambda place: foreign_text.where_operator(text, place.op),
    )
    for search in searches:
        hits = [(at, place) for place in places for at in search(place) if at is not None]
        if hits:
            return min(hits, key=lambda hit: hit[0])[1]
    return None
