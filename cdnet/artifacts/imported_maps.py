"""Places a model's maps of imported features on the slides that were given beside them."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from cdnet.artifacts.maps import Maps, SlideView
from cdnet.artifacts.placed_features import PlacedFeatures
from cdnet.artifacts.run_features import features_of, origin_of
from cdnet.errors import Corrupt, Refusal, Unwritable
from cdnet.exchange.slide import refuse_unknown_scale
from cdnet.geometry import TILE_MPP
from cdnet.graph.run import Run
from cdnet.report.tile_map import PatchMap
from cdnet.slide_io import inventory
from cdnet.slide_io.ranged import SlideCopy
from cdnet.slide_io.slide_cache import SlideCache
from cdnet.slides.workers import TaskFailed, Workers
from cdnet.store.keys import digest
from cdnet.store.uris import is_file

if TYPE_CHECKING:
    from cdnet.slides.extent import Extent

_MOST_ON_GLASS = 0.5


class ImportedMaps:
    def __init__(self, run: Run, maps: Maps, slide_ids: Iterable[str]) -> None:
        """`slide_ids` are among the plan's `slide_paths`."""
        self._run = run
        self._maps = maps
        self._patch_um = origin_of(run).patch_um
        self._placed = PlacedFeatures(features_of(run), self._patch_um)
        self._sheet_mpp = {slide.slide_id: slide.mpp for slide in run.plan.slides}
        paths = {name: run.plan.slide_paths[name] for name in slide_ids}
        present = sorted(set(filter(is_file, paths.values())))
        found = inventory.find(present, run.settings.storage, named=present) if present else []
        by_path = {slide.path: slide for slide in inventory.take(found, run, remember=True)}
        self.slides = {name: by_path[path] for name, path in paths.items() if path in by_path}
        """The slides whose files are still there."""

    def key(self, slide_id: str) -> str:
        """Returns a digest of all that decides where the slide's patches are drawn."""
        grid = self._placed.grid(slide_id, TILE_MPP)
        corners = hashlib.sha256(np.ascontiguousarray(grid.xy, np.float64).data).hexdigest()
        scales = self._sheet_mpp[slide_id], self._run.settings.tiling.mpp, self._patch_um
        slide = self.slides.get(slide_id)
        return digest(slide and slide.content, corners, replace(grid, xy=None), scales)

    def patch_map(
        self, slide_id: str, extent: "Extent", predicted: str | float, members: np.ndarray | slice
    ) -> PatchMap:
        """Raises `Refusal` if the coordinates do not fit a slide of this extent."""
        from cdnet.exchange.fit import check_fit  # This imports OpenSlide.

        grid = self._placed.grid(slide_id, extent.mpp)
        size = grid.size or refuse_unknown_scale(slide_id)
        check_fit(grid, extent, self._patch_um)
        assert grid.xy is not None
        bag = self._placed.bag(slide_id, self._run.store.storage.workspace("scratch"))
        return self._maps.score_patches(np.round(grid.xy).astype(np.int64), size, bag, predicted, members)

    def view(
        self,
        slide_id: str,
        predicted: str | float,
        top_patches: int,
        cache: SlideCache,
        workers: Workers,
        members: np.ndarray | slice = slice(None),
    ) -> SlideView:
        """Raises `Refusal` if the slide cannot be read, or if the coordinates do not fit it."""
        # These import OpenSlide and OpenCV.
        from cdnet.report.heatmap import share_on_glass
        from cdnet.slides.extent import read_extent

        run = self._run
        slide = self.slides.get(slide_id)
        if not slide or slide.unreadable:
            raise Refusal(slide.unreadable if slide else f"{run.plan.slide_paths[slide_id]} is no longer there.")
        try:
            with SlideCopy(slide, cache) as copy:
                extent = workers.call(read_extent, copy.path, self._sheet_mpp[slide_id], run.settings.tiling.mpp)
                patches = self.patch_map(slide_id, extent, predicted, members)
                view = SlideView.read(copy, patches, top_patches, workers, run.settings.reading.reader)
        except TaskFailed as failure:
            raise Refusal(str(failure)) from None
        on_glass = share_on_glass(view.overview, view.bounds, patches.xy, patches.size)
        if on_glass <= _MOST_ON_GLASS:
            return view
        doubt = (
            f"{on_glass:.0%} of the patches lie on blank glass. Check that they are this slide's, in level-0 pixels."
        )
        run.warn(f"{slide_id}: {doubt}")
        return replace(view, doubts=(doubt,))

    def thumbnail(self, slide_id: str, predicted: str | float, members: np.ndarray | slice) -> bytes | None:
        """Returns a small JPEG of the attention. If it cannot be drawn, a warning says why."""
        from cdnet.report.heatmap import thumbnail

        settings = self._run.settings
        try:
            with SlideCache(settings.storage) as cache, Workers(1, settings.reading.timeout_seconds) as workers:
                view = self.view(slide_id, predicted, 0, cache, workers, members)
        except (Corrupt, Unwritable):  # These are not this slide's fault.
            raise
        except Refusal as refusal:
            self._run.warn(f"{slide_id} has no heat map: {refusal}")
            return None
        return thumbnail(view.overview, view.bounds, view.patches)
