"""The splits that projects have recorded, and the project that a run belongs to when the user names none."""

import itertools
import re
from collections.abc import Mapping, Set
from typing import NamedTuple

from cdnet.cohort.splits import Scheme
from cdnet.errors import Corrupt, Refusal
from cdnet.slides.discover import without_ome
from cdnet.store.project import Journal
from cdnet.store.records import Record
from cdnet.store.storage import Storage
from cdnet.wording import count, examples

_SAME_COHORT = 0.8
"""A cohort belongs to a project if this fraction of the patients of the smaller of the two is in both."""


class SplitRecord(Record):
    """The splits that one run assigned, by `patient/NAME`, `site/NAME` and `slide/CONTENT`.

    Slides are recorded by content, so that renaming a slide or its patient does not move it.
    """

    FORMAT = "split"
    scheme: Scheme
    sides: dict[str, str]


class Project:
    """A project's split, as it was when it was read. A new project has no `scheme`."""

    def __init__(self, storage: Storage, name: str) -> None:
        self.name = name
        self.scheme: Scheme | None = None
        self.splits: dict[str, str] = {}
        self._journal = Journal(storage, name, "split")
        has_models = any(folder != "split" for folder in storage.children(f"projects/{name}"))
        for found in self._journal.unread():
            entry = SplitRecord.parse(*found)
            self.scheme = entry.scheme
            self.splits |= entry.sides
        self.n_patients = len({without_ome(key) for key in self.splits if key.startswith("patient/")})
        # A slide with no patient is its own, and release 0.3.0 called the slide of `a.ome.tif` `a.ome`.
        self.splits = {without_ome(key): split for key, split in self.splits.items()} | self.splits
        if has_models and not self.scheme:
            raise Corrupt(
                f"The project {storage.uri(f'projects/{name}')} has models, but the record of its split is missing. "
                "Restore it from a backup, or start a new project with --project."
            )

    def add(self, scheme: Scheme, splits: dict[str, str]) -> bool:
        """Records new assignments. Returns False if another run has added to the project since it was read."""
        return self._journal.append(SplitRecord(scheme=scheme, sides=splits))


def default_projects(storage: Storage, scheme: Scheme, has_patients: bool) -> list[Project]:
    """Returns the project of each cohort that has been split in this way, followed by one for a new cohort."""
    first_name = _default_name(scheme, has_patients)
    existing = {}
    for name in storage.children("projects"):
        if re.fullmatch(rf"{re.escape(first_name)}(-cohort-\d+)?", name):
            project = Project(storage, name)
            if project.scheme:
                existing[name] = project
    later_names = (f"{first_name}-cohort-{number}" for number in itertools.count(2))
    free_name = next(name for name in itertools.chain([first_name], later_names) if name not in existing)
    return [*existing.values(), Project(storage, free_name)]


def choose_project(projects: list[Project], slides_of: Mapping[str, Set[str]], by_ids: bool) -> Project:
    """Returns the cohort's project among `default_projects`, or asks for its name if that is ambiguous.

    `slides_of` gives each patient's slides, all named as a project records them.
    Unrelated cohorts often reuse patient ids, so ids count only with `by_ids`, and only if the slides do not decide.
    """
    overlaps = _overlaps(projects, slides_of)
    if by_ids and not any(overlap.is_same_cohort for overlap in overlaps):
        overlaps = _overlaps(projects, {patient: {patient, *slides} for patient, slides in slides_of.items()})
    if not overlaps:
        return projects[-1]

    matches = [overlap for overlap in overlaps if overlap.is_same_cohort]
    if len(matches) > 1:  # A cohort that has been pooled with another is in two projects.
        matches = [overlap for overlap in matches if overlap.is_exact]
    if len(matches) == 1:
        return matches[0].project

    shared = [f"{found.shared:,} in {found.project.name} (which has {found.in_project:,})" for found in overlaps]
    raise Refusal(
        f"It is unclear which project this cohort of {count(len(slides_of), 'patient')} belongs to. "
        f"Some of its patients are already in a project: {examples(shared)}. "
        "To add the cohort to one of these, name it with --project. "
        f"To start a new project, use --project {projects[-1].name}"
    )


class _ProjectOverlap(NamedTuple):
    """The numbers of patients in a cohort, in a project, and in both."""

    project: Project
    shared: int
    in_cohort: int
    in_project: int

    @property
    def is_same_cohort(self) -> bool:
        """Whether the cohort is the project's, perhaps with patients added or removed."""
        return self.shared >= _SAME_COHORT * min(self.in_cohort, self.in_project)

    @property
    def is_exact(self) -> bool:
        return self.shared >= max(self.in_cohort, self.in_project)


def _overlaps(projects: list[Project], keys_of: Mapping[str, Set[str]]) -> list[_ProjectOverlap]:
    """Returns the overlap with each project that has recorded any of the patients' keys."""
    overlaps = []
    for project in projects:
        shared = sum(not project.splits.keys().isdisjoint(keys) for keys in keys_of.values())
        if shared:
            overlaps.append(_ProjectOverlap(project, shared, len(keys_of), project.n_patients))
    return overlaps


def _default_name(scheme: Scheme, has_patients: bool) -> str:
    if scheme.by == "sheet":
        return "by-sheet-patients-cross" if scheme.patients_cross else "by-sheet"
    by = "slide" if scheme.by == "patient" and not has_patients else scheme.by
    size = f"{scheme.outer_folds}-folds" if scheme.outer_folds else f"test-{scheme.test_fraction}"
    return f"by-{by}-{size}-seed-{scheme.seed}"
