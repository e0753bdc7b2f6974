"""What a person can do in place of the gate: promote a run's model, or go back to the one before."""

import shlex
import time

from cdnet.artifacts.model import ModelCard
from cdnet.cohort.text import normalize_column
from cdnet.errors import Refusal
from cdnet.graph.monitor import clear_refusal
from cdnet.graph.run import Run
from cdnet.promotion.candidate import Candidate, why_unusable
from cdnet.promotion.known_labels import KnownLabels
from cdnet.promotion.registry import Decision, Registry, target_of_run


def promote_by_hand(run: Run) -> Registry:
    """Skips the gate, and takes the run's labels as the known ones."""
    if not (run.plan.project and run.recorded("evaluate")):
        raise Refusal(f"Run {run.plan.run_id} trained no model.")
    candidate = Candidate.of(run)
    registry = candidate.registry()
    if run.plan.scheme and run.plan.scheme.patients_cross:
        raise Refusal(
            f"Run {run.plan.run_id} trained on some of its test patients, so its model has had no fair test and is "
            f"not put in use. To try it all the same: cdnet predict --model {shlex.quote(candidate.model)}"
        )
    candidate.card.check_folder(candidate.model)
    labels = KnownLabels().with_new(candidate.slides).save(registry)
    decision = candidate.decision(action="promoted by hand", reason="", labels=labels)
    while not _is_in_force(decision, registry.in_use):
        if registry.append(decision):
            break
    by_gate = [earlier for earlier in registry.decisions if earlier.trial]
    if by_gate and by_gate[-1].action == "refused" and by_gate[-1].basis == decision.basis:
        clear_refusal(run)
    return registry


def _is_in_force(decision: Decision, in_use: Decision | None) -> bool:
    if not in_use or in_use.is_provisional:
        return False
    return in_use.model == decision.model and in_use.labels == decision.labels


def roll_back(registry: Registry) -> None:
    if len(registry.succession) < 2:
        raise Refusal(f"Project {registry.project} has no model before the one in use for {registry.target}.")
    earlier, in_use = registry.succession[-2:]
    if problem := why_unusable(registry.uri(earlier)):
        raise Refusal(f"The model of run {earlier.run} cannot be restored. {problem}")
    target = ModelCard.at(registry.uri(earlier)).target or target_of_run(registry.storage, earlier.run)
    if normalize_column(target) != normalize_column(registry.target):
        raise Refusal(
            f"The model before predicts {target}, and not {registry.target}. "
            f"To put it in use for its own target: cdnet models promote {earlier.run}"
        )
    changes = {"action": "restored", "reason": f"In place of {in_use.run}.", "trial": None, "difference": None}
    if not registry.append(earlier.model_copy(update=changes | {"time": time.time()})):
        raise Refusal("A decision was made about this project's models meanwhile. See `cdnet models`, and try again.")
