"""Embedding tiles with one network, on the fastest path that its device has."""

from functools import partial
from itertools import chain

import torch
from torch import Tensor

from cdnet import compute
from cdnet.cuda_graphs import FixedBatches
from cdnet.hardware import note_work
from cdnet.models import gpu
from cdnet.models.description import Part
from cdnet.models.network import INSTANCE_PX, Network, shrink
from cdnet.models.precision import FLOAT16_TOLERANCE, error_over_spread, precision_on
from cdnet.models.wrapped import Wrapped

# Images of 224 px that go through a network at once. On the CPU a few stay in cache, and fewer with their detail.
_CPU_BATCH, _CPU_DETAIL_BATCH, _GPU_BATCH, _GRAPH_BATCHES = 8, 4, 128, (256, 64)
_TRIAL_PATCHES, _FEWEST_TRIAL_PATCHES = 32, 8


class Inference:
    """Chooses the precision and the batches, and keeps the network's CUDA graphs."""

    def __init__(self, part: Part, network: Network, grid: int) -> None:
        self.network, self._part, self._grid = network, part, grid
        self._graphs: FixedBatches | None = None
        self._recorded_weights: list[Tensor] = []
        self._float16_is_proven = False

    def embed(self, tiles: Tensor) -> Tensor:
        """uint8 tiles on any device → float32 (B, instances, width) on the network's."""
        precision = precision_on(self.network.gain.device, self._part)
        if precision != torch.float16:
            return self._embed_in(precision, tiles)
        self._float16_is_proven = self._float16_is_proven or self._try_float16(tiles)
        if self._float16_is_proven:
            features = self._embed_in(torch.float16, tiles)
            if features.isfinite().all():
                return features
            compute.fall_back(f"{self._part.name} overflows float16 on some batches, so they run again in float32.")
        return self._embed_in(torch.float32, tiles)

    def _try_float16(self, tiles: Tensor) -> bool:
        """Compares it with float32 on a few of these tiles. Patches that are much alike may fail a sound network."""
        if len(tiles) * self._grid**2 < _FEWEST_TRIAL_PATCHES:
            return False
        count = min(len(tiles), _TRIAL_PATCHES // self._grid**2)
        sample = tiles[:: len(tiles) // count][:count]
        error = error_over_spread(self._run(torch.float16, sample), self._run(torch.float32, sample))
        if error <= FLOAT16_TOLERANCE:
            return True
        compute.fall_back(
            f"float16 moves the features of {self._part.name} by over {FLOAT16_TOLERANCE:.0%} of their spread on some "
            "batches, so those run in float32."
        )
        return False

    def _embed_in(self, precision: torch.dtype, tiles: Tensor) -> Tensor:
        note_work(self.network.gain.device, precision)
        return self._run(precision, tiles)

    def _run(self, precision: torch.dtype, tiles: Tensor) -> Tensor:
        device = self.network.gain.device
        with gpu.autocast(device, precision):
            # Another library's code may do things that cannot be recorded.
            if not isinstance(self.network, Wrapped) and gpu.is_fast(self.network.gain):
                batches = self._current_graphs(device)(tiles)
            else:
                parts = tiles.split(self._tiles_at_once(device))
                batches = (tile_features(self.network, self._grid, part.to(device)) for part in parts)
            return torch.cat(list(batches)).float()

    def _tiles_at_once(self, device: torch.device) -> int:
        on_cpu = _CPU_DETAIL_BATCH if self.network.uses_detail else _CPU_BATCH
        return max(1, (on_cpu if device.type == "cpu" else _GPU_BATCH) // self._grid**2)

    def _current_graphs(self, device: torch.device) -> FixedBatches:
        """A graph reads each weight at the address where it was recorded, so it ends when any one is replaced."""
        weights = list(chain(self.network.parameters(), self.network.buffers()))
        if self._graphs is None or _addresses(weights) != _addresses(self._recorded_weights):
            sizes = [max(1, size // self._grid**2) for size in _GRAPH_BATCHES]
            self._graphs = FixedBatches(partial(tile_features, self.network, self._grid), sizes, device)
            # Holding their memory ensures that no other tensor can take one of these addresses.
            self._recorded_weights = [weight.detach() for weight in weights]
        return self._graphs


def _addresses(tensors: list[Tensor]) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]


def tile_features(network: Network, grid: int, tiles: Tensor) -> Tensor:
    """(B, 3, side, side) → (B, instances, width), where the network sees `grid` × `grid` images of each tile."""
    # A wrapped network gets batches of every size, and each new size would be compiled anew.
    cut = _cut if isinstance(network, Wrapped) else _compiled_cut
    features = network.features(cut(tiles, grid), tiles if network.uses_detail else None)
    return features.reshape(len(tiles), (grid * network.regions) ** 2, -1)


def _cut(tiles: Tensor, grid: int) -> Tensor:
    """(B, 3, side, side) → (B·grid², 3, 224, 224), channels last in memory if the tiles are."""
    image = shrink(tiles, tiles.shape[2] // (grid * INSTANCE_PX))
    image = image.unflatten(2, (grid, INSTANCE_PX)).unflatten(4, (grid, INSTANCE_PX))
    return image.permute(0, 2, 4, 3, 5, 1).flatten(0, 2).permute(0, 3, 1, 2)


_compiled_cut = gpu.compiled_when_fast(_cut)
