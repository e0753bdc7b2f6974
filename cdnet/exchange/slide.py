"""One slide's features, in the form that every layout reads and writes."""

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from cdnet.errors import Refusal
from cdnet.exchange.origin import Origin

_MAX_COORDINATE = 2**31 - 1
"""The largest number that CLAM's files can hold."""

_USUAL_MPP = 0.5
"""20×, at which a layout that needs a magnification describes patches whose own is not known."""

UNNAMED = "features"
"""What an export calls an encoder whose name is not known."""

Tables = dict[str, dict[str, list[str]]]
"""Columns by file name."""


@dataclass(frozen=True)
class PatchGrid:
    """Where a slide's patches lie. A field is None if their file does not state it."""

    xy: np.ndarray | None = None
    """(N, 2) top-left corners, in level-0 pixels."""
    size: int | None = None
    """A patch's side, in level-0 pixels."""
    mpp: float | None = None
    """µm per level-0 pixel."""
    overlap: float | None = None
    """The share of a patch's side that neighbours have in common."""
    slide_size: tuple[int, int] | None = None
    """The width and height of the slide's level 0."""

    def check(self, rows: int, file: str) -> None:
        if self.xy is not None and len(self.xy) != rows:
            raise Refusal(f"{file} has {rows:,} rows of features and {len(self.xy):,} of coordinates. They must match.")
        if self.xy is not None and not (np.abs(self.xy, dtype=np.float64) <= _MAX_COORDINATE).all():
            raise Refusal(f"{file} has impossible coords. They must be level-0 pixels.")
        if not 0 <= (self.size or 0) <= _MAX_COORDINATE:
            raise Refusal(f"{file} gives its patches an impossible size, {self.size} px.")
        if not 0 <= (self.overlap or 0) < 1:
            raise Refusal(f"{file} gives its patches an impossible overlap, {self.overlap:.0%} of their side.")


@dataclass(frozen=True)
class SlideFeatures:
    slide_id: str
    features: np.ndarray
    """(N, F) float32."""
    places: PatchGrid
    encoder: str
    """A name that is safe for a folder."""
    origin: Origin

    @property
    def patch_mpp(self) -> float:
        """µm per pixel of a patch as it was cut for the encoder."""
        return self.origin.mpp or _USUAL_MPP

    @property
    def patch_px(self) -> int:
        """A patch's side in those pixels."""
        return max(1, round((self.origin.patch_um or refuse_unknown_size(self.slide_id)) / self.patch_mpp))

    def located(self, layout: str) -> tuple[np.ndarray, int, float]:
        """Returns the corners, size and scale, for a layout that needs all three."""
        grid = self.places
        if grid.xy is None:
            raise Refusal(f"{layout} needs coordinates, which the features of {self.slide_id} lack. Use --format clam.")
        mpp = grid.mpp or refuse_unknown_scale(self.slide_id)
        size = grid.size or refuse_unknown_size(self.slide_id)
        return grid.xy, size, mpp


def refuse_unknown_size(slide_id: str) -> NoReturn:
    raise Refusal(f"The features of {slide_id} do not state their patch size. Give it in µm with --patch-um.")


def refuse_unknown_scale(slide_id: str) -> NoReturn:
    raise Refusal(
        f"The features of {slide_id} do not state the slide's µm per pixel. "
        "Give --labels with an mpp column, or --set tiling.mpp=NUMBER."
    )


def stated_number(name: str, value: Any) -> float:
    """Returns a size, a scale or a level that a file states. Raises `ValueError` if it is impossible."""
    number = float(value)
    if not (number == 0 or 1e-6 < number <= _MAX_COORDINATE):
        raise ValueError(f"its {name} is {number:g}")
    return number
