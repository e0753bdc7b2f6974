"""How numbers are shown."""

import numpy as np

from cdnet.report.tile_map import PatchScores
from cdnet.report.views.base import View
from cdnet.statistics.estimate import TITLES
from cdnet.tasks.base import Row

_DEVIATIONS_IN_SCALE = 2
"""A heat map's scale reaches this many standard deviations to each side of the mean label."""


class RegressionView(View):
    WORST_FIRST = "The slides whose prediction is furthest from the true number come first."
    WHY_UNDEFINED = "The test slides' labels, or their predictions, are all the same."

    @property
    def title(self) -> str:
        return f"{self.target}: regression"

    @property
    def purpose(self) -> str:
        return f"predicts a number, {self.target}, from whole-slide images"

    @property
    def calibration_method(self) -> str:
        return "A straight line from the model's output to the labels"

    @property
    def decision_rule(self) -> str:
        return "A prediction is in the labels' own unit. It may fall outside their range."

    @property
    def metric_titles(self) -> dict[str, str]:
        return super().metric_titles | {"mae_of_median": "MAE of always predicting the median", "r2": TITLES["r2"]}

    def label(self, row: Row) -> str:
        return self._number(row["label"])

    def caption(self, row: Row) -> str:
        return f"{self.target} = {super().caption(row)}"

    def _number(self, value: float) -> str:
        return self.task.describe({"predicted": value})

    def patch_scores(self, logits: np.ndarray, predicted: str | float) -> PatchScores:
        values = self.task.predict(self.calibration, logits).values[:, 0]
        [mean] = self.calibration.offsets
        reach = _DEVIATIONS_IN_SCALE * self.calibration.unit
        return PatchScores(
            title=f"Predicted {self.target}",
            values=values,
            limits=(mean - reach, mean + reach),
            ends=(self._number(mean - reach), self._number(mean + reach)),
            describe=lambda value: f"predicted {self._number(value)}",
            columns={"predicted": values},
        )
