"""Mini-batches of bags, padded to one size. A large bag can be cut down to a sub-bag."""

from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdnet import compute, hardware
from cdnet.mil.training_bags import LARGE_BAG, TrainingBags

_MAX_BYTES_IN_MEMORY = 2**28


class Batch(NamedTuple):
    features: Tensor
    """float32 (B, N, F)."""
    mask: Tensor
    """(B, N): false for the rows that only pad a bag."""


class Batches:
    """Makes batches on the device that trains. The bags stay there if it has room, and are otherwise read from disk."""

    def __init__(self, bags: TrainingBags) -> None:
        self.bags = bags
        self.device = torch.device("cuda" if hardware.count_gpus() else "cpu")

    def take(self, indices: np.ndarray, most: int | None, rng: np.random.Generator | None = None) -> Batch:
        """Returns these bags, with at most `most` patches of each.

        A larger bag is divided into that many stretches. Each gives a random patch or, without `rng`, its middle one.
        A large bag gives one run of its stored rows instead, which is spread as evenly.
        """
        sizes = self.bags.sizes[indices, None]
        n = min(sizes.max(), most or sizes.max())
        steps = np.arange(n)
        mask = steps < sizes
        draws = rng.random(mask.shape) if rng else np.full(mask.shape, 0.5)
        spread = ((steps + draws) * sizes / n).astype(int)
        run = (steps + (draws[:, :1] * sizes).astype(int)) % sizes
        own = np.select([sizes <= n, sizes <= LARGE_BAG], [steps, spread], run).clip(max=sizes - 1)
        rows = self.bags.starts[indices, None] + own
        if self._resident is None:
            read = self.bags.floats if self.device.type == "cpu" else self.bags.rows
            features = torch.from_numpy(read(rows.ravel())).to(self.device)
        else:
            features = self._resident.index_select(0, torch.from_numpy(rows.ravel()).to(self.device))
        return Batch(features.float().unflatten(0, rows.shape), torch.from_numpy(mask).to(self.device))

    @cached_property
    def _resident(self) -> Tensor | None:
        """Every row of every bag, or None if they do not fit."""
        on_gpu = self.device.type == "cuda"
        if self.bags.n_bytes > (0.7 * hardware.free_memory(self.device) if on_gpu else _MAX_BYTES_IN_MEMORY):
            if on_gpu:
                compute.fall_back("The features do not fit in the GPU's memory, so each step copies its bags there.")
            return None
        starts = self.bags.starts.tolist()
        dtype = torch.float16 if self.bags.dtype == np.float16 else torch.float32
        resident = torch.empty(starts[-1], self.bags.width, dtype=dtype, device=self.device)
        for start, end in pairwise(starts):
            resident[start:end] = torch.from_numpy(self.bags.rows(np.arange(start, end)))
        return resident
