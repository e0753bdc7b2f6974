"""The promote step, and the two things that a person can do instead: promote and roll back."""

import shlex
import time
from dataclasses import asdict, dataclass
from typing import Any, Self

from cdnet.artifacts.model import ModelCard
from cdnet.cohort.text import normalize_column, normalize_name
from cdnet.errors import Refusal
from cdnet.graph.history import started
from cdnet.graph.monitor import clear_refusal
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.mil.statistics import Estimate
from cdnet.promotion import gate
from cdnet.promotion.gate import Verdict
from cdnet.promotion.known_labels import KnownLabels
from cdnet.promotion.registry import Decision, Registry, target_of_run
from cdnet.store import tables
from cdnet.store.keys import digest
from cdnet.store.uris import join, local_path, relative
from cdnet.wording import examples


@dataclass(frozen=True)
class _Candidate:
    run: Run
    model: str
    predictions: str
    card: ModelCard
    slides: list[PlannedSlide]
    auc: Estimate

    @classmethod
    def of(cls, run: Run) -> Self:
        results = run.receipts("evaluate", required=True)[0].results
        model, predictions = run.here(results["model"]), run.still_here(results["predictions"])
        card = ModelCard.at(model)
        scored = set(tables.read_table(local_path(predictions))["slide_id"].to_pylist())
        slides = [slide for slide in run.plan.slides if slide.slide_id in scored]
        return cls(run, model, predictions, card, slides, Estimate(**results["metrics"]["auc"]))

    @property
    def basis(self) -> str:
        """Test slides are no part of it: with more of them, it is still the model that was rolled back."""
        return digest(self.card.encoder, self.card.tiling, self.card.mil, self._cases(tested=False))

    @property
    def trial(self) -> str:
        return digest(self.run.settings.retrain, self._cases(tested=True))

    @property
    def target(self) -> str:
        return self.run.settings.cohort.label_column

    @property
    def cut_short(self) -> bool:
        """Whether the run is a trial. An encoder that the user named is their own choice, however it was trained."""
        plan = self.run.plan
        return bool(self.card.learnt_from.caveat) and (plan.trains_encoder or plan.keeps_encoder)

    def registry(self) -> Registry:
        assert self.run.plan.project
        return Registry(self.run.store.storage, self.run.plan.project, self.target)

    def decision(self, **fields: Any) -> Decision:
        plan = self.run.plan
        demo_folder = join(self.run.first_store or plan.store, "demo")
        return Decision(
            target=self.target,
            run=plan.run_id,
            model=relative(self.model, plan.store),
            basis=self.basis,
            auc=self.auc,
            cut_short=self.cut_short,
            demo=all(slide.path.startswith(f"{demo_folder}/") for slide in self.slides),
            **fields,
        )

    def _cases(self, tested: bool) -> list[str]:
        return sorted(
            digest(slide.content, slide.mpp, slide.regions_content, normalize_name(case.label), case.validates)
            for slide in self.slides
            if (case := slide.case) and (case.side == "test") == tested
        )


def promote(run: Run, may_score: bool = True) -> bool:
    """False, with nothing decided, if the model in use has slides to score and this task is too small for that."""
    if not run.settings.retrain.promote:
        return True
    assert run.plan.project and run.plan.scheme
    if run.plan.scheme.patients_cross:
        run.note("This run's model is not put in use, since some of its test patients were also trained on.")
        return True
    candidate = _Candidate.of(run)
    registry = candidate.registry()
    while True:
        known = KnownLabels() if _replaces_a_trial(candidate, registry) else KnownLabels.of(registry)
        changed, among = known.changes(candidate.slides)
        outcome = _judge(candidate, registry, known, changed, among, may_score)
        if outcome is None:
            return False
        if isinstance(outcome, str) or outcome in registry.decisions or registry.append(outcome):
            break

    assert registry.in_use
    promotion = {"in_use": registry.uri(registry.in_use), "labels_changed": len(changed) / max(1, among)}
    if isinstance(outcome, str):
        promotion |= {"action": "unchanged", "reason": outcome, "difference": None}
        run.note(f"The model in use stays. {outcome}")
    else:
        difference = outcome.difference and asdict(outcome.difference)
        promotion |= {"action": outcome.action, "reason": outcome.reason, "difference": difference}
        _tell(run, outcome)
    run.record("promote", TaskResult(results={"promotion": promotion}))
    return True


def _tell(run: Run, decision: Decision) -> None:
    by_hand = f"cdnet models promote {run.plan.run_id} --store {shlex.quote(run.plan.store)}"
    if decision.action == "refused":
        run.warn(f"This run's model is not promoted. {decision.reason} To use it all the same: {by_hand}")
    elif decision.is_provisional:
        run.note(
            f"This trial's model stands in for the target {decision.target} until a full run has one. "
            f"{decision.reason} For `cdnet predict` to take it unasked: {by_hand}"
        )
    else:
        run.note(f"This run's model is now in use for the target {decision.target}. {decision.reason}")


