"""Packs: one Parquet file of JPEG tiles for each slide.

Each tile is an uncompressed row group, so training can fetch any tile with one positioned read. It can therefore
shuffle the whole cohort while it holds only a few numbers for each tile.
"""

import hashlib
import os
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import simplejpeg

from cdnet.errors import Refusal, check_version
from cdnet.geometry import TILE_PX
from cdnet.parallel import usable_cores
from cdnet.pretrain.job import UnreadablePack

if TYPE_CHECKING:
    from torch import Tensor

VERSION = 1

_COLUMNS = {"x": pa.int64(), "y": pa.int64(), "n_bytes": pa.int64(), "crc32": pa.int64(), "jpeg": pa.binary()}
_ENTRY = np.dtype([("pack", "<u4"), ("offset", "<i8"), ("n_bytes", "<u4"), ("crc32", "<u4")])


class PackWriter:
    """Writes one slide's pack. A writer that ends in an error leaves no file."""

    def __init__(self, path: Path, slide_id: str, quality: int) -> None:
        self._path = path
        self._quality = quality
        self.facts: dict[str, Any] = {}
        self._schema = pa.schema(
            [pa.field(name, kind, nullable=False) for name, kind in _COLUMNS.items()],
            metadata={"format": "cdnet-pack", "version": str(VERSION), "slide_id": slide_id, "quality": str(quality)},
        )

    def __enter__(self) -> Self:
        self._writer = pq.ParquetWriter(
            self._path, self._schema, compression="none", use_dictionary=False, write_statistics=False
        )
        self._pool = ThreadPoolExecutor(min(16, usable_cores()))
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._pool.shutdown()
        self._writer.close()
        if error is not None:
            self._path.unlink(missing_ok=True)

    def add(self, xy: np.ndarray, pixels: "Tensor") -> None:
        """Appends uint8 tiles (B, 3, 896, 896) with their level-0 corners (B, 2), in any order."""
        tiles = pixels.numpy()
        if tiles.dtype != np.uint8 or tiles.shape != (len(xy), 3, TILE_PX, TILE_PX):
            raise ValueError(f"Expected uint8 ({len(xy)}, 3, {TILE_PX}, {TILE_PX}), got {tiles.dtype} {tiles.shape}.")
        for (x, y), jpeg in zip(xy, self._pool.map(self._encode, tiles), strict=True):
            row = [[int(x)], [int(y)], [len(jpeg)], [zlib.crc32(jpeg)], [jpeg]]
            self._writer.write_table(pa.table(row, schema=self._schema))

    def _encode(self, tile: np.ndarray) -> bytes:

        rgb = cv2.merge(list(tile)) if tile.flags.c_contiguous else np.ascontiguousarray(tile.transpose(1, 2, 0))
        return simplejpeg.encode_jpeg(rgb, self._quality, colorsubsampling="420", fastdct=False)


class Packs:
    """The tiles of many packs, numbered by slide id and position, whatever order they were given or written in."""

    def __init__(self, paths: Sequence[Path]) -> None:
        with ThreadPoolExecutor(8) as pool:
            indices = list(pool.map(_index, paths))
        indices.sort(key=lambda index: (index.slide_id, index.entries.tobytes()))
        for number, index in enumerate(indices):
            index.entries["pack"] = number
        self._paths = [index.path for index in indices]
        self._entries = np.concatenate([np.empty(0, _ENTRY), *(index.entries for index in indices)])

    def __len__(self) -> int:
        return len(self._entries)

    def digest(self) -> str:
        """Returns a digest that changes when any tile does."""
        return hashlib.sha256(self._entries["crc32"].tobytes()).hexdigest()

    def read(self, tile: int) -> bytes:
        """Returns one tile's JPEG. No file stays open, so any number of packs and threads may be used."""
        pack, offset, n_bytes, crc32 = self._entries[tile].item()
        path = self._paths[pack]
        with path.open("rb", buffering=0) as file:
            jpeg = os.pread(file.fileno(), n_bytes, offset)
        if zlib.crc32(jpeg) != crc32:
            raise UnreadablePack(
                f"The pack {path} is damaged: a tile fails its checksum. Run again to remake it.", path
            )
        return jpeg


class _PackIndex(NamedTuple):
    slide_id: str
    path: Path
    entries: np.ndarray
    """Where each tile's JPEG is in the file, in the row-major order of the tiles."""


def _index(path: Path) -> _PackIndex:
    try:
        with pq.ParquetFile(path) as file:
            about = file.schema_arrow.metadata or {}
            if about.get(b"format") != b"cdnet-pack":
                raise Refusal("it is not a pack of tiles.")
            check_version("it", int(about[b"version"]), VERSION)
            table = file.read(["x", "y", "n_bytes", "crc32"], use_threads=False)
            footer = file.metadata
            jpegs = (footer.row_group(row).column(len(_COLUMNS) - 1) for row in range(len(table)))
            ends = np.array([jpeg.data_page_offset + jpeg.total_compressed_size for jpeg in jpegs], np.int64)
    except (Refusal, OSError, IndexError, pa.ArrowException) as error:
        raise UnreadablePack(f"The pack {path} cannot be read: {error}", path) from error
    entries = np.zeros(len(table), _ENTRY)
    entries["n_bytes"] = table["n_bytes"].to_numpy()
    entries["crc32"] = table["crc32"].to_numpy()
    entries["offset"] = ends - entries["n_bytes"]
    order = np.lexsort((table["x"].to_numpy(), table["y"].to_numpy()))
    return _PackIndex(about[b"slide_id"].decode(), path, entries[order])
