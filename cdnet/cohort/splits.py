"""Which patients are tested, which are trained on, and which validate."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from cdnet.cohort.stratify import stratify
from cdnet.cohort.tcga import is_site_code
from cdnet.cohort.text import normalize_name
from cdnet.errors import Refusal
from cdnet.wording import count, examples

MAX_CLASSES = 100
_INHERITED = " These patients keep their sides from an earlier run. For a new split, name a new project with --project."


@dataclass(frozen=True)
class Scheme:
    """How a project is split. Its sides are `train` and `test`, or `fold0`, `fold1` and so on."""

    by: Literal["patient", "site", "sheet"]
    test_fraction: float | None
    outer_folds: int | None
    seed: int | None
    patients_cross: bool = False
    """The sheet puts some patients on two sides, and the user asked to keep that."""

    @property
    def shares(self) -> dict[str, float]:
        if self.outer_folds:
            return {f"fold{number}": 1 / self.outer_folds for number in range(self.outer_folds)}
        return {"train": 1 - (self.test_fraction or 0), "test": self.test_fraction or 0}

    @property
    def tested(self) -> list[str]:
        return list(self.shares) if self.outer_folds else ["test"]

    def __str__(self) -> str:
        if self.by == "sheet":
            return "as the sheet says" + ", with patients on two sides" * self.patients_cross
        how = f"{self.outer_folds} folds" if self.outer_folds else f"{self.shares['test']:.0%} held out"
        return f"by {self.by}, {how}, seed {self.seed}"


@dataclass(frozen=True, slots=True)
class Case:
    """A labelled slide."""

    slide_id: str
    patient: str
    label: str
    site: str | None = None
    side: str = ""
    validates: bool = False
    """The sheet set it aside for validation."""

    @property
    def has_site_code(self) -> bool:
        """Its site is a TCGA site code, which may share a hospital with other codes."""
        return is_site_code(self.site, self.slide_id, self.patient)


def classes_of(cases: Iterable[Case]) -> list[str]:
    classes = sorted({case.label for case in cases})
    if len(classes) < 2:
        raise Refusal(
            f"A classifier needs two classes, but the usable slides have only: {examples(classes) or 'none'}."
        )
    if len(classes) > MAX_CLASSES:
        raise Refusal(
            f"The labels have {len(classes):,} values ({examples(classes, 5)}); the limit is {MAX_CLASSES} classes. "
            "Is cohort.label_column the right column?"
        )
    return classes


def group_of(case: Case, by: str) -> str:
    """The name of what must stay on one side with this slide."""
    if by != "site":
        return normalize_name(case.patient)
    if not case.site:
        raise Refusal(f"split.by=site needs a site for every slide, and the sheet gives none for {case.slide_id}.")
    return normalize_name(case.site)


def assign(cases: Sequence[Case], scheme: Scheme, fixed: Mapping[str, str]) -> dict[str, str]:
    """Each slide's side. `fixed` holds the groups whose side is already decided."""
    if scheme.by == "site":
        first: dict[str, Case] = {}
        for case in cases:
            if (other := first.setdefault(case.patient, case)).site != case.site and other.site and case.site:
                raise Refusal(
                    f"Patient {case.patient} cannot be split by site: slide {other.slide_id} is from {other.site} "
                    f"and slide {case.slide_id} from {case.site}."
                )
    return _dealt(cases, scheme.by, scheme.shares, fixed, scheme.seed or 0)


def check_split(cases: Sequence[Case], scheme: Scheme, every_class_tested: bool, inherited: bool = False) -> None:
    """Refuses a split on which a classifier could not be trained, validated and tested.

    `inherited` says that some patients keep the sides that an earlier run gave them.
    """
    classes = classes_of(cases)
    for side in scheme.tested:
        tested = _patients(case for case in cases if case.side == side)
        trained = _patients(case for case in cases if case.side != side)
        for label in classes:
            if trained[label] < 2 or (every_class_tested and not tested[label]):
                advice = "Lower split.outer_folds or add" if scheme.outer_folds else "Add"
                raise Refusal(
                    f"Class {label} has too few patients to split {scheme}: {trained[label]} to train on and "
                    f"{tested[label]} to test{f' in {side}' if scheme.outer_folds else ''}. "
                    "A class needs at least 2 to train on and 1 to test. "
                    f"{advice} {'sites' if scheme.by == 'site' else 'patients'}, or leave the class's labels empty."
                    f"{_INHERITED if inherited else ''}"
                )
        if not tested:
            raise Refusal(f"No usable slide is on the {side} side of the split ({scheme}).")


def validation_folds(cases: Sequence[Case], by: str, most: int, seed: int) -> list[set[str]]:
    """Sets of slide ids to validate on, such that the other `cases` hold every class."""
    if chosen := {case.slide_id for case in cases if case.validates}:
        if missing := set(classes_of(cases)) - {case.label for case in cases if not case.validates}:
            raise Refusal(f"The sheet's split has no training slide of class {examples(sorted(missing))}.")
        return [chosen]
    classes = set(classes_of(cases))
    for grouping in dict.fromkeys((by, "patient")):  # patients, if there are too few sites
        groups = _groups(cases, grouping)
        folds = min(most, *(sum(label in group for group in groups.values()) for label in classes))
        if folds > 1:
            sides = _dealt(cases, grouping, {str(number): 1 / folds for number in range(folds)}, {}, seed)
            split = [{name for name, side in sides.items() if side == str(number)} for number in range(folds)]
            if all(held and {c.label for c in cases if c.slide_id not in held} == classes for held in split):
                return split
    raise Refusal(f"{count(len(_groups(cases, 'patient')), 'training patient')} are too few to validate on.")


def _dealt(
    cases: Sequence[Case], by: str, shares: Mapping[str, float], fixed: Mapping[str, str], seed: int
) -> dict[str, str]:
    sides = stratify(_groups(cases, by), shares, fixed, seed)
    return {case.slide_id: sides[group_of(case, by)] for case in cases}


def _groups(cases: Iterable[Case], by: str) -> dict[str, dict[str, int]]:
    """Each group's patients by class, counted as `_patients` does."""
    groups: dict[str, dict[str, int]] = defaultdict(dict)
    for name, _, label in dict.fromkeys((group_of(case, by), case.patient, case.label) for case in cases):
        groups[name][label] = groups[name].get(label, 0) + 1
    return groups


def _patients(cases: Iterable[Case]) -> Counter[str]:
    """Patients by class. One whose slides differ in label counts in each."""
    return Counter(label for _, label in {(case.patient, case.label) for case in cases})