def _replaces_a_trial(candidate: _Candidate, registry: Registry) -> bool:
    return bool(registry.in_use and registry.in_use.is_provisional and not candidate.cut_short)


def _judge(
    candidate: _Candidate, registry: Registry, known: KnownLabels, changed: list[str], among: int, may_score: bool
) -> Decision | str | None:
    """A new decision, an earlier one that stands, why there is nothing to decide, or None if that takes scoring."""
    run, in_use, basis, trial = candidate.run, registry.in_use, candidate.basis, candidate.trial
    rules = run.settings.retrain
    earlier = [decision for decision in registry.decisions if decision.basis == basis]
    # A refusal stands whatever is in use later, or a rollback would let the same model in with nothing new.
    standing = next((d for d in reversed(earlier) if d.action == "refused" and d.trial == trial), None)

    if not in_use:
        verdict = Verdict(True, "It is the project's first for that target.")
    elif _replaces_a_trial(candidate, registry):
        verdict = Verdict(True, "It replaces a trial's.")
    elif len(changed) / max(1, among) > rules.max_label_changes:
        share = f"{len(changed):,} of the {among:,} known labels"
        reason = f"{share} have changed, over {rules.max_label_changes * 100:g}%: {examples(changed, 5)}."
        verdict = Verdict(False, f"{reason} {gate.ANOTHER_TARGET}")
    elif in_use.basis == basis:
        if not _fault(registry.uri(in_use)):
            return "It was trained on the same slides, labels and settings as this run's."
        verdict = Verdict(True, "It is the model in use, made again after its files were lost.")
    elif any(decision.action != "refused" for decision in earlier):
        return "This run's model was in use before, and has been replaced or rolled back."
    elif standing and standing.final:
        return standing
    elif candidate.cut_short and not in_use.cut_short:
        return "This run is a trial, since its pre-training was cut short."
    elif started(in_use.run) > started(run.plan.run_id):
        return "It comes from a run that began after this one."
    elif fault := _fault(registry.uri(in_use)):
        verdict = Verdict(False, f"The model in use cannot be compared with. {fault}", final=False)
    elif not may_score:
        return None
    else:
        verdict = gate.compare(run, candidate.card, candidate.predictions, registry.uri(in_use), known)

    if standing and not verdict.passed and standing.reason == verdict.reason:
        return standing
    return candidate.decision(
        action="promoted" if verdict.passed else "refused",
        reason=verdict.reason,
        difference=verdict.difference,
        trial=trial,
        final=verdict.final,
        labels=known.with_new(candidate.slides).save(registry) if verdict.passed else "",
    )


def promote_by_hand(run: Run) -> Registry:
    """Skips the gate, and takes the run's labels as the known ones."""
    if not (run.plan.project and run.receipts("evaluate")):
        raise Refusal(f"Run {run.plan.run_id} trained no model.")
    candidate = _Candidate.of(run)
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
    judged = [earlier for earlier in registry.decisions if earlier.trial]
    if judged and (judged[-1].action, judged[-1].basis) == ("refused", decision.basis):
        clear_refusal(candidate.run)
    return registry


def _is_in_force(decision: Decision, in_use: Decision | None) -> bool:
    if not in_use or in_use.is_provisional:
        return False
    return (in_use.model, in_use.labels) == (decision.model, decision.labels)


def roll_back(registry: Registry) -> None:
    if len(registry.succession) < 2:
        raise Refusal(f"Project {registry.project} has no model before the one in use for {registry.target}.")
    earlier, in_use = registry.succession[-2:]
    if fault := _fault(registry.uri(earlier)):
        raise Refusal(f"The model of run {earlier.run} cannot be restored. {fault}")
    target = ModelCard.at(registry.uri(earlier)).target or target_of_run(registry.storage, earlier.run)
    if normalize_column(target) != normalize_column(registry.target):
        raise Refusal(
            f"The model before predicts {target}, and not {registry.target}. "
            f"To put it in use for its own target: cdnet models promote {earlier.run}"
        )
    changes = {"action": "restored", "reason": f"In place of {in_use.run}.", "trial": None, "difference": None}
    if not registry.append(earlier.model_copy(update=changes | {"time": time.time()})):
        raise Refusal("A decision was made about this project's models meanwhile. See `cdnet models`, and try again.")


def _fault(model: str) -> str | None:
    try:
        ModelCard.at(model).check_folder(model)
        local_path(model)  # checks every file
    except Refusal as error:
        return str(error)
    return None
