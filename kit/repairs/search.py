"""Trying drafts until one holds, and finding whether another one holds as well."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from kit.core import progress
from kit.core.specs import InputSpec
from kit.diagnosis.examine import examine
from kit.graph.onnx_file import OnnxFile
from kit.render.blocks import count
from kit.repairs.draft import Draft, Wishes
from kit.repairs.mending import Picks, in_words
from kit.repairs.proof import FixVerifier, Verification, same_numbers
from kit.repairs.result import Fix, FixCandidate

_MAX_DRAFTS = 32
_MAX_DRAFTS_UNAIDED = 6  # with no reference, a draft only has to run


class DraftSearch:
    """Each `Fix` that it gives has a file of its own, somewhere in `scratch`."""

    def __init__(
        self,
        original: OnnxFile,
        wishes: Wishes,
        specs: Mapping[str, InputSpec],
        reference: Any,
        scratch: Path,
    ) -> None:
        self.original, self.wishes, self.specs = original, wishes, specs
        self.reference, self.scratch = reference, scratch
        progress.step(f"Checking {original.path.name}")
        self.before = examine(original)

    def best(self, picks: Picks) -> Fix:
        """The first draft that doesn't fail, else the first. The user's `picks` always stand."""
        budget, first = _MAX_DRAFTS_UNAIDED if self.reference is None else _MAX_DRAFTS, None
        for draft, result in islice(self._drafts(picks), budget):
            if result.status != "failed":
                if result.ok and self.reference is None:
                    self._doubt(draft, result, len(picks))
                return result
            if first:
                shutil.rmtree(result.path.parent, ignore_errors=True)
            first = first or result
        assert first
        return first

    def _drafts(self, given: Picks) -> Iterator[tuple[Draft, Fix]]:
        """The best repairs first, then the runners-up, those that differ least before the rest."""
        queue = [given]
        for picks in queue:
            draft, result = self._tried(picks)
            yield draft, result
            made = draft.mender.picked
            for turn, finding in list(enumerate(draft.mender.choices))[len(picks) :]:
                queue += [(*made[:turn], pick + 1) for pick in range(1, len(finding.repairs))]

    def _tried(self, picks: Picks) -> tuple[Draft, Fix]:
        path = Path(tempfile.mkdtemp(dir=self.scratch), "fixed.onnx")
        # One check usually shows every fault. Only if more turn up is each repair checked singly.
        for at_once in (False,) if any(pick > 1 for pick in picks[:-1]) else (True, False):
            draft = Draft(self.original, self.before, self.wishes, picks, at_once)
            draft.file.save(path)
            progress.step("Checking the result")
            after = examine(fixed := OnnxFile.open(path))
            if not draft.leaves_work(after):
                break
        draft.mender.require_picks_used()
        if after.errors:
            message = f"Not repaired: the result has {count(len(after.errors), 'error')}."
            found = Verification("failed", "none", message)
        else:
            verifier = FixVerifier(self.original, draft, fixed, path.parent)
            found = verifier.verify(self.specs, self.reference)
        obstacles = draft.obstacles() if found.status == "failed" else ""
        return draft, Fix(
            found.status,
            f"{obstacles} {found.message}".strip(),
            path,
            self.original.path,
            draft.changes,
            found.proof,
            draft.alternatives,
            self.before,
            after,
            found.comparison,
        )

    def _doubt(self, draft: Draft, result: Fix, settled: int) -> None:
        """Make the result inconclusive at the first choice that nothing settles."""
        made = draft.mender.picked
        for turn, finding in list(enumerate(draft.mender.choices))[settled:]:
            chosen, *later = finding.repairs[made[turn] - 1 :]
            candidates = [FixCandidate(in_words(finding, chosen), list(made[: turn + 1]))]
            for pick, repair in enumerate(later, made[turn] + 1):
                # Where the best repair failed, nothing says that the next one stands out.
                contends = repair.rival or made[turn] > 1
                if contends and self._differs(result, picks := (*made[:turn], pick)):
                    candidates.append(FixCandidate(in_words(finding, repair), list(picks)))
            doubt = finding.repairs[0].doubt
            if candidates[1:]:
                doubt = f"{len(candidates)} repairs fit, and they give different numbers"
            if doubt:
                result.status, result.candidates = "inconclusive", candidates
                result.message = f"Not settled: {doubt}. The file has the first candidate."
                return

    def _differs(self, result: Fix, picks: Picks) -> bool:
        """Whether these picks give a file that works too, with other numbers."""
        _, other = self._tried(picks)
        differs = other.status != "failed" and not same_numbers(result.path, other.path, self.specs)
        shutil.rmtree(other.path.parent, ignore_errors=True)
        return differs
