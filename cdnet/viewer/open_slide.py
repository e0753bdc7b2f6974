"""One slide of a run, open for viewing, with the layers that the run has for it."""

from typing import Any

import numpy as np
import pyarrow.parquet as pq

from cdnet.artifacts import encoders
from cdnet.config.layout import tile_spec
from cdnet.errors import Refusal
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.tiled_slide import MASK, TiledSlide
from cdnet.slide_io import inventory
from cdnet.slides.extent import Extent, read_extent
from cdnet.store.uris import is_file, local_path
from cdnet.viewer.cohort import Cohort, Entry
from cdnet.viewer.layers import BLUR, INK, TISSUE, Layer, MaskLayer, PatchLayer, plain
from cdnet.viewer.legend import Legend
from cdnet.viewer.model_maps import ModelMaps
from cdnet.viewer.once import once
from cdnet.viewer.picture import SlidePicture
from cdnet.viewer.squares import SQUARE_PX, finest_zoom

_BLUR_OPACITY = 0.4


class OpenSlide:
    """Opening raises `Refusal` with the reason why the slide cannot be shown. What takes long is put off until used."""

    def __init__(self, cohort: Cohort, entry: Entry) -> None:
        self._cohort = cohort
        self._entry = entry
        settings = cohort.run.settings
        self.picture = SlidePicture(_find(cohort, entry), settings, cohort.tiling.apply_icc)
        slide = self.picture.slide
        self.bounds = slide.bounds
        mpp = entry.tiling.get("mpp") or read_extent(slide.path, entry.slide.mpp, settings.tiling.mpp).mpp
        if not mpp:
            raise Refusal("The slide does not state its scale. Give it in the sheet's mpp column, and run again.")
        self._extent = Extent(slide.width, slide.height, mpp)

        index = cohort.tile_index_of(entry)
        self._tiled = TiledSlide(entry.slide, index.facts, index) if index else None
        self._masks: dict[str, Layer] = {}
        self.legends: dict[str, Legend] = {}
        if self._tiled and index and MASK in index.manifest.sizes:
            mask = self._tiled.mask()
            for name, area, colour in (("tissue", mask.tissue, TISSUE), ("ink", mask.ink, INK)):
                self._masks[name] = MaskLayer(area, mask.step, self.bounds, colour)
                self.legends[name] = Legend.of_colour(name.capitalize(), colour)
            if "n_blurred" in entry.tiling and entry.tiling["n_patches"] and cohort.tiling.min_focus:
                title = "Left out as blurred or damaged" if entry.tiling["n_damaged"] else "Left out as blurred"
                self.legends["blur"] = Legend.of_colour(title, BLUR, _BLUR_OPACITY)

    @property
    def geometry(self) -> dict[str, Any]:
        """What the page needs in order to ask for squares."""
        zoom = finest_zoom(self.bounds)
        return {"bounds": list(self.bounds), "mpp": self._extent.mpp, "finest_zoom": zoom, "square_px": SQUARE_PX}

    def layer(self, name: str) -> Layer | None:
        if name in self.legends:
            return self._masks.get(name) or self._blur
        return self.maps.layers.get(name) if self._entry.prediction else None

    @once
    def maps(self) -> ModelMaps:
        if not self._entry.prediction:
            raise Refusal("This run made no prediction for the slide.")
        return ModelMaps(self._cohort, self._entry, self._extent)

    @once
    def _blur(self) -> PatchLayer:
        """The patches of tissue that have no row in the slide's features."""
        features = self._cohort.features
        assert self._tiled and features.encoder
        tiling = self._cohort.tiling
        placement = self._tiled.placement(tile_spec(encoders.layouts(features.encoder.uri), tiling), tiling)
        planned = placement.patch_corners(placement.xy, placement.kept)
        embedded = set()
        if bag := features.bags.get(self._entry.slide_id):
            table = pq.read_table(local_path(bag.file), columns=["x", "y"])
            embedded = set(zip(table["x"].to_pylist(), table["y"].to_pylist(), strict=True))
        left_out = planned[np.array([(x, y) not in embedded for x, y in planned.tolist()], bool)]
        return PatchLayer(left_out, placement.patch_size, np.ones(len(left_out)), plain(BLUR))


def _find(cohort: Cohort, entry: Entry) -> PlannedSlide:
    """Returns the slide's files as they are now, provided that they still hold what the run read."""
    if entry.status == "failed":  # It may have failed by crashing a decoder, which here would end the viewer.
        raise Refusal(f"This slide failed in the run, so it is not opened: {entry.tiling['reason']}")
    path = cohort.path_of(entry)
    if not path:
        raise Refusal("This run had only the slide's features. To see the slide, run it again with --slides too.")
    if not is_file(path):
        raise Refusal(f"The slide is no longer at {path}. Run the command again with its new place.")
    [slide] = inventory.take(inventory.find([path], cohort.run.settings.storage, named=[path]), cohort.run, False)
    if slide.unreadable:
        raise Refusal(f"{path} is {slide.unreadable}")
    if entry.tiling and slide.content != entry.slide.content:
        raise Refusal(f"{path} has changed since this run, so the run's masks and maps would not fit it.")
    return slide
