"""The data that a report shows."""

from dataclasses import dataclass, field
from typing import Any

from cdnet.report.views.base import View

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Training:
    """How the model was trained. A report on a frozen model does not show this."""

    split: str
    encoder: str
    validation_loss: list[list[float]]
    health: Rows


@dataclass(frozen=True)
class Findings:
    """Everything that makes one report differ from another. Its digest is the report's cache key."""

    view: View
    classifier: str
    covariates: list[str]
    assessment: dict[str, Any]
    predictions: Rows
    """The rows of the predictions table that count, with each slide's `site` and `stratum` added."""
    strata: list[str]
    patients: Rows
    """The test patients that have one label."""
    flow: dict[str, int]
    """The number of slides with each outcome: `failed`, `empty`, `unlabelled`, `seen`, `train`, `val` or `test`."""
    protocol: list[str]
    """Sentences on how the result was obtained."""
    cautions: list[str]
    why_no_colour: str
    """Why there is no colour-alone baseline. It is empty if there is one."""
    slides: Rows
    settings: dict[str, Any]
    origin: dict[str, str]
    training: Training | None = None
    flagged: dict[str, str] = field(default_factory=dict)
    """Why not to trust a frozen model on a slide."""
    seen: list[str] = field(default_factory=list)
    """The slides that are left out because a frozen model learnt from them."""

    @property
    def worst_first(self) -> Rows:
        """The test slides, starting with the worst prediction."""
        return self.view.task.worst_first([row for row in self.predictions if row["split"] == "test"])


@dataclass(frozen=True)
class Extras:
    """The parts of a report that are not in its key: they follow from the findings, or describe the run."""

    previews: list[tuple[str, bytes]]
    heat_maps: dict[str, bytes]
    seconds: dict[str, float]
    made_by: dict[str, str]
