"""The baseline of embedding: a DataLoader whose workers read with OpenSlide and Pillow, and the reference model."""

import multiprocessing
import shutil
from collections.abc import Generator
from contextlib import suppress
from functools import cached_property

import numpy as np
import openslide
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from benchmarks.rates import DEVICE, ON_GPU
from benchmarks.reading import openslide_tile
from benchmarks.reference import ReferenceCDNet
from cdnet.geometry import TILE_PX
from cdnet.models.gpu import autocast
from cdnet.slides.jobs import ReadJob

_BATCH = 8 if ON_GPU else 4
_BATCHES_A_WORKER = 3
"""A worker reads two batches ahead, and the loop may still hold a third."""


class OpenSlideTiles(Dataset):
    """A slide's tiles, over and over if `length` is more than it has."""

    def __init__(self, job: ReadJob, length: int) -> None:
        self.job = job
        self.length = length

    @cached_property
    def slide(self) -> openslide.OpenSlide:
        return openslide.OpenSlide(self.job.path)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> np.ndarray:
        x, y = self.job.xy[index % len(self.job.xy)].tolist()
        return openslide_tile(self.slide, (x, y), self.job.size)


def feature_batches(reference: ReferenceCDNet, job: ReadJob, length: int, workers: int) -> Generator[Tensor]:
    """Yields the features of `length` tiles, on the device. The workers start with the first batch."""
    # Forking this process is unsafe once CUDA or its threads have started, so a fresh server forks the workers.
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__])
    loader = DataLoader(
        OpenSlideTiles(job, length),
        _BATCH,
        num_workers=workers,
        collate_fn=None if has_shared_memory(workers) else np.stack,  # Arrays travel through pipes instead.
        pin_memory=ON_GPU,
        multiprocessing_context=processes,
    )
    if ON_GPU:  # The first call loads the GPU's libraries. The workers would use that time to get ahead.
        _features(reference, torch.zeros((_BATCH, TILE_PX, TILE_PX, 3), dtype=torch.uint8))
    for batch in loader:
        yield _features(reference, torch.as_tensor(batch))


def has_shared_memory(workers: int) -> bool:
    """Returns whether /dev/shm can hold the workers' batches. A container's is often only 64 MB."""
    with suppress(FileNotFoundError):
        return shutil.disk_usage("/dev/shm").free >= workers * _BATCHES_A_WORKER * _BATCH * 3 * TILE_PX**2
    return True


@torch.no_grad()
def _features(reference: ReferenceCDNet, batch: Tensor) -> Tensor:
    with autocast(DEVICE):
        return reference.from_tiles(batch.to(DEVICE, non_blocking=True).permute(0, 3, 1, 2))
