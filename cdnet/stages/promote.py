"""Puts the run's model in use, if it is shown to be no worse than the one that is."""

import shlex
from dataclasses import asdict
from typing import Any, TypedDict

from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.graph.stage import Stage
from cdnet.promotion.candidate import Candidate
from cdnet.promotion.gate import GateVerdict
from cdnet.promotion.review import Review


class Promoted(TypedDict, total=False):
    promotion: dict[str, Any]


class PromoteStage(Stage[Promoted]):
    resources = "cpu"
    on_demand = True

    def run(self, run: Run) -> TaskResult:
        if not run.settings.retrain.promote:
            return TaskResult()
        if _patients_cross(run):
            run.note("This run's model is not put in use, since some of its test patients were also trained on.")
            return TaskResult()
        candidate = Candidate.of(run)
        registry = candidate.registry()
        while True:  # If another run decides first, the model in use may be a different one.
            review = Review(candidate, registry)
            verdict = review.without_scoring() or review.by_scoring()
            if review.record(verdict):
                break

        _tell(candidate, verdict)
        assert registry.in_use
        promotion = {
            "in_use": registry.uri(registry.in_use),
            "labels_changed": review.changed_share,
            "action": verdict.action,
            "reason": verdict.reason,
            "difference": verdict.difference and asdict(verdict.difference),
        }
        return TaskResult(results=Promoted(promotion=promotion))

    def needs_worker(self, run: Run) -> bool:
        """Whether the model in use must score the test slides, which may take embedding them."""
        if not run.settings.retrain.promote or _patients_cross(run):
            return False
        candidate = Candidate.of(run)
        return Review(candidate, candidate.registry()).without_scoring() is None


STAGE = PromoteStage()


def _patients_cross(run: Run) -> bool:
    return bool(run.plan.scheme and run.plan.scheme.patients_cross)


def _tell(candidate: Candidate, verdict: GateVerdict) -> None:
    run = candidate.run
    by_hand = f"cdnet models promote {run.plan.run_id} --store {shlex.quote(run.plan.store)}"
    if verdict.action == "unchanged":
        run.note(f"The model in use stays. {verdict.reason}")
    elif verdict.action == "refused":
        run.warn(f"This run's model is not promoted. {verdict.reason} To use it all the same: {by_hand}")
    elif candidate.is_trial:
        run.note(
            f"This model of the column {candidate.target!r} comes from a trial run, so `cdnet predict` will not take "
            f"it by default, and a full run's model will replace it. To use it all the same: {by_hand}"
        )
    else:
        run.note(f"This run's model is now in use for the column {candidate.target!r}. {verdict.reason}")
