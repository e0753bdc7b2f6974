"""Assigning patients to the training and test sets, and to validation folds."""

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
_LOPSIDED_FACTOR = 2
_LOPSIDED_PATIENTS = 2
"""A split is lopsided if it misses its share of a class by over that factor, and by at least this many patients."""


@dataclass(frozen=True)
class Scheme:
    """How a project is split: into `train` and `test`, or into `fold0`, `fold1` and so on."""

    by: Literal["patient", "site", "sheet"]
    test_fraction: float | None
    outer_folds: int | None
    seed: int | None
    patients_cross: bool = False
    """Whether the sheet puts some patients in more than one split, and the user allowed that."""

    @property
    def shares(self) -> dict[str, float]:
        """The fraction of the patients that each split should get."""
        if self.outer_folds:
            return {f"fold{number}": 1 / self.outer_folds for number in range(self.outer_folds)}
        test = self.test_fraction or 0
        return {"train": 1 - test, "test": test}

    @property
    def tested(self) -> list[str]:
        """The splits that serve as a test set."""
        return list(self.shares) if self.outer_folds else ["test"]

    def __str__(self) -> str:
        if self.by == "sheet":
            return "as the sheet says" + (", with patients in more than one split" if self.patients_cross else "")
        size = f"{self.outer_folds} folds" if self.outer_folds else f"{self.shares['test']:.0%} held out"
        return f"by {self.by}, {size}, seed {self.seed}"


@dataclass(frozen=True, slots=True)
class Case:
    """A labelled slide."""

    slide_id: str
    patient: str
    label: str
    site: str | None = None
    side: str = ""
    """The slide's split. The field's name is part of stored plans and cache keys."""
    validates: bool = False
    """Whether the sheet puts the slide in the validation set."""

    @property
    def has_site_code(self) -> bool:
        """Whether the site is a TCGA site code, which may share a hospital with other codes."""
        return is_site_code(self.site, self.slide_id, self.patient)


def classes_of(cases: Iterable[Case]) -> list[str]:
    classes = sorted({case.label for case in cases})
    if len(classes) < 2:
        raise Refusal(
            f"A classifier needs two classes, but the usable slides have only: {examples(classes) or 'none'}."
        )
    if len(classes) > MAX_CLASSES:
        raise Refusal(
            f"The labels have {len(classes):,} values ({examples(classes)}); the limit is {MAX_CLASSES} classes. "
            "Check that cohort.label_column names the right column."
        )
    return classes


def group_of(case: Case, by: str) -> str:
    """Returns the slide's patient or site. All the slides of such a group are assigned to one split."""
    if by != "site":
        return normalize_name(case.patient)
    if not case.site:
        raise Refusal(f"split.by=site needs a site for every slide, and the sheet gives none for {case.slide_id}.")
    return normalize_name(case.site)


def assign(cases: Sequence[Case], scheme: Scheme, fixed: Mapping[str, str]) -> dict[str, str]:
    """Returns each slide's split. `fixed` holds the groups whose split is already decided."""
    if scheme.by == "site":
        _refuse_patients_at_two_sites(cases)
    return _assign_groups(cases, scheme.by, scheme.shares, fixed, scheme.seed or 0)


def check_split(cases: Sequence[Case], scheme: Scheme, every_class_tested: bool, inherited: bool = False) -> None:
    """Refuses a split on which a classifier could not be trained, validated and tested.

    `inherited` says that some patients keep the split that an earlier run assigned them to.
    """
    classes = classes_of(cases)
    for split in scheme.tested:
        tested = _patients_by_class(case for case in cases if case.side == split)
        trained = _patients_by_class(case for case in cases if case.side != split)
        for label in classes:
            if trained[label] < 2 or (every_class_tested and not tested[label]):
                raise Refusal(
                    f"Class {label} has too few patients to split {scheme}: {trained[label]} for training and "
                    f"{tested[label]} for testing. Each class needs at least 2 patients for training and 1 for "
                    f"testing. {_too_few_advice(scheme, inherited)}"
                )
        if not tested:
            raise Refusal(f"No usable slide is in the {split} set when the cohort is split {scheme}. Add slides to it.")


