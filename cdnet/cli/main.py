"""The commands and their options."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from cdnet.config import DEFAULT_PRESET
from cdnet.errors import Refusal

if TYPE_CHECKING:
    from cdnet.stages.run import Goal

app = typer.Typer(
    help="From whole-slide images and slide labels to a tested classifier. For research, not diagnosis.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

STORE = "./cdnet-store"
_ENCODER = "A stored encoder's folder, a published model such as resnet18@20x, or two joined by +."

Slides = Annotated[list[str], Option("--slides", metavar="SRC", help="A slide, or a folder of them. Repeatable.")]
Labels = Annotated[str, Option("--labels", metavar="SHEET", help="CSV, TSV or .xlsx with slide_id and label.")]
Sheet = Annotated[str | None, Option("--labels", metavar="SHEET", help="A sheet with slide_id and, if wanted, mpp.")]
Store = Annotated[str, Option("--store", metavar="URI", help="Where outputs are kept and looked for.")]
Project = Annotated[str | None, Option("--project", metavar="NAME", help="The project whose split to keep.")]
Preset = Annotated[str, Option("--preset", metavar="NAME", help="tcga-lung, camelyon16 or tiny.")]
Config = Annotated[Path | None, Option("--config", metavar="FILE.yaml", help="Settings that override the preset.")]
Pairs = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting. Repeatable.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print tiles, cache hits, disk and hours, and store nothing.")]


def _carry_out(goal: "Goal", context: typer.Context, encoders: Sequence[str] = (), **given: Any) -> None:
    from cdnet.cli.session import carry_out
    from cdnet.config.settings import load_settings
    from cdnet.stages.prepare import Request

    options = context.params | given
    config = Path(options["config"]) if options["config"] else None
    settings = load_settings(options["preset"], config, options["pairs"] or ())
    inputs = {name: options[name] for name in ("slides", "labels", "features", "model") if name in options}
    for name, values in (inputs | {"store": options["store"], "encoder": encoders}).items():
        if "" in (values if isinstance(values, list | tuple) else [values]):
            raise Refusal(f"--{name} is empty.")
    request = Request(goal, options["store"], settings, encoders=encoders, project=options["project"], **inputs)
    carry_out(request, options["as_json"], options.get("dry_run", False))


@app.command()
def demo(
    context: typer.Context,
    store: Store = STORE,
    project: Project = "demo",
    preset: Preset = "tiny",
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Draw a small cohort and run the whole pipeline on it."""
    from cdnet.stages.demo import demo_cohort

    typer.echo("The demo's slides are drawn: nuclei in rings or scattered, in the same colours.", err=True)
    folder = demo_cohort(store)
    _carry_out("run", context, slides=[str(folder / "slides")], labels=str(folder / "labels.csv"))


@app.command()
def run(
    context: typer.Context,
    slides: Slides,
    labels: Labels,
    encoder: Annotated[str | None, Option(metavar="NAME|URI", help=f"Skips pre-training. {_ENCODER}")] = None,
    dry_run: DryRun = False,
    store: Store = STORE,
    project: Project = None,
    preset: Preset = DEFAULT_PRESET,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Run the Kubeflow pipeline here: tile, pre-train, embed, evaluate and report."""
    _carry_out("run", context, [] if encoder is None else [encoder])


@app.command()
def tile(
    context: typer.Context,
    slides: Slides,
    labels: Sheet = None,
    dry_run: DryRun = False,
    store: Store = STORE,
    project: Project = None,
    preset: Preset = DEFAULT_PRESET,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Find the tissue on each slide and index its tiles."""
    _carry_out("tile", context)


@app.command()
def pretrain(
    context: typer.Context,
    slides: Slides,
    labels: Annotated[
        str | None, Option(metavar="SHEET", help="With a sheet, only training patients are used.")
    ] = None,
    dry_run: DryRun = False,
    store: Store = STORE,
    project: Project = None,
    preset: Preset = DEFAULT_PRESET,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Pre-train an encoder on the slides' tiles."""
    _carry_out("pretrain", context)


@app.command()
def embed(
    context: typer.Context,
    slides: Slides,
    encoder: Annotated[list[str], Option(metavar="NAME|URI", help=f"{_ENCODER} Repeat it to share one read.")],
    labels: Sheet = None,
    dry_run: DryRun = False,
    store: Store = STORE,
    project: Project = None,
    preset: Preset = DEFAULT_PRESET,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Store a feature vector for each tile."""
    _carry_out("embed", context, encoder)


@app.command()
def evaluate(
    context: typer.Context,
    features: Annotated[str, Option(metavar="SRC", help="A feature set, or a Parquet file or folder.")],
    labels: Labels,
    store: Store = STORE,
    project: Project = None,
    preset: Preset = DEFAULT_PRESET,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Train and test the slide classifier on stored features."""
    _carry_out("evaluate", context)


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
    _carry_out("predict", context)


@app.command()
def settings(preset: Preset = DEFAULT_PRESET, config: Config = None, pairs: Pairs = None) -> None:
    """Print every setting with its value and meaning, as a file that --config reads."""
    from cdnet.config.settings import as_yaml, load_settings

    typer.echo(as_yaml(load_settings(preset, config, pairs or ())))


def main() -> None:
    try:
        app()
    except (Refusal, OSError) as error:
        from cdnet.cli.terminal import printable

        sys.exit(f"cdnet: {printable(str(error))}")
