"""`cdnet cohort`."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer import Option

from cdnet.cli.options import STORE, Config, Json, Labels, Pairs, Preset, Project, Store, request_of
from cdnet.config import DEFAULT_PRESET

app = typer.Typer()


@app.command()
def cohort(
    context: typer.Context,
    labels: Labels,
    slides: Annotated[
        list[str] | None, Option(metavar="SRC", help="Match the sheets to these slides' names. Repeatable.")
    ] = None,
    store: Store = STORE,
    project: Project = None,
    preset: Preset = DEFAULT_PRESET,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Check the sheets and show the split, without reading or fetching a slide."""
    from cdnet.cli import session
    from cdnet.operations.cohort_check import check_cohort

    with session.talking() as terminal:
        result = check_cohort(request_of("run", context), terminal)
    session.show(result, as_json, _sides(result))


def _sides(result: dict[str, Any]) -> Iterator[str]:
    from cdnet.wording import count

    for side, slides in result["counts"].items():
        patients = count(len({row["patient_id"] for row in result["cohort"] if row["split"] == side}), "patient")
        classes = ", ".join(f"{number:,} {label}" for label, number in slides.items())
        yield f"{side:<7} {count(sum(slides.values()), 'slide')} ({classes}) of {patients}"
    if result["positive_class"]:
        yield f"The positive class is {result['positive_class']}."