def lopsided_shares(cases: Sequence[Case], scheme: Scheme) -> list[str]:
    """Describes each split that has far more or far fewer than its share of a class's patients."""
    found = Counter((label, split) for _, label, split in {(case.patient, case.label, case.side) for case in cases})
    described = []
    for label in sorted({label for label, _ in found}):
        total = sum(found[label, split] for split in scheme.shares)
        for split, share in scheme.shares.items():
            low, high = sorted((found[label, split], share * total))
            if high > _LOPSIDED_FACTOR * low and high - low >= _LOPSIDED_PATIENTS:
                described.append(
                    f"the {split} set has {found[label, split]:,} of the {total:,} patients whose label is {label}, "
                    f"where its share is {share * total:,.0f}"
                )
    return described


def validation_folds(cases: Sequence[Case], by: str, max_folds: int, seed: int) -> list[set[str]]:
    """Returns sets of slide ids to validate on. The slides outside each set include every class."""
    classes = set(classes_of(cases))

    def classes_outside(fold: set[str]) -> set[str]:
        return {case.label for case in cases if case.slide_id not in fold}

    from_sheet = {case.slide_id for case in cases if case.validates}
    if from_sheet:
        missing = classes - classes_outside(from_sheet)
        if missing:
            raise Refusal(f"The sheet's split has no training slide of class {examples(sorted(missing))}. Add some.")
        return [from_sheet]

    for grouping in dict.fromkeys((by, "patient")):  # With too few sites, the folds are made of patients.
        groups = _groups(cases, grouping)
        groups_per_class = Counter(label for group in groups.values() for label in group)
        n_folds = min(max_folds, *groups_per_class.values())
        if n_folds < 2:
            continue
        folds: dict[str, set[str]] = {str(number): set() for number in range(n_folds)}
        for slide_id, name in _assign_groups(cases, grouping, dict.fromkeys(folds, 1 / n_folds), {}, seed).items():
            folds[name].add(slide_id)
        if all(fold and classes_outside(fold) == classes for fold in folds.values()):
            return list(folds.values())
    raise Refusal(f"{count(len(groups), 'training patient')} are too few to validate on. Add patients.")


def _too_few_advice(scheme: Scheme, inherited: bool) -> str:
    advice = f"Add {'sites' if scheme.by == 'site' else 'patients'}, or leave this class's labels empty."
    if scheme.outer_folds:
        advice += " A lower split.outer_folds may also be enough."
    if inherited:
        advice += " These patients keep their split from an earlier run. For a new split, give a new --project."
    return advice


def _refuse_patients_at_two_sites(cases: Sequence[Case]) -> None:
    first_cases: dict[str, Case] = {}
    for case in cases:
        first = first_cases.setdefault(case.patient, case)
        if first.site and case.site and first.site != case.site:
            raise Refusal(
                f"Patient {case.patient} cannot be split by site: slide {first.slide_id} is from {first.site} "
                f"and slide {case.slide_id} from {case.site}. Give both one site, or use --set split.by=patient."
            )


def _assign_groups(
    cases: Sequence[Case], by: str, shares: Mapping[str, float], fixed: Mapping[str, str], seed: int
) -> dict[str, str]:
    splits = stratify(_groups(cases, by), shares, fixed, seed)
    return {case.slide_id: splits[group_of(case, by)] for case in cases}


def _groups(cases: Iterable[Case], by: str) -> dict[str, dict[str, int]]:
    """Counts each group's patients by class, as `_patients_by_class` does."""
    groups: dict[str, dict[str, int]] = defaultdict(dict)
    for name, _, label in dict.fromkeys((group_of(case, by), case.patient, case.label) for case in cases):
        groups[name][label] = groups[name].get(label, 0) + 1
    return groups


def _patients_by_class(cases: Iterable[Case]) -> Counter[str]:
    """Counts the patients of each class. A patient whose slides differ in label counts in each of their classes."""
    return Counter(label for _, label in {(case.patient, case.label) for case in cases})
