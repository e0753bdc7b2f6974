"""Settings for retraining and promotion."""

from typing import Literal

from pydantic import Field

from cdnet.config.section import Section


class RetrainingSettings(Section):
    encoder: Literal["on_change", "on_growth", "never"] | None = None
    """When changed training slides mean a new encoder. Unset: on_change, but on_growth in `cdnet schedule`."""
    growth: float = Field(0.25, ge=0)
    """With encoder=on_growth, retrain when the slides added or removed exceed this share of those it learnt from."""
    promote: bool = True
    """Let the run's model replace the one in use if it passes the gate."""
    margin: float = Field(0.05, ge=0, le=1)
    """The loss of AUC, against the model in use, that the paired 95% interval must rule out."""
    min_patients: int = Field(20, ge=2)
    """The fewest test patients, unseen by both models, that make a comparison."""
    max_label_changes: float = Field(0.05, ge=0, le=1)
    """No model is promoted when more than this share of the known labels have changed."""
