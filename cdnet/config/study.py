"""The paper's two tables: their encoders, their settings and the figures that the paper gives."""

from collections.abc import Sequence
from typing import NamedTuple

from cdnet.config import DEFAULT_PRESET
from cdnet.errors import Refusal


class Published(NamedTuple):
    auc: float
    accuracy: float


class Table(NamedTuple):
    preset: str
    cohort: str
    rows: dict[str, Published]


# Kapse, Das and Prasanna, arXiv:2203.15078.
TABLES = {
    "1": Table(
        "tcga-lung",
        "214 test slides of TCGA lung, with 13 patients on both sides of the split",
        {
            "cdnet": Published(0.958, 0.911),
            "vit@5x": Published(0.953, 0.902),
            "tnt@5x": Published(0.958, 0.897),
            "vit@20x": Published(0.943, 0.864),
            "vit@20x+vit@5x": Published(0.954, 0.902),
            "resnet18@5x": Published(0.749, 0.715),
            "resnet18@20x": Published(0.760, 0.724),
            "simclr@5x": Published(0.911, 0.831),
            "simclr@20x": Published(0.884, 0.775),
            "simclr@20x+simclr@5x": Published(0.891, 0.789),
        },
    ),
    "2": Table(
        "camelyon16",
        "Camelyon16",
        {
            "cdnet": Published(0.792, 0.757),
            "vit@5x": Published(0.723, 0.742),
            "vit@20x": Published(0.940, 0.890),
            "vit@20x+vit@5x": Published(0.939, 0.860),
        },
    ),
}


class Choice(NamedTuple):
    table: str | None
    """Whose published figures to show."""
    preset: str
    encoders: list[str]


def choose(table: str | None, preset: str | None, encoders: Sequence[str]) -> Choice:
    """A table brings its preset and its encoders, unless those are given. A preset alone brings its table."""
    if table and table not in TABLES:
        raise Refusal(f"There is no table {table!r}. Choose 1 (TCGA lung) or 2 (Camelyon16), or list encoders.")
    if not table and not encoders:
        table = next((number for number, known in TABLES.items() if known.preset == (preset or "").lower()), "1")
    if not table:
        return Choice(None, preset or DEFAULT_PRESET, list(encoders))
    return Choice(table, preset or TABLES[table].preset, list(encoders or TABLES[table].rows))
