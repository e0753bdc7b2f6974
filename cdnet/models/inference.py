"""Embedding tiles with one network, on the fastest path that its device has."""

from functools import partial

import torch
from torch import Tensor

from cdnet import compute
from cdnet.cuda_graphs import FixedBatches
from cdnet.geometry import IMAGE_PX
from cdnet.hardware import note_work
from cdnet.models import gpu
from cdnet.models.description import EncoderPart
from cdnet.models.network import EncoderNetwork, resize
from cdnet.models.precision import FLOAT16_TOLERANCE, error_over_spread, precision_on
from cdnet.models.wrapped import WrappedNetwork

# How many images of 224 px go through a network at once. The CPU's batches are small enough to stay in its cache.
_CPU_BATCH = 8
_CPU_DETAIL_BATCH = 4
_GPU_BATCH = 128
_GRAPH_BATCHES = (256, 64)

# How many patches float16 is compared with float32 on.
_MIN_TRIAL_PATCHES = 8
_MAX_TRIAL_PATCHES = 32


class Inference:
    """Embeds tiles with one network. It chooses the precision and batch size, and keeps the network's CUDA graphs."""

    def __init__(self, part: EncoderPart, network: EncoderNetwork, grid: int) -> None:
        self.network = network
        self._part = part
        self._images_per_tile = grid**2
        self._features = partial(tile_features, network, grid, part.preprocessing.input_px)
        self._graphs: FixedBatches | None = None
        self._recorded_weights: list[Tensor] = []
        self._float16_is_proven = False

    def embed(self, tiles: Tensor) -> Tensor:
        """Takes uint8 tiles on any device, and returns float32 (B, patches, width) on the network's device."""
        precision = precision_on(self.network.device, self._part)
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
        """Returns whether float16 agrees with float32 on a few of these tiles.

        Patches that are much alike can fail a sound network, so a failure counts only for this batch.
        """
        if len(tiles) * self._images_per_tile < _MIN_TRIAL_PATCHES:
            return False
        count = min(len(tiles), _MAX_TRIAL_PATCHES // self._images_per_tile)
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
        note_work(self.network.device, precision)
        return self._run(precision, tiles)

    def _run(self, precision: torch.dtype, tiles: Tensor) -> Tensor:
        device = self.network.device
        with gpu.autocast(device, precision):
            # Another library's code may do things that a CUDA graph cannot record.
            if not isinstance(self.network, WrappedNetwork) and gpu.is_fast(self.network.gain):
                batches = list(self._current_graphs()(tiles))
            else:
                batches = [self._features(part.to(device)) for part in tiles.split(self._tiles_at_once())]
            return torch.cat(batches).float()

    def _tiles_at_once(self) -> int:
        on_cpu = _CPU_DETAIL_BATCH if self.network.uses_detail else _CPU_BATCH
        images = on_cpu if self.network.device.type == "cpu" else _GPU_BATCH
        relative_area = max(1, self._part.preprocessing.input_px / IMAGE_PX) ** 2
        return max(1, int(images / relative_area / self._images_per_tile))

    def _current_graphs(self) -> FixedBatches:
        """Returns the CUDA graphs. They read weights by address, so they are made anew if a weight was replaced."""
        weights = [*self.network.parameters(), *self.network.buffers()]
        if self._graphs is None or _addresses(weights) != _addresses(self._recorded_weights):
            sizes = [max(1, size // self._images_per_tile) for size in _GRAPH_BATCHES]
            self._graphs = FixedBatches(self._features, sizes, self.network.device)
            # Holding the weights' memory ensures that no other tensor can take one of these addresses.
            self._recorded_weights = [weight.detach() for weight in weights]
        return self._graphs


def _addresses(tensors: list[Tensor]) -> list[int]:
    return [tensor.data_ptr() for tensor in tensors]


def tile_features(network: EncoderNetwork, grid: int, px: int, tiles: Tensor) -> Tensor:
    """Turns tiles (B, 3, side, side) into (B, patches, width). The network sees `grid` × `grid` images of each tile."""
    # A wrapped network gets batches of every size, and each new size would be compiled anew.
    cut = _cut if isinstance(network, WrappedNetwork) else _compiled_cut
    features = network.features(cut(tiles, grid, px), tiles if network.uses_detail else None)
    return features.reshape(len(tiles), (grid * network.regions) ** 2, -1)


def _cut(tiles: Tensor, grid: int, px: int) -> Tensor:
    """Cuts tiles into images (B·grid², 3, px, px), which are channels last in memory if the tiles are."""
    image = resize(tiles, grid * px)
    image = image.unflatten(2, (grid, px)).unflatten(4, (grid, px))
    return image.permute(0, 2, 4, 3, 5, 1).flatten(0, 2).permute(0, 3, 1, 2)


_compiled_cut = gpu.compiled_when_fast(_cut)
