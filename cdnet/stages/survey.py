"""The step that joins the tiling shards: what was found, whether the run can go on, and how long it will take."""

from collections.abc import Sequence
from typing import Any

from cdnet.artifacts import slide_table
from cdnet.cohort.splits import check_split
from cdnet.graph.estimates import forecast
from cdnet.graph.results import TaskResult, tally
from cdnet.graph.run import Run
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.stages import tile
from cdnet.training_job.training import refuse_unfit_warm_start
from cdnet.wording import count


def survey(run: Run) -> None:
    run.receipts("tile", required=True)
    run.record("survey", TaskResult(results=slide_table.write_slide_table(run)))
    tiled = tile.stored(run, run.plan.slides)
    _tell(run, tiled, run.failures("tile"))
    if run.plan.goal in ("pretrain", "run"):  # the others finish the sound slides first
        slide_table.refuse_if_too_many_failed(run)
    if run.plan.goal != "tile":
        _look_ahead(run, tile.usable(run, run.plan.slides))
    refuse_unfit_warm_start(run)


def dry_run(run: Run) -> dict[str, Any]:
    """What the run would find and do. Slides are tiled in memory, and nothing is stored."""
    tiled, failures = tile.rehearse(run)
    _tell(run, tiled, failures)
    if run.plan.goal in ("pretrain", "run"):
        slide_table.refuse_if_too_many_failed(run, failures)
    cached = sum(found.output is not None for found in tiled)
    outlook = _look_ahead(run, [found for found in tiled if found.slide.wanted and found.n_tiles])
    outlook["work"] = {"tile": tally(len(tiled) - cached, cached, failed=len(failures)), **outlook["work"]}
    return {"dry_run": outlook}


def _tell(run: Run, tiled: Sequence[TiledSlide], failures: dict[str, str]) -> None:
    slide_table.list_problems(run, failures)
    empty = {found.slide.slide_id: found.facts["reason"] for found in tiled if not found.n_tiles}
    slide_table.list_problems(run, empty, "is empty")
    tiles = count(sum(found.n_tiles for found in tiled), "tile")
    run.note(f"{tiles} on {count(len(tiled) - len(empty), 'slide')}; {len(empty):,} empty, {len(failures):,} failed.")


def _look_ahead(run: Run, usable: Sequence[TiledSlide]) -> dict[str, Any]:
    if run.plan.scheme and run.plan.goal == "run":
        check_split([found.slide.case for found in usable if found.slide.case], run.plan.scheme, False)
    return forecast(run, usable)
