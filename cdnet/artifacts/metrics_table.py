"""A model's scores as the rows of `metrics.csv`: one for each method, set of slides and metric."""

from collections.abc import Iterator, Mapping
from typing import Any

from cdnet.artifacts.assessment import Assessment, Comparison, Figures
from cdnet.tasks import TASKS

_BASELINES = {
    "floor": "mean pooling",
    "colour_alone": "colour alone",
    "clinical_alone": "covariates alone",
    "features_alone": "features alone",
    "site_alone": "site alone",
    "site_held_out": "model with sites held out",
    "site_held_out_floor": "mean pooling with sites held out",
}


def metric_rows(found: Assessment, first_columns: Mapping[str, str | None]) -> Iterator[dict[str, Any]]:
    def rows(
        figures: Figures | None, method: str = "model", split: str = "test", unit: str = "slide", group: str = "all"
    ) -> Iterator[dict[str, Any]]:
        where = {**first_columns, "method": method, "split": split, "unit": unit, "group": group}
        for metric, score in (figures or {}).items():
            yield where | {"metric": metric, "value": score.value, "ci_low": score.low, "ci_high": score.high}

    yield from rows(found.by_slide)
    yield from rows(found.by_patient, unit="patient")
    yield from rows(found.validation, split="validation")
    if found.test_edits and found.test_edits.without_edits:
        main = TASKS[found.task].HEADLINE[0]
        yield from rows({main: found.test_edits.without_edits}, "model without edits to test slides")
    for field, method in _BASELINES.items():
        other: Comparison | None = getattr(found, field)
        if other:
            group = "slides with a site" if other.slides < found.test_slides else "all"
            yield from rows(other.metrics, method, group=group)
            yield from rows(other.lead, f"model minus {method}", group=group)
    for name, figures in found.by_class.items():
        yield from rows(figures, group=f"class: {name}")
    for column, subgroups in found.subgroups.items():
        for subgroup in subgroups:
            yield from rows(subgroup.metrics, group=f"{column}: {subgroup.name}")
    for site in found.sites:
        if "site" not in found.subgroups:
            yield from rows(site.usual, group=f"site: {site.name}")
        yield from rows(site.held_out, _BASELINES["site_held_out"], group=f"site: {site.name}")
