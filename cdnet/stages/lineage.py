"""Whom an encoder or a model has learnt from, as digests."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Self

from cdnet.cohort.sheet import fold
from cdnet.errors import Refusal
from cdnet.events import count, some
from cdnet.stages.run import Plan, Slide
from cdnet.store.keys import digest
from cdnet.store.records import Record

FILE = "lineage.json"


class Lineage(Record):
    FORMAT = "lineage"
    patients: list[str] = []
    slides: list[str] = []
    complete: bool = True
    """False if some of it was learnt elsewhere, from data that we cannot see."""
    caveat: str | None = None
    """What readers of a report should know about the training, such as that it was cut short."""

    @classmethod
    def of(cls, slides: Iterable[Slide]) -> Self:
        slides = list(slides)
        patients = {_patient(slide.patient) for slide in slides if slide.patient}
        return cls(patients=sorted(patients), slides=sorted({slide.content for slide in slides}))

    @classmethod
    def at(cls, encoder: str | None) -> Self:
        """That of an encoder folder; unknown for anything else."""
        return cls.load(Path(encoder, FILE)) if encoder and Path(encoder, FILE).is_file() else cls(complete=False)

    @classmethod
    def union(cls, parts: Iterable[Self]) -> Self:
        parts = list(parts)
        return cls(
            patients=sorted({name for part in parts for name in part.patients}),
            slides=sorted({name for part in parts for name in part.slides}),
            complete=all(part.complete for part in parts),
            caveat=next((part.caveat for part in parts if part.caveat), None),
        )

    def save(self, folder: Path) -> None:
        (folder / FILE).write_bytes(self.dump())

    def knows(self, slide: Slide) -> bool:
        return slide.content in self._all or (slide.patient is not None and _patient(slide.patient) in self._all)

    @cached_property
    def _all(self) -> set[str]:
        return {*self.patients, *self.slides}


def refuse_overlap(plan: Plan, lineage: Lineage) -> None:
    seen = sorted({s.case.patient for s in plan.slides if s.case and s.case.side == "test" and lineage.knows(s)})
    if seen and not plan.settings.split.allow_pretraining_overlap:
        raise Refusal(
            f"The encoder was pre-trained on {count(len(seen), 'held-out patient')} ({some(seen, 5)}), so they are "
            "not a clean test. Pre-train with --labels, which keeps them out; or cross-validate on a shared encoder "
            "with --set split.outer_folds=5; or accept it with --set split.allow_pretraining_overlap=true."
        )


def _patient(name: str) -> str:
    return digest("patient", fold(name))
