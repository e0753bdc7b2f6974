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

from cdnet.report.colours import DISTINCT

_STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "cdnet",
    "text.parse_math": False,  # class names are the user's text
}
_MAX_POINTS = 600


@matplotlib.rc_context(_STYLE)
def roc(curves: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> bytes:
    axes = _unit_square("False positive rate", "True positive rate")
    axes.set_prop_cycle(color=DISTINCT)
    lines = [axes.plot(*curve, clip_on=False)[0] for curve in curves.values()]
    if len(curves) <= len(DISTINCT):
        # Matplotlib would hide a label that starts with an underscore, hence the space.
        axes.legend(lines, [f" {name[:30]}" for name in curves], loc="lower right", frameon=False)
    return _svg(axes)


@matplotlib.rc_context(_STYLE)
def history(x: np.ndarray, curves: np.ndarray, x_name: str, y_name: str) -> bytes:
    """Draws each row of `curves` against `x`. If there are several, each one's lowest point is marked."""
    axes = _axes(x_name, y_name, height=2.3)
    stride = math.ceil(len(x) / _MAX_POINTS)
    for y in curves:
        axes.plot(x[::stride], y[::stride], color=DISTINCT[0], linewidth=1, marker="." if len(x) < 3 else "")
        if len(curves) > 1:
            axes.plot(x[y.argmin()], y.min(), ".", color=DISTINCT[1])
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return _svg(axes)


@matplotlib.rc_context(_STYLE)
def calibration(bins: Sequence[Mapping[str, float]], positive: str | None) -> bytes:
    """Draws the calibration curve. A point's area shows how many slides it stands for."""
    if positive:
        axes = _unit_square(f"Predicted probability of {positive[:20]}", "Observed frequency")
    else:
        axes = _unit_square("Probability of the predicted class", "Fraction of predictions correct")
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
    size = min(6, max(2.5, 60 / len(points) ** 0.5))
    draw = partial(axes.plot, ms=size, mew=0, alpha=0.8)
    for name, (marker, colour) in zip(named, styles, strict=False):
        draw(*points[[group == name for group in groups]].T, marker, color=colour, label=f" {name[:16]}")
    others = [group not in named for group in groups]
    if any(others):
        draw(*points[others].T, "o", color="lightgrey", label=" (others)", zorder=1)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, handlelength=0.5, markerscale=6 / size)
    return _svg(axes)


def _unit_square(x_name: str, y_name: str) -> Axes:
    """Returns axes from 0 to 1, with a dotted diagonal."""
    axes = _axes(x_name, y_name, height=3.0)
    axes.plot([0, 1], [0, 1], ":", color="grey", linewidth=1)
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
