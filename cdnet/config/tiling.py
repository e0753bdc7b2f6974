"""Settings for cutting slides into tiles, and for reading the tiles."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from cdnet.config.section import Section


class TilingSettings(Section):
    """The settings that change which tiles and patches a slide gives."""

    READ_TIME: ClassVar[set[str]] = {"patch_px", "overlap", "apply_icc"}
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

    def for_index(self) -> dict[str, Any]:
        """Returns the settings that decide a slide's tile index."""
        return self.model_dump(exclude=self.READ_TIME)


class ReadingSettings(Section):
    """These settings change neither which tiles are read nor, beyond decoder rounding, their pixels."""

    workers: int | None = Field(None, ge=1)
    """The number of decoding processes. Default: one for each core that this process may use."""

    timeout_seconds: float = Field(300.0, gt=0)
    """How long a decoder may take over one slide's overview, or over 16 tiles, before that slide fails."""

    reader: Literal["auto", "cpu", "cucim", "openslide"] = "auto"
    """auto picks the fastest correct reader for each slide, cpu does so without a GPU, and the others force one."""
