"""Settings for cutting slides into tiles, and for reading the tiles."""

from typing import Literal

from pydantic import Field

from cdnet.config.section import Section


class TilingSettings(Section):
    """The settings that change which tiles a slide gives."""

    mpp: float | None = Field(None, gt=0)
    """µm per level-0 pixel for slides that state no scale. The sheet's `mpp` column overrides any slide's."""

    min_tissue: float = Field(0.15, gt=0, le=1)
    """The smallest fraction of a tile that must be tissue."""

    max_ink: float = Field(0.02, ge=0, le=1)
    """The largest fraction of a tile that may be pen ink or black margin."""

    coloured_ink: bool = True
    """Look for blue, green and red pen ink. Turn this off if a stain of such a colour is mistaken for ink."""


class ReadingSettings(Section):
    """These settings change neither which tiles are read nor, beyond decoder rounding, their pixels."""

    workers: int | None = Field(None, ge=1)
    """The number of decoding processes. Default: one for each core that this process may use."""

    timeout_seconds: float = Field(300.0, gt=0)
    """How long a decoder may take over one slide's overview, or over 16 tiles, before that slide fails."""

    reader: Literal["auto", "cpu", "cucim", "openslide"] = "auto"
    """auto picks the fastest correct reader for each slide, cpu does so without a GPU, and the others force one."""
