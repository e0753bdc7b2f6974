"""Reading a slide's file in whichever layout it has."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import h5py
import numpy as np

from cdnet.cohort.splits import Case
from cdnet.errors import Refusal
from cdnet.exchange import clam, hdf5, stamp, trident
from cdnet.exchange.slide import Places, SlideFeatures, Tables
from cdnet.mil.bags import MAX_INSTANCES

MAX_WIDTH = 65_536
_VALUES_A_READ = 1 << 23


class Layout(Protocol):
    FEATURES: str
    """The dataset that holds them."""

    def recognises(self, file: h5py.File) -> bool: ...

    def encoder(self, file: h5py.File) -> str | None: ...

    def places(self, file: h5py.File, mpp: float | None) -> Places: ...

    def write(self, folder: Path, slide: SlideFeatures) -> None: ...

    def tables(self, cases: Sequence[Case]) -> Tables:
        """The label files that the tool trains from. `cases` are in order of patient."""


# CLAM's files are TRIDENT's without the attributes, so it is tried last.
LAYOUTS: dict[str, Layout] = {"stamp": stamp, "trident": trident, "clam": clam}


class Origin(NamedTuple):
    encoder: str | None = None
    maker: str | None = None


def origin(path: Path) -> Origin | None:
    """What made the file's features; None if it holds none, as a file of corners alone does."""
    if _is_tensor(path):
        return Origin()
    with hdf5.opened(path) as file:
        layout = _layout(file)
        return Origin(layout.encoder(file), hdf5.text(file, "cdnet_encoder")) if layout else None


def pieces(path: Path) -> Iterator[np.ndarray]:
    """The file's features in bounded float32 (n, F) pieces."""
    if _is_tensor(path):
        yield from _in_pieces(clam.read_tensor(path), path)
        return
    with hdf5.opened(path) as file:
        if layout := _layout(file):
            yield from _in_pieces(hdf5.numbers(file, layout.FEATURES), path)


def places(path: Path, mpp: float | None) -> Places:
    """`mpp` counts only if the file does not have its own."""
    if _is_tensor(path):
        return Places(mpp=mpp)
    with hdf5.opened(path) as file:
        layout = _layout(file)
        return layout.places(file, hdf5.number(file, "cdnet_mpp") or mpp) if layout else Places()


def _is_tensor(path: Path) -> bool:
    return path.suffix.lower() == ".pt"


def _layout(file: h5py.File) -> Layout | None:
    return next((layout for layout in LAYOUTS.values() if layout.recognises(file)), None)


def _in_pieces(values: "h5py.Dataset | np.ndarray", path: Path) -> Iterator[np.ndarray]:
    """One vector, as slide encoders write, is a bag of one."""
    if values.ndim not in (1, 2):
        raise Refusal(f"The features in {path} are not a table of numbers with a row for each tile.")
    if not values.size:
        return
    rows, width = (1, *values.shape)[-2:]
    if rows > MAX_INSTANCES or width > MAX_WIDTH:
        raise Refusal(f"{path} has {rows:,} × {width:,} features; the limit is {MAX_INSTANCES:,} × {MAX_WIDTH:,}.")
    table, step = values[()][None] if values.ndim == 1 else values, _VALUES_A_READ // width
    for start in range(0, rows, step):
        yield table[start : start + step].astype(np.float32, copy=False)
