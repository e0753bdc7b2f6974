"""The paper's two tables: their encoders, their settings and the figures that the paper gives."""

from collections.abc import Sequence
from typing import NamedTuple

from cdnet.config import DEFAULT_PRESET
from cdnet.errors import Refusal

MAX_ROWS = 100


class PublishedScores(NamedTuple):
    auc: float
    accuracy: float


class PaperTable(NamedTuple):
    preset: str
    cohort: str
    rows: dict[str, PublishedScores]


# Kapse, Das and Prasanna, arXiv:2203.15078.
TABLES = {
    "1": PaperTable(
        "tcga-lung",
        "214 test slides of TCGA lung, with 13 patients in both the training and the test set",
        {
            "cdnet": PublishedScores(0.958, 0.911),
            "vit@5x": PublishedScores(0.953, 0.902),
            "tnt@5x": PublishedScores(0.958, 0.897),
            "vit@20x": PublishedScores(0.943, 0.864),
            "vit@20x+vit@5x": PublishedScores(0.954, 0.902),
            "resnet18@5x": PublishedScores(0.749, 0.715),
            "resnet18@20x": PublishedScores(0.760, 0.724),
            "simclr@5x": PublishedScores(0.911, 0.831),
            "simclr@20x": PublishedScores(0.884, 0.775),
            "simclr@20x+simclr@5x": PublishedScores(0.891, 0.789),
        },
    ),
    "2": PaperTable(
        "camelyon16",
        "Camelyon16",
        {
            "cdnet": PublishedScores(0.792, 0.757),
            "vit@5x": PublishedScores(0.723, 0.742),
            "vit@20x": PublishedScores(0.940, 0.890),
            "vit@20x+vit@5x": PublishedScores(0.939, 0.860),
        },
    ),
}


class StudyChoice(NamedTuple):
    table: str | None
    """The table whose published figures are shown."""
    preset: str
    encoders: list[str]


def choose(table: str | None, preset: str | None, encoders: Sequence[str], has_other_rows: bool = False) -> StudyChoice:
    """Fills in what was not given: a table implies a preset and encoders, and a preset alone implies its table.

    A study that `has_other_rows`, from varied settings or given features, gets no table unless it names one.
    """
    if table and table not in TABLES:
        raise Refusal(f"There is no table {table!r}. Choose 1 (TCGA lung) or 2 (Camelyon16), or list encoders.")
    if not (table or encoders or has_other_rows):
        by_preset = {known.preset: number for number, known in TABLES.items()}
        table = by_preset.get((preset or "").lower(), "1")
    if not table:
        return StudyChoice(None, preset or DEFAULT_PRESET, list(encoders))
    return StudyChoice(table, preset or TABLES[table].preset, list(encoders or TABLES[table].rows))
