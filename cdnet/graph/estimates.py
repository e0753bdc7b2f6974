"""How much of a run is left to do, and roughly how much time and disk that takes."""

from collections.abc import Sequence
from typing import Any

from cdnet.graph.costs import Forecast
from cdnet.graph.run import Run
from cdnet.graph.stage import load_stages
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.store.uris import is_bucket
from cdnet.wording import count, duration


def estimate(run: Run, slides: Sequence[TiledSlide]) -> dict[str, Any]:
    """Asks each of the run's stages for its cost, tells the user the sum, and returns it as `--dry-run` prints it."""
    forecast = Forecast(run.plan, slides)
    for stage in load_stages(run.plan.stages):
        if cost := stage.estimate(run, forecast):
            forecast.costs[stage.name] = cost
    to_do = {name: cost for name, cost in forecast.costs.items() if cost.seconds}
    seconds = sum(cost.seconds for cost in to_do.values())
    disk = sum(cost.disk_bytes for cost in to_do.values())
    download = sum(tiled.slide.size for cost in to_do.values() for tiled in cost.reads if is_bucket(tiled.slide.path))

    if to_do:
        hardware = count(forecast.gpus, "GPU") if forecast.gpus else f"{count(forecast.cores, 'core')} with no GPU"
        parts = ", ".join(f"{name} {duration(cost.seconds)}" for name, cost in to_do.items())
        run.note(f"This will take about {duration(seconds)} on {hardware} ({parts}) and {_size(disk)} of disk.")
    if download:
        run.note(f"That leaves out the time to download {_size(download)} of slides.")
    return {
        "n_tiles": sum(tiled.n_tiles for tiled in slides),
        **_hours_and_disk(seconds, disk),
        "download_gb": download / 1e9,
        "work": {name: cost.work for name, cost in forecast.costs.items() if cost.work},
        "stages": {name: _hours_and_disk(cost.seconds, cost.disk_bytes) for name, cost in to_do.items()},
    }


def _hours_and_disk(seconds: float, disk_bytes: float) -> dict[str, float]:
    return {"hours": seconds / 3600, "disk_gb": disk_bytes / 1e9}


def _size(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{max(1, size / 1e6):.0f} MB"
