"""How survival is shown."""

import math
from collections.abc import Sequence

import numpy as np

from cdnet.report.tile_map import PatchScores
from cdnet.report.views.base import View
from cdnet.statistics.survival import log_rank
from cdnet.tasks.base import Row
from cdnet.tasks.survival import HIGH_RISK, LOW_RISK

_RISK_GROUPS = (LOW_RISK, HIGH_RISK)
_TOP_HAZARD_RATIO = 4
"""A heat map's scale runs from the inverse of this hazard ratio to this one."""

Outcomes = tuple[np.ndarray, np.ndarray]
"""Times, and whether each ended in an event."""


class SurvivalView(View):
    WORST_FIRST = "Early events despite a low risk come first, together with long survival despite a high risk."
    WHY_UNDEFINED = "No test patient was followed beyond another's event."

    @property
    def title(self) -> str:
        return f"{self.target}: survival"

    @property
    def purpose(self) -> str:
        return "ranks patients by their risk of an event, from whole-slide images. It does not predict a time"

    @property
    def calibration_method(self) -> str:
        return "A scale that makes the risk the log of a hazard ratio, by Cox's likelihood"

    @property
    def decision_rule(self) -> str:
        return (
            "A risk is the log of the hazard ratio against the median validation slide. "
            "Above that median is high risk, and the rest is low risk."
        )

    def label(self, row: Row) -> str:
        return f"{'event' if row['event'] else 'censored'} at {row['time']:g}"

    def risk_groups(self, patients: Sequence[Row]) -> dict[str, Outcomes]:
        """Returns the outcomes of each group that has any patients."""
        groups = {name: [row for row in patients if row["predicted"] == name] for name in _RISK_GROUPS}
        return {name: _outcomes(rows) for name, rows in groups.items() if rows}

    def log_rank(self, patients: Sequence[Row]) -> float | None:
        return log_rank(*_outcomes(patients), np.array([row["predicted"] == HIGH_RISK for row in patients]))

    def patch_scores(self, logits: np.ndarray, predicted: str | float) -> PatchScores:
        predictions = self.task.predict(self.calibration, logits)
        risks = predictions.values[:, 0]
        reach = math.log(_TOP_HAZARD_RATIO)
        return PatchScores(
            title="Hazard ratio",
            values=risks,
            limits=(-reach, reach),
            ends=(f"{1 / _TOP_HAZARD_RATIO:g}", f"{_TOP_HAZARD_RATIO:g} (log scale)"),
            describe=_hazard_ratio,
            columns={"risk": risks},
            classes=_RISK_GROUPS,
            class_of_patch=self.task.columns([None] * len(logits), predictions)["predicted"].to_pylist(),
        )


def _hazard_ratio(risk: float) -> str:
    """One patch may be far more extreme than any slide."""
    if abs(risk) > math.log(100):
        return "hazard ratio > 100" if risk > 0 else "hazard ratio < 0.01"
    return f"hazard ratio {math.exp(risk):.2f}"


def _outcomes(rows: Sequence[Row]) -> Outcomes:
    return np.array([row["time"] for row in rows]), np.array([row["event"] for row in rows], bool)
