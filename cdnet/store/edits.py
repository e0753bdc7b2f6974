"""The edits that a user saves in the viewer. Each save is a new GeoJSON file, so no earlier state is ever lost."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from cdnet.errors import Corrupt, Refusal, check_version
from cdnet.geometry import FURTHEST_PX
from cdnet.slides.mask import TISSUE_COLOUR
from cdnet.slides.strokes import Stroke
from cdnet.store.keys import digest
from cdnet.store.storage import Storage

VERSION = 1
FOLDER = "edits"
MAX_STROKES = 1000
MAX_POINTS = 100_000
"""In all the strokes of one slide."""
MAX_REASON = 500
_FILE = re.compile(rf"({FOLDER}/[0-9a-f]+)/(\d{{6}})\.geojson")
_CLASSES: dict[str, dict[str, Any]] = {
    "add": {"name": "Added tissue", "color": TISSUE_COLOUR},
    "remove": {"name": "Removed tissue*", "color": (200, 30, 30)},
}
"""QuPath needs a colour, and ignores the area of a class whose name ends in `*`."""


class Identified(Protocol):
    """What edits need of a `PlannedSlide`."""

    slide_id: str
    content: str


@dataclass(frozen=True)
class Edits:
    """The whole state of one slide's edits."""

    strokes: list[Stroke] = field(default_factory=list)
    """They are applied in order."""
    excluded: bool = False
    reason: str = ""
    number: int = 0
    """How many times the slide's edits have been saved."""


def load_edits(storage: Storage, slides: Sequence[Identified]) -> dict[str, Edits]:
    """Returns the newest edits of each slide that was ever saved, by its id. Edits that were undone are empty."""
    listed = storage.listing(_folder(slides[0]) if len(slides) == 1 else FOLDER)
    if not listed:
        return {}
    newest = {match[1]: match for match in map(_FILE.fullmatch, sorted(listed)) if match}
    files = {slide.slide_id: match for slide in slides if (match := newest.get(_folder(slide)))}
    contents = storage.contents({match[0]: listed[match[0]] for match in files.values()})
    return {
        slide_id: _parse(contents[match[0]], int(match[2]), storage.uri(match[0]))
        for slide_id, match in files.items()
        if match[0] in contents
    }


def save_edits(
    storage: Storage, slide: Identified, edits: Edits, run_id: str, origin: tuple[int, int] = (0, 0)
) -> Edits:
    """Stores `edits` as the state that follows number `edits.number`, and returns it with its new number.

    `origin` is the corner of the scanned area (`SlideMask.origin`), from which QuPath counts. It decides only where
    QuPath shows the file's outlines: cdnet reads the same strokes back with any origin.
    """
    _check(edits)
    if edits.number and not storage.stat(_name(slide, edits.number)):
        raise Refusal(f"Slide {slide.slide_id} has no edits numbered {edits.number}. Load the slide again.")
    saved = replace(edits, number=edits.number + 1)
    facts = {"version": VERSION, "slide_id": slide.slide_id, "content": slide.content, "run": run_id}
    document = {
        "type": "FeatureCollection",
        "cdnet": facts | {"origin": origin, "excluded": edits.excluded, "reason": edits.reason},
        "features": [_feature(stroke, origin) for stroke in edits.strokes],
    }
    if not storage.create(_name(slide, saved.number), json.dumps(document).encode()):
        raise Refusal(f"Someone else has saved edits of slide {slide.slide_id} meanwhile. Load the slide again.")
    return saved


def _folder(slide: Identified) -> str:
    """The id tells apart two copies of one slide, of which a user may exclude just one."""
    return f"{FOLDER}/{digest(slide.content, slide.slide_id)}"


def _name(slide: Identified, number: int) -> str:
    return f"{_folder(slide)}/{number:06}.geojson"


def _check(edits: Edits) -> None:
    sizes = {
        "strokes": (len(edits.strokes), MAX_STROKES),
        "points": (sum(len(stroke.points) for stroke in edits.strokes), MAX_POINTS),
        "characters in their reason": (len(edits.reason), MAX_REASON),
    }
    for what, (size, limit) in sizes.items():
        if size > limit:
            raise Refusal(f"A slide's edits may have up to {limit:,} {what}, and these have {size:,}.")
    if re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", edits.reason):
        raise Refusal("The reason holds a character that is not text.")
    for stroke in edits.strokes:
        if stroke.action not in _CLASSES:
            raise Refusal(f"A stroke's action is add or remove, not {stroke.action!r}.")
        if len(stroke.points) < 3:
            raise Refusal(f"A stroke needs at least 3 points, and one has {len(stroke.points)}.")
        if not all(map(_is_point, stroke.points)):
            raise Refusal("A stroke has a point that is not two finite numbers of pixels.")


def _is_point(point: tuple[float, float]) -> bool:
    return len(point) == 2 and all(isinstance(value, int | float) and abs(value) < FURTHEST_PX for value in point)


def _feature(stroke: Stroke, origin: tuple[int, int]) -> dict[str, Any]:
    ring = [(x - origin[0], y - origin[1]) for x, y in stroke.points]
    return {
        "type": "Feature",
        "geometry": {"type": "Polygon", "coordinates": [[*ring, ring[0]]]},
        "properties": {"objectType": "annotation", "classification": _CLASSES[stroke.action]},
    }


def _parse(data: bytes, number: int, uri: str) -> Edits:
    actions: dict[Any, Any] = {drawn["name"]: action for action, drawn in _CLASSES.items()}
    try:
        document = json.loads(data)
        facts = document["cdnet"]
        check_version(uri, facts["version"], VERSION)
        left, top = facts["origin"]
        strokes = []
        for feature in document["features"]:
            action = actions[feature["properties"]["classification"]["name"]]
            ring = feature["geometry"]["coordinates"][0]
            strokes.append(Stroke(action, [(x + left, y + top) for x, y in ring[:-1]]))
        edits = Edits(strokes, bool(facts["excluded"]), str(facts["reason"]), number)
    except (ValueError, LookupError, TypeError):
        raise Corrupt(f"The edits in {uri} are damaged. Remove that file to go back to the state before it.") from None
    _check(edits)
    return edits
