"""`cdnet predict`."""

from functools import partial
from typing import Annotated

import typer
from typer import Option

from cdnet import api
from cdnet.cli import session
from cdnet.cli.options import (
    Config,
    DryRun,
    FeaturesEncoder,
    Json,
    Out,
    Pairs,
    PatchUm,
    Preset,
    Store,
    Target,
)
from cdnet.config import DEFAULT_PRESET, DEFAULT_STORE

app = typer.Typer()


@app.command()
def predict(
    context: typer.Context,
    model: Annotated[str | None, Option(metavar="URI", help="A run's model. Unset: the store's model in use.")] = None,
    slides: Annotated[list[str] | None, Option(metavar="SRC", help="A slide, or a folder of them. Repeatable.")] = None,
    features: Annotated[str | None, Option(metavar="SRC", help="Score these; --slides is for maps.")] = None,
    labels: Annotated[list[str] | None, Option(metavar="SHEET", help="Patients, labels to score, or mpp.")] = None,
    out: Out = None,
    target: Target = None,
    features_encoder: FeaturesEncoder = None,
    patch_um: PatchUm = None,
    dry_run: DryRun = False,
    store: Store = DEFAULT_STORE,
    project: Annotated[str | None, Option(metavar="NAME", help="The project whose model in use to take.")] = None,
    preset: Preset = DEFAULT_PRESET,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Score new slides with a stored model, flag doubtful ones, draw heat maps and, with labels, write a report."""
    session.call(partial(api.predict, model), context, model=None)
