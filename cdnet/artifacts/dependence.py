"""How much the features depend on the encoder's detail input, measured on a few tiles of the cohort."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from cdnet.artifacts import tile_index
from cdnet.artifacts.encoders import StoredEncoder, described
from cdnet.errors import Refusal
from cdnet.geometry import TILE_PX
from cdnet.graph.run import Run
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.slide_io.ranged import SlideCopy
from cdnet.slide_io.slide_cache import SlideCache
from cdnet.slides.workers import TaskFailed
from cdnet.store.keys import digest
from cdnet.store.records import Record
from cdnet.store.uris import local_path

if TYPE_CHECKING:
    from torch import Tensor

_SLIDES = 6
_TILES_PER_SLIDE = 4
_FEWEST_TILES = 4


class Dependence(Record):
    FORMAT = "detail dependence"
    share: float
    """The mean share of a feature's variation that is lost when all detail finer than 5× is removed."""
    tiles: int
    slides: int


def has_detail_input(encoder: StoredEncoder) -> bool:
    return any(part["architecture"]["kind"].startswith("cdnet") for part in described(encoder.uri))


def measure_dependence(run: Run, encoder: StoredEncoder) -> Dependence | None:
    """A run that was given features has no pixels, so it gets what an earlier run in the store measured, if any."""
    if not has_detail_input(encoder):
        return None
    storage = run.store.storage
    folder = f"dependence/{encoder.content}"
    if run.plan.features:
        earlier = (Dependence.recall(storage, f"{folder}/{name}") for name in storage.children(folder))
        return next(filter(None, earlier), None)
    # The smaller slides are chosen, since one in a bucket may have to be downloaded whole.
    slides = sorted(tile_index.usable(run, run.plan.slides), key=lambda tiled: (tiled.slide.size, tiled.slide_id))
    chosen = slides[:: max(1, len(slides) // (2 * _SLIDES))][:_SLIDES]
    name = f"{folder}/{digest(Dependence.VERSION, [tiled.identity for tiled in chosen])}.json"
    if found := Dependence.recall(storage, name):
        return found
    if found := _measure(run, encoder, chosen):
        found.keep(storage, name)
    return found


def _measure(run: Run, encoder: StoredEncoder, chosen: Sequence[TiledSlide]) -> Dependence | None:
    import torch

    from cdnet.models.dependence import detail_shares
    from cdnet.models.folder import load_encoder

    batches = []
    for tiled in chosen:
        if tiles_of_slide := _read_some_tiles(run, tiled):
            batches.append(torch.cat(tiles_of_slide))
    tiles = sum(map(len, batches))
    if tiles < _FEWEST_TILES:
        return None
    shares = detail_shares(load_encoder(local_path(encoder.uri)), torch.cat(batches))
    return Dependence(share=round(shares.mean().item(), 3), tiles=tiles, slides=len(batches))


def _read_some_tiles(run: Run, tiled: TiledSlide) -> list["Tensor"]:
    """Returns batches of tiles, or none if they cannot be read. A damaged tile is no reason to lose the report."""
    from cdnet.slides.direct import read_tiles
    from cdnet.slides.spans import square_spans

    xy = np.random.default_rng(0).permutation(tiled.corners())[:_TILES_PER_SLIDE]
    size = tiled.facts["size"]
    with suppress(TaskFailed), SlideCache(run.settings.storage) as cache, SlideCopy(tiled.slide, cache) as copy:
        if copy.is_partial:
            copy.fetch(square_spans(copy.path, xy.tolist(), size, size / TILE_PX))
        with suppress(Refusal):
            return list(read_tiles(copy.path, xy, mpp=tiled.facts["mpp"], apply_icc=tiled.apply_icc))
    return []
