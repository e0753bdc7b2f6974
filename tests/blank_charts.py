"""Rendering a report's charts takes seconds, and few tests look at them."""

from matplotlib.figure import Figure

BLANK = b'<svg xmlns="http://www.w3.org/2000/svg" width="1" height="1"/>'
_RENDER = Figure.savefig


def _write_blank(figure, file, **options):
    file.write(BLANK)


def leave_charts_blank(is_wanted):
    """The charts are still plotted, so data that cdnet cannot plot fails the test."""
    Figure.savefig = _write_blank if is_wanted else _RENDER
