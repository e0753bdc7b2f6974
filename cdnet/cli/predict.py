"""`cdnet predict`."""

from typing import Annotated

import typer
from typer import Option

from cdnet.cli.options import (
    STORE,
    Config,
    DryRun,
    Json,
    Pairs,
    Preset,
    Project,
    Slides,
    Store,
    carry_out,
)
from cdnet.config import DEFAULT_PRESET

app = typer.Typer()


@app.command()
def predict(
    context: typer.Context,
    model: Annotated[str, Option(metavar="URI", help="A run's model.")],
    slides: Slides,
    labels: Annotated[str | None, Option(metavar="SHEET", help="Labels to score against, or an mpp column.")] = None,
    dry_run: DryRun = False,
    store: Store = STORE,
    project: Project = None,
    preset: Preset = DEFAULT_PRESET,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Classify new slides with a stored model."""
    carry_out("predict", context)
