"""Draws charts at the size of a journal's column, and saves them as SVG or PDF."""

import io
import math
import textwrap
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cdnet.mil.bags import evenly_spaced
from cdnet.report.colours import DISTINCT
from cdnet.statistics.estimate import Estimate
from cdnet.statistics.survival import kaplan_meier

_STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.sans-serif": ["DejaVu Sans", "Arial", "Helvetica"],
    "font.size": 9,
    "legend.fontsize": 8,
    "pdf.fonttype": 42,  # TrueType, since journals refuse the default, Type 3
    "svg.fonttype": "none",
    "svg.hashsalt": "cdnet",
    "text.parse_math": False,  # class names are the user's text
}
_NO_DATES = {"svg": {"Date": None, "Creator": None}, "pdf": {"CreationDate": None, "Creator": None, "Producer": None}}
_MOST_COUNTS_WRITTEN = 12
_MAX_POINTS = 600
_MAX_DOTS = 1500

Pairs = Mapping[str, tuple[np.ndarray, np.ndarray]]


@matplotlib.rc_context(_STYLE)
def save(draw: Callable[[], Axes], formats: Sequence[str]) -> list[bytes]:
    """Calls one of this module's functions, and returns its chart in each format. The text stays text."""
    figure = draw().get_figure(root=True)
    assert figure
    files = []
    for format_ in formats:
        file = io.BytesIO()
        # A tight box grows to hold a label that long numbers have pushed over the edge.
        figure.savefig(file, format=format_, metadata=_NO_DATES[format_], bbox_inches="tight", pad_inches=0.04)
        files.append(file.getvalue())
    return files


def roc(curves: Pairs, areas: Mapping[str, float]) -> Axes:
    """`areas` has the AUC of each curve."""
    axes = _unit_square("False positive rate (1 - specificity)", "True positive rate (sensitivity)")
    _dotted(axes, [0, 1], [0, 1], "Chance")
    return _named_curves(axes, curves, {name: f" (AUC {area:.3f})" for name, area in areas.items()}, "lower right")


def precision_recall(curves: Pairs) -> Axes:
    """A single curve gets a line for chance. That is its last precision, at which every slide is called positive."""
    axes = _unit_square("Recall (sensitivity)", "Precision (PPV)")
    if len(curves) == 1:
        [(_, precision)] = curves.values()
        _dotted(axes, [0, 1], [precision[-1]] * 2, "Chance")
    return _named_curves(axes, curves, {}, "lower left", drawstyle="steps-pre")


def predicted_against_true(truth: Sequence[float], predicted: Sequence[float], target: str) -> Axes:
    """Draws a point for each slide, or for an even sample of them, with the same scale on both axes."""
    axes = _axes(f"True {target[:30]}", f"Predicted {target[:30]}", height=3.0)
    points = np.array([truth, predicted])
    ends = [points.min(), points.max()]
    _dotted(axes, ends, ends, "Perfect prediction")
    shown = points[:, evenly_spaced(len(truth), _MAX_DOTS)]
    axes.plot(*shown, "o", color=DISTINCT[0], ms=_dot_size(len(truth)), mew=0, alpha=0.6, label=" Test slide")
    axes.legend(loc="best", frameon=False)
    axes.locator_params(nbins=5)
    return axes


