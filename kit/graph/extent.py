"""Refusing a graph that is too large or too deep to walk."""

from typing import Any

from onnx import ModelProto

from kit.core.errors import KitError
from kit.core.limits import MAX_NESTING, MAX_NODES
from kit.graph.walk import subgraphs

_Key = tuple[str, str, str]


def check_extent(model: ModelProto, name: str) -> None:
    """Raises KitError past the limits. It takes time for the nodes as stored, not as expanded."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    measured: dict[_Key, tuple[int, int] | None] = {}  # None while it is being measured

    def check_depth(depth: int) -> None:
        if depth > MAX_NESTING:
            raise KitError(
                f"{name} nests subgraphs and functions more than {MAX_NESTING} deep, which is the "
                "limit. Inline its functions, or write the repetition as a Loop."
            )

    def of_function(key: _Key, depth: int) -> tuple[int, int]:
        if key not in measured:
            measured[key] = None
            measured[key] = of_graph(functions[key], depth)
        if (extent := measured[key]) is None:
            raise KitError(
                f"The function {key[1]!r} in {name} calls itself, which ONNX doesn't allow. "
                "Write the repetition as a Loop."
            )
        return extent

    def of_graph(graph: Any, depth: int) -> tuple[int, int]:
        """Its nodes, and how many levels lie below it."""
        check_depth(depth)
        nodes, levels = len(graph.node), 0
        for node in graph.node:
            inner = [of_graph(body, depth + 1) for body in subgraphs(node)]
            if functions and (key := (node.domain, node.op_type, node.overload)) in functions:
                inner.append(of_function(key, depth + 1))
            for more, below in inner:
                nodes, levels = nodes + more, max(levels, below + 1)
        check_depth(depth + levels)
        return nodes, levels

    nodes = len(model.graph.node)
    if nodes <= MAX_NODES:
        nodes = of_graph(model.graph, 0)[0]
        nodes += sum(of_function(key, 0)[0] for key in functions if key not in measured)
    if nodes > MAX_NODES:
        calls = ", counting a function's at every call" if functions else ""
        raise KitError(
            f"{name} has {nodes:,} nodes{calls}, and the limit is {MAX_NODES:,}. If a Python loop "
            "was unrolled into it, export one step of the loop."
        )
