"""Pairing the nodes of two files."""

from collections.abc import Sequence

import numpy as np

from kit.graph.provenance import module_of
from kit.parity.layers.rows import LayerComparison, closest, compare_layer
from kit.parity.layers.tapped import Tapped

UNRELATED = 0.3  # a relative error above which a value that was paired by shape alone is another


def pair_files(reference: Tapped, candidate: Tapped) -> tuple[list[LayerComparison], list[str]]:
    """A row for each reference node that has a partner, and the names of all that could have."""
    by_node = {node.name: node for node in candidate.nodes}
    by_module: dict[str | None, list[str]] = {}
    for node in candidate.nodes:
        by_module.setdefault(module_of(node), []).extend(node.output)
    outputs = dict(zip(reference.output_names, candidate.output_names, strict=False))
    # Exporters number their names, so in an unrelated file the same name may be another value.
    shared = sum(name in candidate.producer for name in reference.producer)
    related = shared > 0.5 * min(len(reference.producer), len(candidate.producer))
    rows, layers, taken = [], [], set()
    for node in reference.nodes:
        name = next((name for name in node.output if name in reference.values), None)
        if name is None:
            continue
        layers.append(node.name)
        ours = reference.values[name]
        named = [outputs[name]] if name in outputs else []
        if related and not named:
            twin = by_node.get(node.name)
            named = [name] if name in candidate.values else list(twin.output) if twin else []
        value = closest(ours, named, candidate.values) or resized(ours, named, candidate)
        certain = value is not None
        if not certain and not related:
            pool = by_module.get(module_of(node)) or candidate.producer
            value = closest(ours, [other for other in pool if other not in taken], candidate.values)
        if value is None or value not in candidate.producer:
            continue
        nodes = [candidate.producer[value].name]
        row = compare_layer(node.name, node.op_type, ours, value, candidate.values[value], nodes)
        if certain or row.relative_error < UNRELATED:
            rows.append(row)
            taken.add(value)
    return rows, layers


def resized(ours: np.ndarray, names: Sequence[str], candidate: Tapped) -> str | None:
    """The last of these values, if none has as many numbers as ours, in whatever layout."""
    known = [name for name in names if name in candidate.values and name in candidate.producer]
    if any(candidate.values[name].size == ours.size for name in known):
        return None
    return next(reversed(known), None)
