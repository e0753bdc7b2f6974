"""`cdnet export`."""

from typing import Annotated

import typer
from typer import Option

from cdnet.cli import session
from cdnet.cli.options import (
    Config,
    Features,
    FeaturesEncoder,
    Json,
    Pairs,
    PatchUm,
    Preset,
    Project,
    Store,
)
from cdnet.config import DEFAULT_PRESET, DEFAULT_STORE
from cdnet.wording import count

app = typer.Typer()


@app.command()
def export(
    context: typer.Context,
    features: Features,
    format_: Annotated[str, Option("--format", metavar="NAME", help="clam, trident or stamp.")],
    out: Annotated[str, Option(metavar="DIR", help="The folder to write into.")],
    labels: Annotated[
        list[str] | None, Option(metavar="SHEET", help="Also write the tool's label tables. May give mpp. Repeatable.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace files in DIR that have other contents.")] = False,
    features_encoder: FeaturesEncoder = None,
    patch_um: PatchUm = None,
    store: Store = DEFAULT_STORE,
    project: Project = None,
    preset: Preset = DEFAULT_PRESET,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Write features as CLAM, TRIDENT or STAMP lays them out."""
    from cdnet.operations.commands import make_request
    from cdnet.operations.export import export

    request = make_request("evaluate", **session.arguments(context, format_=None, out=None, overwrite=None))
    with session.terminal_session() as terminal:
        result = export(request, format_, out, overwrite, terminal)
    session.show(result, as_json, [f"Exported {count(result['n_slides'], 'slide')} to {result['out']}"])
