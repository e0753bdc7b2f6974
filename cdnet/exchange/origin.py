"""The origin of features: the encoder, and the scale at which it saw the tissue."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from cdnet.cohort.text import normalize_column
from cdnet.errors import Refusal

_SCALE_TOLERANCE = 0.11
"""Scanners of one magnification differ by up to this fraction. Patches of 224 and of 256 px differ by more."""
_EXACT_TOLERANCE = 0.01
"""cdnet cuts patches at the true scale, so its own differ only by rounding to whole pixels."""
_OMIT = "Leave that option out."


@dataclass(frozen=True)
class Origin:
    """An encoder and a scale. A field is None if neither the files nor the user state it."""

    encoder: str | None = None
    """The encoder's name."""
    maker: str | None = None
    """The encoder's digest, if cdnet made the features."""
    patch_um: float | None = None
    """A patch's side on the glass."""
    mpp: float | None = None
    """µm per pixel, as the encoder saw the patch."""
    level0_px: int | None = None
    """A patch's side in the slide's own pixels, which is all that CLAM states."""

    def __str__(self) -> str:
        return f"{self.encoder or 'an unnamed encoder'}, on {self.scale}"

    @property
    def scale(self) -> str:
        if self.patch_um and self.mpp:
            return f"patches of {self.patch_um:.4g} µm at {self.mpp:.3g} µm per pixel"
        if self.patch_um:
            return f"patches of {self.patch_um:.4g} µm"
        if self.level0_px:
            return f"patches of {self.level0_px} level-0 pixels"
        return "patches of an unstated size"

    def is_by_another_encoder(self, other: "Origin") -> bool:
        """Returns whether the two origins state different encoders."""
        if self.maker and other.maker:
            return self.maker != other.maker
        if self.encoder and other.encoder:
            return normalize_column(self.encoder) != normalize_column(other.encoder)
        # What is left is cdnet's encoder beside another tool's, or features that state nothing.
        return bool((self.maker and other.encoder) or (self.encoder and other.maker))

    def is_at_another_scale(self, other: "Origin") -> bool:
        """Returns whether the two origins state different scales."""
        tolerance = _EXACT_TOLERANCE if self.maker and other.maker else _SCALE_TOLERANCE
        return _differ(self.patch_um, other.patch_um, tolerance) or _differ(self.mpp, other.mpp, tolerance)

    def completed_by(self, declared: "Origin") -> "Origin":
        """Fills the gaps with what the user has declared, and refuses a declaration that contradicts the file."""
        if self.encoder and self.is_by_another_encoder(declared):
            raise Refusal(f"--features-encoder is {declared.encoder}, but the features state {self.encoder}. {_OMIT}")
        if self.is_at_another_scale(declared):
            raise Refusal(f"--patch-um is {declared.patch_um:g}, but the features state {self.scale}. {_OMIT}")
        return replace(self, encoder=self.encoder or declared.encoder, patch_um=self.patch_um or declared.patch_um)

    def on_slide_of(self, mpp: float | None) -> "Origin":
        """Returns the origin with the patch's side in µm, where that follows from the slide's scale."""
        if self.patch_um or not (self.level0_px and mpp):
            return self
        return replace(self, patch_um=self.level0_px * 10 / nominal_power(mpp))


def common_origin(by_slide: Mapping[str, Origin]) -> Origin:
    """Returns the origin of one encoder's features of a cohort. A mixture of scales is refused."""
    (first_slide, first), *others = by_slide.items()
    for slide, origin in others:
        both = f"Slide {first_slide} has {first.scale}, and slide {slide} has {origin.scale}."
        if first.is_at_another_scale(origin):
            raise Refusal(f"{both} A model reads one scale, so give features that have one.")
        if first.patch_um and origin.patch_um:
            continue
        if first.patch_um or origin.patch_um or first.level0_px != origin.level0_px:
            raise Refusal(
                f"{both} A model reads one scale. If all are of one size on the glass, give it with --patch-um, "
                "or give each slide's scale in an mpp column of --labels."
            )
    if any(origin.level0_px != first.level0_px for _, origin in others):
        return replace(first, level0_px=None)
    return first


def nominal_power(mpp: float) -> int:
    """Returns the nominal magnification of a scanner with this resolution."""
    return min((5, 10, 20, 40, 60, 80), key=lambda power: abs(math.log(power * mpp / 10)))


def _differ(one: float | None, other: float | None, tolerance: float) -> bool:
    return bool(one and other and not math.isclose(one, other, rel_tol=tolerance))
