"""Finding features outside a feature set: Parquet files, or another tool's file for each slide."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cdnet.artifacts.feature_index import index_features
from cdnet.errors import Refusal
from cdnet.exchange.files import (
    HDF5,
    ONE_SLIDE_A_FILE,
    PARQUET,
    TENSOR,
    has_suffix,
    is_from_another_tool,
    refuse_stand_ins,
    refuse_unread_kinds,
)
from cdnet.exchange.origin import Origin
from cdnet.mil.bags import BagInfo, Reader
from cdnet.mil.parquet_bags import parquet_parts
from cdnet.store import copies, integrity, tables
from cdnet.store.storage import Storage
from cdnet.store.uris import join, local_path, require_text
from cdnet.wording import examples


class ImportedFeatures(NamedTuple):
    bags: dict[str, BagInfo]
    path_of: Callable[[str], Path]
    """Returns the local path of the file at a URI."""
    origins: dict[str, Origin]
    """The origin that each file states, by URI. All state the same encoder."""
    empty: list[str]
    """The slides whose file has no rows."""


def open_imported(uri: str, store: Storage | None, remember: bool) -> ImportedFeatures:
    root = local_path(uri)
    if not root.exists():
        raise Refusal(f"There are no features at {uri}: no such file or folder.")
    files = _visible_files(root)
    parquet = [file for file in files if has_suffix(file, PARQUET)]
    if root.is_file() and not is_from_another_tool(root):  # A single Parquet file may have any name.
        refuse_unread_kinds(files)
        parquet = files
    refuse_stand_ins(parquet)
    stated = {file: _parquet_origin(file) for file in parquet} or _other_tools_origins(files)
    if not stated:
        _refuse_contents(files or [root])

    paths = {require_text(join(uri, str(file.relative_to(root)))): file for file in stated}
    integrity.check(paths.items())
    origins = {name: stated[file] for name, file in paths.items()}
    one_per_encoder = {(origin.encoder, origin.maker): name for name, origin in origins.items()}
    if len(one_per_encoder) > 1:
        one, other, *_ = one_per_encoder.values()
        raise Refusal(
            f"{one} and {other} come from different encoders, so their features cannot be compared. "
            "Give a folder that holds the features of one encoder."
        )

    def path_of(file: str) -> Path:
        copies.restore(file)
        return paths[file]

    reader = parquet_reader(path_of) if parquet else _other_tools_reader(path_of)
    bags = index_features(list(paths), reader, store, remember)
    if not bags:
        raise Refusal(
            f"{uri} holds no features. Give a feature set, Parquet files, or a folder with a file for each slide: "
            f"{', '.join(kind[0] for kind in ONE_SLIDE_A_FILE)}."
        )
    empty = [] if parquet else sorted({file.stem for file in stated} - bags.keys())
    return ImportedFeatures(bags, path_of, origins, empty)


def parquet_reader(path_of: Callable[[str], Path]) -> Reader:
    def read(uri: str) -> Iterator[tuple[str, np.ndarray]]:
        path = path_of(uri)
        tables.table_facts(path)  # This refuses a file that a later release wrote.
        return parquet_parts(path)

    return read


def _parquet_origin(file: Path) -> Origin:
    facts = tables.table_facts(file)
    patch_um, mpp = (float(facts[name]) if name in facts else None for name in ("patch_um", "patch_mpp"))
    return Origin(maker=facts.get("encoder"), patch_um=patch_um, mpp=mpp)


def _visible_files(root: Path) -> list[Path]:
    """Returns the files in the folder and below it. Hidden files and folders, such as drafts, are skipped."""
    if root.is_file():
        return [root]
    found = []
    for folder, children, names in os.walk(root):
        children[:] = [name for name in children if not name.startswith(".")]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(found)


def _other_tools_origins(files: Sequence[Path]) -> dict[Path, Origin]:
    """Returns the origin of each file of the first kind that holds features."""
    from cdnet.exchange import layouts  # This imports h5py.

    for kind in ONE_SLIDE_A_FILE:
        candidates = [file for file in files if has_suffix(file, kind)]
        refuse_stand_ins(candidates)
        origins = {file: origin for file in candidates if (origin := layouts.origin(file))}
        if origins:
            return origins | _tensors_without_hdf5(files, origins) if kind == HDF5 else origins
    return {}


def _tensors_without_hdf5(files: Sequence[Path], in_hdf5: dict[Path, Origin]) -> dict[Path, Origin]:
    """CLAM writes every slide twice, so a file in `pt_files` counts only if its slide has no HDF5 file."""
    from cdnet.exchange import clam  # This imports h5py.

    slide_ids = {file.stem for file in in_hdf5}
    sibling = next(iter(in_hdf5.values()))
    origins = {}
    for file in files:
        if has_suffix(file, TENSOR) and file.parent.name == "pt_files" and file.stem not in slide_ids:
            size = clam.patch_size(file)
            same_size = size == sibling.level0_px
            origins[file] = sibling if same_size else Origin(sibling.encoder, sibling.maker, level0_px=size)
    return origins


def _refuse_contents(files: Sequence[Path]) -> None:
    """Says why none of these files is read, if one of them shows that."""
    from cdnet.exchange import hdf5  # This imports h5py.

    refuse_unread_kinds(files)
    for file in files:
        if has_suffix(file, HDF5):
            names = examples(hdf5.contents(file)) or "nothing"
            raise Refusal(f"{file} holds no features: it has {names}, and no dataset named `features` or `feats`.")


def _other_tools_reader(path_of: Callable[[str], Path]) -> Reader:
    from cdnet.exchange import layouts  # This imports h5py.

    def read(uri: str) -> Iterator[tuple[str, np.ndarray]]:
        path = path_of(uri)
        return ((path.stem, piece) for piece in layouts.pieces(path))

    return read
