"""`cdnet cohort`."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer import Option

from cdnet.cli import session
from cdnet.cli.options import Config, Json, Labels, Pairs, Preset, Project, Store
from cdnet.config import DEFAULT_PRESET, DEFAULT_STORE
from cdnet.wording import count

app = typer.Typer()


@app.command()
def cohort(
    context: typer.Context,
    labels: Labels,
    slides: Annotated[
        list[str] | None, Option(metavar="SRC", help="Match the sheets to these slides' names. Repeatable.")
    ] = None,
    store: Store = DEFAULT_STORE,
    project: Project = None,
    preset: Preset = DEFAULT_PRESET,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Check the sheets and show the split, without reading or fetching a slide."""
    from cdnet.operations.cohort_check import check_cohort
    from cdnet.operations.commands import make_request

    with session.terminal_session() as terminal:
        result = check_cohort(make_request("run", **session.arguments(context)), terminal)
    session.show(result, as_json, _splits(result))


def _splits(result: dict[str, Any]) -> Iterator[str]:
    if "targets" in result:
        for name, own in result["targets"].items():
            yield f"Target {name}"
            yield from (f"  {line}" for line in _splits(own))
        return
    for split, by_label in result["counts"].items():
        patients = {row["patient_id"] for row in result["cohort"] if row["split"] == split}
        classes = ", ".join(f"{number:,} {label}" for label, number in by_label.items())
        yield f"{split:<7} {count(sum(by_label.values()), 'slide')} ({classes}) of {count(len(patients), 'patient')}"
    if result["positive_class"]:
        yield f"The positive class is {result['positive_class']}."
