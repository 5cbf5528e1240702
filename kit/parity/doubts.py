"""What the trials left unchecked: as notes, and as doubts that hold back a pass."""

from collections.abc import Iterator
from typing import NamedTuple

from kit.core.signature import Role
from kit.core.source import SourceLine
from kit.parity.comparison import Comparison
from kit.parity.measuring.difference import agree
from kit.parity.trials.data import integer_range
from kit.parity.trials.plan import Plan
from kit.parity.trials.reach import Seen
from kit.render.blocks import listed
from kit.runtimes.runner import RunError

_MOST_NAMED = 4
_MOST_FORCED = 8
BRANCH_UNTRIED = (
    "the model reads a tensor's value, and no test data gave anything but what the example gave"
)


class Doubt(NamedTuple):
    text: str
    source: SourceLine | None = None


def about_trials(plan: Plan, result: Comparison, about_outputs: list[Doubt]) -> list[Doubt]:
    """Adds the notes to `result`, and returns all doubts, the gravest first."""
    if plan.refused:
        refused = listed(plan.refused)
        result.notes.append(f"Not checked, as {result.reference} refuses it: {refused}.")
    result.notes += _ids_left_out(plan)
    stuck = [
        Doubt(f"{result.reference} itself takes no other {axis} size ({refusal})", refusal.source)
        for axis, refusal in plan.stuck.items()
    ]
    memory = map(Doubt, _for_lack_of_memory(plan, result))
    return [*_state(plan, result), *memory, *about_outputs, *stuck, *_not_reached(plan, result)]


def _state(plan: Plan, result: Comparison) -> Iterator[Doubt]:
    result.state = plan.reference.state(plan.signature.examples, plan.other_input())
    if result.state:
        yield Doubt(
            f"the model keeps {listed(result.state[:3])} from one call to the next, "
            "which can change its answers, and the file keeps nothing"
        )


def _ids_left_out(plan: Plan) -> Iterator[str]:
    for index, tried in plan.ids_tried.items():
        known = integer_range(tensor := plan.signature[index])
        if (number := sum(value in known for value in tried)) < 0.9 * len(known):
            yield (
                f"Of the {len(known):,} ids that {tensor.name} takes, {number:,} were tried, "
                "from all over the table and at both of its ends."
            )


def _not_reached(plan: Plan, result: Comparison) -> list[Doubt]:
    """Python's own branches hold back a pass if they matter, since a file keeps only one side."""
    reach = plan.reach
    far = [seen for seen in reach.one_sided("size") if seen.too_far]
    untried = [
        seen for seen in [*reach.open_on_data(), *far] if seen.decision.source or seen.decision.text
    ]
    result.not_reached = list(dict.fromkeys(map(_name, untried)))
    if result.status == "failed":
        return []
    if names := result.not_reached:
        more = [f"{len(names) - _MOST_NAMED} more in .not_reached"] * (len(names) > _MOST_NAMED)
        sides = "; ".join(names[:_MOST_NAMED] + more)
        result.notes.append(f"No trial took the other side of: {sides}.")
    branches = {s.decision.source: s for s in reach.one_sided("branch")[::-1]}
    for seen in [*branches.values(), *far][:_MOST_FORCED]:
        if not seen.side and _other_side_matters(plan, seen):
            beyond = f"the model's code changes at {seen.too_far}, which is too large to try"
            return [Doubt(beyond if seen.too_far else BRANCH_UNTRIED, seen.decision.source)]
    return []


def _name(seen: Seen) -> str:
    decision = seen.decision
    words = [decision.text, str(decision.source or ""), seen.too_far and f"from {seen.too_far}"]
    return ", ".join(filter(None, words))


def _other_side_matters(plan: Plan, seen: Seen) -> bool:
    """It doesn't if it only raises, or changes nothing."""
    (outcome,), example = seen.outcomes, plan.signature.examples
    roles = {plan.signature[index].role for index in seen.decision.inputs}
    if roles == {Role.MASK}:  # it has met full, ragged, reversed and empty ones
        return False
    if not isinstance(outcome, bool):
        return seen.decision.kind == "branch"
    try:
        other = plan.reference.forced(example, {seen.decision.key: not outcome})
        return not agree(plan.reference.forced(example, {}), other)
    except RunError:
        return False


def _for_lack_of_memory(plan: Plan, result: Comparison) -> list[str]:
    """Note the sizes that were skipped, and return the doubts that this leaves."""
    if not plan.too_large:
        return []
    first = next(iter(plan.too_large.values()))
    result.notes.append(
        f"Not checked, for lack of memory: {'; '.join(plan.too_large)}. The first {first.shortage}."
    )
    single = (a for a in plan.sizes if len({trial.sizes[a] for trial in result.trials}) == 1)
    untried = [f"another {axis} size" for axis in single if axis not in plan.stuck]
    untried += ["a second input"] * (len(result.trials) == 1)
    return [f"there is no memory to try {what}. Give a smaller input" for what in untried]
