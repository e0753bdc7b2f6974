"""`cdnet study`."""

from typing import Annotated

import typer
from typer import Option

from cdnet import api
from cdnet.cli import session
from cdnet.cli.options import ENCODER, Config, DryRun, Json, Labels, Pairs, Project, Slides, Store
from cdnet.config import DEFAULT_STORE

app = typer.Typer()

_ROW = f"A row, in place of the table's: one to pre-train, such as cdnet or vit@20x. Or: {ENCODER} Repeatable."


@app.command()
def study(
    context: typer.Context,
    slides: Slides,
    labels: Labels,
    table: Annotated[str | None, Option(metavar="1|2", help="The paper's table to fill. The default is 1.")] = None,
    encoder: Annotated[list[str] | None, Option(metavar="NAME|URI", help=_ROW)] = None,
    dry_run: DryRun = False,
    store: Store = DEFAULT_STORE,
    project: Project = None,
    preset: Annotated[
        str | None, Option(metavar="NAME", help="tcga-lung, camelyon16 or tiny. The default is the table's.")
    ] = None,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Compare encoders on one cohort and one split, such as those of the paper's tables."""
    session.call(api.study, context)
