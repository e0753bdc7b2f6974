"""The paper's Figure 2, for tiles of one slide."""

from collections.abc import Sequence

import numpy as np

from cdnet.config.tiling import ReadingSettings, TilingSettings
from cdnet.errors import Refusal
from cdnet.slide_io.sources import local_slide
from cdnet.slides.jobs import IndexJob
from cdnet.store.uris import local_path

MOST_TILES = 32
_CHOSEN = 3


def draw_attention(
    encoders: Sequence[str], slide: str, xy: Sequence[Sequence[int]], mpp: float | None, heads: bool
) -> bytes:
    """A JPEG. Without corners `xy`, it shows a few tiles that are full of tissue."""
    if not encoders or len(xy) > MOST_TILES:
        raise Refusal(f"A figure takes at least one encoder and at most {MOST_TILES} tiles.")
    import torch

    from cdnet.models.attention import class_attention
    from cdnet.models.folder import load_encoder
    from cdnet.report.attention import figure
    from cdnet.slides.direct import read_tiles

    networks, path = [load_encoder(local_path(uri)) for uri in encoders], str(local_slide(slide))
    corners = np.array(xy) if len(xy) else _full_tiles(slide, path, mpp)
    tiles, maps = torch.cat(list(read_tiles(path, corners, mpp=mpp))), {}
    for number, network in enumerate(networks, 1):
        maps[f"{network.name} ({number})" if network.name in maps else network.name] = class_attention(network, tiles)
    return figure(tiles.permute(0, 2, 3, 1).numpy(), maps, [f"448 µm at {x},{y}" for x, y in corners], heads)


def _full_tiles(uri: str, path: str, mpp: float | None) -> np.ndarray:
    from cdnet.slides.tiling import index_slides

    ((_, index),) = index_slides([IndexJob(path, mpp)], TilingSettings(), ReadingSettings())
    if index.status != "ok":
        raise Refusal(f"{uri}: {index.reason}")
    fuller = index.xy[index.tissue >= np.median(index.tissue)]
    return fuller[np.unique(((np.arange(_CHOSEN) + 0.5) * len(fuller) / _CHOSEN).astype(int))]
