"""A metric's value with its confidence interval, and the metrics' titles."""

import math
from dataclasses import dataclass

TITLES = {
    "auc": "AUC",
    "average_precision": "Average precision",
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "calibration_error": "Calibration error",
    "kappa": "Quadratic kappa",
    "mae": "MAE",
    "mae_of_median": "MAE of the median",
    "pearson_r": "Pearson r",
    "r2": "R²",
    "c_index": "C-index",
}
_ROUNDING_ERROR = 1e-14


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% confidence interval. All three are None if the metric is undefined."""

    value: float | None = None
    low: float | None = None
    high: float | None = None

    @property
    def decimals(self) -> int:
        """The decimal places to show: three, unless the numbers are 10 or more, or all below 0.001."""
        size = max(abs(number or 0) for number in (self.value, self.low, self.high))
        if size < _ROUNDING_ERROR or 0.001 <= size < 10:
            return 3
        return max(0, 2 - math.floor(math.log10(size)))

    def is_above(self, level: float) -> bool:
        """Returns whether the whole interval lies above this level."""
        return self.low is not None and self.low > level

    def __str__(self) -> str:
        if self.value is None or self.low is None:
            return "undefined"
        value, low, high = (f"{number:.{self.decimals}f}" for number in (self.value, self.low, self.high))
        return f"{value} (95% CI {low}{' to ' if self.low < 0 else '–'}{high})"
