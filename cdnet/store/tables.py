"""The Parquet tables that users read. Each file's metadata holds its table's name and version."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from cdnet.errors import Refusal, check_version

VERSIONS = {"slides": 2, "tiles": 2, "features": 2, "predictions": 1, "patients": 1, "tile_scores": 1}

_LOCATION = {"slide_id": pa.string(), "x": pa.int64(), "y": pa.int64(), "size": pa.int32()}


def _schema(table: str, columns: dict[str, pa.DataType], **facts: str) -> pa.Schema:
    facts |= {"table": table, "version": str(VERSIONS[table])}
    return pa.schema(columns, {f"cdnet.{name}": value for name, value in facts.items()})


SLIDES = _schema(
    "slides",
    {
        "slide_id": pa.string(),
        "status": pa.string(),
        "reason": pa.string(),
        "mpp": pa.float64(),
        "mpp_source": pa.string(),
        "n_tiles": pa.int64(),
        "n_inked": pa.int64(),
        "n_damaged": pa.int64(),
        "note": pa.string(),
        "path": pa.string(),
        "preview": pa.string(),
        "bounds": pa.list_(pa.int64()),
        "n_patches": pa.int64(),
        "n_sharp": pa.int64(),
        "n_blurred": pa.int64(),
        "blurred_share": pa.float64(),
        "blurred": pa.bool_(),
    },
)
PATCH_COLUMNS = {2: "patches_2x2", 4: "patches_4x4"}
"""For each number of patches along a tile's side, the column of the tiles table that says which are kept."""
TILES = _schema(
    "tiles", {**_LOCATION, "tissue": pa.float32(), **dict.fromkeys(PATCH_COLUMNS.values(), pa.list_(pa.bool_()))}
)


def features(width: int, encoder: str, **patches: float) -> pa.Schema:
    """Returns the schema of a features table. `encoder` is the digest of the encoder that made the features.

    Version 1 has a row for every patch of a tile, glass included. Version 2 has rows for the kept patches only.
    `patches` gives their side, scale and overlap, as `patch_um`, `patch_mpp` and `overlap`.
    """
    facts = {name: str(value) for name, value in patches.items()}
    return _schema("features", {**_LOCATION, "features": pa.list_(pa.float32(), width)}, encoder=encoder, **facts)


def versioned(table: str, columns: dict[str, pa.Array]) -> pa.Table:
    """Returns a table of predictions or patients, whose columns depend on the task."""
    return pa.table(columns, schema=_schema(table, {name: column.type for name, column in columns.items()}))


def tile_scores(names: Sequence[str]) -> pa.Schema:
    return _schema("tile_scores", {**_LOCATION, **dict.fromkeys(names, pa.float32())})


def table_facts(path: Path) -> dict[str, str]:
    """Returns what cdnet wrote into a file's metadata, if anything. Refuses a table from a later release."""
    with _reading(path):
        metadata = pq.read_schema(path).metadata or {}
    facts = {}
    for key, value in metadata.items():
        if key.startswith(b"cdnet."):
            facts[key.decode().removeprefix("cdnet.")] = value.decode()
    table = facts.get("table")
    if table in VERSIONS:
        check_version(path, int(facts["version"]), VERSIONS[table])
    return facts


def read_table(path: Path) -> pa.Table:
    table_facts(path)  # This checks the version.
    with _reading(path), pq.ParquetFile(path) as file:
        return file.read()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise Refusal(f"{path} is not a readable Parquet file: {error}") from None
