"""Converts pixels from a slide's ICC profile to sRGB."""

import io
from typing import Self

import numpy as np
from PIL import Image, ImageCms

from cdnet.errors import Refusal
from cdnet.slides.slide import Slide


class ToSrgb:
    """Several threads may use one conversion at once."""

    def __init__(self, profile: bytes) -> None:
        try:
            scanner = ImageCms.getOpenProfile(io.BytesIO(profile))
            intent = ImageCms.Intent(ImageCms.getDefaultIntent(scanner))
            self._transform = ImageCms.buildTransform(scanner, ImageCms.createProfile("sRGB"), "RGB", "RGB", intent)
        except (ImageCms.PyCMSError, ValueError) as error:
            raise Refusal(
                f"unusable ICC profile: it is damaged, or not for RGB ({error}). "
                "Export the slide again, or set tiling.apply_icc=false."
            ) from error

    @classmethod
    def of(cls, slide: Slide) -> Self | None:
        """Returns the conversion for a slide, or None if the slide has no profile."""
        profile = slide.source.icc_profile()
        return cls(profile) if profile else None

    def convert(self, pixels: np.ndarray) -> None:
        """Converts RGB pixels in place."""
        pixels[:] = np.asarray(self._transform.apply(Image.fromarray(pixels)))
