"""Settings for cutting slides into tiles, and for reading the tiles."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from cdnet.config.section import Section

MIN_FOCUS = 0.1


class TilingSettings(Section):
    """The settings that change which tiles and patches a slide gives."""

    READ_TIME: ClassVar[set[str]] = {"patch_px", "overlap", "apply_icc", "min_focus"}
    """These take effect when a slide's tiles are read, so they do not change its tile index."""

    mpp: float | None = Field(None, gt=0)
    """µm per level-0 pixel for slides that state no scale. The sheet's `mpp` column overrides any slide's."""

    min_tissue: float = Field(0.15, gt=0, le=1)
    """The smallest fraction of a tile that must be tissue."""

    max_ink: float = Field(0.02, ge=0, le=1)
    """The largest fraction of a tile that may be pen ink or black margin."""

    coloured_ink: bool = True
    """Look for blue, green and red pen ink. Turn this off if a stain of such a colour is mistaken for ink."""

    patch_px: int | None = Field(None, ge=32, le=1024)
    """A patch's side in pixels, at the scale of a published encoder. Default: the encoder's own input size."""

    overlap: float = Field(0.0, ge=0, le=0.9)
    """The fraction of a patch's side that it shares with its neighbour. It needs a published encoder."""

    apply_icc: bool = False
    """Convert each slide's colours from its ICC profile to sRGB. A slide with no profile is read as it is."""

    min_focus: float = Field(MIN_FOCUS, ge=0, le=1)
    """A patch with less focus is left out as blurred. Sharp tissue has about 1, and a limit of 0 keeps every patch."""

    @field_validator("overlap", mode="before")
    @classmethod
    def _is_not_in_pixels(cls, overlap: object) -> object:
        if isinstance(overlap, int | float) and overlap >= 1:
            raise ValueError("it is a fraction of the patch's side, so write 0.25 for 64 of 256 px")
        return overlap

    def for_index(self) -> dict[str, Any]:
        """Returns the settings that decide a slide's tile index."""
        return self.model_dump(exclude=self.READ_TIME)


def _keeping_blur_unless_stated(stored: Any) -> Any:
    return {"min_focus": 0} | stored if isinstance(stored, dict) else stored


StoredTiling = Annotated[TilingSettings, BeforeValidator(_keeping_blur_unless_stated)]
"""The settings of a stored model or feature set. Those of 0.3.0 and earlier were made with every blurred patch."""


class ReadingSettings(Section):
    """These settings change neither which tiles are read nor, beyond decoder rounding, their pixels."""

    workers: int | None = Field(None, ge=1)
    """The number of decoding processes. Default: one for each core that this process may use."""

    timeout_seconds: float = Field(300.0, gt=0)
    """How long a decoder may take over one slide's overview, or over 16 tiles, before that slide fails."""

    reader: Literal["auto", "cpu", "cucim", "openslide"] = "auto"
    """auto picks the fastest correct reader for each slide, cpu does so without a GPU, and the others force one."""
