"""`cdnet export`."""

from typing import Annotated

import typer
from typer import Option

from cdnet.cli.options import (
    STORE,
    Config,
    Features,
    FeaturesEncoder,
    Json,
    Pairs,
    PatchUm,
    Preset,
    Project,
    Store,
    request_of,
)
from cdnet.config import DEFAULT_PRESET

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
    store: Store = STORE,
    project: Project = None,
    preset: Preset = DEFAULT_PRESET,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Write features as CLAM, TRIDENT or STAMP lays them out."""
    from cdnet.cli import session
    from cdnet.operations.export import export
    from cdnet.wording import count

    with session.talking() as terminal:
        result = export(request_of("evaluate", context), format_, out, overwrite, terminal)
    session.show(result, as_json, [f"Exported {count(result['n_slides'], 'slide')} to {result['out']}"])
