"""The curves of one run that can be laid over those of another."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from cdnet.artifacts.health import health_rows
from cdnet.mil.bags import evenly_spaced
from cdnet.report.views.classification import ClassificationView
from cdnet.report.views.regression import RegressionView
from cdnet.report.views.survival import SurvivalView
from cdnet.statistics.survival import kaplan_meier
from cdnet.store import tables
from cdnet.store.uris import local_path
from cdnet.tasks.survival import HIGH_RISK
from cdnet.viewer.cohort import Cohort

_MOST_POINTS = 1000


class Curve(NamedTuple):
    title: str
    axes: tuple[str, str]
    x: np.ndarray
    y: np.ndarray
    style: Literal["line", "dots", "steps", "dashed steps"] = "line"
    part: str = ""
    """Its name, if the run has several curves in one chart."""


def curves_of(cohort: Cohort) -> Iterator[Curve]:
    """Yields curves of finite numbers only, since JSON has no others."""
    for curve in (*_test_curves(cohort), *_training_curves(cohort)):
        points = np.array([curve.x, curve.y], float)
        x, y = points[:, np.isfinite(points).all(axis=0)]
        if shown := evenly_spaced(len(x), _MOST_POINTS):
            yield curve._replace(x=x[shown], y=y[shown])


def _test_curves(cohort: Cohort) -> Iterator[Curve]:
    view = cohort.view
    tested = [entry.prediction for entry in cohort.entries if entry.split == "test" and entry.error is not None]
    if not tested:
        return
    if isinstance(view, ClassificationView):
        for name, curve in view.roc_curves(tested).items():
            yield Curve(f"ROC curve for {name}, on the test slides", ("1 − specificity", "Sensitivity"), *curve)
    elif isinstance(view, RegressionView):
        truth, predicted = np.transpose([(row["label"], row["predicted"]) for row in tested])
        yield Curve(f"{view.target} of the test slides", ("True", "Predicted"), truth, predicted, "dots")
    elif isinstance(view, SurvivalView):
        table = tables.read_table(local_path(cohort.run.require_file(cohort.scored["patient_predictions"])))
        patients = [row for row in table.to_pylist() if row["split"] == "test" and row["label"] is not None]
        for name, outcomes in view.risk_groups(patients).items():
            times, survival, *_ = kaplan_meier(*outcomes)
            title, axes = "Survival of the test patients", (view.target, "Fraction without an event")
            yield Curve(title, axes, times, survival, "dashed steps" if name == HIGH_RISK else "steps", name)


def _training_curves(cohort: Cohort) -> Iterator[Curve]:
    if cohort.run.plan.model:  # It used a model, and trained none.
        return
    if cohort.card and cohort.card.mil.classifier != "mean_pooling":
        losses = np.mean(cohort.card.validation_loss, axis=1)
        yield Curve(
            "Validation loss, as the mean of the classifiers", ("Epoch", "Loss"), 1 + np.arange(len(losses)), losses
        )
    if encoder := cohort.outputs.get("encoder"):
        rows = health_rows(cohort.run.relocate(encoder))
        steps, losses = (np.array([row[column] for row in rows], float) for column in ("step", "loss"))
        yield Curve("Pre-training loss", ("Step", "Loss"), steps, losses)
