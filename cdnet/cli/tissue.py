"""`cdnet outlines` and `cdnet patches`."""

from typing import Annotated

import typer
from typer import Option

from cdnet import api
from cdnet.cli import session
from cdnet.cli.options import Config, Json, Pairs, Preset, Sheet, Slides, Store
from cdnet.config import DEFAULT_PRESET, DEFAULT_STORE
from cdnet.wording import count

app = typer.Typer()
Out = Annotated[str, Option("--out", metavar="DIR", help="The folder to write into.")]


@app.command()
def outlines(
    context: typer.Context,
    slides: Slides,
    out: Out,
    labels: Sheet = None,
    store: Store = DEFAULT_STORE,
    preset: Preset = DEFAULT_PRESET,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Write each slide's tissue outlines as GeoJSON, to correct in QuPath."""
    with session.terminal_session() as terminal:
        result = dict(api.export_outlines(**session.arguments(context), listener=terminal).json)
    lines = [
        f"The outlines of {count(result['n_slides'], 'slide')} are in {result['out']}",
        "To use your corrections, name that folder in the setting cohort.masks.",
    ]
    session.show(result, as_json, lines)


@app.command()
def patches(
    context: typer.Context,
    out: Out,
    slides: Annotated[
        list[str] | None,
        Option(metavar="SRC", help="The slides. With --features, give them only if they have moved. Repeatable."),
    ] = None,
    scale: Annotated[
        str | None, Option(metavar="20x|MPP", help="The grid at this scale, with tiling.patch_px and tiling.overlap.")
    ] = None,
    encoder: Annotated[str | None, Option(metavar="NAME|URI", help="The patches that this encoder would get.")] = None,
    features: Annotated[str | None, Option(metavar="SET", help="The patches that this feature set has.")] = None,
    format: Annotated[str, Option(metavar="NAME", help="png or jpeg.")] = "png",
    labels: Sheet = None,
    store: Store = DEFAULT_STORE,
    preset: Preset = DEFAULT_PRESET,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Write the patches of tissue as pictures, with a table."""
    with session.terminal_session() as terminal:
        result = dict(api.export_patches(**session.arguments(context), listener=terminal).json)
    session.show(result, as_json, [f"{result['table']} lists {count(result['n_patches'], 'picture')}."])
