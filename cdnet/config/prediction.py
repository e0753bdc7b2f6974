"""Settings for prediction."""

from pydantic import Field

from cdnet.config.section import Section


class PredictionSettings(Section):
    min_tiles: int | None = Field(None, ge=1)
    """Flag a slide with fewer tiles' worth of tissue. Default: half the 5th percentile of the training slides."""
    false_alarms: float = Field(0.002, ge=1e-6, lt=0.5)
    """The fraction of in-distribution slides that may be flagged for their median or most-attended patches."""
    max_disagreement: float = Field(0.2, ge=0, le=1)
    """Flag a slide if the classifiers disagree and the standard deviation of their probabilities exceeds this."""
    heatmaps: bool = True
    """Draw each slide's heat maps and write its QuPath file."""
    top_tiles: int = Field(6, ge=0, le=64)
    """How many most-attended patches to save as images. With 0, heat maps need only the store and not the slides."""
    report: bool = True
    """Write an HTML report if there are labels to score against."""
    out: str | None = None
    """A folder or a bucket's prefix that gets a prediction's results. `--out` sets it."""
