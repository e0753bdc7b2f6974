"""Settings for retraining and promotion."""

from typing import Literal

from pydantic import Field

from cdnet.config.section import Section


class RetrainingSettings(Section):
    encoder: Literal["on_change", "on_growth", "never"] | None = None
    """When to pre-train a new encoder as the slides change. Default: on_change, but on_growth in `cdnet schedule`."""
    growth: float = Field(0.25, ge=0)
    """With encoder=on_growth, pre-train again when more than this fraction of its slides were added or removed."""
    promote: bool = True
    """Let the run's model replace the one in use if it passes the promotion checks."""
    margin: float = Field(0.05, ge=0, le=1)
    """The non-inferiority margin: the paired 95% interval must rule out this loss in the main metric, such as AUC."""
    min_patients: int = Field(20, ge=2)
    """Comparing two models needs at least this many test patients that neither was trained on."""
    max_label_changes: float = Field(0.05, ge=0, le=1)
    """No model is promoted when more than this fraction of the known labels have changed."""
