"""`cdnet study`."""

from typing import Annotated

import typer
from typer import Option

from cdnet import api
from cdnet.cli import session
from cdnet.cli.options import (
    ENCODER,
    Config,
    DryRun,
    FeaturesEncoder,
    Json,
    Labels,
    Out,
    Pairs,
    PatchUm,
    Project,
    Store,
)
from cdnet.config import DEFAULT_STORE

app = typer.Typer()

_ROW = f"A row, in place of the table's: one to pre-train, such as cdnet or vit@20x. Or: {ENCODER} Repeatable."
_VARY = "A mil setting's values to compare, as in mil.lr=1e-4,1e-3. Repeat it to try every combination."


@app.command()
def study(
    context: typer.Context,
    labels: Labels,
    slides: Annotated[list[str] | None, Option(metavar="SRC", help="The slides, as for `run`. Repeatable.")] = None,
    features: Annotated[str | None, Option(metavar="SRC", help="Stored features, in place of --slides.")] = None,
    vary: Annotated[list[str] | None, Option(metavar="KEY=A,B", help=_VARY)] = None,
    table: Annotated[
        str | None, Option(metavar="1|2", help="The paper's table to fill. Without any other rows, it is 1.")
    ] = None,
    encoder: Annotated[list[str] | None, Option(metavar="NAME|URI", help=_ROW)] = None,
    features_encoder: FeaturesEncoder = None,
    patch_um: PatchUm = None,
    out: Out = None,
    dry_run: DryRun = False,
    store: Store = DEFAULT_STORE,
    project: Project = None,
    preset: Annotated[
        str | None,
        Option(metavar="NAME", help="tcga-lung, camelyon16, or tiny for a smoke test. The default is the table's."),
    ] = None,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Compare encoders, slide classifiers and their settings on one cohort and one split."""
    session.call(api.study, context)
