"""How much of a score may be owed to recognising the hospital: its stain, its scanner, its patients."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from cdnet.cohort.hospitals import ADD_THE_TABLE
from cdnet.cohort.splits import Case
from cdnet.cohort.stratify import stratify
from cdnet.cohort.text import normalize_name
from cdnet.config.evaluation import MilSettings
from cdnet.errors import Refusal
from cdnet.mil.rounds import Round, learnt_by_any, new_round, tested_by_any
from cdnet.wording import count, examples

_FEWEST_MEMBERS = 2
_LOOKUP_FOLDS = 5


class SitePlan(NamedTuple):
    rounds: list[Round]
    """To train beside the usual ones."""
    note: str
    """How the site-held-out score comes about, or why there is none."""
    is_usual: bool = False
    """The usual score is one already."""


def sites_of(cases: Sequence[Case]) -> np.ndarray:
    """Empty where a slide's site is unknown."""
    return np.array([normalize_name(case.site or "") for case in cases])


def hold_out_sites(cases: Sequence[Case], usual: Sequence[Round], settings: MilSettings) -> SitePlan:
    """Rounds that score the usual test slides again, by classifiers that saw nothing from their sites.

    They learn from no slide that the usual classifiers could not, and there are about as many of them.
    """
    sites, tested = sites_of(cases), tested_by_any(usual)
    is_code = np.array([case.has_site_code for case in cases])
    sites[is_code] = ""  # The code's hospital is unknown, and may be in training under another code.
    known = sites != ""
    if is_code.any() and len(set(sites[known])) < 2:
        return SitePlan([], f"The sites are TCGA site codes, and one hospital may have several. {ADD_THE_TABLE}")
    if not known.any():
        return SitePlan([], "The sheet names no sites. Add a site column to learn how the score holds at a new one.")
    if len(set(sites[known])) == 1:
        return SitePlan([], "Only one site is named, so nothing here shows how the score holds at another.")
    if not (known & tested).any():
        return SitePlan([], "No test slide has a site.")
    if known.all() and not _shares_sites(sites, usual):
        return SitePlan([], "No test slide's site was trained on, so the usual score is the site-held-out one.", True)
    if not settings.site_folds:
        return SitePlan([], "The site-held-out score was skipped, as mil.site_folds=0 asks.")

    learns = known & learnt_by_any(usual)
    members = sum(len(each.validations) for each in usual)
    for folds in range(min(max(settings.site_folds, 2), len(set(sites[known]))), 1, -1):
        if rounds := _rounds(cases, _dealt(cases, sites, folds, settings.seed), known & tested, learns, settings):
            most = max(_FEWEST_MEMBERS, -(-members // len(rounds)))
            rounds = [each._replace(validations=each.validations[:most]) for each in rounds]
            note = (
                f"Sites were dealt into {folds} groups, and each test slide was scored again by classifiers that saw "
                "no slide from its group. They learnt from fewer sites, and are not part of the model."
            )
            if unknown := int((~known).sum()):
                note += f" {count(unknown, 'slide')} with no site, or only a TCGA site code, had no part in this."
            return SitePlan(rounds, note)
    labels = np.array([case.label for case in cases])
    lonely = [label for label in sorted(set(labels.tolist())) if len(set(sites[learns & (labels == label)])) < 2]
    if lonely:
        cause = f"the training slides of class {examples(lonely)} come from one site, so site and class cannot be told apart"
    else:
        cause = "the other sites leave too few patients of some class to train and validate on"
    return SitePlan([], f"Sites cannot be held out: {cause}.")


def site_alone(cases: Sequence[Case], labels: np.ndarray, usual: Sequence[Round], seed: int) -> np.ndarray:
    """(B, C): for each test slide, the classes' shares among the training patients of its site. NaN for the rest,
    for slides with no site, and for all unless there are two sites.

    Where the split keeps sites apart it would hide what they give away, so folds of patients stand in for it.
    """
    sites, patients = sites_of(cases), np.array([normalize_name(case.patient) for case in cases])
    known, shares = sites != "", np.full((len(cases), labels.max() + 1), np.nan)
    if len(set(sites[known])) < 2:
        return shares
    pairs = [(each.tests, each.learns) for each in usual]
    if not _shares_sites(sites, usual):
        tested = tested_by_any(usual)
        pairs = [(held & tested, ~held) for held in _dealt(cases, patients, _LOOKUP_FOLDS, seed)]
    site = np.unique(sites, return_inverse=True)[1]
    for tests, learns in pairs:
        counts = np.zeros((site.max() + 1, shares.shape[1]))
        for _, at, label in set(zip(patients[learns], site[learns], labels[learns], strict=True)):
            counts[at, label] += 1
        # One more patient, of the cohort's mix, settles a site that has none.
        counts += (counts.sum(0) + 1) / (counts.sum(0) + 1).sum()
        shares[tests & known] = (counts / counts.sum(1, keepdims=True))[site[tests & known]]
    return shares


def _shares_sites(sites: np.ndarray, rounds: Sequence[Round]) -> bool:
    return any(set(sites[each.tests]) & set(sites[each.learns]) - {""} for each in rounds)


def _dealt(cases: Sequence[Case], groups: np.ndarray, folds: int, seed: int) -> list[np.ndarray]:
    """Masks that keep each named group of slides together, and give each fold its share of every class."""
    patients: dict[str, Counter[str]] = defaultdict(Counter)
    for group, _, label in {(str(g), case.patient, case.label) for g, case in zip(groups, cases, strict=True) if g}:
        patients[group][label] += 1
    sides = stratify(patients, {str(number): 1 / folds for number in range(folds)}, {}, seed)
    return [np.array([sides.get(group) == str(number) for group in groups]) for number in range(folds)]


def _rounds(
    cases: Sequence[Case], folds: Sequence[np.ndarray], tested: np.ndarray, learns: np.ndarray, settings: MilSettings
) -> list[Round]:
    """None at all unless every fold that has test slides can be trained for."""
    # The sheet's own validation slides may all be from the sites that are held out.
    cases, classes = [replace(case, validates=False) for case in cases], {case.label for case in cases}
    patients, rounds = np.array([normalize_name(case.patient) for case in cases]), []
    for held in (held for held in folds if (held & tested).any()):
        others = learns & ~np.isin(patients, patients[held])  # a patient may have slides from two sites
        if {case.label for case in compress(cases, others)} != classes:
            return []
        try:
            rounds.append(new_round(cases, held & tested, others, "site", settings))
        except Refusal:
            return []
    return rounds
