"""How large a level-0 pixel is on the glass, and how that is known."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from cdnet.errors import Refusal
from cdnet.geometry import TILE_MPP, TILE_UM

FINEST_MPP, COARSEST_MPP = 0.08, 1.1
"""The accepted range, from a 100× scan to a 10× one."""

_COARSEST_SCAN_MPP = 40
"""A coarser value describes a printer or a screen, such as 352.8 µm for 72 dots per inch, and not a scan."""

_FIX_IN_SHEET = "Give the true value in the sheet's mpp column"
_FIX = f"{_FIX_IN_SHEET} or the setting tiling.mpp"


@dataclass(frozen=True)
class SlideScale:
    mpp: float
    source: str
    notes: tuple[str, ...]

    @property
    def tile_size(self) -> int:
        """The side of a tile, in level-0 pixels."""
        return round(TILE_UM / self.mpp)


def find_scale(
    properties: Mapping[str, str], override: float | None = None, fallback: float | None = None
) -> SlideScale:
    """Returns the first scale that exists: the override, the metadata's, the objective power's or the fallback."""
    across = _number(properties, "mpp-x")
    down = _number(properties, "mpp-y")
    power = _number(properties, "objective-power")
    power = power if power and power > 0 else None

    if override is not None:
        source = "override"
        mpp = _plausible(override, "the override")
    elif across is not None and FINEST_MPP <= across <= _COARSEST_SCAN_MPP:
        source = "metadata"
        mpp = _plausible(across, "the metadata")
        if down is not None and not math.isclose(across, down, rel_tol=0.02):
            raise Refusal(f"pixels are not square: {across:g} by {down:g} µm. {_FIX_IN_SHEET}.")
    elif across is None and power:
        source = "objective_power"
        mpp = _plausible(10 / power, f"objective power {power:g}×")
    elif fallback is not None:
        source = "override"
        mpp = _plausible(fallback, "tiling.mpp", _FIX)
        if power and _disagrees(power, mpp):
            raise Refusal(f"unclear scale: objective power {power:g}× contradicts tiling.mpp={mpp:g}. {_FIX_IN_SHEET}.")
    elif across is not None:
        raise _implausible(across, "the metadata", _FIX)
    else:
        raise Refusal(f"no scale: the metadata has neither µm per pixel (mpp) nor an objective power. {_FIX}.")

    notes = []
    if across is not None and not math.isclose(across, mpp, rel_tol=0.02):
        notes.append(f"the metadata's {across:g} µm per pixel was overridden")
    if power and _disagrees(power, mpp):
        notes.append(f"objective power {power:g}× disagrees with {mpp:g} µm per pixel")
    if mpp > 1.3 * TILE_MPP:
        notes.append(f"coarser than 20×: tiles are enlarged {mpp / TILE_MPP:.1f} times")
    return SlideScale(mpp, source, tuple(notes))


def _number(properties: Mapping[str, str], name: str) -> float | None:
    value = properties.get(f"openslide.{name}")
    return None if value is None else float(value)


def _disagrees(power: float, mpp: float) -> bool:
    return not 0.75 < mpp * power / 10 < 1.33


def _plausible(mpp: float, origin: str, fix: str = _FIX_IN_SHEET) -> float:
    if not FINEST_MPP <= mpp <= COARSEST_MPP:
        raise _implausible(mpp, origin, fix)
    return mpp


def _implausible(mpp: float, origin: str, fix: str) -> Refusal:
    too_coarse = ", too coarse to tile at 20×" if mpp > COARSEST_MPP else ""
    return Refusal(
        f"implausible scale: {origin} gives {mpp:g} µm per pixel (mpp){too_coarse}; "
        f"{FINEST_MPP} to {COARSEST_MPP} is accepted. {fix}."
    )
