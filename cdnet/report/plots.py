"""The report's charts, as SVG."""

import io
import math
from collections import Counter
from collections.abc import Mapping, Sequence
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
from cdnet.statistics.survival import kaplan_meier

_STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "cdnet",
    "text.parse_math": False,  # class names are the user's text
}
_MAX_POINTS = 600
_MAX_DOTS = 1500

Pairs = Mapping[str, tuple[np.ndarray, np.ndarray]]


@matplotlib.rc_context(_STYLE)
def roc(curves: Pairs) -> bytes:
    axes = _unit_square("False positive rate", "True positive rate")
    _dotted(axes, [0, 1], [0, 1])
    return _named_curves(axes, curves, "lower right")


@matplotlib.rc_context(_STYLE)
def precision_recall(curves: Pairs) -> bytes:
    """A single curve gets a line for chance. That is its last precision, at which every slide is called positive."""
    axes = _unit_square("Recall (sensitivity)", "Precision (PPV)")
    if len(curves) == 1:
        [(_, precision)] = curves.values()
        _dotted(axes, [0, 1], [precision[-1]] * 2)
    return _named_curves(axes, curves, "best", drawstyle="steps-pre")


@matplotlib.rc_context(_STYLE)
def predicted_against_true(truth: Sequence[float], predicted: Sequence[float], target: str) -> bytes:
    """Draws a point for each slide, or for an even sample of them, with the same scale on both axes."""
    axes = _axes(f"True {target[:30]}", f"Predicted {target[:30]}", height=3.0)
    points = np.array([truth, predicted])
    ends = [points.min(), points.max()]
    _dotted(axes, ends, ends)
    shown = points[:, evenly_spaced(len(truth), _MAX_DOTS)]
    axes.plot(*shown, "o", color=DISTINCT[0], ms=_dot_size(len(truth)), mew=0, alpha=0.6)
    axes.locator_params(nbins=5)
    return _svg(axes)


@matplotlib.rc_context(_STYLE)
def survival_curves(groups: Pairs, time_name: str) -> bytes:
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
    axes.legend(loc="best", frameon=False)
    return _svg(axes)


@matplotlib.rc_context(_STYLE)
def history(
    x: np.ndarray,
    curves: np.ndarray,
    x_name: str,
    y_name: str,
    mark_lowest: bool = False,
    chance: np.ndarray | None = None,
) -> bytes:
    """Draws each row of `curves` against `x`, and the level of chance wherever that is not NaN."""
    axes = _axes(x_name, y_name, height=2.3)
    stride = math.ceil(len(x) / _MAX_POINTS)
    for y in curves:
        axes.plot(x[::stride], y[::stride], color=DISTINCT[0], linewidth=1, marker="." if len(x) < 3 else "")
        if mark_lowest:
            axes.plot(x[y.argmin()], y.min(), ".", color=DISTINCT[1])
    if chance is not None and not np.isnan(chance).all():
        axes.plot(x[::stride], chance[::stride], color=DISTINCT[1], linewidth=1, label="Chance")
        axes.legend(loc="best", frameon=False)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return _svg(axes)


@matplotlib.rc_context(_STYLE)
def calibration(bins: Sequence[Mapping[str, float]], positive: str | None) -> bytes:
    """Draws the calibration curve. A point's area shows how many slides it stands for."""
    if positive:
        axes = _unit_square(f"Predicted probability of {positive[:20]}", "Observed frequency")
    else:
        axes = _unit_square("Probability of the predicted class", "Fraction of predictions correct")
    _dotted(axes, [0, 1], [0, 1])
    predicted, observed, slides = np.transpose([(row["predicted"], row["observed"], row["slides"]) for row in bins])
    axes.plot(predicted, observed, color=DISTINCT[0], linewidth=1)
    axes.scatter(predicted, observed, 8 + 80 * slides / slides.max(), DISTINCT[0], clip_on=False, zorder=3)
    return _svg(axes)


@matplotlib.rc_context(_STYLE)
def scatter(points: np.ndarray, groups: Sequence[str | None]) -> bytes:
    """Draws the points. Each of the largest groups has its own colour and shape, and the other points are grey."""
    axes = Figure(figsize=(5, 3.6)).add_axes((0.01, 0.01, 0.74, 0.98), xticks=[], yticks=[])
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
    return _svg(axes)


def _dot_size(dots: int) -> float:
    return min(6, max(2.5, 60 / dots**0.5))


def _dotted(axes: Axes, x: Sequence[float], y: Sequence[float]) -> None:
    axes.plot(x, y, ":", color="grey", linewidth=1)


def _named_curves(axes: Axes, curves: Pairs, legend_at: Any, **style: Any) -> bytes:
    axes.set_prop_cycle(color=DISTINCT)
    lines = [axes.plot(*curve, clip_on=False, **style)[0] for curve in curves.values()]
    if len(curves) <= len(DISTINCT):
        # Matplotlib would hide a label that starts with an underscore, hence the space.
        axes.legend(lines, [f" {name[:30]}" for name in curves], loc=legend_at, frameon=False)
    return _svg(axes)


def _unit_square(x_name: str, y_name: str) -> Axes:
    axes = _axes(x_name, y_name, height=3.0)
    axes.set(xlim=(-0.02, 1), ylim=(-0.02, 1.02))
    return axes


def _axes(x_name: str, y_name: str, height: float) -> Axes:
    figure = Figure(figsize=(3.3, height))
    left = 0.2
    bottom = 0.45 / height
    return figure.add_axes((left, bottom, 0.96 - left, 0.96 - bottom), xlabel=x_name, ylabel=y_name)


def _svg(axes: Axes) -> bytes:
    out = io.BytesIO()
    figure = axes.get_figure(root=True)
    assert figure
    figure.savefig(out, format="svg", metadata={"Date": None, "Creator": None})
    return out.getvalue()
