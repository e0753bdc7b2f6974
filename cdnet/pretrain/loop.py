"""The training loop that every rank runs, for every objective."""

import gc
import hashlib
import json
import math
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import closing
from itertools import pairwise

import torch

from cdnet.checkpoints import Checkpoints
from cdnet.config.pretrain import PretrainSettings
from cdnet.errors import Refusal
from cdnet.hardware import note_work
from cdnet.models import gpu
from cdnet.models.description import describe_trained
from cdnet.models.encoder import Encoder
from cdnet.models.folder import save_encoder
from cdnet.parallel import usable_cores
from cdnet.pretrain.checkpoints import restore, snapshot
from cdnet.pretrain.dino import Dino
from cdnet.pretrain.health import History, Monitor, write_health
from cdnet.pretrain.job import HEALTH_FILE, Job, Preempted, Progress, TrainingOutcome
from cdnet.pretrain.loader import Loader
from cdnet.pretrain.objective import Objective
from cdnet.pretrain.packs import Packs
from cdnet.pretrain.ranks import Ranks, local_device
from cdnet.pretrain.sampling import samples
from cdnet.pretrain.schedule import TrainingSchedule, plan_schedule
from cdnet.pretrain.signals import catching_sigterm, deferring_interrupt
from cdnet.pretrain.simclr import SimCLR

_REPORT_SECONDS = 1.0
_SEEDING = threading.Lock()  # All threads share PyTorch's generator.


def build_objective(schedule: TrainingSchedule, ranks: Ranks) -> Objective:
    """Builds the untrained state, which is the same on every rank. PyTorch's random state is left as it was."""
    settings = schedule.settings
    with _SEEDING, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings.seed)
        objective = Dino if settings.objective == "dino" else SimCLR
        return objective(describe_trained(settings).build(), schedule, ranks)


def micro_batches(settings: PretrainSettings, ranks: Ranks) -> list[slice]:
    """Divides this rank's share of a batch into nearly equal parts that fit in memory."""
    if settings.batch_size < ranks.count:
        raise Refusal(
            f"pretrain.batch_size is {settings.batch_size}, which leaves some of the {ranks.count} processes without "
            "a tile. Raise it, or lower pretrain.processes."
        )
    share = ranks.share(settings.batch_size)
    largest = settings.micro_batch_size or _tiles_that_fit(settings, ranks.device)
    count = math.ceil(len(share) / largest)
    edges = [share.start + len(share) * index // count for index in range(count + 1)]
    return [slice(start, stop) for start, stop in pairwise(edges)]


def _tiles_that_fit(settings: PretrainSettings, device: torch.device) -> int:
    if device.type != "cuda":
        return 16 if settings.size == "tiny" else 2
    # CD-Net's step takes about 0.1 GiB a tile with the fused kernels, and 0.4 GiB without them in float32.
    gib_per_tile = 0.2 if gpu.can_compile(device) else 0.6
    if settings.views == "dino":
        gib_per_tile *= 1.8
    if settings.size == "medium" or settings.architecture == "tnt":
        gib_per_tile *= 1.4
    spare_gib = torch.cuda.get_device_properties(device).total_memory / 2**30 - 3
    tiles = max(1, spare_gib / gib_per_tile)
    return min(128, 2 ** int(math.log2(tiles)))


def train_in_this_process(job: Job, on_progress: Callable[[Progress], None]) -> TrainingOutcome:
    """Trains as the only rank, in a process that goes on to other work and may be a user's notebook.

    However training ends, the process's settings are as they were, and the GPU's memory goes back to the driver.
    """
    device = local_device(0, 1)
    try:
        with torch.inference_mode(False), torch.enable_grad():
            return train(job, Ranks(device), on_progress)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # A notebook keeps its last error, whose frames hold the tensors.
        raise
    finally:
        if device.type == "cuda":
            gc.collect()
            torch.cuda.empty_cache()


def train(job: Job, ranks: Ranks, on_progress: Callable[[Progress], None]) -> TrainingOutcome:
    """Trains from the newest checkpoint to the end. Only rank 0 reports, checkpoints and writes the encoder."""
    settings = job.settings
    is_main = ranks.rank == 0
    packs = Packs(job.packs)
    schedule = plan_schedule(len(packs), settings)
    parts = micro_batches(settings, ranks)
    note_work(ranks.device, gpu.training_precision(ranks.device))

    objective = build_objective(schedule, ranks)
    checkpoints = Checkpoints(job.checkpoints, _run_digest(settings, packs))
    first_step, history = _resume(objective, checkpoints)
    batches = samples(len(packs), schedule, objective.trained_network.depth, first_step)
    own_batches = (batch[part] for batch in batches for part in parts)
    threads = min(16, max(1, usable_cores() // ranks.on_this_node))
    loader = Loader(packs, own_batches, settings, ranks.device, threads)
    monitor = Monitor(schedule, history)

    def report(steps_done: int) -> None:
        if is_main:
            on_progress(Progress(steps_done, schedule.steps, monitor.loss, monitor.tiles_per_second, first_step))

    with deferring_interrupt() as interrupted, catching_sigterm() as terminated, closing(checkpoints), closing(loader):
        report(first_step)
        reported_at = saved_at = time.monotonic()
        for step in range(first_step, schedule.steps):
            monitor.record(step, objective.step(step, loader, len(parts)), loader.waited_seconds)
            stopping = ranks.any(terminated() or interrupted())
            if is_main and (stopping or time.monotonic() - saved_at >= settings.checkpoint_seconds):
                monitor.flush()
                checkpoints.save(snapshot(objective, step + 1, history), step + 1)
                saved_at = time.monotonic()
            if stopping:
                checkpoints.wait()
                ranks.any(True)  # All wait for the checkpoint, since torchrun ends rank 0 soon after any rank exits.
                raise Preempted
            if time.monotonic() - reported_at >= _REPORT_SECONDS:
                report(step + 1)
                reported_at = time.monotonic()
        monitor.flush()
        report(schedule.steps)
    if is_main:
        _write_encoder(objective, history, job)
    return TrainingOutcome(schedule.steps, first_step)


def _run_digest(settings: PretrainSettings, packs: Packs) -> str:
    """Identifies the runs that may resume from each other's checkpoints."""
    identity = json.dumps([settings.recipe(), packs.digest()], sort_keys=True)
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def _resume(objective: Objective, checkpoints: Checkpoints) -> tuple[int, History]:
    """Loads rank 0's newest checkpoint on every rank. Returns the number of steps done, and their health record."""
    ranks = objective.ranks
    data = ranks.broadcast(checkpoints.newest() if ranks.rank == 0 else b"")
    return restore(objective, data) if data else (0, History())


def _write_encoder(objective: Objective, history: History, job: Job) -> None:
    if not all(parameter.isfinite().all() for parameter in objective.trained_network.parameters()):
        raise Refusal("Pre-training diverged in its last step: the weights are not finite. No encoder was written.")
    job.out.mkdir(parents=True, exist_ok=True)
    write_health(history, job.out / HEALTH_FILE)
    save_encoder(Encoder([describe_trained(job.settings)], [objective.trained_network]), job.out)
