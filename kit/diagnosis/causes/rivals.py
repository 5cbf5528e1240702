"""How far the best explanation of a fault stands out from the others."""

from dataclasses import replace

from kit.core.findings import Repair
from kit.core.specs import shape_text
from kit.diagnosis.causes.blame import CLOSE, Explanation, Inquiry
from kit.diagnosis.causes.candidates import Candidate
from kit.diagnosis.causes.input_changes import InputChange
from kit.diagnosis.subject import Subject

_CLEAR_LEAD = 0.7  # in cost. A convention, such as padding a pool at its end, is worth more
_FAR_FETCHED = 2.3  # in effort
_PLAIN = 1.4  # in cost
_MAX_RUNNERS_UP = 8


def runners_up(found: list[Explanation]) -> list[Repair]:
    """The repairs of all but the best, with those marked that come close to it."""
    best, repairs = found[0], []
    for other in found[1:]:
        what_if, lead = other.what_if, other.cost - best.cost
        if lead > CLOSE:
            break
        if isinstance(what_if, Candidate):
            repair = what_if.repair
        elif isinstance(best.what_if, InputChange):
            continue  # the finding names the sizes that the input may have
        else:
            shape = shape_text(what_if.facts[what_if.name].shape)
            repair = (*what_if.repairs, Repair(f'give "{what_if.name}" the shape {shape}'))[0]
        repairs.append(replace(repair, rival=lead < _CLEAR_LEAD))
    return repairs[:_MAX_RUNNERS_UP]


def doubt_about(best: Explanation, others: list[Repair]) -> str:
    """Why the best repair may be wrong, even if no other one can be made."""
    for other in others:
        if other.rival and not other.edits:
            return f"it may as well be right to {other.description}, which no tool can do"
    if best.effort > _FAR_FETCHED:
        return "the repair fits, but it is an unusual one, so the fault may lie elsewhere"
    return ""


def plain_slip(subject: Subject) -> str | None:
    """The node, if one likely change to it makes the whole file agree with itself."""
    for fault in subject.run.faults[:1]:
        for best in Inquiry(subject, fault.step, fault).explanations()[:1]:
            if isinstance(best.what_if, Candidate) and best.cost < _PLAIN:
                return best.what_if.change.step.name
    return None
