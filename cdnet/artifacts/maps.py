"""A model's view of the tiles of slides whose features are stored."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from cdnet.artifacts import model
from cdnet.artifacts.feature_set import Features
from cdnet.errors import Refusal
from cdnet.report.tile_map import Bounds, TileMap
from cdnet.store import tables
from cdnet.store.uris import join, local_path

if TYPE_CHECKING:
    from cdnet.mil.ensemble import Ensemble


def slide_rows(features: Features) -> dict[str, dict[str, Any]]:
    """The slides table of a feature set, by slide id. Other features have none."""
    if not (features.slides_table and (path := local_path(features.slides_table)).is_file()):
        return {}
    return {row["slide_id"]: row for row in tables.read_table(path).to_pylist()}


def preview_uri(features: Features, row: dict[str, Any]) -> str | None:
    """Where the picture that a row of the slides table names is now, if the store has been moved since."""
    if not (row.get("preview") and features.slides_table):
        return None
    # Both lie at STORE/STAGE/KEY/ATTEMPT/FILE.
    return join(features.slides_table, "../../../..", *row["preview"].split("/")[-4:])


def placed_bag(features: Features, slide_id: str) -> tuple[np.ndarray, int, np.ndarray]:
    """The corners (N, 2), their squares' side, and the features (N, F) of a slide in a feature set.

    Only its own file is fetched.
    """
    table = tables.read_table(local_path(features.bags[slide_id].file))
    bag = table["features"].combine_chunks().flatten().to_numpy().reshape(len(table), -1)
    return np.stack([table["x"].to_numpy(), table["y"].to_numpy()], 1), table["size"][0].as_py(), bag.copy()


class Maps:
    """For the slides of a feature set, whose `slide_rows` are `rows`."""

    def __init__(self, model_uri: str, features: Features, rows: Mapping[str, dict[str, Any]]) -> None:
        self.card, self.classifier = model.ModelCard.at(model_uri), local_path(join(model_uri, model.CLASSIFIER))
        self.rows, self._features = rows, features

    @cached_property
    def _ensemble(self) -> "Ensemble":
        from cdnet.mil.ensemble import Ensemble

        return Ensemble.load(self.classifier)

    def tiles(self, slide_id: str, members: np.ndarray | slice = slice(None)) -> TileMap:
        xy, size, bag = placed_bag(self._features, slide_id)
        found, calibration = self._ensemble.inspect(bag, members), self.card.calibration
        classes = self.card.classes
        outputs = classes if calibration.positive is None else [classes[calibration.positive]]
        return TileMap(
            xy=xy,
            size=size,
            attention=dict(zip(outputs, found.attention * len(bag), strict=True)),
            probability=dict(zip(classes, calibration.probabilities(found.tile_scores.T).T, strict=True)),
            predicted=classes[calibration.probabilities(found.logits.mean(0, keepdims=True)).argmax()],
        )

    def preview(self, slide_id: str) -> tuple[bytes, Bounds] | None:
        """The stored picture of the scanned area, and where that area is, if both are known."""
        row = self.rows.get(slide_id, {})
        if not (uri := preview_uri(self._features, row)):
            return None
        path = local_path(uri)
        bounds = row.get("bounds") or _scanned_area(row["path"])
        return (path.read_bytes(), (*bounds,)) if bounds and path.is_file() else None

    def thumbnail(
        self, slide_id: str, class_name: str, longest_px: int = 320, members: np.ndarray | slice = slice(None)
    ) -> bytes | None:
        """A small JPEG of the attention that explains the choice of that class."""
        from cdnet.report.heatmap import thumbnail

        if not (preview := self.preview(slide_id)):
            return None
        tiles = self.tiles(slide_id, members)
        return thumbnail(*preview, tiles.xy, tiles.size, tiles.attention[tiles.shown(class_name)], longest_px)


def _scanned_area(path: str) -> Bounds | None:
    """Tables of the first version do not hold it."""
    from cdnet.slides.slide import Slide

    try:
        with Slide(path) as slide:
            return slide.bounds
    except Refusal:
        return None
