"""How large a level-0 pixel is on the glass, and how that is known."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from cdnet.errors import Refusal
from cdnet.geometry import TILE_MPP, TILE_UM

FINEST_MPP, COARSEST_MPP = 0.08, 1.1
"""From a 100× scan to a 10× one."""

_FIX = "Give the true value in the sheet's mpp column or the setting tiling.mpp"


@dataclass(frozen=True)
class Scale:
    mpp: float
    source: str
    notes: tuple[str, ...]

    @property
    def tile_size(self) -> int:
        """Side of a tile in level-0 pixels."""
        return round(TILE_UM / self.mpp)


def find_scale(properties: Mapping[str, str], override: float | None = None) -> Scale:
    """The scale from an override, else from OpenSlide's µm per pixel, else from the objective power."""
    across, down, power = (_number(properties, name) for name in ("mpp-x", "mpp-y", "objective-power"))
    notes = []
    if override is not None:
        mpp, source = _plausible(override, "the override"), "override"
        if across is not None and not math.isclose(across, mpp, rel_tol=0.02):
            notes.append(f"the metadata's {across:g} µm per pixel was overridden")
    elif across is not None:
        mpp, source = _plausible(across, "the metadata"), "metadata"
        if down is not None and not math.isclose(across, down, rel_tol=0.02):
            raise Refusal(f"pixels are not square: {across:g} by {down:g} µm. {_FIX}.")
    elif power is not None and power > 0:
        mpp, source = _plausible(10 / power, f"objective power {power:g}×"), "objective_power"
    else:
        raise Refusal(f"no scale: the metadata has neither µm per pixel (mpp) nor an objective power. {_FIX}.")
    if power and not 0.75 < mpp * power / 10 < 1.33:
        notes.append(f"objective power {power:g}× disagrees with {mpp:g} µm per pixel")
    if mpp > 1.3 * TILE_MPP:
        notes.append(f"coarser than 20×: tiles are enlarged {mpp / TILE_MPP:.1f} times")
    return Scale(mpp, source, tuple(notes))


def _number(properties: Mapping[str, str], name: str) -> float | None:
    value = properties.get(f"openslide.{name}")
    return None if value is None else float(value)


def _plausible(mpp: float, origin: str) -> float:
    if not FINEST_MPP <= mpp <= COARSEST_MPP:
        too_coarse = ", too coarse to tile at 20×" if mpp > COARSEST_MPP else ""
        raise Refusal(
            f"implausible scale: {origin} gives {mpp:g} µm per pixel (mpp){too_coarse}; "
            f"{FINEST_MPP} to {COARSEST_MPP} is accepted. {_FIX}."
        )
    return mpp
