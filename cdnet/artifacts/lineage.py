"""Whom an encoder or a model has learnt from, as digests."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Self

from cdnet.cohort.matching import short_name
from cdnet.cohort.text import normalize_name
from cdnet.errors import Refusal
from cdnet.graph.plan import Plan, PlannedSlide
from cdnet.graph.run import Run
from cdnet.store.keys import digest
from cdnet.store.records import Record
from cdnet.store.uris import is_file, join, local_path
from cdnet.wording import count, examples

FILE = "lineage.json"


class Lineage(Record):
    FORMAT = "lineage"
    patients: list[str] = []
    slides: list[str] = []
    nameless: list[str] = []
    """Ids of slides whose patient was not known. A later sheet may name them."""
    complete: bool = True
    """False if some of it was learnt elsewhere, from data that we cannot see."""
    caveat: str | None = None
    """What readers of a report should know about the training, such as that it was cut short."""

    @classmethod
    def of(cls, slides: Iterable[PlannedSlide]) -> Self:
        slides = list(slides)
        return cls(
            patients=sorted({_patient(slide.patient) for slide in slides if slide.patient}),
            slides=sorted({slide.content for slide in slides}),
            nameless=sorted({_name(slide.slide_id) for slide in slides if not slide.patient}),
        )

    @classmethod
    def at(cls, folder: str) -> Self:
        """That of an encoder folder; unknown for anything else."""
        return cls.load(local_path(join(folder, FILE))) if is_file(join(folder, FILE)) else cls(complete=False)

    @classmethod
    def of_encoder(cls, run: Run, uri: str | None, content: str | None) -> Self:
        """From its folder, else from the store, which knows it by content if only its features or weights are given."""
        if not (uri and is_file(join(uri, FILE))) and (data := run.store.storage.read(_record(content))):
            return cls.parse(data, _record(content))
        return cls.at(uri) if uri else cls(complete=False)

    @classmethod
    def union(cls, parts: Iterable[Self]) -> Self:
        parts = list(parts)
        return cls(
            patients=sorted({name for part in parts for name in part.patients}),
            slides=sorted({name for part in parts for name in part.slides}),
            nameless=sorted({name for part in parts for name in part.nameless}),
            complete=all(part.complete for part in parts),
            caveat=next((part.caveat for part in parts if part.caveat), None),
        )

    def save(self, folder: Path) -> None:
        (folder / FILE).write_bytes(self.dump())

    def remember(self, run: Run, content: str) -> None:
        if self.slides:
            self.keep(run.store.storage, _record(content))

    def named_by(self, plan: Plan) -> Self:
        """With the patients that this run's sheet gives to the slides that were learnt from."""
        named = {_name(slide_id): patient for slide_id, patient in plan.absent_patients.items()}
        named |= {_name(slide.slide_id): slide.patient for slide in plan.slides if slide.patient}
        patients = {named[name] for name in self.nameless if name in named}
        patients |= {slide.patient for slide in plan.slides if slide.patient and slide.content in self._all}
        return type(self)(
            **self.model_dump(exclude={"patients", "nameless"}),
            patients=sorted({*self.patients, *map(_patient, patients)}),
            nameless=[name for name in self.nameless if name not in named],
        )

    def knows(self, slide: PlannedSlide) -> bool:
        return self.knows_slide(slide) or _patient(slide.patient or "") in self._all

    def knows_slide(self, slide: PlannedSlide) -> bool:
        return not self._all.isdisjoint((slide.content, _name(slide.slide_id)))

    @cached_property
    def _all(self) -> set[str]:
        return {*self.patients, *self.slides, *self.nameless}


def refuse_overlap(plan: Plan, lineage: Lineage) -> None:
    lineage = lineage.named_by(plan)
    trained = {slide.case.patient for slide in plan.slides if slide.case and slide.case.side != "test"}
    tested = [(slide, slide.case.patient) for slide in plan.slides if slide.case and slide.case.side == "test"]
    # A patient on both sides is there at the user's wish, so only their test slides themselves count.
    seen = sorted({name for s, name in tested if (lineage.knows_slide if name in trained else lineage.knows)(s)})
    if seen and not plan.settings.split.allow_pretraining_overlap:
        raise Refusal(
            f"The encoder was pre-trained on {count(len(seen), 'held-out patient')} ({examples(seen, 5)}), so they are "
            "not a clean test. Pre-train with --labels, which keeps them out; or cross-validate on a shared encoder "
            "with --set split.outer_folds=5; or accept it with --set split.allow_pretraining_overlap=true. "
            "If these are other people under the same ids, give the ids a prefix."
        )


def _patient(name: str) -> str:
    return digest("patient", normalize_name(name))


def _name(slide_id: str) -> str:
    return digest("slide", normalize_name(short_name(slide_id)))


def _record(content: str | None) -> str:
    return f"lineage/{content}.json"
