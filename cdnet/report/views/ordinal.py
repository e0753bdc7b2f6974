"""How grades are shown."""

import numpy as np

from cdnet.report.tile_map import PatchScores
from cdnet.report.views.base import View
from cdnet.statistics.estimate import TITLES


class OrdinalView(View):
    WORST_FIRST = "The slides whose predicted grade is furthest from the true one come first."
    WHY_UNDEFINED = "All the test slides have the same grade."

    @property
    def title(self) -> str:
        return f"{self.target}: {self.task.classes[0]} to {self.task.classes[-1]}"

    @property
    def purpose(self) -> str:
        return f"grades whole-slide images. From the lowest, its grades are {', '.join(self.task.classes)}"

    @property
    def calibration_method(self) -> str:
        return "A proportional-odds model that cuts one score into grades"

    @property
    def decision_rule(self) -> str:
        rule = "The predicted grade is the median of the grades' probabilities"
        if self.calibration.cutoffs:
            return f"{rule}, after rare grades have been given equal weight (mil.balance_classes)."
        return f"{rule}."

    @property
    def metric_titles(self) -> dict[str, str]:
        return super().metric_titles | {
            "balanced_accuracy": TITLES["balanced_accuracy"],
            "mae": "MAE, in grades",
            "auc": "AUC, mean over grades",
        }

    def patch_scores(self, logits: np.ndarray, predicted: str | float) -> PatchScores:
        """Shows the expected grade, counted from 0 for the lowest."""
        grades = self.task.classes
        predictions = self.task.predict(self.calibration, logits)
        expected = predictions.values @ np.arange(len(grades))
        probabilities = {f"p_{name}": column for name, column in zip(grades, predictions.values.T, strict=True)}
        return PatchScores(
            title="Expected grade",
            values=expected,
            limits=(0, len(grades) - 1),
            ends=(grades[0], grades[-1]),
            describe=lambda value: f"about {grades[round(value)]}",
            columns={"expected_grade": expected} | probabilities,
            classes=grades,
            class_of_patch=self.task.columns([None] * len(logits), predictions)["predicted"].to_pylist(),
        )
