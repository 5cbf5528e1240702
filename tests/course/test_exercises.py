"""Every exercise, on its solution, its stub, and the answers in `answers/`."""

import os
import textwrap
import tomllib
from pathlib import Path

import numpy as np
import pytest
from answering import STUBS, feedback_on

from kit.course.exercises import EXERCISES

FILES = sorted(Path(__file__).with_name("answers").glob("*.toml"))
LISTED = [tomllib.loads(path.read_text("utf-8")) for path in FILES]
WRONG = [answer for file in LISTED for answer in file.get("wrong", [])]
RIGHT = [answer for file in LISTED for answer in file.get("right", [])]
each_exercise = pytest.mark.parametrize("exercise", EXERCISES, ids=lambda e: e.name)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def same_cases(monkeypatch):
    """A judge draws new cases at every check. Set KIT_TEST_SEED to try others."""
    generator, chosen = np.random.default_rng, int(os.environ.get("KIT_TEST_SEED", 0))
    monkeypatch.setattr(np.random, "default_rng", lambda seed=chosen: generator(seed))


def test_the_notebooks_hold_every_exercise():
    assert sorted(STUBS) == sorted(exercise.name for exercise in EXERCISES)
    assert len(EXERCISES) >= 25


@each_exercise
def test_the_solution_passes(exercise):
    feedback = feedback_on(exercise.name, exercise.solution_code)
    assert feedback.ok, feedback


@each_exercise
def test_the_stub_fails_and_offers_hints_in_steps(exercise):
    feedback = feedback_on(exercise.name)
    assert not feedback.ok and "Your code ran" not in feedback.message
    assert len(exercise.hints) >= 2
    assert feedback._repr_html_().count("<details>") >= len(exercise.hints) + 1
    assert sum(answer["exercise"] == exercise.name for answer in WRONG) >= 3
    assert any(answer["exercise"] == exercise.name for answer in RIGHT)


@pytest.mark.parametrize("answer", WRONG, ids=lambda answer: answer["exercise"])
def test_a_plausible_wrong_answer_is_told_what_is_wrong(answer):
    feedback = feedback_on(answer["exercise"], textwrap.dedent(answer["code"]))
    assert feedback.status == "failed"
    assert answer["told"] in feedback.message


@pytest.mark.parametrize("answer", RIGHT, ids=lambda answer: answer["exercise"])
def test_another_right_answer_passes(answer):
    feedback = feedback_on(answer["exercise"], textwrap.dedent(answer["code"]))
    assert feedback.ok, feedback


@pytest.mark.parametrize(
    ("body", "status", "told"),
    [
        ('"""Soon."""', "inconclusive", "in place of the ..."),
        ("raise NotImplementedError", "inconclusive", "in place of the ..."),
        ("(size + before + after - kernel) // stride + 1", "failed", "`return` missing"),
        ("import torch; torch.nn.Module()(size)", "failed", "raised NotImplementedError"),
    ],
)
def test_only_an_untouched_stub_is_not_started(body, status, told):
    code = f"def output_size(size, kernel, stride, before, after):\n    {body}"
    (name,) = (name for name, (_, stub) in STUBS.items() if "def output_size" in stub)
    feedback = feedback_on(name, code)
    assert feedback.status == status and told in feedback.message
