"""The sides that projects have recorded, and which project a run is in when the user names none."""

import re
from collections.abc import Set
from itertools import chain, count

from cdnet.cohort.splits import Scheme
from cdnet.errors import Corrupt
from cdnet.store.objects import Objects
from cdnet.store.project import Journal
from cdnet.store.records import Record


class Sides(Record):
    """Sides newly given, by `patient/NAME`, `site/NAME` and `slide/CONTENT`.

    Slides are entered by content, so that renaming a slide or its patient does not move it.
    """

    FORMAT = "split"
    scheme: Scheme
    sides: dict[str, str]


class Project:
    """As it was when it was read. One with no `scheme` has yet to begin."""

    def __init__(self, objects: Objects, name: str) -> None:
        self.name, self._journal = name, Journal(objects, name, "split")
        self.scheme: Scheme | None = None
        self.sides: dict[str, str] = {}
        has_models = any(folder != "split" for folder in objects.children(f"projects/{name}"))
        for found in self._journal.unread():
            entry = Sides.parse(*found)
            self.scheme = entry.scheme
            self.sides |= entry.sides
        if has_models and not self.scheme:
            raise Corrupt(
                f"The project {objects.uri(f'projects/{name}')} has models, but the record of its split is missing. "
                "Restore it from a backup, or start anew with --project."
            )

    def add(self, scheme: Scheme, sides: dict[str, str]) -> bool:
        """False if another run has added to the project since it was read."""
        return self._journal.append(Sides(scheme=scheme, sides=sides))


def default_projects(objects: Objects, scheme: Scheme, has_patients: bool) -> list[Project]:
    """One for each cohort that has been split in this way, and last the one that a new cohort would begin."""
    first = _name(scheme, has_patients)
    names = [name for name in objects.children("projects") if re.fullmatch(rf"{re.escape(first)}(-cohort-\d+)?", name)]
    begun = {name: project for name in names if (project := Project(objects, name)).scheme}
    free = next(name for name in chain([first], (f"{first}-cohort-{n}" for n in count(2))) if name not in begun)
    return [*begun.values(), Project(objects, free)]


def home_among(projects: list[Project], *kinds: Set[str]) -> Project:
    """The project that is most like these names, taking each kind in turn. If none has any of them, the last.

    Were unrelated cohorts to share one, the model of either could replace that of the other.
    """
    for names in filter(None, kinds):
        likeness = [_likeness(project, names) for project in projects]
        if any(likeness):
            return projects[likeness.index(max(likeness))]
    return projects[-1]


def _likeness(project: Project, names: Set[str]) -> float:
    """Jaccard's index, so that a cohort which was once pooled with another returns to its own project."""
    kind = next(iter(names)).partition("/")[0]
    recorded = {name for name in project.sides if name.startswith(f"{kind}/")}
    return len(names & recorded) / len(names | recorded)


def _name(scheme: Scheme, has_patients: bool) -> str:
    if scheme.by == "sheet":
        return "by-sheet-patients-cross" if scheme.patients_cross else "by-sheet"
    by = "slide" if scheme.by == "patient" and not has_patients else scheme.by
    how = f"{scheme.outer_folds}-folds" if scheme.outer_folds else f"test-{scheme.test_fraction}"
    return f"by-{by}-{how}-seed-{scheme.seed}"
