"""The report's charts, as SVG."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "cdnet",
    "text.parse_math": False,  # class names are the user's text
}
_MOST_POINTS = 600
_MOST_NAMED = len(_COLOURS)

Curve = tuple[Sequence[float] | np.ndarray, Sequence[float] | np.ndarray]


@matplotlib.rc_context(_STYLE)
def roc(curves: Mapping[str, Curve]) -> bytes:
    axes = _axes("False positive rate", "True positive rate", height=3.0)
    axes.plot([0, 1], [0, 1], ":", color="grey", linewidth=1)
    axes.set_prop_cycle(color=_COLOURS)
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
        axes.plot(x[::every], y[::every], color=_COLOURS[0], linewidth=1, marker="." if len(x) < 3 else "")
        if len(curves) > 1:
            axes.plot(x[y.argmin()], y.min(), ".", color=_COLOURS[1])
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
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
