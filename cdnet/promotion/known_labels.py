"""The labels that a project's models have been trusted with. A model trained on swapped labels scores well on them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Self

from cdnet.cohort.text import normalize_name
from cdnet.errors import Refusal
from cdnet.graph.plan import PlannedSlide
from cdnet.promotion.registry import Registry
from cdnet.store.keys import digest
from cdnet.store.records import Record


class KnownLabels(Record):
    FORMAT = "labels"
    slides: list[tuple[str, str, str]] = []
    """Id, content and label. Either name finds a slide, so it may be renamed or scanned again."""

    @classmethod
    def of(cls, registry: Registry) -> Self:
        """Those of the model in use, and not of the last run, so that changes add up over refused runs."""
        if not registry.in_use:
            return cls()
        name = _name(registry, registry.in_use.labels)
        if (data := registry.storage.read(name)) is None:
            raise Refusal(f"{registry.storage.uri(name)} is missing. Restore it, or use `cdnet models promote`.")
        return cls.parse(data, registry.storage.uri(name))

    def label(self, slide: PlannedSlide) -> str | None:
        return self._by_name.get(("content", slide.content)) or self._by_name.get(
            ("id", normalize_name(slide.slide_id))
        )

    def changes(self, slides: Sequence[PlannedSlide]) -> tuple[list[str], int]:
        """The slides whose label is not the known one, and how many have a known one."""
        pairs = [(s.slide_id, s.case.label, known) for s in slides if s.case and (known := self.label(s))]
        return [slide_id for slide_id, now, known in pairs if normalize_name(now) != normalize_name(known)], len(pairs)

    def with_new(self, slides: Sequence[PlannedSlide]) -> Self:
        """A slide keeps its first label, so that changes also add up over promoted runs."""
        added = {(s.slide_id, s.content, self.label(s) or s.case.label) for s in slides if s.case}
        return type(self)(slides=sorted({*self.slides, *added}))

    def save(self, registry: Registry) -> str:
        self.keep(registry.storage, _name(registry, key := digest(self.slides)))
        return key

    @cached_property
    def _by_name(self) -> dict[tuple[str, str], str]:
        by_id = {("id", normalize_name(slide_id)): label for slide_id, _, label in self.slides}
        return by_id | {("content", content): label for _, content, label in self.slides}


def _name(registry: Registry, key: str) -> str:
    return f"projects/{registry.project}/labels/{key}.json"
