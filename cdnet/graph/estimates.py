"""How much of a run is left to do, and roughly how long that takes and how much disk it needs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cdnet.artifacts import encoders
from cdnet.artifacts.encoders import StoredEncoder
from cdnet.config.encoders import PatchLayout
from cdnet.config.pretrain import REGIONS
from cdnet.graph.results import tally
from cdnet.graph.run import Run
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.hardware import count_gpus
from cdnet.parallel import usable_cores
from cdnet.pretrain.schedule import estimate_seconds, plan_schedule
from cdnet.slide_io.slide_cache import size_of
from cdnet.stages import embed, pack
from cdnet.store.uris import is_bucket
from cdnet.wording import count, duration

# Rough figures: an H100 and a recent x86 core, on a cohort that mixes JPEG and JPEG 2000.
_PACK_BYTES, _FEATURE_BYTES, _CHECKPOINT_BYTES = 260e3, 1.6e3, {"tiny": 2e7, "small": 1.5e9, "medium": 2e9}
_READ_CORE_SECONDS = 0.04
_EMBED_CORE_SECONDS = {"tiny": 0.02, "small": 0.15, "medium": 0.24}
_EMBED_GPU_SECONDS = 1 / 8000
_MIL_STEP_SECONDS, _MIL_INSTANCE_CORE_SECONDS = 1.5e-3, 5e-6
_START_SECONDS = 4.0


@dataclass
class _Outlook:
    work: dict[str, dict[str, int]] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    disk: dict[str, float] = field(default_factory=dict)
    read: list[TiledSlide] = field(default_factory=list)
    """Each slide once for each stage that reads it."""


def forecast(run: Run, usable: Sequence[TiledSlide]) -> dict[str, Any]:
    """Tells the user, and refuses a cohort that is too small for its pre-training schedule."""
    plan, outlook = run.plan, _Outlook()
    if plan.trains_encoder:
        pretrain = run.settings.pretrain
        known = [(_pretraining(run, pack.members(usable), outlook), [PatchLayout(pretrain.grid, pretrain.kind)])]
    else:
        known = [(encoders.find(run, name), encoders.layouts(name)) for name in plan.encoders]
    if plan.goal not in ("tile", "pretrain"):
        _embedding(run, usable, known, outlook)
    if plan.goal == "run" and "embed" in outlook.seconds:
        outlook.seconds["evaluate"] = _evaluation_seconds(run, usable, known[0][1])

    total, disk = sum(outlook.seconds.values()), sum(outlook.disk.values())
    if total:
        hardware = count(_gpus(run), "GPU") if _gpus(run) else f"{count(usable_cores(), 'core')} with no GPU"
        parts = ", ".join(f"{stage} {duration(part)}" for stage, part in outlook.seconds.items())
        run.note(f"This will take about {duration(total)} on {hardware} ({parts}) and {_space(disk)} of disk.")
    if download := sum(size_of(found.slide) for found in outlook.read if is_bucket(found.slide.path)):
        run.note(f"That leaves out the time to download {_space(download)} of slides.")
    stages = {
        stage: {"hours": seconds / 3600, "disk_gb": outlook.disk.get(stage, 0) / 1e9}
        for stage, seconds in outlook.seconds.items()
    }
    totals = {"n_tiles": sum(t.n_tiles for t in usable), "hours": total / 3600, "disk_gb": disk / 1e9}
    return totals | {"download_gb": download / 1e9, "work": outlook.work, "stages": stages}


def _pretraining(run: Run, members: Sequence[TiledSlide], outlook: _Outlook) -> StoredEncoder | None:
    """The encoder, if it is trained already."""
    settings, n_tiles = run.settings.pretrain, sum(pack.size(run, found) for found in members)
    schedule = plan_schedule(n_tiles, settings)
    trained = run.store.find("encoder", pack.encoder_key(run, members))
    unpacked = [] if trained else pack.unpacked(run, members)
    outlook.work["pack"] = tally(len(unpacked), len(members) - len(unpacked))
    outlook.work["pretrain"] = tally(int(not trained), int(bool(trained)))
    if trained:
        return StoredEncoder.of(trained)
    if schedule.warning:
        run.warn(schedule.warning)
    run.note(f"Pre-training takes {count(schedule.steps, 'step')} on {count(n_tiles, 'tile')}.")
    to_pack, cores = sum(pack.size(run, found) for found in unpacked), usable_cores()
    outlook.seconds["pack"] = _START_SECONDS + to_pack * _READ_CORE_SECONDS / cores / run.plan.shards
    outlook.seconds["pretrain"] = estimate_seconds(schedule, settings, _gpus(run), cores)
    outlook.read += unpacked
    outlook.disk |= {"pack": to_pack * _PACK_BYTES, "pretrain": _CHECKPOINT_BYTES[settings.size]}
    return None


def _embedding(
    run: Run,
    usable: Sequence[TiledSlide],
    known: Sequence[tuple[StoredEncoder | None, list[PatchLayout]]],
    outlook: _Outlook,
) -> None:
    """`known` has each encoder, if it exists yet, with the layouts of its networks."""
    read, files, passes, rows = dict[str, int](), 0, 0, 0
    for encoder, layouts in known:
        outputs = embed.find_all(run, usable, encoder) if encoder else [None] * len(usable)
        missing = [tiled for tiled, output in zip(usable, outputs, strict=True) if not output]
        todo = {tiled.slide.slide_id: tiled.n_tiles for tiled in missing}
        read, files = read | todo, files + len(todo)
        passes += sum(todo.values()) * sum(layout.grid**2 for layout in layouts)  # an image costs what a tile does
        vectors = sum(1 + (layout.kind in REGIONS) for layout in layouts)  # a regional one is twice as wide
        rows += _n_patches(missing, layouts) * vectors
    outlook.work["embed"] = tally(files, len(usable) * len(known) - files)
    if read:
        cores = usable_cores()
        encode = _EMBED_GPU_SECONDS if _gpus(run) else _EMBED_CORE_SECONDS[run.settings.pretrain.size] / cores
        seconds = sum(read.values()) * _READ_CORE_SECONDS / cores + passes * encode
        outlook.seconds["embed"] = _START_SECONDS + seconds / run.plan.shards
        outlook.disk["embed"] = rows * _FEATURE_BYTES
        outlook.read += [found for found in usable if found.slide.slide_id in read]


def _n_patches(slides: Sequence[TiledSlide], layouts: Sequence[PatchLayout]) -> int:
    """The rows of features that an encoder with these networks stores."""
    grid = math.isqrt(max(layout.rows for layout in layouts))
    return sum(tiled.n_patches(grid) for tiled in slides)


def _evaluation_seconds(run: Run, usable: Sequence[TiledSlide], layouts: Sequence[PatchLayout]) -> float:
    mil, instances = run.settings.mil, _n_patches(usable, layouts)
    passes = mil.folds * mil.seeds * (run.settings.split.outer_folds or 1) * instances
    arithmetic = 0 if _gpus(run) else passes * _MIL_INSTANCE_CORE_SECONDS / usable_cores()
    return _START_SECONDS + mil.epochs * (len(usable) * _MIL_STEP_SECONDS + arithmetic)


def _space(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{max(1, size / 1e6):.0f} MB"


def _gpus(run: Run) -> int:
    if run.plan.gpus is not None:
        return run.plan.gpus
    if not any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg")):
        return 0
    return count_gpus()
