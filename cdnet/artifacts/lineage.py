"""The patients and slides that an encoder or a model was trained on, as digests."""

from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import Field

from cdnet.artifacts.health import verdict_on
from cdnet.cohort.matching import short_name
from cdnet.cohort.text import normalize_name
from cdnet.errors import Refusal
from cdnet.graph.plan import Plan, PlannedSlide
from cdnet.graph.run import Run
from cdnet.slides.discover import OME, without_ome
from cdnet.store.keys import digest
from cdnet.store.records import Record
from cdnet.store.uris import is_file, join, local_path
from cdnet.wording import count, examples

FILE = "lineage.json"


class Lineage(Record):
    FORMAT = "lineage"
    VERSION = 2
    patients: list[str] = []
    slides: list[str] = []
    nameless: list[str] = []
    """The ids of slides whose patient was unknown. A later sheet may give their patients."""
    complete: bool = True
    """False if part of the training took place elsewhere, on unknown data."""
    caveat: str | None = None
    """What readers of a report should know about the training, such as that it was cut short."""
    unlearnt: list[str] = Field([], exclude_if=lambda warnings: not warnings)
    """A warning for each network whose pre-training collapsed, or is not shown to have learnt."""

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
        """Returns the lineage that a folder holds, or an unknown one if it holds none."""
        uri = join(folder, FILE)
        lineage = cls.load(local_path(uri)) if is_file(uri) else cls(complete=False)
        return lineage._with_verdict(folder)

    @classmethod
    def of_encoder(cls, run: Run, uri: str | None, content: str | None) -> Self:
        """Returns an encoder's lineage from its folder, or else from the store, which records it by digest."""
        if uri and is_file(join(uri, FILE)):
            return cls.at(uri)
        name = _record(content)
        data = run.store.storage.read(name)
        lineage = cls.parse(data, name) if data else cls(complete=False)
        return lineage._with_verdict(uri) if uri else lineage

    def _with_verdict(self, folder: str) -> Self:
        """An encoder is judged by its health record. A fusion or a model has none, so it stores what it inherits."""
        verdict = verdict_on(folder)
        if verdict is None:
            return self
        return self.model_copy(update={"unlearnt": [verdict.text] if verdict.is_warning else []})

    @classmethod
    def union(cls, parts: Iterable[Self]) -> Self:
        parts = list(parts)
        return cls(
            patients=sorted({name for part in parts for name in part.patients}),
            slides=sorted({name for part in parts for name in part.slides}),
            nameless=sorted({name for part in parts for name in part.nameless}),
            complete=all(part.complete for part in parts),
            caveat=next((part.caveat for part in parts if part.caveat), None),
            unlearnt=list(dict.fromkeys(text for part in parts for text in part.unlearnt)),
        )

    def save(self, folder: Path) -> None:
        (folder / FILE).write_bytes(self.dump())

    def remember(self, run: Run, content: str) -> None:
        if self.slides:
            self.keep(run.store.storage, _record(content))

    def named_by(self, plan: Plan) -> Self:
        """Returns the lineage with the patients that this run's sheet gives to the training slides."""
        patient_of = plan.absent_patients | {slide.slide_id: slide.patient for slide in plan.slides if slide.patient}
        named = {name: patient for slide_id, patient in patient_of.items() for name in _names(slide_id)}
        patients = {named[name] for name in self.nameless if name in named}
        patients |= {slide.patient for slide in plan.slides if slide.patient and slide.content in self._all}
        return type(self)(
            **self.model_dump(exclude={"patients", "nameless"}),
            patients=sorted({*self.patients, *map(_patient, patients)}),
            nameless=[name for name in self.nameless if name not in named],
        )

    def knows(self, slide: PlannedSlide) -> bool:
        """Returns whether the slide, or any slide of its patient, was trained on."""
        return self.knows_slide(slide) or _patient(slide.patient or "") in self._all

    def knows_slide(self, slide: PlannedSlide) -> bool:
        return not self._all.isdisjoint((slide.content, *_names(slide.slide_id)))

    @cached_property
    def _all(self) -> set[str]:
        return {*self.patients, *self.slides, *self.nameless}


def refuse_overlap(plan: Plan, lineage: Lineage) -> None:
    """Refuses an encoder that was pre-trained on test patients."""
    if plan.settings.split.allow_pretraining_overlap:
        return
    lineage = lineage.named_by(plan)
    trained = {slide.case.patient for slide in plan.slides if slide.case and slide.case.side != "test"}
    seen = set()
    for slide in plan.slides:
        if slide.case and slide.case.side == "test":
            # If the user allowed a patient in both splits, only the test slides themselves count.
            knows = lineage.knows_slide if slide.case.patient in trained else lineage.knows
            if knows(slide):
                seen.add(slide.case.patient)
    if seen:
        raise Refusal(
            f"The encoder was pre-trained on {count(len(seen), 'held-out patient')} ({examples(sorted(seen))}), "
            "so the test would not be independent. "
            "Pre-train with --labels, which keeps them out; or cross-validate on a shared encoder "
            "with --set split.outer_folds=5; or accept it with --set split.allow_pretraining_overlap=true. "
            "If these are different people with the same ids, give the ids a prefix."
        )


def _patient(name: str) -> str:
    return digest("patient", normalize_name(name))


def _name(slide_id: str) -> str:
    return digest("slide", normalize_name(short_name(slide_id)))


def _names(slide_id: str) -> set[str]:
    """Returns the names that a slide may be recorded under. Release 0.3.0 left `.ome` in the id of an OME-TIFF."""
    short = without_ome(short_name(slide_id))
    return {_name(slide_id), _name(short), _name(short + OME)}


def _record(content: str | None) -> str:
    return f"lineage/{content}.json"
