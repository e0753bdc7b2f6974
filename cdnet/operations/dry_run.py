"""`--dry-run`: what a run would find and do. Its slides are tiled in memory, and nothing is stored."""

from typing import Any

from cdnet.graph.children import runs_of_stage
from cdnet.graph.estimates import estimate
from cdnet.graph.failures import refuse_too_many
from cdnet.graph.results import tally
from cdnet.graph.run import Run
from cdnet.stages import evaluate
from cdnet.stages.survey import describe_tiling
from cdnet.stages.tile import tile_in_memory


def dry_run(run: Run) -> dict[str, Any]:
    found = _of_features(run) if run.plan.features else _of_slides(run)
    if run.plan.study:
        found["encoders"] = run.plan.study.names
        found["rows"] = [row.name for row in run.plan.study.crossed]
    if run.plan.targets:
        found["targets"] = [target.name for target in run.plan.targets]
    return {"dry_run": found}


def _of_features(run: Run) -> dict[str, Any]:
    """Counts the trainings that the store lacks."""
    is_missing = [evaluate.STAGE.needs_worker(own) for own in runs_of_stage(run, "evaluate")]
    return estimate(run, []) | {"work": {"evaluate": tally(sum(is_missing), is_missing.count(False))}}


def _of_slides(run: Run) -> dict[str, Any]:
    slides, failures = tile_in_memory(run)
    describe_tiling(run, slides, failures, table=None)
    if run.plan.trains:
        refuse_too_many(run, failures)
    found = estimate(run, [tiled for tiled in slides if tiled.slide.wanted and tiled.n_tiles])
    cached = sum(tiled.output is not None for tiled in slides)
    found["work"] = {"tile": tally(len(slides) - cached, cached, failed=len(failures)), **found["work"]}
    return found
