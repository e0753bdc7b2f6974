"""The checks that flag a slide whose prediction may be unreliable."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from cdnet.config.prediction import PredictionSettings
from cdnet.mil.reference import MIN_PATIENTS, Reference, distance_limit
from cdnet.wording import count

FLAGS = ("little_tissue", "unfamiliar", "disputed", "whole_slide")
_OTHER_ORGANS_DISTANCE = 2.0
"""Breast and pancreas slides were at least this far from the slides of lung models."""


@dataclass(frozen=True)
class Trust:
    """The outcome of the checks on one slide."""

    n_patches: int
    n_tiles: int
    """The tiles that those patches would fill, rounded up."""
    distance: float | None
    attended_distance: float | None
    disagreement: float
    flags: dict[str, bool | None]
    """The outcome of each check in `FLAGS`, or None if it could not be made."""
    reasons: list[str]


@dataclass(frozen=True)
class Checks:
    """The limits that one model's predictions are checked against. A check is skipped if its limit is None."""

    reference: Reference | None
    rows_per_tile: float
    within_regions: bool
    min_tiles: int | None
    max_distance: float | None
    max_attended_distance: float | None
    max_disagreement: float

    @classmethod
    def of(
        cls, reference: Reference | None, rows_per_tile: float, within_regions: bool, settings: PredictionSettings
    ) -> Self:
        min_tiles = settings.min_tiles
        max_distance = max_attended = None
        if reference:
            if not min_tiles:
                min_tiles = math.ceil(np.quantile(reference.rows, 0.05, method="lower") / rows_per_tile / 2)
            false_alarms = settings.false_alarms / 2  # Each of the two distances gets half.
            if len(reference.held_out):
                max_distance = distance_limit(reference.held_out, false_alarms)
            if len(reference.held_out_attended):
                max_attended = distance_limit(reference.held_out_attended, false_alarms)
        return cls(
            reference, rows_per_tile, within_regions, min_tiles, max_distance, max_attended, settings.max_disagreement
        )

    def omissions(self, members: int, regions_known: bool = True) -> list[str]:
        """Returns a sentence for each check that cannot be made or is weak."""
        sentences = []
        if not self.reference:
            what = "unfamiliar features" if self.min_tiles else "too little tissue or for unfamiliar features"
            sentences.append(
                f"Slides are not checked for {what}, because the model's folder has no reference.safetensors. "
                "To get one, train the model again with `cdnet evaluate` on its features."
            )
        elif not self.max_distance:
            sentences.append(
                "Slides are not checked for unfamiliar features, because the model was trained on fewer than "
                f"{MIN_PATIENTS} patients."
            )
        elif not self.max_attended_distance:
            sentences.append(
                "The most-attended patches are not checked for unfamiliar features, because the model was made by an "
                "earlier version of cdnet. Train it again to add this check."
            )
        if self.max_distance and self.max_distance > _OTHER_ORGANS_DISTANCE:
            sentences.append(
                "The check for unfamiliar features may miss a slide of another organ. The training patients were few "
                f"or varied, so its limit is wide: {self.max_distance:.1f} times the distance of a typical slide."
            )
        if members < 2:
            sentences.append(
                "Slides are not checked for disagreement between classifiers, because the model has only one. "
                "Train it with a higher mil.seeds to add this check."
            )
        if self.within_regions and not regions_known:
            sentences.append(
                "The model was trained on annotated regions only, and these features do not record whether they come "
                "from such regions or from whole slides. Check that they come from regions."
            )
        return sentences

    def apply(
        self, bag: np.ndarray, attention: np.ndarray, probabilities: np.ndarray, predicted: int, in_regions: bool | None
    ) -> Trust:
        """Checks one slide. `attention` is (C, N), and `probabilities` is (K, C), with a row for each classifier."""
        flags: dict[str, bool | None] = dict.fromkeys(FLAGS)
        reasons = []

        n_tiles = math.ceil(len(bag) / self.rows_per_tile)
        if self.min_tiles:
            flags["little_tissue"] = n_tiles < self.min_tiles
        if flags["little_tissue"]:
            amount = count(n_tiles, "tile")
            if self.rows_per_tile != 1:
                amount = f"the equivalent of {amount}"
            reasons.append(f"too little tissue: {amount}, below the minimum of {self.min_tiles:,}")

        distance = attended = None
        if self.reference and self.max_distance:
            distance = self.reference.distance(bag)
            flags["unfamiliar"] = distance > self.max_distance
            if flags["unfamiliar"]:
                reasons.append(_too_far("features", distance, self.max_distance))
        if self.reference and self.max_attended_distance:
            attended = self.reference.attended_distance(bag, attention)
            if attended > self.max_attended_distance and not flags["unfamiliar"]:
                flags["unfamiliar"] = True
                reasons.append(_too_far("most-attended patches", attended, self.max_attended_distance))

        confidence = probabilities[:, predicted]
        disagreement = float(confidence.std())
        dissenters = int((probabilities.argmax(1) != predicted).sum())
        if len(confidence) > 1:
            flags["disputed"] = dissenters > 0 and disagreement > self.max_disagreement
        if flags["disputed"]:
            reasons.append(
                f"the ensemble disagrees: {dissenters} of {len(confidence)} classifiers chose another class, and the "
                f"probability of the predicted class ranges from {confidence.min():.2f} to {confidence.max():.2f}"
            )

        if not self.within_regions:
            flags["whole_slide"] = False
        elif in_regions is not None:
            flags["whole_slide"] = not in_regions
        if flags["whole_slide"]:
            reasons.append(
                "the whole slide was scored, but the model was trained on annotated regions only: "
                "give this slide's regions with cohort.regions"
            )
        return Trust(len(bag), n_tiles, distance, attended, disagreement, flags, reasons)


def _too_far(what: str, distance: float, limit: float) -> str:
    above = "just above" if f"{distance:.2f}" == f"{limit:.2f}" else "above"
    return (
        f"{what} far from the training cohort: {distance:.2f} times the distance of a typical slide, "
        f"{above} the limit of {limit:.2f}"
    )
