"""A run's plan: all that is decided before the first stage starts."""

from typing import Literal

from pydantic import BaseModel, Field

from cdnet.cohort.splits import Case, Scheme
from cdnet.config.cohort import CohortSettings
from cdnet.config.settings import Settings
from cdnet.exchange.origin import Origin
from cdnet.store.records import Record

Goal = Literal["tile", "pretrain", "embed", "run", "evaluate", "predict", "study"]
TRAINING_GOALS = ("run", "evaluate", "study")
"""Those that train a slide classifier."""
DEFAULT_TARGET = CohortSettings().label_column


class PlannedSlide(BaseModel):
    slide_id: str
    content: str
    """A digest of the slide's files or, where only its features were given, of those."""
    path: str = ""
    stamps: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    """When `content` was taken: each file's size, then its modification and change times or else its generation."""
    unreadable: str | None = None
    mpp: float | None = None
    regions: str | None = None
    regions_content: str | None = None
    patient: str | None = None
    tissue: str | None = None
    """What the sheet says the sample is, such as normal or frozen."""
    case: Case | None = None
    wanted: bool = True
    """False for a slide that the sheet leaves out. It is tiled and listed, and no more."""
    pretrains: bool = False


class RunRecord(Record):
    REMEDY = (
        "\nRestore it from a backup, or remove its run's folder. Later runs and `cdnet gc` then no longer keep that "
        "run's encoder and features."
    )


class Plan(RunRecord):
    """Everything that is decided before the first long step."""

    FORMAT = "plan"
    VERSION = 2
    run_id: str
    goal: Goal
    store: str
    settings: Settings
    slides: list[PlannedSlide]
    encoders: list[str] = []
    """Those that were given. With none, one is pre-trained."""
    keeps_encoder: bool = False
    """Whether `encoders` holds the project's earlier encoder, which `retrain.encoder` kept."""
    features: str | None = None
    origin: Origin | None = None
    """Of the `features`."""
    model: str | None = None
    target: str | None = None
    """What the run's model predicts, by the name of the label column that it learnt from."""
    project: str | None = None
    scheme: Scheme | None = None
    absent_patients: dict[str, str] = {}
    """Of the sheet's rows that have no slide, by the row's name for it."""
    warnings: list[str] = []
    shards: int = 1
    gpus: int | None = None
    """For each task that uses GPUs, if tasks run elsewhere."""
    aside: str | None = None
    """The folder that holds the run's own records, if its store is read-only."""

    @property
    def trains_encoder(self) -> bool:
        return self.goal in ("pretrain", "run") and not self.encoders
