"""The commands and their options."""

import sys
from typing import Annotated

import typer
from typer import Option

from cdnet import api
from cdnet.cli import attention, cohort, doctor, export, garbage, history, predict, session, study, submit, tissue, view
from cdnet.cli.options import (
    ENCODER,
    Config,
    DryRun,
    Features,
    FeaturesEncoder,
    Json,
    Labels,
    MapSlides,
    Out,
    Pairs,
    PatchUm,
    Preset,
    Project,
    Sheet,
    Slides,
    Store,
)
from cdnet.cli.repeats import CheckedGroup
from cdnet.config import DEFAULT_PRESET, DEFAULT_STORE
from cdnet.errors import Refusal
from cdnet.startup import collect_garbage_seldom, let_waiting_threads_sleep
from cdnet.wording import printable

app = typer.Typer(
    cls=CheckedGroup,
    help="From whole-slide images and slide labels to a tested classifier. For research, not diagnosis.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def demo(
    context: typer.Context,
    out: Out = None,
    store: Store = DEFAULT_STORE,
    project: Project = "demo",
    preset: Preset = "tiny",
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Generate a small cohort and run the whole pipeline on it."""
    from cdnet.operations.demo import demo_cohort

    typer.echo(
        "The demo's slides are generated. Their nuclei lie in rings or scattered, and have the same colours.", err=True
    )
    folder = demo_cohort(store)
    session.call(api.run, context, slides=[f"{folder}/slides"], labels=f"{folder}/labels.csv")


@app.command()
def sample(out: Annotated[str, Option(metavar="DIR", help="The folder to write into.")]) -> None:
    """Write the demo's generated slides and their label sheet, to try the other commands on."""
    from cdnet.operations.commands import output_folder
    from cdnet.operations.demo import write_sample

    folder = output_folder(out)
    write_sample(folder)
    typer.echo(printable(f"Slides       {folder / 'slides'}\nLabels       {folder / 'labels.csv'}"))


@app.command()
def run(
    context: typer.Context,
    slides: Slides,
    labels: Labels,
    encoder: Annotated[str | None, Option(metavar="NAME|URI", help=f"Skips pre-training. {ENCODER}")] = None,
    out: Out = None,
    dry_run: DryRun = False,
    store: Store = DEFAULT_STORE,
    project: Project = None,
    preset: Preset = DEFAULT_PRESET,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Tile, pre-train, embed, evaluate and report, on this machine."""
    session.call(api.run, context)


@app.command()
def tile(
    context: typer.Context,
    slides: Slides,
    labels: Sheet = None,
    out: Out = None,
    dry_run: DryRun = False,
    store: Store = DEFAULT_STORE,
    project: Project = None,
    preset: Preset = DEFAULT_PRESET,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Find the tissue on each slide and index its tiles."""
    session.call(api.tile, context)


@app.command()
def pretrain(
    context: typer.Context,
    slides: Slides,
    labels: Annotated[
        list[str] | None, Option(metavar="SHEET", help="With a sheet, only training patients are used.")
    ] = None,
    dry_run: DryRun = False,
    store: Store = DEFAULT_STORE,
    project: Project = None,
    preset: Preset = DEFAULT_PRESET,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Pre-train an encoder on the slides' tiles."""
    session.call(api.pretrain, context)


@app.command()
def embed(
    context: typer.Context,
    slides: Slides,
    encoder: Annotated[list[str], Option(metavar="NAME|URI", help=f"{ENCODER} Repeat it to share one read.")],
    labels: Sheet = None,
    dry_run: DryRun = False,
    store: Store = DEFAULT_STORE,
    project: Project = None,
    preset: Preset = DEFAULT_PRESET,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Store a feature vector for each patch."""
    session.call(api.embed, context)


@app.command()
def evaluate(
    context: typer.Context,
    features: Features,
    labels: Labels,
    slides: MapSlides = None,
    features_encoder: FeaturesEncoder = None,
    patch_um: PatchUm = None,
    out: Out = None,
    dry_run: DryRun = False,
    store: Store = DEFAULT_STORE,
    project: Project = None,
    preset: Preset = DEFAULT_PRESET,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Train and test the slide classifier on stored features."""
    session.call(api.evaluate, context)


@app.command()
def settings(preset: Preset = DEFAULT_PRESET, config: Config = None, pairs: Pairs = None) -> None:
    """Print every setting with its value and meaning, as a file that --config reads."""
    from cdnet.config.settings import as_yaml, load_settings

    typer.echo(as_yaml(load_settings(preset, config, pairs or ())))


for _module in (cohort, predict, attention, study, export, tissue, submit, history, view, garbage, doctor):
    app.add_typer(_module.app)


def main() -> None:
    collect_garbage_seldom()
    let_waiting_threads_sleep()
    try:
        app()
    except (Refusal, OSError) as error:
        from cdnet.store.copies import with_uris

        sys.exit(f"cdnet: {printable(with_uris(str(error)))}")
