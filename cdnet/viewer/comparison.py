"""Several runs side by side: their scores, the settings in which they differ, and their curves."""

from collections.abc import Iterator, Mapping, Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

from cdnet.config.settings import flatten
from cdnet.operations.run_comparison import compare, settings_of
from cdnet.report.colours import DISTINCT
from cdnet.statistics.estimate import TITLES, Estimate
from cdnet.viewer.cohort import Cohort
from cdnet.viewer.curves import curves_of

MOST_RUNS = 6
_SCORES = {
    "validation_metrics": "{} on validation slides",
    "metrics": "{} on test slides",
    "floor": "… by mean pooling",
    "colour_alone": "… from colour alone",
    "clinical_alone": "… from the covariates alone",
    "site_alone": "… from the site alone",
    "site_held_out": "… with sites held out",
}


class Column(NamedTuple):
    letter: str
    colour: str
    cohort: Cohort


class RunComparison:
    def __init__(self, cohorts: Sequence[Cohort]) -> None:
        self.columns = [*map(Column, ascii_uppercase, DISTINCT, cohorts)]
        self._cohorts = cohorts

    def scores(self) -> Iterator[tuple[str, list[Estimate | None]]]:
        """Yields the title of each score that any of the runs has, with each run's figure."""
        tasks = [cohort.view.task for cohort in self._cohorts if cohort.view]
        for metric in dict.fromkeys(name for task in tasks for name in task.HEADLINE):
            for key, title in _SCORES.items():
                figures = [(cohort.outputs.get(key) or {}).get(metric) for cohort in self._cohorts]
                if any(figures):
                    yield title.format(TITLES[metric]), [figure and Estimate(**figure) for figure in figures]

    def paired(self) -> dict[str, Any] | None:
        """Returns what `cdnet runs compare` finds, if there are just two runs and both made predictions."""
        if len(self._cohorts) != 2 or not all(cohort.view for cohort in self._cohorts):
            return None
        compared = compare(*(cohort.run for cohort in self._cohorts))
        differences = {TITLES[name]: Estimate(**figure) for name, figure in compared["differences"].items()}
        return compared | {"differences": differences}

    def settings(self) -> dict[str, list[Any]]:
        """Returns each setting that is not the same in all the runs."""
        each = [*map(_settings, self._cohorts)]
        values = {key: [settings[key] for settings in each] for key in each[0]}
        return {key: row for key, row in values.items() if any(value != row[0] for value in row)}

    def charts(self) -> list[Mapping[str, Any]]:
        """Returns the data of each chart. Curves that have the same title share one."""
        charts: dict[str, dict[str, Any]] = {}
        for column in self.columns:
            for curve in curves_of(column.cohort):
                chart = charts.setdefault(curve.title, {"title": curve.title, "axes": curve.axes, "lines": []})
                line = {"name": f"{column.letter} {curve.part}".strip(), "colour": column.colour, "style": curve.style}
                chart["lines"].append(line | {"x": curve.x.tolist(), "y": curve.y.tolist()})
        return [*charts.values()]


def _settings(cohort: Cohort) -> dict[str, Any]:
    """A prediction's own settings say nothing of how its model was trained, so those come from the model."""
    trained = flatten({"mil": cohort.card.mil.model_dump(mode="json")}) if cohort.card else ()
    return settings_of(cohort.run) | dict(trained)
