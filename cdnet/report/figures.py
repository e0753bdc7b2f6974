"""The figures of one model. The report and the files of `--out` both come from this list."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from cdnet.report import plots
from cdnet.report.findings import Findings, Rows
from cdnet.report.views.classification import ClassificationView
from cdnet.report.views.regression import RegressionView
from cdnet.report.views.survival import SurvivalView
from cdnet.statistics.estimate import TITLES, Estimate
from cdnet.wording import count

_FORMATS = ("svg", "pdf")
_PRETRAINING_CURVES = {
    "loss": (
        "Pre-training loss",
        "This is the encoder's error in its exercise. It should end well below the error of guessing without looking "
        "at the tissue.",
    ),
    "teacher_entropy": (
        "Teacher entropy",
        "This is how unsure the encoder is when it sorts tiles into groups of its own making. It usually falls as it "
        "learns, and a line that stays flat is a bad sign.",
    ),
    "kl": (
        "KL divergence",
        "This is how much the encoder's answers differ for two views of one tile. It should stay above zero, since "
        "zero usually means that all tiles get the same answer.",
    ),
    "feature_rank": (
        "Feature rank",
        "This is roughly the number of ways in which the encoder tells tiles apart. Higher is better, and a value "
        "near 1 means that the training has failed.",
    ),
    "tiles_per_second": ("Tiles per second", "This is the speed of training. It says nothing of the model's quality."),
    "data_wait_seconds": (
        "Seconds waiting for data",
        "This is the time lost in waiting for tiles. If it is often high, more cores or a faster disk would save time.",
    ),
}
"""For each column of the health record, its title and how to read it."""


@dataclass(frozen=True)
class Figure:
    title: str
    how_to_read: str
    draw: Callable[[], Axes]

    def svg(self) -> bytes:
        return plots.save(self.draw, ["svg"])[0]


Named = Iterator[tuple[str, Figure]]


def figures_of(findings: Findings) -> dict[str, Figure]:
    """Returns the figures by the names of their files. Nothing is drawn yet."""
    figures = dict(_test_figures(findings))
    scores = {title: Estimate(**score) for title, score, _ in compared_methods(findings)}
    task = findings.view.task
    figures["baselines"] = forest_plot("Comparison with baselines", scores, task.metric, task.CHANCE)
    if training := findings.training:
        figures.update(pretraining_figures(training.health))
        if training.validation_loss:
            figures["classifier-loss"] = _classifier_loss(training.validation_loss, task.keeps_best_epoch)
        figures.update(_feature_maps(findings))
    return figures


def as_files(figures: Mapping[str, Figure]) -> dict[str, bytes]:
    """Returns each figure in each format, and a text file of their captions."""
    files = {}
    for name, figure in figures.items():
        for format_, data in zip(_FORMATS, plots.save(figure.draw, _FORMATS), strict=True):
            files[f"{name}.{format_}"] = data
    captions = [f"{name}\n{figure.title}. {figure.how_to_read}\n" for name, figure in figures.items()]
    return files | {"captions.txt": "\n".join(captions).encode()}


def forest_plot(title: str, scores: Mapping[str, Estimate], metric: str, chance: float) -> Figure:
    how_to_read = "A dot is a test score, and its line is the 95% confidence interval."
    return Figure(title, how_to_read, partial(plots.intervals, scores, TITLES[metric], chance))


def compared_methods(findings: Findings) -> Iterator[tuple[str, dict[str, Any], dict[str, Any] | None]]:
    """Yields the title and main score of the model, and then those of each baseline with the model's lead over it."""
    found = findings.assessment
    main = findings.view.task.metric
    covariates = ", with covariates" if findings.covariates else ""
    yield f"{findings.classifier}{covariates} (this model)", found["by_slide"][main], None

    has_floor = found["floor"] and found["classifier"] != "mean_pooling"
    is_held_out = found["site_held_out"] and found["site_held_out"]["lead"]
    others = {
        "Covariates alone": found["clinical_alone"],
        "Features alone": found["features_alone"],
        "Mean-pooling baseline": has_floor and found["floor"],
        "Colour alone": found["colour_alone"],
        "This model, sites held out": is_held_out and found["site_held_out"],
        "Mean-pooling baseline, sites held out": has_floor and is_held_out and found["site_held_out_floor"],
        "Site alone": found["site_alone"],
    }
    for title, other in others.items():
        if other:
            is_partial = other["slides"] < found["test_slides"]
            which = f" (the {count(other['slides'], 'slide')} with a site)" if is_partial else ""
            yield title + which, other["metrics"][main], other["lead"] and other["lead"][main]


