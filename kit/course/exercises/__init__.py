"""Every exercise of the course. Each module serves one lesson."""

from typing import Any

from kit.core.errors import KitError, did_you_mean
from kit.course.exercise import Exercise, Feedback
from kit.course.exercises import (
    batch_size,
    branches,
    core_ml,
    debugging_shapes,
    dummy_input,
    first_export,
    missing_shapes,
    own_model,
    repairing,
    same_outputs,
)

EXERCISES: tuple[Exercise, ...] = (
    *first_export.EXERCISES,
    *batch_size.EXERCISES,
    *branches.EXERCISES,
    *dummy_input.EXERCISES,
    *debugging_shapes.EXERCISES,
    *same_outputs.EXERCISES,
    *missing_shapes.EXERCISES,
    *core_ml.EXERCISES,
    *repairing.EXERCISES,
    *own_model.EXERCISES,
)


def exercise_named(name: str) -> Exercise:
    known = {exercise.name: exercise for exercise in EXERCISES}
    if name not in known:
        raise KitError(f"There is no exercise {name!r}.{did_you_mean(str(name), known)}")
    return known[name]


def check_answer(name: str, answer: Any) -> Feedback:
    """Try an answer on fresh data. In a notebook, hints and the solution unfold below it."""
    return exercise_named(name).check(answer)


def hint(name: str, step: int = 1) -> None:
    """Print one hint of an exercise. The step after the last hint is the solution."""
    exercise = exercise_named(name)
    if step > len(exercise.hints):
        print(exercise.solution_code)
    else:
        print(exercise.hints[max(step, 1) - 1])
