"""The data that a report shows."""

from dataclasses import dataclass
from typing import Any

Rows = list[dict[str, Any]]


@dataclass(frozen=True)
class Findings:
    """Everything that makes one report differ from another. Its digest is the report's cache key."""

    project: str
    split: str
    classifier: str
    assessment: dict[str, Any]
    predictions: Rows
    """The predictions table, with each slide's `site` added."""
    flow: dict[str, int]
    """The number of slides with each outcome: `failed`, `empty`, `unlabelled`, `train`, `val` or `test`."""
    validation_loss: list[list[float]]
    encoder: str
    protocol: list[str]
    """Sentences on how the result was obtained."""
    cautions: list[str]
    patient_rule: str
    """A sentence on how a patient's slides make one prediction."""
    slides: Rows
    health: Rows
    settings: dict[str, Any]
    origin: dict[str, str]

    @property
    def worst_first(self) -> Rows:
        """The test slides: first the errors, most confident first, then the rest, least confident first."""
        tested = (row for row in self.predictions if row["split"] == "test")
        return sorted(tested, key=lambda row: (row["label"] == row["predicted"], row[f"p_{row['label']}"]))


@dataclass(frozen=True)
class Extras:
    """The parts of a report that are not in its key: they follow from the findings, or describe the run."""

    previews: list[tuple[str, bytes]]
    heat_maps: dict[str, bytes]
    seconds: dict[str, float]
    made_by: dict[str, str]
