"""Writing one slide's features, in bounded memory."""

from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from cdnet.artifacts.embedder import Embedder
from cdnet.artifacts.encoders import StoredEncoder
from cdnet.artifacts.own_origin import finest_mpp
from cdnet.config.tiling import MIN_FOCUS
from cdnet.geometry import TileSpec
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.slide_io.reading import SlideFault
from cdnet.slides.colour_statistics import ColourStatistics
from cdnet.slides.cutting import patch_views
from cdnet.slides.focus import why_unmeasurable
from cdnet.slides.placement import Placement
from cdnet.store import tables

_ROW_GROUP_ROWS = 8192


class FeatureWriter:
    """Writes a row for each patch that is kept, with that patch's own corner and size. No other patch is encoded."""

    def __init__(
        self,
        path: Path,
        tiled: TiledSlide,
        spec: TileSpec,
        placement: Placement,
        encoder: StoredEncoder,
        embedder: Embedder,
        min_focus: float,
    ) -> None:
        self._tiled = tiled
        self._spec = spec
        self._placement = placement
        self._encoder = encoder
        self._embedder = embedder
        self._min_focus = min_focus
        self._tile_numbers = {(x, y): number for number, (x, y) in enumerate(placement.xy.tolist())}
        patches = {"patch_um": spec.patch_um, "patch_mpp": finest_mpp(encoder), "overlap": spec.overlap}
        self._schema = tables.features(embedder.width(encoder), encoder.content, **patches)
        self._file = pq.ParquetWriter(path, self._schema, compression="none", use_dictionary=["slide_id", "size"])
        self._xy: list[np.ndarray] = []
        self._features: list[Tensor] = []
        self._colour = ColourStatistics()
        self.facts: dict[str, Any] = {"n_patches": 0, "n_sharp": 0, "n_blurred": 0}
        self.facts["why_unmeasurable"] = why_unmeasurable(spec.patch_px, spec.mpp, tiled.facts["mpp"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            self._flush()
        self.facts["colour"] = self._colour.result()

    def add(self, xy: np.ndarray, pixels: Tensor) -> None:
        wanted = self._placement.kept[[self._tile_numbers[x, y] for x, y in xy.tolist()]]
        wanted = self._without_blur(pixels, wanted)
        if not wanted.any():
            return
        self._colour.add(patch_views(pixels, self._spec), wanted)
        # Features stay on the device until a group is full, so a GPU encodes while the next batch is gathered.
        self._features.append(self._embedder.embed(self._encoder, self._spec, pixels, wanted))
        # This comes second, so that an encoder's error leaves the lists equally long.
        self._xy.append(self._placement.patch_corners(xy, wanted))
        if sum(map(len, self._xy)) >= _ROW_GROUP_ROWS:
            self._flush()

    def _without_blur(self, pixels: Tensor, tissue: np.ndarray) -> np.ndarray:
        """Counts the sharp and the blurred ones among the patches of tissue, and returns those to keep."""
        focus = self._embedder.focus(self._spec, pixels, self._tiled.facts["mpp"])
        limit = self._min_focus or MIN_FOCUS  # A blurred slide is flagged even if all its patches are kept.
        self.facts["n_patches"] += int(tissue.sum())
        self.facts["n_sharp"] += int(np.sum(focus[tissue] >= limit))
        self.facts["n_blurred"] += int(np.sum(focus[tissue] < limit))
        return tissue & ~(focus < self._min_focus)  # This keeps a patch that cannot be judged, whose focus is NaN.

    def _flush(self) -> None:
        if not self._xy:
            return
        xy = np.concatenate(self._xy)
        features = torch.cat(self._features).cpu().numpy()
        self._xy, self._features = [], []
        finite = np.isfinite(features).all(axis=1)
        if not finite.all():
            x, y = xy[finite.argmin()]
            raise SlideFault(f"the encoder gave NaN or infinity for the patch at ({x}, {y})")
        slide_ids = pa.repeat(self._tiled.slide.slide_id, len(xy))
        vectors = pa.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1])
        columns = [slide_ids, xy[:, 0], xy[:, 1], np.full(len(xy), self._placement.patch_size), vectors]
        self._file.write_table(pa.table(columns, schema=self._schema))