def survival_curves(groups: Pairs, time_name: str, log_rank: float | None) -> Axes:
    """Draws each group's Kaplan-Meier curve from its times and events, with the numbers at risk underneath."""
    axes = Figure(figsize=(5, 4)).add_axes((0.17, 0.29, 0.79, 0.68), xlabel=time_name[:40], ylim=(0, 1.02))
    axes.set_ylabel("Fraction without an event")
    end = max(times.max() for times, _ in groups.values()) or 1
    ticks = [tick for tick in MaxNLocator(6).tick_values(0, end) if tick <= end]
    axes.set(xlim=(-0.04 * end, 1.02 * end), xticks=ticks)
    axes.text(-0.2, -0.24, "Patients at risk", transform=axes.transAxes, weight="bold")
    for row, (name, (times, events)) in enumerate(groups.items()):
        colour = DISTINCT[row]
        curve = np.array(kaplan_meier(times, events))
        kept = np.unique(np.linspace(0, curve.shape[1] - 1, _MAX_POINTS).round().astype(int))
        x, survival, low, high = curve[:, kept]
        axes.step(x, survival, where="post", color=colour, label=name)
        axes.fill_between(x, low, high, step="post", color=colour, alpha=0.15, linewidth=0)
        censored = np.isin(x, times[~events])
        axes.plot(x[censored], survival[censored], "|", color=colour, ms=4, mew=0.6)

        y = -0.31 - 0.07 * row
        axes.text(-0.2, y, name, transform=axes.transAxes, color=colour)
        for tick in ticks:
            at_risk = f"{(times >= tick).sum():,}"
            axes.text(tick, y, at_risk, transform=axes.get_xaxis_transform(), ha="center", color=colour)
    test = None if log_rank is None else f"Log-rank {'p < 0.0001' if log_rank < 0.0001 else f'p = {log_rank:.2g}'}"
    axes.legend(loc="best", frameon=False, title=test)
    return axes


def history(
    x: np.ndarray,
    curves: np.ndarray,
    x_name: str,
    y_name: str,
    mark_lowest: bool = False,
    chance: np.ndarray | None = None,
) -> Axes:
    """Draws each row of `curves` against `x`, and the level of chance wherever that is not NaN."""
    axes = _axes(x_name, y_name, height=2.3)
    names = {}
    stride = math.ceil(len(x) / _MAX_POINTS)
    for y in curves:
        [line] = axes.plot(x[::stride], y[::stride], color=DISTINCT[0], linewidth=1, marker="." if len(x) < 3 else "")
        names["One classifier" if len(curves) > 1 else "Loss"] = line
        if mark_lowest:
            [names["Epoch kept"]] = axes.plot(x[y.argmin()], y.min(), ".", color=DISTINCT[1])
    if chance is not None and not np.isnan(chance).all():
        [names["Guessing"]] = axes.plot(x[::stride], chance[::stride], color=DISTINCT[1], linewidth=1)
    if len(names) > 1 or len(curves) > 1:
        axes.legend(names.values(), names, loc="best", frameon=False)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return axes


def calibration(bins: Sequence[Mapping[str, float]], positive: str | None) -> Axes:
    """Draws the calibration curve. A point's area shows how many slides it stands for."""
    if positive:
        axes = _unit_square(f"Predicted probability of {positive[:20]}", "Observed frequency")
    else:
        axes = _unit_square("Probability of the predicted class", "Fraction of predictions correct")
    _dotted(axes, [0, 1], [0, 1], "Perfect calibration")
    predicted, observed, slides = np.transpose([(row["predicted"], row["observed"], row["slides"]) for row in bins])
    axes.plot(predicted, observed, color=DISTINCT[0], linewidth=1, label=" Test slides")
    axes.scatter(predicted, observed, 8 + 80 * slides / slides.max(), DISTINCT[0], clip_on=False, zorder=3)
    axes.legend(loc="best", frameon=False)
    return axes


def scatter(points: np.ndarray, groups: Sequence[str | None], method: str) -> Axes:
    """Draws the points. Each of the largest groups has its own colour and shape, and the other points are grey."""
    axes = Figure(figsize=(5, 3.6)).add_axes((0.06, 0.08, 0.66, 0.9), xticks=[], yticks=[])
    dimension = "t-SNE dimension" if "t-SNE" in method else "Principal component"
    axes.set(xlabel=f"{dimension} 1", ylabel=f"{dimension} 2")
    axes.spines[:].set(visible=True, color="lightgrey")
    styles = list(product("o^", DISTINCT))
    named = [name for name, _ in Counter(sorted(filter(None, groups))).most_common(len(styles))]
    size = _dot_size(len(points))
    draw = partial(axes.plot, ms=size, mew=0, alpha=0.8)
    for name, (marker, colour) in zip(named, styles, strict=False):
        draw(*points[[group == name for group in groups]].T, marker, color=colour, label=f" {name[:16]}")
    others = [group not in named for group in groups]
    if any(others):
        draw(*points[others].T, "o", color="lightgrey", label=" (others)", zorder=1)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, handlelength=0.5, markerscale=6 / size)
    return axes


