"""How much of a run is left to do, and roughly how long that takes and how much disk it needs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cdnet.events import count, duration
from cdnet.parallel import usable_cores
from cdnet.pretrain.schedule import estimate_seconds, plan_schedule
from cdnet.stages import embed, encoders, pack
from cdnet.stages.run import Run, tally
from cdnet.stages.tile import Tiled

# Rough figures: an H100 and a recent x86 core, on a cohort that mixes JPEG and JPEG 2000.
_PACK_BYTES, _FEATURE_BYTES, _CHECKPOINT_BYTES = 260e3, 1.6e3, {"tiny": 2e7, "small": 1.5e9, "medium": 2e9}
_READ_CORE_SECONDS = 0.04
_EMBED_CORE_SECONDS = {"tiny": 0.02, "small": 0.15, "medium": 0.24}
_EMBED_GPU_SECONDS = 1 / 8000
_MIL_STEP_SECONDS, _MIL_INSTANCE_CORE_SECONDS = 1.5e-3, 5e-6
_START_SECONDS = 4.0


def forecast(run: Run, usable: Sequence[Tiled]) -> dict[str, Any]:
    """Tells the user, and refuses a cohort that is too small for its pre-training schedule."""
    plan, settings = run.plan, run.settings
    work, seconds, disk = dict[str, dict[str, int]](), dict[str, float](), 0.0
    cores = usable_cores()

    if plan.trains_encoder:
        members = pack.members(usable)
        n_tiles = sum(pack.size(run, found) for found in members)
        schedule = plan_schedule(n_tiles, settings.pretrain)
        trained = run.store.find("encoder", pack.encoder_key(run, members))
        known = [encoders.Stored.of(trained) if trained else None]
        unpacked = [] if trained else pack.unpacked(run, members)
        work["pack"] = tally(len(unpacked), len(members) - len(unpacked))
        work["pretrain"] = tally(int(not trained), int(bool(trained)))
        if not trained:
            if schedule.warning:
                run.warn(schedule.warning)
            run.note(f"Pre-training takes {count(schedule.steps, 'step')} on {count(n_tiles, 'tile')}.")
            to_pack = sum(pack.size(run, found) for found in unpacked)
            seconds["pack"] = _START_SECONDS + to_pack * _READ_CORE_SECONDS / cores / plan.shards
            seconds["pretrain"] = estimate_seconds(schedule, settings.pretrain, _gpus(run), cores)
            disk += to_pack * _PACK_BYTES + _CHECKPOINT_BYTES[settings.pretrain.size]
    else:
        known = [encoders.find(run, name) for name in plan.encoders]

    if plan.goal not in ("tile", "pretrain"):
        outputs = (embed.find_all(run, usable, encoder) if encoder else [None] * len(usable) for encoder in known)
        todo = [t for found in outputs for t, output in zip(usable, found, strict=True) if not output]
        work["embed"] = tally(len(todo), len(usable) * len(known) - len(todo))
        if n_tiles := sum(found.n_tiles for found in todo):
            gpus, size = _gpus(run), settings.pretrain.size
            encode = _EMBED_GPU_SECONDS if gpus else _EMBED_CORE_SECONDS[size] / cores
            seconds["embed"] = _START_SECONDS + n_tiles * (_READ_CORE_SECONDS / cores + encode) / plan.shards
            disk += n_tiles * _FEATURE_BYTES
            if plan.goal == "run":
                mil = settings.mil
                passes = mil.folds * mil.seeds * (settings.split.outer_folds or 1) * sum(t.n_tiles for t in usable)
                arithmetic = 0 if gpus else passes * _MIL_INSTANCE_CORE_SECONDS / cores
                seconds["evaluate"] = _START_SECONDS + mil.epochs * (len(usable) * _MIL_STEP_SECONDS + arithmetic)

    total = sum(seconds.values())
    if total:
        hardware = count(_gpus(run), "GPU") if _gpus(run) else f"{count(cores, 'core')} with no GPU"
        parts = ", ".join(f"{stage} {duration(part)}" for stage, part in seconds.items())
        space = f"{disk / 1e9:,.1f} GB" if disk >= 1e9 else f"{max(1, disk / 1e6):.0f} MB"
        run.note(f"This will take about {duration(total)} on {hardware} ({parts}) and {space} of disk.")
    return {"n_tiles": sum(t.n_tiles for t in usable), "hours": total / 3600, "disk_gb": disk / 1e9, "work": work}


def _gpus(run: Run) -> int:
    if run.plan.gpus is not None:
        return run.plan.gpus
    if not any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg")):
        return 0
    import torch

    return torch.cuda.device_count()
