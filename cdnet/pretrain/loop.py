"""The training loop that every rank runs, for every objective."""

import hashlib
import json
import math
import threading
import time
from collections.abc import Callable
from contextlib import closing
from itertools import pairwise

import torch

from cdnet.config.pretrain import PretrainSettings
from cdnet.errors import Refusal
from cdnet.hardware import note_work
from cdnet.models import gpu
from cdnet.models.description import describe_trained
from cdnet.models.encoder import Encoder
from cdnet.models.folder import save_encoder
from cdnet.parallel import usable_cores
from cdnet.pretrain.checkpoints import Checkpoints, restore
from cdnet.pretrain.dino import Dino
from cdnet.pretrain.health import History, Monitor, write_health
from cdnet.pretrain.job import HEALTH_FILE, Job, Preempted, Progress, TrainingOutcome
from cdnet.pretrain.loader import Loader
from cdnet.pretrain.objective import Objective
from cdnet.pretrain.packs import Packs
from cdnet.pretrain.ranks import Ranks
from cdnet.pretrain.sampling import samples
from cdnet.pretrain.schedule import Schedule, plan_schedule
from cdnet.pretrain.signals import catching_sigterm
from cdnet.pretrain.simclr import SimCLR

_REPORT_SECONDS = 1.0
_SEEDING = threading.Lock()  # threads share torch's generator


def build_objective(schedule: Schedule, ranks: Ranks) -> Objective:
    """The untrained state, the same on every rank."""
    settings = schedule.settings
    with _SEEDING, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        objective = Dino if settings.objective == "dino" else SimCLR
        return objective(describe_trained(settings).build(), schedule, ranks)


def micro_batches(settings: PretrainSettings, ranks: Ranks) -> list[slice]:
    """This rank's share of a step, in nearly equal parts that fit in memory."""
    if settings.batch_size < ranks.count:
        raise Refusal(
            f"pretrain.batch_size is {settings.batch_size}, which leaves some of the {ranks.count} processes without "
            "a tile. Raise it, or lower pretrain.processes."
        )
    share = ranks.share(settings.batch_size)
    count = math.ceil(len(share) / (settings.micro_batch_size or _tiles_that_fit(settings, ranks.device)))
    edges = [share.start + len(share) * index // count for index in range(count + 1)]
    return [slice(start, stop) for start, stop in pairwise(edges)]


def _tiles_that_fit(settings: PretrainSettings, device: torch.device) -> int:
    if device.type != "cuda":
        return 16 if settings.size == "tiny" else 2
    # CD-Net's step takes about 0.1 GiB a tile with the fused kernels, and 0.4 GiB in plain float32.
    gib_a_tile = (0.2 if gpu.can_compile(device) else 0.6) * (1.8 if settings.views == "dino" else 1.0)
    gib_a_tile *= 1.4 if settings.size == "medium" or settings.architecture == "tnt" else 1.0
    spare_gib = torch.cuda.get_device_properties(device).total_memory / 2**30 - 3
    return min(128, 2 ** int(math.log2(max(1, spare_gib / gib_a_tile))))


def train(job: Job, ranks: Ranks, report: Callable[[Progress], None]) -> TrainingOutcome:
    """Train from the newest checkpoint to the end. Rank 0 alone reports, checkpoints and writes the encoder."""
    settings, packs, leads = job.settings, Packs(job.packs), ranks.rank == 0
    schedule, parts = plan_schedule(len(packs), settings), micro_batches(settings, ranks)
    note_work(ranks.device, gpu.training_precision(ranks.device))
    objective = build_objective(schedule, ranks)
    run = hashlib.sha256(json.dumps([settings.recipe(), packs.digest()], sort_keys=True).encode()).hexdigest()[:16]
    checkpoints = Checkpoints(job.checkpoints, run)
    first, history = _resume(objective, checkpoints)
    mine = (sample[part] for sample in samples(len(packs), schedule, objective.product.depth, first) for part in parts)
    loader = Loader(packs, mine, settings, ranks.device, min(16, max(1, usable_cores() // ranks.on_this_node)))
    monitor = Monitor(schedule, history)

    def tell(done: int) -> float:
        if leads:
            report(Progress(done, schedule.steps, monitor.loss, monitor.tiles_per_second, first))
        return time.monotonic()

    with catching_sigterm() as terminated, closing(checkpoints), closing(loader):
        told = saved = tell(first)
        for step in range(first, schedule.steps):
            monitor.record(step, objective.step(step, loader, len(parts)), loader.waited_seconds)
            stopping = ranks.any(terminated())
            if leads and (stopping or time.monotonic() - saved >= settings.checkpoint_seconds):
                monitor.settle()
                checkpoints.save(objective, step + 1, history)
                saved = time.monotonic()
            if stopping:
                checkpoints.wait()
                ranks.any(True)  # torchrun would end rank 0 soon after the first rank that exits
                raise Preempted
            if time.monotonic() - told >= _REPORT_SECONDS:
                told = tell(step + 1)
        monitor.settle()
        tell(schedule.steps)
    if leads:
        _publish(objective, history, job)
    return TrainingOutcome(schedule.steps, first)


def _resume(objective: Objective, checkpoints: Checkpoints) -> tuple[int, History]:
    ranks = objective.ranks
    data = ranks.from_first(checkpoints.newest() if ranks.rank == 0 else b"")
    return restore(objective, data) if data else (0, History())


def _publish(objective: Objective, history: History, job: Job) -> None:
    if not all(parameter.isfinite().all() for parameter in objective.product.parameters()):
        raise Refusal("Pre-training diverged in its last step: the weights are not finite. No encoder was written.")
    job.out.mkdir(parents=True, exist_ok=True)
    write_health(history, job.out / HEALTH_FILE)
    save_encoder(Encoder([describe_trained(job.settings)], [objective.product]), job.out)
