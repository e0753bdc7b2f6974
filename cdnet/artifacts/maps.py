"""Computes a model's attention and prediction maps for slides whose features are stored."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from cdnet.artifacts import model
from cdnet.artifacts.feature_set import Features
from cdnet.errors import Refusal
from cdnet.report.tile_map import Bounds, PatchMap
from cdnet.report.views import view_of
from cdnet.slide_io.ranged import SlideCopy
from cdnet.slides.workers import TaskFailed, Workers
from cdnet.store import tables
from cdnet.store.manifests import StoredFile
from cdnet.store.uris import join, local_path

if TYPE_CHECKING:
    from cdnet.mil.ensemble import Ensemble


def slide_rows(features: Features) -> dict[str, dict[str, Any]]:
    """Returns a feature set's slides table, by slide id. Imported features have none."""
    path = local_path(features.slides_table) if features.slides_table else None
    if not (path and path.is_file()):
        return {}
    return {row["slide_id"]: row for row in tables.read_table(path).to_pylist()}


def preview_uri(features: Features, row: dict[str, Any]) -> str | None:
    """Returns the URI of the preview that a row of the slides table names, even if the store has been moved."""
    if not (row.get("preview") and features.slides_table):
        return None
    _, *within_store = StoredFile.at(row["preview"])
    return join(StoredFile.at(features.slides_table).store, *within_store)


def placed_bag(features: Features, slide_id: str) -> tuple[np.ndarray, int, np.ndarray]:
    """Returns a slide's patch corners, (N, 2), patch size, and features, (N, F). It fetches only that slide's file."""
    table = tables.read_table(local_path(features.bags[slide_id].file))
    bag = table["features"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
    xy = np.stack([table["x"].to_numpy(), table["y"].to_numpy()], 1)
    return xy, table["size"][0].as_py(), bag.copy()


@dataclass(frozen=True)
class SlideView:
    """A slide's scored patches, with the pictures to show them on."""

    patches: PatchMap
    bounds: Bounds
    overview: np.ndarray
    top: dict[int, np.ndarray]
    """The pixels of the top patches, by row, best first."""
    doubts: tuple[str, ...] = ()
    """Reasons to doubt that the patches are drawn in the right places."""

    @classmethod
    def read(
        cls, copy: SlideCopy, patches: PatchMap, most: int, workers: Workers, reader: str, apply_icc: bool = False
    ) -> "SlideView":
        """Fetches and reads the overview and up to `most` top patches, or raises `TaskFailed`."""
        from cdnet.slides.thumbnail import read_thumbnails, thumbnail_spans

        def read() -> "SlideView":
            seen = workers.call(read_thumbnails, copy.path, corners, patches.size, reader, apply_icc, copy.is_partial)
            return cls(patches, seen.bounds, seen.overview, seen.squares)

        corners = {row: patches.xy[row].tolist() for row in patches.top(most).tolist()}
        try:
            if copy.is_partial:
                copy.fetch(workers.call(thumbnail_spans, copy.path, corners, patches.size))
            return read()
        except TaskFailed:
            if not copy.is_partial:
                raise
        copy.fetch_all()  # What a partial copy lacks may have been the cause.
        return read()


class Maps:
    """One model's maps of the slides in one source of features. `rows` is that source's `slide_rows`."""

    def __init__(self, model_uri: str, features: Features, rows: Mapping[str, dict[str, Any]]) -> None:
        self.card = model.ModelCard.at(model_uri)
        self.view = view_of(self.card.task, self.card.calibration, self.card.target)
        self.classifier = local_path(join(model_uri, model.CLASSIFIER))
        self.rows = rows
        self._features = features

    @cached_property
    def _ensemble(self) -> "Ensemble":
        from cdnet.mil import classifier_file

        return classifier_file.load(self.classifier)

    def patch_map(self, slide_id: str, predicted: str | float, members: np.ndarray | slice = slice(None)) -> PatchMap:
        """`predicted` is from the predictions table, since it may also depend on covariates or on other slides."""
        patches = self.score_patches(*placed_bag(self._features, slide_id), predicted, members)
        return replace(patches, mpp=self.rows.get(slide_id, {}).get("mpp"))

    def score_patches(
        self, xy: np.ndarray, size: int, bag: np.ndarray, predicted: str | float, members: np.ndarray | slice
    ) -> PatchMap:
        attention = self._ensemble.score(bag, members).attention * len(bag)
        scores = self.view.patch_scores(self._ensemble.patch_logits(bag, members), predicted)
        return PatchMap(xy, size, dict(zip(self.view.output_names, attention, strict=True)), scores)

    def preview(self, slide_id: str) -> tuple[bytes, Bounds] | None:
        """Returns the stored JPEG of the slide's scanned area and that area's bounds, if both are available."""
        row = self.rows.get(slide_id, {})
        uri = preview_uri(self._features, row)
        if not uri:
            return None
        path = local_path(uri)
        bounds = row.get("bounds") or _scanned_area(row["path"])
        return (path.read_bytes(), (*bounds,)) if bounds and path.is_file() else None

    def thumbnail(
        self, slide_id: str, predicted: str | float, members: np.ndarray | slice = slice(None)
    ) -> bytes | None:
        """Returns a small JPEG of the attention that explains that prediction."""
        import simplejpeg

        from cdnet.report.annotated_map import thumbnail
        from cdnet.report.heatmap import without_grid

        preview = self.preview(slide_id)
        if not preview:
            return None
        jpeg, bounds = preview
        picture = without_grid(simplejpeg.decode_jpeg(jpeg))
        return thumbnail(picture, bounds, self.patch_map(slide_id, predicted, members))


def _scanned_area(path: str) -> Bounds | None:
    """Reads the bounds from the slide file, since version 1 of the slides table does not hold them."""
    from cdnet.slides.slide import Slide

    try:
        with Slide(path) as slide:
            return slide.bounds
    except Refusal:
        return None
