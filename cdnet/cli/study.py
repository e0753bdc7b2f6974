"""`cdnet study`."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer import Option

from cdnet.cli.options import ENCODER, STORE, Config, DryRun, Json, Labels, Pairs, Project, Slides, Store, request_of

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
    store: Store = STORE,
    project: Project = None,
    preset: Annotated[
        str | None, Option(metavar="NAME", help="tcga-lung, camelyon16 or tiny. The default is the table's.")
    ] = None,
    config: Config = None,
    pairs: Pairs = None,
    as_json: Json = False,
) -> None:
    """Compare encoders on one cohort and one split, such as those of the paper's tables."""
    from cdnet.cli import session
    from cdnet.config.study import choose
    from cdnet.errors import TooManyFailures
    from cdnet.planning.study import Study
    from cdnet.stages import compare
    from cdnet.stages import study_outlook as outlook

    chosen = choose(table, preset, encoder or ())
    request = request_of("study", context, chosen.encoders, preset=chosen.preset)
    with session.talking() as terminal:
        started = Study.start(request, chosen.table, terminal, dry_run)
        result, failure = outlook.dry_run(started) if dry_run else {}, None
        if not dry_run:
            from cdnet.components.task import encode
            from cdnet.pipelines.local import run_pipeline
            from cdnet.pipelines.study import study

            try:
                run_pipeline(lambda: study(plan=encode(started.run.uri)), terminal)
            except TooManyFailures as error:
                failure = error
            result = compare.outcome(started)
    session.show(result, as_json, _lines(result) if "rows" in result else session.summary(result))
    if failure:
        raise failure


def _lines(result: dict[str, Any]) -> Iterator[str]:
    from cdnet.report.study import as_text

    yield from (as_text(result["rows"], result["notes"]), "")
    places = {"Table": result["table"], **{row["name"]: row["report"] for row in result["rows"]}}
    yield from (f"{title:<{max(map(len, places))}}  {uri}" for title, uri in places.items())
