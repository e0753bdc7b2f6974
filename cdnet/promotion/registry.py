"""A project's model registry: the log of promotion decisions, and the model in use that follows from it."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from pydantic import Field

from cdnet.cohort.text import normalize_column
from cdnet.config.cohort import DEFAULT_TARGET
from cdnet.errors import Refusal
from cdnet.graph.plan import Plan
from cdnet.statistics.estimate import Estimate
from cdnet.store.outputs import open_storage
from cdnet.store.project import Journal
from cdnet.store.records import Record
from cdnet.store.storage import Storage
from cdnet.store.uris import join
from cdnet.wording import examples

DEMO_PROJECT = "demo"
_ROLLBACKS_KEPT = 5


class Decision(Record):
    """One entry in the log: a model was promoted, refused or restored."""

    FORMAT = "decision"
    VERSION = 2
    target: str = ""
    """The label column that the model learnt from. Version 1 does not record it."""
    action: Literal["promoted", "refused", "promoted by hand", "restored"]
    reason: str
    time: float = Field(default_factory=time.time)
    run: str
    """The run that made the model."""
    model: str
    """The model's path relative to the store, so that the store can be moved."""
    basis: str
    """The training fingerprint: a digest of the model's training slides, labels and settings."""
    labels: str
    """The key of the `KnownLabels` that later candidates are checked against while this model is in use."""
    trial: str | None = None
    """The test fingerprint: a digest of the test slides and the gate's settings. None if the gate did not decide."""
    final: bool = True
    """False for a refusal that a later run may overturn with the same test fingerprint."""
    auc: Estimate
    """Undefined for a task without classes."""
    metric: str = "auc"
    """The main metric of the model's task."""
    score: Estimate | None = None
    """That metric on the test slides. Version 1 has only `auc`."""
    difference: Estimate | None = None
    """The difference in that metric from the model that was in use."""
    cut_short: bool = False
    """Whether the run was a trial, whose pre-training was too short to give a useful encoder."""
    demo: bool = False
    """Whether the model learnt from the demo's slides."""

    @property
    def is_provisional(self) -> bool:
        """Whether this is a trial's model that no person has chosen."""
        return self.cut_short and self.action == "promoted"


@dataclass
class Registry:
    """The models of one target of a project. All the project's targets share one journal."""

    storage: Storage
    project: str
    target: str = DEFAULT_TARGET
    decisions: list[Decision] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._journal = Journal(self.storage, self.project, "models")
        self._refresh()

    @property
    def succession(self) -> list[Decision]:
        """The models that rollbacks would restore, oldest first, followed by the model in use."""
        return _succession(self.decisions)

    @property
    def in_use(self) -> Decision | None:
        return next(reversed(self.succession), None)

    @property
    def is_demo(self) -> bool:
        return self.project == DEMO_PROJECT or self.succession[-1].demo

    def uri(self, decision: Decision) -> str:
        return join(self.storage.uri(), decision.model)

    def append(self, decision: Decision) -> bool:
        """Returns False if another process appended a decision first. The caller must then decide again."""
        appended = self._journal.append(decision)
        self._refresh()
        return appended

    def _refresh(self) -> None:
        for decision in _read_new(self.storage, self._journal):
            if normalize_column(decision.target) == normalize_column(self.target):
                self.decisions.append(decision)


def _succession(decisions: Sequence[Decision]) -> list[Decision]:
    """Replays the decisions. A promotion pushes a model onto the stack, and a rollback pops one."""
    stack: list[Decision] = []
    for decision in decisions:
        if decision.action == "restored":
            stack[-2:] = [decision]
        elif decision.action != "refused":
            stack = [earlier for earlier in stack if earlier.basis != decision.basis]
            stack.append(decision)
    return stack


def _read_new(storage: Storage, journal: Journal) -> list[Decision]:
    """Returns the journal's unread decisions.

    Decisions of version 1 name no target, so they all get the target of the model that they left in use.
    """
    decisions = [Decision.parse(*entry) for entry in journal.unread()]
    untargeted = [decision for decision in decisions if not decision.target]
    succession = _succession(untargeted)
    if succession:
        target = target_of_run(storage, succession[-1].run)
        for decision in untargeted:
            decision.target = target
    return decisions


def target_of_run(storage: Storage, run_id: str) -> str:
    plan = Plan.recall(storage, f"runs/{run_id}/plan.json")
    return plan.settings.cohort.target if plan else DEFAULT_TARGET


def registries(storage: Storage, project: str | None = None, target: str | None = None) -> list[Registry]:
    """Returns a registry for each project and target that has a model."""
    found = []
    projects = [project] if project else storage.children("projects")
    for name in projects:
        decisions = _read_new(storage, Journal(storage, name, "models"))
        spellings = {normalize_column(decision.target): decision.target for decision in decisions}
        for key, spelling in spellings.items():
            if not target or key == normalize_column(target):
                found.append(Registry(storage, name, spelling))
    return found


def only_registry(found: Sequence[Registry]) -> Registry:
    """Returns the only registry. If there are several, the refusal names the option that chooses among them."""
    if len(found) == 1:
        return found[0]
    if len({registry.project for registry in found}) == 1:
        targets = [shlex.quote(registry.target) for registry in found]
        raise Refusal(
            f"Project {found[0].project} has a model in use for several targets. "
            f"Name one with --target: {examples(targets)}"
        )
    choices = [f"{registry.project} (for {registry.target})" for registry in found]
    raise Refusal(f"Several projects have a model in use. Name one with --project: {examples(choices)}")


def require_registries(
    storage: Storage, project: str | None, target: str | None, advice: str = "`cdnet run` makes one."
) -> list[Registry]:
    """Returns the same as `registries`, but refuses if there are none."""
    found = registries(storage, project, target)
    if found:
        return found
    where = f"Project {project} of the store" if project else "The store"
    others = {registry.target for registry in registries(storage, project)}
    if others:
        raise Refusal(f"{where} {storage.uri()} has no model in use for {target}, only for: {examples(sorted(others))}")
    raise Refusal(f"{where} {storage.uri()} has no model in use. {advice}")


def find_registry(store: str, project: str | None, target: str | None = None) -> Registry:
    """Returns the only registry that matches. The demo's is taken only if there is no other."""
    found = require_registries(open_storage(store), project, target)
    real = [registry for registry in found if not registry.is_demo]
    return only_registry(real or found)


def kept_models(storage: Storage) -> list[tuple[str, str]]:
    """Returns the URI and the run of each model that `cdnet gc` must keep.

    For each target, those are the model in use, the ones that a few rollbacks would restore, and the last candidate.
    """
    kept: dict[str, str] = {}
    for registry in registries(storage):
        judged = [decision for decision in registry.decisions if decision.trial]
        for decision in registry.succession[-1 - _ROLLBACKS_KEPT :] + judged[-1:]:
            kept[registry.uri(decision)] = decision.run
    return list(kept.items())


def superseded_models(storage: Storage) -> set[str]:
    """Returns the paths of the models that `cdnet gc` may delete, unless they are among the `kept_models`.

    Two targets may have one column name, in two sheets. Only the gate's comparison shows that two models predict the
    same thing. So a model stays if it was refused without one, or was promoted or replaced by hand.
    """
    judged = set()
    uncompared = set()
    for registry in registries(storage):
        for index, decision in enumerate(registry.decisions):
            judged.add(decision.model)
            if decision.action == "refused" and not decision.difference:
                uncompared.add(decision.model)
            elif decision.action == "promoted by hand":
                replaced = _succession(registry.decisions[:index])[-1:]
                uncompared.update(each.model for each in (decision, *replaced))
    return judged - uncompared
