"""Rendering a report's charts takes seconds, and few tests look at them. They are still plotted, from the real data."""

from matplotlib.figure import Figure

_RENDER = Figure.savefig


def _write_blank(figure, file, **options):
    file.write(b"This chart is rendered only in a test that is marked `charts`.")


def leave_charts_blank(is_wanted):
    Figure.savefig = _write_blank if is_wanted else _RENDER
