"""Turns packed tiles into views on the training device, a few micro-batches ahead of the step."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.recfunctions import structured_to_unstructured
from torch import Tensor

from cdnet import compute
from cdnet.config.pretrain import PretrainSettings
from cdnet.geometry import CONTEXT_FACTOR, IMAGE_PX
from cdnet.models import gpu
from cdnet.pretrain import views_cpu, views_gpu
from cdnet.pretrain.jpeg import HOST_DECODER, BatchDecoder, decode
from cdnet.pretrain.packs import Packs
from cdnet.pretrain.recipes import ViewRecipe, view_recipes
from cdnet.pretrain.sampling import SampledBatch

_PREFETCHED = 3


class Views(NamedTuple):
    """V views of one size for each of B tiles, as `encode` takes them: view 0 of every tile, then view 1, and so on."""

    image: Tensor
    detail: Tensor | None
    keep: Tensor | None


Finish = Callable[[], list[Views]]
"""The part of making a micro-batch that is left to the training thread."""


class _ViewMaker:
    """Makes a micro-batch's views. The loader's thread calls it, and the training thread calls what it returns."""

    def __init__(self, packs: Packs, settings: PretrainSettings, device: torch.device, pool: Executor) -> None:
        self.packs = packs
        self.settings = settings
        self.device = device
        self.pool = pool
        self.groups = view_recipes(settings)
        self.with_detail = settings.architecture == "cdnet"

    def views(self, images: list[Tensor], keep: Tensor) -> Views:
        detail = images[1] if self.with_detail else None
        if not self.settings.drop_path:
            return Views(images[0], detail, None)
        return Views(images[0], detail, keep.flatten(0, 1).permute(1, 2, 0).contiguous())  # (depth, 2, V·B)


class CpuViewMaker(_ViewMaker):
    """Decodes and renders each tile in a thread of the pool."""

    def __call__(self, batch: SampledBatch) -> Finish:
        compute.note("decoders", HOST_DECODER)
        n_tiles = len(batch.tiles)
        outputs = [self._empty_views(group, n_tiles) for group in self.groups]

        def render(row: int) -> None:
            tile = decode(self.packs.read(batch.tiles[row]))
            sources = self._sources(tile, batch.patches[row])
            for group, choices, arrays in zip(self.groups, batch.choices, outputs, strict=True):
                for view, recipe in enumerate(group):
                    images = views_cpu.render(sources, choices[view, row], recipe)
                    for array, image in zip(arrays, images, strict=True):
                        array[view, row] = image

        list(self.pool.map(render, range(n_tiles)))
        views = []
        for arrays, keep in zip(outputs, batch.keep, strict=True):
            images = [torch.from_numpy(array).flatten(0, 1).permute(0, 3, 1, 2) for array in arrays]
            views.append(self.views(images, torch.from_numpy(keep)))
        return lambda: views

    def _empty_views(self, group: list[ViewRecipe], n_tiles: int) -> list[np.ndarray]:
        """Allocates (V, B, H, W, 3) for the images, and another for their detail if the network takes it."""
        px = group[0].px
        sides = [px, px * CONTEXT_FACTOR] if self.with_detail else [px]
        return [np.empty((len(group), n_tiles, side, side, 3), np.uint8) for side in sides]

    def _sources(self, tile: np.ndarray, patch: int) -> list[np.ndarray]:
        """Returns the 224 px image that views are cropped from, and its detail if the network takes it."""
        if self.settings.grid > 1:
            top, left = (IMAGE_PX * place for place in divmod(patch, CONTEXT_FACTOR))
            return [tile[top : top + IMAGE_PX, left : left + IMAGE_PX]]
        context = views_cpu.context_of(tile)
        return [context, tile] if self.with_detail else [context]


class GpuViewMaker(_ViewMaker):
    """Decodes on a CUDA stream of its own, while a step runs. The views are then rendered on the step's stream."""

    def __init__(self, packs: Packs, settings: PretrainSettings, device: torch.device, pool: Executor) -> None:
        super().__init__(packs, settings, device, pool)
        self._decode = BatchDecoder(device, pool)
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def __call__(self, batch: SampledBatch) -> Finish:
        jpegs = list(self.pool.map(self.packs.read, batch.tiles))
        with torch.cuda.stream(self._stream):
            tiles = self._decode(jpegs)
            patches = self._upload(batch.patches)
            choices = [self._upload(structured_to_unstructured(group.ravel())) for group in batch.choices]
            keep = [self._upload(group) for group in batch.keep]
        if self._stream is not None:
            self._stream.synchronize()  # This holds up only the loader's thread.
        return partial(self._render, tiles, patches, choices, keep)

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array.copy()).to(self.device)

    def _render(self, tiles: Tensor, patches: Tensor, choices: list[Tensor], keep: list[Tensor]) -> list[Views]:
        if self._stream is not None:
            for tensor in (tiles, patches, *choices, *keep):
                tensor.record_stream(torch.cuda.current_stream(self.device))
        with gpu.autocast(self.device):
            image = views_gpu.patch_of(tiles, patches) if self.settings.grid > 1 else views_gpu.context_of(tiles)
            sources = [image, tiles] if self.with_detail else [image]
            return [
                self.views(views_gpu.render(sources, group_choices, group[0]), group_keep)
                for group, group_choices, group_keep in zip(self.groups, choices, keep, strict=True)
            ]


class Loader:
    """Yields the views of each sampled batch in turn. Close it to stop its threads."""

    def __init__(
        self,
        packs: Packs,
        batches: Iterator[SampledBatch],
        settings: PretrainSettings,
        device: torch.device,
        threads: int,
    ) -> None:
        self.waited_seconds = 0.0
        self._pool = ThreadPoolExecutor(threads)
        # A new thread's CUDA device is GPU 0, on which every rank would otherwise open a context.
        on_device = partial(torch.cuda.set_device, device) if device.type == "cuda" else None
        self._ahead = ThreadPoolExecutor(1, initializer=on_device)
        maker = GpuViewMaker if device.type == "cuda" else CpuViewMaker
        make = maker(packs, settings, device, self._pool)
        self._submitted: Iterator[Future[Finish]] = (self._ahead.submit(make, batch) for batch in batches)
        self._queue = deque(islice(self._submitted, _PREFETCHED))

    def __iter__(self) -> "Loader":
        return self

    def __next__(self) -> list[Views]:
        if not self._queue:
            raise StopIteration
        start = time.perf_counter()
        finish = self._queue.popleft().result()
        self.waited_seconds += time.perf_counter() - start
        self._queue.extend(islice(self._submitted, 1))
        return finish()

    def close(self) -> None:
        self._ahead.shutdown(cancel_futures=True)
        self._pool.shutdown()
