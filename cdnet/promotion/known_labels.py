"""The labels of a project's promoted runs.

The gate checks new labels against them, because a model that is trained on swapped labels still scores well.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

from cdnet.cohort.text import normalize_name
from cdnet.errors import Refusal
from cdnet.graph.plan import PlannedSlide
from cdnet.promotion.registry import Registry
from cdnet.store.keys import digest
from cdnet.store.records import Record
from cdnet.tasks.base import Task


class KnownLabels(Record):
    FORMAT = "labels"
    slides: list[tuple[str, str, str]] = []
    """Each slide's id, content and label. A slide is found by id or by content, so it may be renamed or rescanned."""

    @classmethod
    def of(cls, registry: Registry) -> Self:
        """Returns the labels of the model in use. Those of refused runs are ignored, so that changes add up."""
        if not registry.in_use:
            return cls()
        name = _name(registry, registry.in_use.labels)
        uri = registry.storage.uri(name)
        data = registry.storage.read(name)
        if data is None:
            raise Refusal(
                f"{uri} is missing. It holds the labels of the model in use. "
                "Restore it, or accept a run's labels with `cdnet models promote RUN`."
            )
        return cls.parse(data, uri)

    def label(self, slide: PlannedSlide) -> str | None:
        return self._by_content.get(slide.content) or self._by_id.get(normalize_name(slide.slide_id))

    def changes(self, slides: Sequence[PlannedSlide], task: Task) -> tuple[list[str], int]:
        """Returns the ids of the slides whose label contradicts the known one, and how many have a known one."""
        changed = []
        n_known = 0
        for slide in slides:
            known = self.label(slide)
            if slide.case and known:
                n_known += 1
                if task.contradicts(known, slide.case.label):
                    changed.append(slide.slide_id)
        return changed, n_known

    def with_new(self, slides: Sequence[PlannedSlide]) -> Self:
        """Adds the slides. A known slide keeps its first label, so that changes also add up over promoted runs."""
        rows = set(self.slides)
        for slide in slides:
            if slide.case:
                rows.add((slide.slide_id, slide.content, self.label(slide) or slide.case.label))
        return type(self)(slides=sorted(rows))

    def save(self, registry: Registry) -> str:
        """Stores the labels, and returns their key."""
        key = digest(self.slides)
        self.keep(registry.storage, _name(registry, key))
        return key

    @cached_property
    def _by_id(self) -> dict[str, str]:
        return {normalize_name(slide_id): label for slide_id, _, label in self.slides}

    @cached_property
    def _by_content(self) -> dict[str, str]:
        return {content: label for _, content, label in self.slides}


def _name(registry: Registry, key: str) -> str:
    return f"projects/{registry.project}/labels/{key}.json"
