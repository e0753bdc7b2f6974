"""The decision about a candidate, given a project's earlier decisions."""

from cdnet.graph.history import start_time
from cdnet.promotion import gate
from cdnet.promotion.candidate import Candidate, why_unusable
from cdnet.promotion.gate import GateVerdict
from cdnet.promotion.known_labels import KnownLabels
from cdnet.promotion.registry import Decision, Registry
from cdnet.wording import examples


class Review:
    def __init__(self, candidate: Candidate, registry: Registry) -> None:
        self._candidate = candidate
        self._registry = registry
        in_use = registry.in_use
        self._replaces_trial = bool(in_use and in_use.is_provisional and not candidate.is_trial)
        task = candidate.card.task
        is_same_kind = in_use and in_use.metric == task.metric  # The gate refuses another kind of task.
        self._known = KnownLabels.of(registry) if is_same_kind and not self._replaces_trial else KnownLabels()
        self._changed, self._n_known = self._known.changes(candidate.slides, task)
        self.changed_share = len(self._changed) / max(1, self._n_known)
        self._training = candidate.training_fingerprint
        self._test = candidate.test_fingerprint
        self._earlier = [decision for decision in registry.decisions if decision.basis == self._training]
        # A refusal stands whatever is in use later. Otherwise a rollback would let the same model in.
        refusals = [earlier for earlier in self._earlier if earlier.action == "refused" and earlier.trial == self._test]
        self._refusal = refusals[-1] if refusals else None

    def without_scoring(self) -> GateVerdict | None:
        """Returns the verdict, or None if the two models must be compared on the test slides."""
        in_use = self._registry.in_use
        if not in_use:
            return GateVerdict("promoted", "It is the project's first model for this column.")
        if self._replaces_trial:
            return GateVerdict("promoted", "It replaces a model from a trial run.")
        return self._refuse_changed_labels() or self._if_seen_before(in_use) or self._if_not_comparable(in_use)

    def by_scoring(self) -> GateVerdict:
        assert self._registry.in_use
        return gate.compare(self._candidate, self._registry.uri(self._registry.in_use), self._known)

    def record(self, verdict: GateVerdict) -> bool:
        """Adds a new decision to the registry. Returns False if another run's decision came first."""
        is_repeated = self._refusal and verdict.action == "refused" and verdict.reason == self._refusal.reason
        if verdict.action == "unchanged" or is_repeated:
            return True
        labels = ""
        if verdict.action == "promoted":
            labels = self._known.with_new(self._candidate.slides).save(self._registry)
        return self._registry.append(self._candidate.decision(**vars(verdict), trial=self._test, labels=labels))

    def _refuse_changed_labels(self) -> GateVerdict | None:
        limit = self._candidate.run.settings.retrain.max_label_changes
        if self.changed_share <= limit:
            return None
        return GateVerdict(
            "refused",
            f"{len(self._changed):,} of the {self._n_known:,} known labels have changed, over {limit * 100:g}%: "
            f"{examples(self._changed)}. {gate.ANOTHER_TARGET}",
        )

    def _if_seen_before(self, in_use: Decision) -> GateVerdict | None:
        if in_use.basis == self._training:
            if why_unusable(self._registry.uri(in_use)):
                return GateVerdict("promoted", "It is the model in use, made again after its files were lost.")
            return GateVerdict("unchanged", "It was trained on the same slides, labels and settings as this run's.")
        if any(decision.action != "refused" for decision in self._earlier):
            return GateVerdict("unchanged", "This run's model was in use before, and has been replaced or rolled back.")
        if self._refusal and self._refusal.final:
            return GateVerdict("refused", self._refusal.reason, self._refusal.difference)
        return None

    def _if_not_comparable(self, in_use: Decision) -> GateVerdict | None:
        if self._candidate.is_trial and not in_use.cut_short:
            return GateVerdict("unchanged", "This run is a trial, since its pre-training was cut short.")
        if start_time(in_use.run) > start_time(self._candidate.run.plan.run_id):
            return GateVerdict("unchanged", "It comes from a run that began after this one.")
        if problem := why_unusable(self._registry.uri(in_use)):
            return GateVerdict("refused", f"The model in use cannot be compared with. {problem}", final=False)
        return None
