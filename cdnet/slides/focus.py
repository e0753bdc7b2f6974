"""Measures the focus of patches, on whichever device holds them.

Blur takes away fine detail and leaves coarse detail. A patch's focus is the power of its gradient in a band of fine
detail, divided by that in a band of coarse detail. The ratio hardly depends on how strong the stain is, or on how much
of the patch is glass. The bands are fixed in µm, so one limit serves every magnification.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from cdnet.geometry import TileSpec

if TYPE_CHECKING:
    from torch import Tensor

_FINE_UM = (4.4, 6.5)
"""The periods of fine detail. JPEG's blocks repeat every 4 µm at 20×, and noise dominates below that."""
_COARSE_UM = ((10.0, 24.0), (24.0, 48.0), (48.0, 160.0))
"""The strongest of these bands counts, since heavy blur leaves contrast only in the last."""

_ROWS = 20
"""About this many rows of a patch are read, and as many columns. They lie in evenly spaced strips."""
_MIN_STRIPS = 4
_STRIP_UM = 2.0
"""A strip is averaged over this width, which takes away most of the sensor's noise."""

_SHORTEST_FILL_PX = 4
_RINGING_PX = 3
"""Resampling spreads a step over this many pixels."""

_NOISE_POWER = 1.4
"""The fine power that noise and compression add, in grey levels² per µm."""
_MIN_COARSE_POWER = 4.0
"""A patch with less has no contrast to judge."""
_SOFTNESS_PX = 0.3
"""The Gaussian σ by which any pixel blurs a picture. It is allowed for, so that coarse pixels do not count as blur."""

_MAX_MPP = 2.1
_MAX_SCAN_MPP = 1.2
_MIN_SIDE_UM = 48.0


def why_unmeasurable(side_px: int, mpp: float, scan_mpp: float) -> str | None:
    """Returns why such patches cannot show whether they are in focus, or None if they can."""
    if scan_mpp > _MAX_SCAN_MPP:
        return f"the scan is coarser than {_MAX_SCAN_MPP:g} µm per pixel"
    if mpp > _MAX_MPP:
        return f"the encoder's pixels are coarser than {_MAX_MPP:g} µm"
    if side_px * mpp < _MIN_SIDE_UM:
        return f"the patches are narrower than {_MIN_SIDE_UM:g} µm"
    return None


def focus_of_patches(tiles: Tensor, spec: TileSpec, scan_mpp: float) -> Tensor:
    """Returns the focus of every patch of decoded tiles, (B, grid, grid)."""
    from cdnet.slides.cutting import patch_views

    return measure_focus(patch_views(tiles, spec), spec.mpp, scan_mpp)


def measure_focus(patches: Tensor, mpp: float, scan_mpp: float) -> Tensor:
    """Returns the focus of uint8 patches, (..., 3, side, side). Sharp tissue has about 1, and blurred tissue near 0.

    `mpp` is the scale of these pixels, and `scan_mpp` that of the slide's full scan.
    The focus is NaN where it cannot be judged, so that `focus < limit` is true only of blurred patches.
    """
    import torch

    side = patches.shape[-1]
    if why_unmeasurable(side, mpp, scan_mpp):
        return torch.full(patches.shape[:-3], math.nan, device=patches.device)
    green = patches[..., 1, :, :]  # Both haematoxylin and eosin absorb it, and JPEG keeps it best.
    width = max(1, round(_STRIP_UM / mpp))
    profiles = torch.cat([_profiles(green, width), _profiles(green.mT, width)], dim=-2)
    margin = math.ceil(_RINGING_PX * max(1, scan_mpp / mpp))
    profiles = _without_fill(profiles, margin)
    filters, band_sizes = _filters(side, mpp, scan_mpp, str(patches.device))
    power = (profiles @ filters).square().mean(dim=-2)
    fine, *coarser = (band.mean(dim=-1) for band in power.split(band_sizes, dim=-1))
    coarse = torch.stack(coarser).amax(dim=0)
    focus = (fine - _NOISE_POWER).clamp(min=0) / coarse
    return focus.masked_fill(coarse < _MIN_COARSE_POWER, math.nan)


def _profiles(pictures: Tensor, width: int) -> Tensor:
    """Returns the brightness along evenly spaced strips of `width` rows, (..., strips, side)."""
    import torch

    side = pictures.shape[-2]
    count = max(_MIN_STRIPS, _ROWS // width)
    spacing = side // count
    first = (side - (count - 1) * spacing - width) // 2
    strips = pictures[..., first:, :].unfold(-2, width, spacing).mT
    return strips.to(torch.float32, memory_format=torch.contiguous_format).sum(dim=-2) / width


def _without_fill(profiles: Tensor, margin: int) -> Tensor:
    """Levels out a stretch of one colour at either end of a profile, and `margin` pixels beside it.

    What lies off the slide, or was not scanned, is filled with one colour. The step to it would look like fine detail.
    """
    import torch

    side = profiles.shape[-1]
    changes = (profiles.diff(dim=-1) != 0).float()
    lengths = (direction.argmax(dim=-1, keepdim=True) + 1 for direction in (changes, changes.flip(-1)))
    before, after = ((length + margin) * (length >= _SHORTEST_FILL_PX) for length in lengths)
    places = torch.arange(side, device=profiles.device).maximum(before).minimum(side - 1 - after)
    return profiles.gather(-1, places.clamp(0, side - 1))


@lru_cache(maxsize=16)
def _filters(side: int, mpp: float, scan_mpp: float, device: str) -> tuple[Tensor, list[int]]:
    """Returns the filters of all bands as the columns of one matrix, and how many columns each band has."""
    import torch

    bands = [_band_filters(periods, side, mpp, scan_mpp) for periods in (_FINE_UM, *_COARSE_UM)]
    return torch.tensor(np.hstack(bands), dtype=torch.float32, device=device), [band.shape[1] for band in bands]


def _band_filters(periods_um: tuple[float, float], side: int, mpp: float, scan_mpp: float) -> np.ndarray:
    """Returns a matrix that takes a profile to the Fourier coefficients of its gradient within a band.

    Their mean square is the power's density there.
    """
    shortest, longest = periods_um
    length_um = side * mpp
    steps = np.linspace(1 / longest, 1 / shortest, 2 * math.ceil(length_um / shortest - length_um / longest) + 1)
    frequencies = steps[1::2]  # These are the centres of equal parts of the band, in cycles per µm.
    places_um = (np.arange(1, side) * mpp)[:, None]

    # The window fades out over a sixth of the side, since a sudden end would look like fine detail.
    from_end = np.minimum(places_um, length_um - places_um) / length_um
    window = np.sin(np.pi / 2 * np.minimum(6 * from_end, 1)) ** 2
    waves = window * np.exp(2j * np.pi * places_um * frequencies) * np.sqrt(2 / mpp / np.sum(window**2))

    softness_um = _SOFTNESS_PX * math.hypot(mpp, scan_mpp)
    waves /= np.exp(-2 * (np.pi * softness_um * frequencies) ** 2)
    waves /= np.sinc(frequencies * mpp)  # A difference between neighbours understates the gradient by this factor.
    on_pixels = np.diff(waves, axis=0, prepend=0, append=0)
    return np.hstack([on_pixels.real, on_pixels.imag])
