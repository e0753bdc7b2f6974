"""How much of a run is left to do, and roughly how much time and disk that takes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from cdnet.graph.costs import ASSUMED_GPU, Cost, Forecast, total
from cdnet.graph.order import runs_for_each_target
from cdnet.graph.plan import Plan
from cdnet.graph.run import Run
from cdnet.graph.stage import Stage, load_stages
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.store.scratch import require_within_scratch_limit
from cdnet.store.uris import is_bucket
from cdnet.wording import count, duration


def estimate(run: Run, slides: Sequence[TiledSlide]) -> dict[str, Any]:
    """Asks each of the run's stages for its cost, tells the user the sum, and returns it as `--dry-run` prints it.

    It refuses a run that would fill a pod's disk.
    """
    forecast = Forecast(run.plan, slides)
    for stage in load_stages(run.plan.stages):
        if cost := _cost(stage, run, forecast):
            forecast.costs[stage.name] = cost
    for name, cost in forecast.costs.items():
        require_within_scratch_limit(cost.scratch_bytes, f"The stage `{name}`")
    to_do = {name: cost for name, cost in forecast.costs.items() if cost.seconds}
    seconds = sum(cost.seconds for cost in to_do.values())
    disk = sum(cost.disk_bytes for cost in to_do.values())
    scratch = max((cost.scratch_bytes for cost in forecast.costs.values()), default=0)
    download = sum(tiled.slide.size for cost in to_do.values() for tiled in cost.reads if is_bucket(tiled.slide.path))
    assumed_gpu = ASSUMED_GPU if to_do and forecast.gpus else None

    if to_do:
        hardware = count(forecast.gpus, "GPU") if forecast.gpus else f"{count(forecast.cores, 'core')} with no GPU"
        parts = ", ".join(f"{name} {duration(cost.seconds)}" for name, cost in to_do.items())
        run.note(f"This will take about {duration(seconds)} on {hardware} ({parts}) and {_size(disk)} of disk.")
    if assumed_gpu:
        run.note(f"Those times assume an {assumed_gpu}. They are calculated, and have not been measured on any GPU.")
    if download:
        run.note(f"That leaves out the time to download {_size(download)} of slides.")
    if scratch:
        run.note(f"A task will keep up to {_size(scratch)} in $TMPDIR.")
    return {
        "n_tiles": sum(tiled.n_tiles for tiled in slides),
        **_hours_and_disk(seconds, disk, scratch),
        "download_gb": download / 1e9,
        "assumed_gpu": assumed_gpu,
        "work": {name: cost.work for name, cost in forecast.costs.items() if cost.work},
        "stages": {
            name: _hours_and_disk(cost.seconds, cost.disk_bytes, cost.scratch_bytes) for name, cost in to_do.items()
        },
    }


def _cost(stage: Stage[Any], run: Run, forecast: Forecast) -> Cost | None:
    """Returns the stage's cost, summed over the targets or the study's variants if it runs for each of them."""
    if not (runs_for_each_target(stage.name) and run.plan.leaves_to_children(stage.name)):
        return stage.estimate(run, forecast)
    costs = []
    for plan in _repeats(run.plan):
        own = {slide.slide_id: slide for slide in plan.slides if slide.wanted}
        slides = [replace(tiled, slide=own[tiled.slide_id]) for tiled in forecast.slides if tiled.slide_id in own]
        if cost := stage.estimate(replace(run, plan=plan), replace(forecast, plan=plan, slides=slides)):
            costs.append(cost)
    return total(costs)


def _repeats(plan: Plan) -> Iterator[Plan]:
    if plan.study and plan.study.variants:
        return map(plan.for_variant, plan.study.variants)
    return map(plan.for_target, plan.targets) if plan.targets else iter([plan])


def _hours_and_disk(seconds: float, disk_bytes: float, scratch_bytes: float) -> dict[str, float]:
    return {"hours": seconds / 3600, "disk_gb": disk_bytes / 1e9, "scratch_gb": scratch_bytes / 1e9}


def _size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{max(1, size / 1e6):.0f} MB"
