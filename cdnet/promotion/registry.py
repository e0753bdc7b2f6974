"""A project's models: every decision made about one, and from those, which is in use for each target."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from pydantic import Field

from cdnet.cohort.text import normalize_column
from cdnet.errors import Refusal
from cdnet.graph.plan import DEFAULT_TARGET, Plan
from cdnet.mil.statistics import Estimate
from cdnet.store.outputs import open_storage
from cdnet.store.project import Journal
from cdnet.store.records import Record
from cdnet.store.storage import Storage
from cdnet.store.uris import join
from cdnet.wording import examples

DEMO_PROJECT = "demo"
_ROLLBACKS_KEPT = 5


class Decision(Record):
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
    """Its place within the store, which can be moved."""
    basis: str
    """A digest of what the model was made from. A model that is made again has the same one."""
    labels: str
    """Names the labels that later candidates are held to while this model is in use."""
    trial: str | None = None
    """A digest of the test slides and the settings with which the gate judged it."""
    final: bool = True
    """False for a refusal that the same trial may overturn."""
    auc: Estimate
    difference: Estimate | None = None
    """In AUC, from the model that was in use."""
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
        self._catch_up()

    @property
    def succession(self) -> list[Decision]:
        """The model in use, last, after those that rollbacks would restore."""
        return _succession(self.decisions)

    @property
    def in_use(self) -> Decision | None:
        return next(reversed(self.succession), None)

    @property
    def is_the_demos(self) -> bool:
        return self.project == DEMO_PROJECT or self.succession[-1].demo

    def uri(self, decision: Decision) -> str:
        return join(self.storage.uri(), decision.model)

    def append(self, decision: Decision) -> bool:
        """False if another decision came first. The registry then holds that one, and the caller must think again."""
        appended = self._journal.append(decision)
        self._catch_up()
        return appended

    def _catch_up(self) -> None:
        self.decisions += [
            d
            for d in _unread(self.storage, self._journal)
            if normalize_column(d.target) == normalize_column(self.target)
        ]


def _succession(decisions: Sequence[Decision]) -> list[Decision]:
    line: list[Decision] = []
    for decision in decisions:
        if decision.action == "restored":
            line[-2:] = [decision]
        elif decision.action != "refused":
            line = [*(earlier for earlier in line if earlier.basis != decision.basis), decision]
    return line


def _unread(storage: Storage, journal: Journal) -> list[Decision]:
    """Decisions of version 1 name no target. They stay together, under that of the model that they left in use."""
    decisions = [Decision.parse(*found) for found in journal.unread()]
    if line := _succession([decision for decision in decisions if not decision.target]):
        target = target_of_run(storage, line[-1].run)
        for decision in decisions:
            decision.target = decision.target or target
    return decisions


def target_of_run(storage: Storage, run_id: str) -> str:
    plan = Plan.recall(storage, f"runs/{run_id}/plan.json")
    return plan.settings.cohort.label_column if plan else DEFAULT_TARGET


def registries(storage: Storage, project: str | None = None, target: str | None = None) -> list[Registry]:
    """One for each project and target that has a model."""
    found = []
    for name in [project] if project else storage.children("projects"):
        decisions = _unread(storage, Journal(storage, name, "models"))
        spellings = {normalize_column(decision.target): decision.target for decision in decisions}
        for key, spelling in spellings.items():
            if not target or key == normalize_column(target):
                found.append(Registry(storage, name, spelling))
    return found


def the_only(found: Sequence[Registry]) -> Registry:
    """Of one or more. If there are several, the refusal names the options that choose."""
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


def with_a_model(
    storage: Storage, project: str | None, target: str | None, advice: str = "`cdnet run` makes one."
) -> list[Registry]:
    """As `registries`, but finding none is refused."""
    if found := registries(storage, project, target):
        return found
    where = f"Project {project} of the store" if project else "The store"
    if others := {registry.target for registry in registries(storage, project)}:
        raise Refusal(f"{where} {storage.uri()} has no model in use for {target}, only for: {examples(sorted(others))}")
    raise Refusal(f"{where} {storage.uri()} has no model in use. {advice}")


def the_registry(store: str, project: str | None, target: str | None = None) -> Registry:
    """The only one that fits. The demo's counts only if there is no other."""
    found = with_a_model(open_storage(store), project, target)
    return the_only([registry for registry in found if not registry.is_the_demos] or found)


def kept_models(storage: Storage) -> list[tuple[str, str]]:
    """URIs and runs of each target's model in use, those that a few rollbacks restore, and its last candidate."""
    kept: dict[str, str] = {}
    for registry in registries(storage):
        judged = [decision for decision in registry.decisions if decision.trial]
        kept |= {registry.uri(d): d.run for d in (*registry.succession[-1 - _ROLLBACKS_KEPT :], *judged[-1:])}
    return list(kept.items())


def superseded_models(storage: Storage) -> set[str]:
    """The places of the models that may go, unless they are among the `kept_models`.

    Two targets may have one column name, in two sheets. Only the gate's comparison shows that two models predict the
    same thing. So a model stays if it was refused without one, or was on either side of a promotion by hand.
    """
    judged, uncompared = set(), set()
    for registry in registries(storage):
        for at, decision in enumerate(registry.decisions):
            judged.add(decision.model)
            if decision.action == "refused" and not decision.difference:
                uncompared.add(decision.model)
            elif decision.action == "promoted by hand":
                replaced = _succession(registry.decisions[:at])[-1:]
                uncompared.update(one.model for one in (decision, *replaced))
    return judged - uncompared
