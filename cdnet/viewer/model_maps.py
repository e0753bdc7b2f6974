"""Where a model looked on one slide, as layers and a list of top patches."""

from typing import NamedTuple

from cdnet.artifacts.imported_maps import ImportedMaps
from cdnet.artifacts.maps import Maps
from cdnet.report.scales import attention_scale, score_scale
from cdnet.report.tile_map import PatchMap
from cdnet.slides.extent import Extent
from cdnet.viewer.cohort import Cohort, Entry
from cdnet.viewer.layers import Layer, PatchLayer
from cdnet.viewer.legend import Legend

_TOP_PATCHES = 8


class TopPatch(NamedTuple):
    x: int
    y: int
    description: str


class ModelMaps:
    """Scores the slide's stored features. It keeps a few numbers for each patch, and not the features."""

    def __init__(self, cohort: Cohort, entry: Entry, extent: Extent) -> None:
        self.patches = patches = _score(cohort, entry, extent)
        shown = {
            "attention": (patches.attention, attention_scale(patches)),
            "scores": (patches.scores.values, score_scale(patches.scores)),
        }
        self.layers: dict[str, Layer] = {}
        self.legends: dict[str, Legend] = {}
        for name, (values, scale) in shown.items():
            self.layers[name] = PatchLayer(patches.xy, patches.size, values, scale)
            self.legends[name] = Legend.of_scale(scale)
        self.top = [TopPatch(*patches.xy[row].tolist(), self._describe(row)) for row in patches.top(_TOP_PATCHES)]

    def _describe(self, row: int) -> str:
        scores = self.patches.scores
        return f"{self.patches.attention[row]:,.1f} × mean attention, {scores.describe(scores.values[row])}"


def _score(cohort: Cohort, entry: Entry, extent: Extent) -> PatchMap:
    assert cohort.model
    maps = Maps(cohort.model, cohort.features, {})
    predicted, members = entry.prediction["predicted"], cohort.members_for(entry)
    if cohort.features.members:
        return maps.patch_map(entry.slide_id, predicted, members)
    return ImportedMaps(cohort.run, maps, []).patch_map(entry.slide_id, extent, predicted, members)