def confusion_matrix(classes: Sequence[str], counts: Mapping[tuple[str, str], int]) -> Axes:
    """`counts` is by true and predicted label. A cell's shade is its share of the row."""
    side = min(7, 2.7 + 0.3 * len(classes))
    axes = Figure(figsize=(side + 0.6, side), layout="constrained").add_subplot(aspect="equal")
    matrix = np.array([[counts.get((label, name), 0) for name in classes] for label in classes])
    shares = matrix / matrix.sum(1, keepdims=True).clip(1)
    places = np.arange(len(classes))
    cells = axes.pcolormesh(places, places, shares, cmap="Blues", vmin=0, vmax=1)
    bar = axes.figure.colorbar(cells, label="Fraction of the row", shrink=0.7)
    assert bar.solids
    bar.solids.set(rasterized=False, edgecolor="face")
    if len(classes) <= _MOST_COUNTS_WRITTEN:
        for (row, column), number in np.ndenumerate(matrix):
            colour = "white" if shares[row, column] > 0.6 else "black"
            axes.text(column, row, f"{number:,}", ha="center", va="center", color=colour)
    names = [name[:20] for name in classes]
    font_size = min(9, 300 / len(classes))
    axes.set_xticks(places, names, size=font_size, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(places, names, size=font_size)
    axes.set(xlabel="Predicted label", ylabel="True label")
    axes.invert_yaxis()
    axes.spines[:].set_visible(True)
    return axes


def intervals(scores: Mapping[str, Estimate], metric: str, chance: float) -> Axes:
    """Draws a forest plot: a row for each score, with its confidence interval."""
    names = [textwrap.fill(name, 40, max_lines=3) for name in scores]
    lines = max(name.count("\n") for name in names) + 1
    height = 0.9 + len(scores) * (0.12 + 0.15 * lines)
    axes = Figure(figsize=(6.7, height), layout="constrained").add_subplot(xlabel=f"{metric} on the test slides")
    axes.axvline(chance, linestyle=":", color="grey", linewidth=1, label="Chance")
    for row, score in enumerate(scores.values()):
        if score.value is not None:
            axes.plot(np.array([score.low, score.high]), [row, row], color=DISTINCT[0])
            axes.plot(score.value, row, "o", color=DISTINCT[0])
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    figures = axes.secondary_yaxis("right")
    figures.set_ticks(range(len(names)), [str(score) for score in scores.values()])
    figures.tick_params(length=0)
    figures.spines[:].set_visible(False)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, borderaxespad=0)
    return axes


def _dot_size(dots: int) -> float:
    return min(6, max(2.5, 60 / dots**0.5))


def _dotted(axes: Axes, x: Sequence[float], y: Sequence[float], label: str) -> None:
    axes.plot(x, y, ":", color="grey", linewidth=1, label=f" {label}")


def _named_curves(axes: Axes, curves: Pairs, remarks: Mapping[str, str], legend_at: Any, **style: Any) -> Axes:
    axes.set_prop_cycle(color=DISTINCT)
    for name, curve in curves.items():
        # Matplotlib would hide a label that starts with an underscore, hence the space.
        axes.plot(*curve, clip_on=False, label=f" {name[:22]}{remarks.get(name, '')}", **style)
    if len(curves) <= len(DISTINCT):
        axes.legend(loc=legend_at, edgecolor="none")
    return axes


def _unit_square(x_name: str, y_name: str) -> Axes:
    axes = _axes(x_name, y_name, height=3.0)
    axes.set(xlim=(-0.02, 1), ylim=(-0.02, 1.02))
    return axes


def _axes(x_name: str, y_name: str, height: float) -> Axes:
    figure = Figure(figsize=(3.3, height))
    left = 0.2
    bottom = 0.45 / height
    return figure.add_axes((left, bottom, 0.96 - left, 0.96 - bottom), xlabel=x_name, ylabel=y_name)
