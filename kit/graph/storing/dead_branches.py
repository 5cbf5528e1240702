"""Shapes that are true, and would still stop a file from loading.

ONNX Runtime infers both branches of an If. PyTorch writes `x.squeeze(1)` as "if the size is 1,
squeeze", so once the file says that the size is 8, the branch that is never taken is an error.
"""

from collections.abc import Iterator, Sequence
from functools import reduce

from kit.graph.shapes.facts import UNKNOWN, Fact
from kit.graph.shapes.program import Step
from kit.graph.shapes.propagation import Run, ShapeEngine
from kit.graph.walk import reachable


def shapes_to_withhold(engine: ShapeEngine, runs: Sequence[Run]) -> dict[str, bool]:
    """The values whose sizes must not be stored, each with whether its rank may be."""
    withheld: dict[str, bool] = {}
    producers = {n: step for run in runs[0].walk() for n, step in run.program.producers.items()}
    sources = {name: step.reads for name, step in producers.items() if not step.constant}
    for step, keeps_rank in _endangered(engine, runs):
        # Runtimes infer onwards from what is stored, so all that leads here is withheld.
        for name in reachable(step.reads, lambda name: sources.get(name, ())).keys() & producers:
            withheld[name] = keeps_rank and withheld.get(name, True)
    return withheld


def _endangered(engine: ShapeEngine, runs: Sequence[Run]) -> Iterator[tuple[Step, bool]]:
    for step in runs[0].program.steps:
        for body in step.bodies.values():
            if all(body in run.inner for run in runs):
                yield from _endangered(engine, [run.inner[body] for run in runs])
            elif step.op == "If":
                stored = {
                    name: reduce(Fact.union, (run.facts.get(name, UNKNOWN) for run in runs))
                    for name in step.reads
                }
                trial = engine.enter(body, stored)
                if trial.faults or any(_endangered(engine, [trial])):
                    ranks = {name: _rank_only(fact) for name, fact in stored.items()}
                    yield step, not engine.enter(body, ranks).faults


def _rank_only(fact: Fact) -> Fact:
    if fact.value is not None or fact.shape is None:
        return fact
    return Fact(fact.dtype, (None,) * len(fact.shape))
