"""The report's charts, as SVG."""

import io
from collections import Counter
from collections.abc import Mapping, Sequence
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
_MOST_POINTS = 600
_MOST_NAMED = len(DISTINCT)

Curve = tuple[Sequence[float] | np.ndarray, Sequence[float] | np.ndarray]


@matplotlib.rc_context(_STYLE)
def roc(curves: Mapping[str, Curve]) -> bytes:
    axes = _axes("False positive rate", "True positive rate", height=3.0)
    axes.plot([0, 1], [0, 1], ":", color="grey", linewidth=1)
    axes.set_prop_cycle(color=DISTINCT)
    lines = [axes.plot(*curve, clip_on=False)[0] for curve in curves.values()]
    axes.set(xlim=(-0.02, 1), ylim=(0, 1.02))
    if len(curves) <= _MOST_NAMED:
        axes.legend(lines, [f" {name[:30]}" for name in curves], loc="lower right", frameon=False)
    return _svg(axes)


@matplotlib.rc_context(_STYLE)
def history(curves: Sequence[Curve], x_name: str, y_name: str) -> bytes:
    """Curves of one kind. Several are drawn alike, and each one's lowest point is marked."""
    axes = _axes(x_name, y_name, height=2.3)
    for x, y in ((np.asarray(x), np.asarray(y, float)) for x, y in curves):
        every = -(-len(x) // _MOST_POINTS)
        axes.plot(x[::every], y[::every], color=DISTINCT[0], linewidth=1, marker="." if len(x) < 3 else "")
        if len(curves) > 1:
            axes.plot(x[y.argmin()], y.min(), ".", color=DISTINCT[1])
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return _svg(axes)


@matplotlib.rc_context(_STYLE)
def reliability(bins: Sequence[Mapping[str, float]], of: str) -> bytes:
    """A point's area shows how many slides it stands for."""
    axes = _axes(f"Probability of {of[:30]}", "Share that were so", height=3.0)
    predicted, observed, slides = (np.array([b[name] for b in bins]) for name in ("predicted", "observed", "slides"))
    axes.plot([0, 1], [0, 1], ":", color="grey", linewidth=1)
    axes.plot(predicted, observed, color=DISTINCT[0], linewidth=1)
    axes.scatter(predicted, observed, 8 + 80 * slides / slides.max(), DISTINCT[0], clip_on=False, zorder=3)
    axes.set(xlim=(-0.02, 1), ylim=(-0.02, 1.02))
    return _svg(axes)


@matplotlib.rc_context(_STYLE)
def scatter(points: np.ndarray, groups: Sequence[str | None]) -> bytes:
    """The largest groups get a colour and a shape each, and the others are grey."""
    axes = Figure(figsize=(5, 3.6)).add_axes((0.01, 0.01, 0.74, 0.98), xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color="lightgrey")
    looks = [(marker, colour) for marker in "o^" for colour in DISTINCT]
    named = [name for name, _ in Counter(sorted(filter(None, groups))).most_common(len(looks))]
    layers = {name: ([group == name for group in groups], *look) for name, look in zip(named, looks, strict=False)}
    if any(others := [group not in named for group in groups]):
        layers["(others)"] = others, "o", "lightgrey"
    size = min(6, max(2.5, 60 / len(points) ** 0.5))
    lines = [
        axes.plot(*points[own].T, marker, color=colour, ms=size, mew=0, alpha=0.8, zorder=2 - (own is others))[0]
        for own, marker, colour in layers.values()
    ]
    names = [f" {name[:16]}" for name in layers]
    axes.legend(
        lines, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, handlelength=0.5, markerscale=6 / size
    )
    return _svg(axes)


def _axes(x_name: str, y_name: str, height: float) -> Axes:
    figure = Figure(figsize=(3.3, height))
    left, bottom = 0.2, 0.45 / height
    return figure.add_axes((left, bottom, 0.96 - left, 0.96 - bottom), xlabel=x_name, ylabel=y_name)


def _svg(axes: Axes) -> bytes:
    out, figure = io.BytesIO(), axes.get_figure(root=True)
    assert figure
    figure.savefig(out, format="svg", metadata={"Date": None, "Creator": None})
    return out.getvalue()
