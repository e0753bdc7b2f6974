"""Features outside a feature set: Parquet files, or the files of CLAM, TRIDENT or STAMP."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cdnet.errors import Refusal
from cdnet.exchange.origin import Origin
from cdnet.mil.bags import BagInfo, Reader, survey_bags
from cdnet.mil.parquet_bags import parquet_parts
from cdnet.store import integrity, tables
from cdnet.store.uris import join, local_path, require_text

_PARQUET, _HDF5, _TENSOR = (".parquet", ".pq"), (".h5", ".hdf5"), (".pt",)


class Outside(NamedTuple):
    bags: dict[str, BagInfo]
    paths: dict[str, Path]
    """Where each file can be read, by its URI."""
    origins: dict[str, Origin]
    """What each file states, by its URI. All state the same encoder."""
    empty: list[str]
    """Slides whose file has no rows."""


def open_imported(uri: str) -> Outside:
    if not (root := local_path(uri)).exists():
        raise Refusal(f"There are no features at {uri}: no such file or folder.")
    files = _files(root)
    parquet = [
        file for file in files if file.suffix.lower() in _PARQUET or (file == root and not is_from_another_tool(file))
    ]
    if parquet:
        origins = {file: Origin(maker=tables.table_facts(file).get("encoder")) for file in parquet}
    else:
        origins = dict(_peers_files(files))
    paths = {join(uri, str(file.relative_to(root))): file for file in origins}
    integrity.check(paths.items())
    stated = {name: origins[file] for name, file in paths.items()}
    distinct = {(origin.encoder, origin.maker): name for name, origin in stated.items()}
    if len(distinct) > 1:
        one, other, *_ = distinct.values()
        raise Refusal(
            f"{one} and {other} come from different encoders, so their features cannot be compared. "
            "Name a folder that holds one encoder's."
        )
    if not (bags := survey_bags(list(paths), parquet_reader(paths.__getitem__) if parquet else _peers_reader(paths))):
        raise Refusal(
            f"{uri} holds no features. Give a feature set, Parquet files, or a CLAM, TRIDENT or STAMP folder."
        )
    empty = [] if parquet else sorted({file.stem for file in origins} - bags.keys())
    return Outside(bags, paths, stated, empty)


def parquet_reader(path_of: Callable[[str], Path]) -> Reader:
    def read(uri: str) -> Iterator[tuple[str, np.ndarray]]:
        tables.table_facts(path := path_of(uri))
        return parquet_parts(path)

    return read


def _files(root: Path) -> list[Path]:
    """Those that may hold features. Hidden folders hold drafts and the like."""
    if root.is_file():
        return [root]
    found = []
    for folder, children, names in os.walk(root):
        children[:] = [name for name in children if not name.startswith(".")]
        wanted = (name for name in names if name[0] != "." and name.lower().endswith(_PARQUET + _HDF5 + _TENSOR))
        found += [Path(require_text(f"{folder}/{name}")) for name in wanted]
    return sorted(found)


def is_from_another_tool(file: Path) -> bool:
    return file.suffix.lower() in (*_HDF5, *_TENSOR)


def _peers_files(files: Sequence[Path]) -> Iterator[tuple[Path, Origin]]:
    """A tensor is read only if there is no HDF5 file of that slide, since CLAM writes both."""
    from cdnet.exchange.clam import patch_size
    from cdnet.exchange.layouts import origin

    found = {file: made for file in files if file.suffix.lower() in _HDF5 and (made := origin(file))}
    yield from found.items()
    sibling = next(iter(found.values()), Origin())
    known = {file.stem for file in found}
    for file in files:
        if file.suffix.lower() in _TENSOR and file.stem not in known and (not found or file.parent.name == "pt_files"):
            size = patch_size(file)
            yield file, sibling if size == sibling.level0_px else Origin(sibling.encoder, sibling.maker, level0_px=size)


def _peers_reader(paths: dict[str, Path]) -> Reader:
    from cdnet.exchange.layouts import pieces

    return lambda uri: ((paths[uri].stem, piece) for piece in pieces(paths[uri]))
