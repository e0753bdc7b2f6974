"""How much the features depend on the encoder's detail input, measured on a few tiles of the cohort."""

from collections.abc import Sequence

import numpy as np

from cdnet.artifacts import tile_index
from cdnet.artifacts.encoders import StoredEncoder, described
from cdnet.errors import Refusal
from cdnet.graph.run import Run
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.slide_io.slide_cache import SlideCache, is_unchanged
from cdnet.store.keys import digest
from cdnet.store.records import Record
from cdnet.store.uris import local_path

_SLIDES, _TILES_A_SLIDE, _FEWEST_TILES = 6, 4, 4


class Dependence(Record):
    FORMAT = "detail dependence"
    share: float
    """Of a feature's variation, what goes when all that is finer than 5× is flattened: the mean over features."""
    tiles: int
    slides: int


def has_detail_input(encoder: StoredEncoder) -> bool:
    return any(part["architecture"]["kind"].startswith("cdnet") for part in described(encoder.uri))


def measure_dependence(run: Run, encoder: StoredEncoder) -> Dependence | None:
    """A run that was given features has no pixels, and gets what an earlier run in the store measured, if any did."""
    if not has_detail_input(encoder):
        return None
    storage, folder = run.store.storage, f"dependence/{encoder.content}"
    if run.plan.features:
        return next(filter(None, (Dependence.recall(storage, f"{folder}/{n}") for n in storage.children(folder))), None)
    # Smaller slides, since one in a bucket is fetched whole.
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
    from cdnet.slides.direct import read_tiles

    batches = []
    for tiled in chosen:
        xy = np.random.default_rng(0).permutation(tiled.corners())[:_TILES_A_SLIDE]
        with SlideCache(run.settings.storage) as cache, cache.whole(tiled.slide) as path:
            try:
                if path and is_unchanged(tiled.slide):
                    batches.append(torch.cat(list(read_tiles(path, xy, mpp=tiled.facts["mpp"]))))
            except Refusal:  # a damaged tile is no reason to lose the report
                continue
    if (tiles := sum(map(len, batches))) < _FEWEST_TILES:
        return None
    shares = detail_shares(load_encoder(local_path(encoder.uri)), torch.cat(batches))
    return Dependence(share=round(shares.mean().item(), 3), tiles=tiles, slides=len(batches))
