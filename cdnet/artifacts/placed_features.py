"""Reads one slide's features together with where its patches lie, from any source of features."""

import threading
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from cdnet.artifacts.feature_set import Features
from cdnet.exchange import parquet
from cdnet.exchange.files import is_from_another_tool
from cdnet.exchange.origin import nominal_power
from cdnet.exchange.slide import PatchGrid
from cdnet.mil.bags import BagInfo, Bags
from cdnet.slides.spacing import grid_step
from cdnet.store import tables

_USUAL_STEPS = (1, 0.75, 0.5, 0.25)
"""The distance between neighbours, in patch sides."""


class PlacedFeatures:
    """One file may hold many slides, so the last one stays open. Ask for slides in the order of `slide_ids`."""

    def __init__(self, source: Features, patch_um: float | None = None) -> None:
        """`patch_um` serves the files that do not state their patch size."""
        self._source = source
        self._patch_um = patch_um
        self._by_file = defaultdict[str, dict[str, BagInfo]](dict)
        for name, bag in source.bags.items():
            self._by_file[bag.file][name] = bag
        self.slide_ids = [name for bags in self._by_file.values() for name in bags]
        self._parquet_grids = lru_cache(1)(parquet.patch_grids)
        self._bags_of = lru_cache(1)(lambda file, scratch: Bags(self._by_file[file], scratch))
        self._lock = threading.Lock()

    def bag(self, slide_id: str, scratch: Path) -> np.ndarray:
        file = self._source.bags[slide_id].file
        with self._lock:
            return self._bags_of(file, scratch)[list(self._by_file[file]).index(slide_id)]

    def grid(self, slide_id: str, known_mpp: float | None, fallback_mpp: float | None = None) -> PatchGrid:
        """`fallback_mpp` is used only if nothing else states the slide's scale."""
        source = self._source
        bag = source.bags[slide_id]
        path = source.path_of(bag.file)
        if is_from_another_tool(path):
            from cdnet.exchange import layouts  # This imports h5py.

            grid = layouts.patch_grid(path, known_mpp, fallback_mpp, self._patch_um)
        else:
            with self._lock:
                grid = self._parquet_grids(path).get(slide_id, PatchGrid())
            mpp = source.members[slide_id].mpp if source.members else known_mpp or fallback_mpp
            overlap = tables.table_facts(path).get("overlap")
            grid = replace(grid, mpp=mpp, overlap=float(overlap) if overlap else None)
        if bag.rows == 1 and grid.xy is not None and len(grid.xy) > 1:
            grid = replace(grid, xy=None)  # A slide encoder's one vector comes with the corners of all its patches.
        grid.check(bag.rows, bag.file)
        if not grid.size and self._patch_um and grid.mpp:
            grid = replace(grid, size=_side_in_pixels(self._patch_um, grid.mpp, grid.xy))
            grid.check(bag.rows, bag.file)
        return grid


def _side_in_pixels(patch_um: float, mpp: float, xy: np.ndarray | None) -> int:
    """Most tools cut patches at the scanner's nominal magnification. The coordinates show whether this one did."""
    nominal = max(1, round(patch_um * nominal_power(mpp) / 10))
    step = None if xy is None else grid_step(xy)
    if step and step / nominal in _USUAL_STEPS:
        return nominal
    return max(1, round(patch_um / mpp))
