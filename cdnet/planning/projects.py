"""The sides that projects have recorded, and which project a run is in when the user names none."""

import itertools
import re
from collections.abc import Mapping, Set
from typing import NamedTuple

from cdnet.cohort.splits import Scheme
from cdnet.errors import Corrupt, Refusal
from cdnet.store.project import Journal
from cdnet.store.records import Record
from cdnet.store.storage import Storage
from cdnet.wording import count, examples

_SAME_COHORT = 0.8
"""The share of the smaller one's patients that a cohort and a project must have in common."""


class Sides(Record):
    """Sides newly given, by `patient/NAME`, `site/NAME` and `slide/CONTENT`.

    Slides are entered by content, so that renaming a slide or its patient does not move it.
    """

    FORMAT = "split"
    scheme: Scheme
    sides: dict[str, str]


class Project:
    """As it was when it was read. One with no `scheme` has yet to begin."""

    def __init__(self, storage: Storage, name: str) -> None:
        self.name, self._journal = name, Journal(storage, name, "split")
        self.scheme: Scheme | None = None
        self.sides: dict[str, str] = {}
        has_models = any(folder != "split" for folder in storage.children(f"projects/{name}"))
        for found in self._journal.unread():
            entry = Sides.parse(*found)
            self.scheme = entry.scheme
            self.sides |= entry.sides
        if has_models and not self.scheme:
            raise Corrupt(
                f"The project {storage.uri(f'projects/{name}')} has models, but the record of its split is missing. "
                "Restore it from a backup, or start anew with --project."
            )

    def add(self, scheme: Scheme, sides: dict[str, str]) -> bool:
        """False if another run has added to the project since it was read."""
        return self._journal.append(Sides(scheme=scheme, sides=sides))


def default_projects(storage: Storage, scheme: Scheme, has_patients: bool) -> list[Project]:
    """One for each cohort that has been split in this way, and last the one that a new cohort would begin."""
    first = _name(scheme, has_patients)
    names = [name for name in storage.children("projects") if re.fullmatch(rf"{re.escape(first)}(-cohort-\d+)?", name)]
    begun = {name: project for name in names if (project := Project(storage, name)).scheme}
    later = (f"{first}-cohort-{number}" for number in itertools.count(2))
    free = next(name for name in itertools.chain([first], later) if name not in begun)
    return [*begun.values(), Project(storage, free)]


def home_among(projects: list[Project], slides_of: Mapping[str, Set[str]], by_ids: bool) -> Project:
    """The project of this cohort. If the cohort shares nothing with any, that is the last, which has yet to begin.

    `slides_of` gives each patient's slides, all named as a project records them.
    Unrelated cohorts often reuse patient ids, so those count only with `by_ids`, and only if no slide settles it.
    """
    overlaps = _overlaps(projects, slides_of)
    if by_ids and not any(overlap.is_same_cohort for overlap in overlaps):
        overlaps = _overlaps(projects, {patient: {patient, *slides} for patient, slides in slides_of.items()})
    if not overlaps:
        return projects[-1]

    matches = [overlap for overlap in overlaps if overlap.is_same_cohort]
    if len(matches) > 1:
        # A cohort that was once pooled with another is in two projects, and returns to its own.
        best = max(overlap.jaccard for overlap in matches)
        matches = [overlap for overlap in matches if overlap.jaccard == best >= _SAME_COHORT]
    if len(matches) == 1:
        return matches[0].project

    shares = [f"{found.shared:,} with the {found.in_project:,} of {found.project.name}" for found in overlaps]
    raise Refusal(
        f"It is unclear which project this cohort belongs to. Of its {count(len(slides_of), 'patient')}, "
        f"it shares {examples(shares)}. If it is the same cohort as one of those, name that one with --project. "
        f"If it is another, begin a project for it with --project {projects[-1].name}"
    )


class _Overlap(NamedTuple):
    """What a cohort and a project have in common, counted in patients."""

    project: Project
    shared: int
    in_cohort: int
    in_project: int

    @property
    def is_same_cohort(self) -> bool:
        """Whether one is the other, grown or cut down."""
        return self.shared >= _SAME_COHORT * min(self.in_cohort, self.in_project)

    @property
    def jaccard(self) -> float:
        return self.shared / max(self.shared, self.in_cohort + self.in_project - self.shared)


def _overlaps(projects: list[Project], names_of: Mapping[str, Set[str]]) -> list[_Overlap]:
    """With each project that has recorded any of the patients' names."""
    overlaps = []
    for project in projects:
        shared = sum(not project.sides.keys().isdisjoint(names) for names in names_of.values())
        if shared:
            recorded = sum(name.startswith("patient/") for name in project.sides)
            overlaps.append(_Overlap(project, shared, len(names_of), recorded))
    return overlaps


def _name(scheme: Scheme, has_patients: bool) -> str:
    if scheme.by == "sheet":
        return "by-sheet-patients-cross" if scheme.patients_cross else "by-sheet"
    by = "slide" if scheme.by == "patient" and not has_patients else scheme.by
    how = f"{scheme.outer_folds}-folds" if scheme.outer_folds else f"test-{scheme.test_fraction}"
    return f"by-{by}-{how}-seed-{scheme.seed}"
