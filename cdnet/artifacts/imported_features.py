"""Finding features outside a feature set: Parquet files, or the files of CLAM, TRIDENT or STAMP."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cdnet.errors import Refusal
from cdnet.exchange.origin import Origin
from cdnet.mil.bags import BagInfo, Reader, index_bags
from cdnet.mil.parquet_bags import parquet_parts
from cdnet.store import integrity, tables
from cdnet.store.uris import join, local_path, require_text

_PARQUET = (".parquet", ".pq")
_HDF5 = (".h5", ".hdf5")
_TENSOR = (".pt",)


class ImportedFeatures(NamedTuple):
    bags: dict[str, BagInfo]
    paths: dict[str, Path]
    """The local path of each file, by URI."""
    origins: dict[str, Origin]
    """The origin that each file states, by URI. All state the same encoder."""
    empty: list[str]
    """The slides whose file has no rows."""


def open_imported(uri: str) -> ImportedFeatures:
    root = local_path(uri)
    if not root.exists():
        raise Refusal(f"There are no features at {uri}: no such file or folder.")
    files = _feature_files(root)
    if root.is_file() and not is_from_another_tool(root):  # A single Parquet file may have any name.
        parquet = files
    else:
        parquet = [file for file in files if file.suffix.lower() in _PARQUET]
    if parquet:
        stated = {file: Origin(maker=tables.table_facts(file).get("encoder")) for file in parquet}
    else:
        stated = _other_tools_origins(files)

    paths = {join(uri, str(file.relative_to(root))): file for file in stated}
    integrity.check(paths.items())
    origins = {name: stated[file] for name, file in paths.items()}
    one_per_encoder = {(origin.encoder, origin.maker): name for name, origin in origins.items()}
    if len(one_per_encoder) > 1:
        one, other, *_ = one_per_encoder.values()
        raise Refusal(
            f"{one} and {other} come from different encoders, so their features cannot be compared. "
            "Give a folder that holds the features of one encoder."
        )

    reader = parquet_reader(paths.__getitem__) if parquet else _other_tools_reader(paths)
    bags = index_bags(list(paths), reader)
    if not bags:
        raise Refusal(
            f"{uri} holds no features. Give a feature set, Parquet files, or a CLAM, TRIDENT or STAMP folder."
        )
    empty = [] if parquet else sorted({file.stem for file in stated} - bags.keys())
    return ImportedFeatures(bags, paths, origins, empty)


def parquet_reader(path_of: Callable[[str], Path]) -> Reader:
    def read(uri: str) -> Iterator[tuple[str, np.ndarray]]:
        path = path_of(uri)
        tables.table_facts(path)  # This refuses a file that a later release wrote.
        return parquet_parts(path)

    return read


def is_from_another_tool(file: Path) -> bool:
    return file.suffix.lower() in _HDF5 + _TENSOR


def _feature_files(root: Path) -> list[Path]:
    """Returns the files that may hold features. Hidden files and folders, such as drafts, are skipped."""
    if root.is_file():
        return [root]
    found = []
    for folder, children, names in os.walk(root):
        children[:] = [name for name in children if not name.startswith(".")]
        for name in names:
            if not name.startswith(".") and name.lower().endswith(_PARQUET + _HDF5 + _TENSOR):
                found.append(Path(require_text(f"{folder}/{name}")))
    return sorted(found)


def _other_tools_origins(files: Sequence[Path]) -> dict[Path, Origin]:
    """Returns each file's origin. CLAM writes every slide twice, so a tensor counts only if it has no HDF5 file."""
    from cdnet.exchange import clam, layouts  # These import h5py.

    origins = {}
    for file in files:
        if file.suffix.lower() in _HDF5 and (origin := layouts.origin(file)):
            origins[file] = origin
    in_hdf5 = {file.stem for file in origins}
    sibling = next(iter(origins.values()), Origin())

    for file in files:
        if file.suffix.lower() not in _TENSOR or file.stem in in_hdf5:
            continue
        if not in_hdf5 or file.parent.name == "pt_files":
            size = clam.patch_size(file)
            same_size = size == sibling.level0_px
            origins[file] = sibling if same_size else Origin(sibling.encoder, sibling.maker, level0_px=size)
    return origins


def _other_tools_reader(paths: dict[str, Path]) -> Reader:
    from cdnet.exchange import layouts  # This imports h5py.

    return lambda uri: ((paths[uri].stem, piece) for piece in layouts.pieces(paths[uri]))