def _test_figures(findings: Findings) -> Named:
    view = findings.view
    tested = findings.worst_first
    if isinstance(view, ClassificationView):
        yield from _classification_figures(view, tested, findings.assessment)
    if isinstance(view, RegressionView):
        truth, predicted = ([row[column] for row in tested] for column in ("label", "predicted"))
        draw = partial(plots.predicted_against_true, truth, predicted, view.target)
        how = "Each point is a test slide. The nearer it is to the dotted line, the better its prediction."
        yield "predicted-against-true", Figure("Predicted against true", how, draw)
    if isinstance(view, SurvivalView) and (groups := view.risk_groups(findings.patients)):
        draw = partial(plots.survival_curves, groups, view.target, view.log_rank(findings.patients))
        how = "The bands are pointwise 95% confidence limits. Ticks mark censored patients."
        yield "kaplan-meier", Figure("Kaplan-Meier curves of the test patients", how, draw)
    if view.task.classes:
        counts = Counter((row["label"], row["predicted"]) for row in tested)
        draw = partial(plots.confusion_matrix, view.task.classes, counts)
        how = "Each cell counts test slides. Those on the diagonal were predicted correctly."
        yield "confusion-matrix", Figure("Confusion matrix", how, draw)


def _classification_figures(view: ClassificationView, tested: Rows, found: Mapping[str, Any]) -> Named:
    if curves := view.roc_curves(tested):
        each = " Each label is set against the rest." if len(curves) > 1 else ""
        areas = {name: found["by_class"][name]["auc"]["value"] for name in curves}
        how = f"The nearer a curve comes to the top left corner, the better.{each}"
        yield "roc-curve", Figure("ROC curve", how, partial(plots.roc, curves, areas))
        draw = partial(plots.precision_recall, view.precision_recall_curves(tested))
        how = f"The nearer a curve comes to the top right corner, the better.{each}"
        yield "precision-recall-curve", Figure("Precision-recall curve", how, draw)
    draw = partial(plots.calibration, found["calibration"], found["positive"])
    how = "Near the dotted line, a probability can be taken at face value. Larger points stand for more slides."
    yield "calibration", Figure("Calibration", how, draw)


def pretraining_figures(health: Rows) -> Named:
    for column, (title, how_to_read) in _PRETRAINING_CURVES.items():
        rows = [row for row in health if row.get(column) is not None]
        if rows:
            steps, values = np.transpose([(row["step"], row[column]) for row in rows])
            chance = np.array([row.get("chance") for row in rows], float) if column == "loss" else None
            draw = partial(plots.history, steps, values[None], "Pre-training step", title, chance=chance)
            yield f"pretraining-{column.replace('_', '-')}", Figure(title, how_to_read, draw)


def _classifier_loss(by_epoch: list[list[float]], keeps_best: bool) -> Figure:
    title = "Classifier validation loss"
    kept = "Each is kept as it was at its lowest point." if keeps_best else "Each is kept as it was at the end."
    how_to_read = (
        "Each line is one classifier's error on slides that it did not learn from, after each pass (epoch) through its "
        f"training slides. It falls while the classifier learns, and rises if it starts to memorise. {kept}"
    )
    epochs = np.arange(len(by_epoch)) + 1
    return Figure(
        title, how_to_read, partial(plots.history, epochs, np.transpose(by_epoch), "Epoch", title, keeps_best)
    )


def _feature_maps(findings: Findings) -> Named:
    """Yields a scatter plot coloured by label and one coloured by site, each if it would have several colours."""
    feature_map = findings.assessment["feature_map"]
    rows = [row for row in findings.predictions if row["slide_id"] in feature_map["points"]]
    points = np.array([feature_map["points"][row["slide_id"]] for row in rows])
    meanings = {
        ("label", "stratum"): "If the colours lie apart, the labels are easy to tell apart.",
        ("site", "site"): "If the colours lie apart, the classifier may use the site as a shortcut.",
    }
    for (name, column), meaning in meanings.items():
        groups = [row[column] for row in rows]
        if len(set(groups) - {None}) > 1:
            draw = partial(plots.scatter, points, groups, feature_map["method"])
            how = f"Slides that look alike to the encoder lie close together. {meaning}"
            yield f"features-by-{name}", Figure(f"Slides coloured by {name}", how, draw)
