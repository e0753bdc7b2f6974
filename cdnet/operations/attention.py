"""The paper's Figure 2, for tiles of one slide."""

from collections.abc import Sequence

import numpy as np

from cdnet.config.tiling import ReadingSettings, TilingSettings
from cdnet.errors import Refusal
from cdnet.slide_io.sources import local_slide
from cdnet.slides.jobs import IndexJob
from cdnet.store.uris import local_path
from cdnet.wording import count

_MAX_TILES = 32
_DEFAULT_TILES = 3


def draw_attention(
    encoders: Sequence[str], slide: str, xy: Sequence[Sequence[int]], mpp: float | None, heads: bool
) -> bytes:
    """Returns the figure as a JPEG. Without corners `xy`, it shows a few tiles that are full of tissue."""
    if not encoders or len(xy) > _MAX_TILES:
        raise Refusal(
            f"A figure takes at least one encoder and at most {_MAX_TILES} tiles, "
            f"and was given {count(len(encoders), 'encoder')} and {count(len(xy), 'tile')}."
        )
    import torch

    from cdnet.models.attention import class_attention
    from cdnet.models.folder import load_encoder
    from cdnet.report.attention import figure
    from cdnet.slides.direct import read_tiles

    loaded = [load_encoder(local_path(uri)) for uri in encoders]
    path = str(local_slide(slide))
    corners = np.array(xy) if len(xy) else _full_tiles(slide, path, mpp)
    tiles = torch.cat(list(read_tiles(path, corners, mpp=mpp)))
    maps = {}
    for number, encoder in enumerate(loaded, 1):
        title = f"{encoder.name} ({number})" if encoder.name in maps else encoder.name
        maps[title] = class_attention(encoder, tiles)
    captions = [f"448 µm at {x},{y}" for x, y in corners]
    return figure(tiles.permute(0, 2, 3, 1).numpy(), maps, captions, heads)


def _full_tiles(uri: str, path: str, mpp: float | None) -> np.ndarray:
    """Returns the corners of a few tiles, evenly spaced among the half that have the most tissue."""
    from cdnet.slides.tiling import index_slides

    ((_, index),) = index_slides([IndexJob(path, mpp)], TilingSettings(), ReadingSettings())
    if index.status != "ok":
        raise Refusal(f"{uri}: {index.reason}")
    fuller = index.xy[index.tissue >= np.median(index.tissue)]
    positions = (np.arange(_DEFAULT_TILES) + 0.5) * len(fuller) / _DEFAULT_TILES
    return fuller[np.unique(positions.astype(int))]
