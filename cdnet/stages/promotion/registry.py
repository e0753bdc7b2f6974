"""A project's models: every decision made about one, and from those, which is in use."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from pydantic import Field

from cdnet.errors import Refusal
from cdnet.events import some
from cdnet.mil.statistics import Estimate
from cdnet.store.objects import Objects
from cdnet.store.outputs import open_objects
from cdnet.store.project import Journal
from cdnet.store.records import Record
from cdnet.store.uris import join

_ROLLBACKS_KEPT = 5


class Decision(Record):
    FORMAT = "decision"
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


@dataclass
class Registry:
    objects: Objects
    project: str
    decisions: list[Decision] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._catch_up()

    @cached_property
    def _journal(self) -> Journal:
        return Journal(self.objects, self.project, "models")

    @property
    def succession(self) -> list[Decision]:
        """The model in use, last, after those that rollbacks would restore."""
        line: list[Decision] = []
        for decision in self.decisions:
            if decision.action == "restored":
                line.pop()
            elif decision.action != "refused":
                line = [*(earlier for earlier in line if earlier.basis != decision.basis), decision]
        return line

    @property
    def in_use(self) -> Decision | None:
        return next(reversed(self.succession), None)

    def uri(self, decision: Decision) -> str:
        return join(self.objects.uri(), decision.model)

    def append(self, decision: Decision) -> bool:
        """False if another decision came first. The registry then holds that one, and the caller must think again."""
        appended = self._journal.append(decision)
        self._catch_up()
        return appended

    def _catch_up(self) -> None:
        self.decisions += [Decision.parse(*found) for found in self._journal.unread()]


def registries(objects: Objects, project: str | None = None) -> list[Registry]:
    """Of the projects that have a model."""
    found = (Registry(objects, name) for name in ([project] if project else objects.children("projects")))
    return [registry for registry in found if registry.decisions]


def the_registry(store: str, project: str | None) -> Registry:
    """That of the project or, if none is named, of the only one with a model."""
    objects = open_objects(store)
    if not (found := registries(objects, project)):
        where = f"Project {project} of the store" if project else "The store"
        raise Refusal(f"{where} {objects.uri()} has no model in use. `cdnet run` makes one.")
    if len(found) > 1:
        raise Refusal(
            f"Several projects have a model in use. Name one with --project: {some([r.project for r in found])}"
        )
    return found[0]


def model_in_use(store: str, project: str | None = None) -> str:
    registry = the_registry(store, project)
    return registry.uri(registry.succession[-1])


def kept_models(objects: Objects) -> list[tuple[str, str]]:
    """URIs and runs of each project's model in use, those that a few rollbacks restore, and its last candidate."""
    kept: dict[str, str] = {}
    for registry in registries(objects):
        judged = [decision for decision in registry.decisions if decision.trial]
        kept |= {registry.uri(d): d.run for d in (*registry.succession[-1 - _ROLLBACKS_KEPT :], *judged[-1:])}
    return list(kept.items())
