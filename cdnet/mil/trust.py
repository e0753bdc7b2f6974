"""The checks of whether a slide's prediction can be trusted."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from cdnet.config.prediction import PredictionSettings
from cdnet.mil.reference import FEWEST_PATIENTS, Reference, distance_limit
from cdnet.wording import count

FLAGS = ("little_tissue", "unfamiliar", "disputed", "whole_slide")
_OTHER_ORGANS_DISTANCE = 2.0
"""Breast and pancreas slides were at least this far from the slides of lung models."""


@dataclass(frozen=True)
class Trust:
    n_patches: int
    n_tiles: int
    """The tiles that those patches would fill, rounded up."""
    distance: float | None
    attended_distance: float | None
    disagreement: float
    flags: dict[str, bool | None]
    """None where the check could not be made."""
    reasons: list[str]


@dataclass(frozen=True)
class Checks:
    reference: Reference | None
    rows_per_tile: int
    within_regions: bool
    min_tiles: int | None
    max_distance: float | None
    max_attended_distance: float | None
    max_disagreement: float

    @classmethod
    def of(
        cls, reference: Reference | None, rows_per_tile: int, within_regions: bool, settings: PredictionSettings
    ) -> Self:
        min_tiles, max_distance, max_attended = settings.min_tiles, None, None
        if reference and not min_tiles:
            min_tiles = math.ceil(np.quantile(reference.rows, 0.05, method="lower") / rows_per_tile / 2)
        false_alarms = settings.false_alarms / 2  # The two distances share the allowance.
        if reference and len(reference.held_out):
            max_distance = distance_limit(reference.held_out, false_alarms)
        if reference and len(reference.held_out_attended):
            max_attended = distance_limit(reference.held_out_attended, false_alarms)
        limits = min_tiles, max_distance, max_attended, settings.max_disagreement
        return cls(reference, rows_per_tile, within_regions, *limits)

    def omissions(self, members: int, regions_known: bool = True) -> list[str]:
        """Which checks cannot be made, and why."""
        found = []
        if not self.reference:
            what = "unfamiliar features" if self.min_tiles else "too little tissue or for unfamiliar features"
            found.append(
                f"Slides are not checked for {what}: this model's folder holds no reference of its training slides. "
                "`cdnet evaluate` on its features makes one that does."
            )
        elif not self.max_distance:
            found.append(
                f"Slides are not checked for unfamiliar features: the model had under {FEWEST_PATIENTS} patients."
            )
        elif not self.max_attended_distance:
            found.append(
                "The most-attended patches are not checked for unfamiliar features: this model's reference has no "
                "limit for them. Train it again to get one."
            )
        if self.max_distance and self.max_distance > _OTHER_ORGANS_DISTANCE:
            found.append(
                "The check for unfamiliar features may pass another organ: the model's training patients were so few "
                f"or so varied that its limit is {self.max_distance:.1f} times the usual distance."
            )
        if members < 2:
            found.append("Slides are not checked for disagreement: the model is one classifier. Raise mil.seeds.")
        if self.within_regions and not regions_known:
            found.append("The model learnt within drawn regions, and nothing shows that these features keep to any.")
        return found

    def apply(
        self, bag: np.ndarray, attention: np.ndarray, probabilities: np.ndarray, predicted: int, in_regions: bool | None
    ) -> Trust:
        """`attention` is (C, N). `probabilities` is (K, C), a row for each classifier of the ensemble."""
        n_tiles, reasons = math.ceil(len(bag) / self.rows_per_tile), []
        little = n_tiles < self.min_tiles if self.min_tiles else None
        if little:
            amount = count(n_tiles, "tile")
            if self.rows_per_tile > 1:
                amount = f"its patches would fill {amount}"
            reasons.append(f"too little tissue: {amount}, and the least to trust is {self.min_tiles:,}")

        distance = attended = unfamiliar = None
        if self.reference and self.max_distance:
            distance = self.reference.distance(bag)
            unfamiliar = distance > self.max_distance
            if unfamiliar:
                reasons.append(_too_far("features", distance, self.max_distance))
        if self.reference and self.max_attended_distance:
            attended = self.reference.attended_distance(bag, attention)
            if attended > self.max_attended_distance and not unfamiliar:
                unfamiliar = True
                reasons.append(_too_far("most-attended patches", attended, self.max_attended_distance))

        own, against = probabilities[:, predicted], int((probabilities.argmax(1) != predicted).sum())
        disputed = (against > 0 and float(own.std()) > self.max_disagreement) if len(own) > 1 else None
        if disputed:
            reasons.append(
                f"the ensemble disagrees: {against} of {len(own)} classifiers name another class, and their "
                f"probabilities run from {own.min():.2f} to {own.max():.2f}"
            )

        whole = self.within_regions and (None if in_regions is None else not in_regions)
        if whole:
            reasons.append("read whole, but the model learnt within drawn regions: give them with cohort.regions")
        flags = dict(zip(FLAGS, (little, unfamiliar, disputed, whole), strict=True))
        return Trust(len(bag), n_tiles, distance, attended, float(own.std()), flags, reasons)


def _too_far(what: str, distance: float, limit: float) -> str:
    return f"{what} far from the training cohort: {distance:.2f} times the usual distance, and the limit is {limit:.2f}"
