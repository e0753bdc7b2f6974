"""What each address answers. `server.py` lists the addresses."""

import math
from dataclasses import fields
from itertools import islice

import cv2
import numpy as np
import simplejpeg
from pydantic import TypeAdapter, ValidationError

from cdnet.errors import Refusal
from cdnet.graph import history
from cdnet.statistics.estimate import TITLES
from cdnet.store.edits import Edits, save_edits
from cdnet.store.uris import local_path
from cdnet.viewer.catalogue import NotFound
from cdnet.viewer.comparison import MOST_RUNS, RunComparison
from cdnet.viewer.handler import HTML, JPEG, Handler, Reply
from cdnet.viewer.selection import Selection, menus
from cdnet.viewer.squares import Square
from cdnet.viewer.thumbnail import thumbnail

_SLIDES_PER_PAGE = 60
_RUNS_PER_PAGE = 50
_TOP_PATCH_PX = 128
_EDITS = TypeAdapter(Edits)


class Runs(Handler):
    def respond(self) -> Reply:
        first = (self.page - 1) * _RUNS_PER_PAGE
        problems: list[str] = []
        every = history.summaries(self.catalogue.storage, problems.append)
        runs = list(islice(every, first, first + _RUNS_PER_PAGE + 1))
        return self.html(
            "runs.html",
            store=self.catalogue.storage.uri(),
            runs=runs[:_RUNS_PER_PAGE],
            row_names=self.catalogue.row_names(run["run"] for run in runs),
            has_more=len(runs) > _RUNS_PER_PAGE,
            page=self.page,
            problems=problems,
            headline=history.headline_metrics,
            titles=TITLES,
        )


class Comparison(Handler):
    def respond(self) -> Reply:
        ids = sorted(set(self.get_query_arguments("run")))
        if not 1 <= len(ids) <= MOST_RUNS:
            raise Refusal(f"Tick between 1 and {MOST_RUNS} runs to compare, not {len(ids)}.")
        cohorts = [*map(self.catalogue.current_cohort, ids)]
        return self.html("comparison.html", comparison=RunComparison(cohorts), row_names=self.catalogue.row_names(ids))


class Report(Handler):
    def respond(self, run_id: str) -> Reply:
        cohort = self.catalogue.cohort(run_id)
        if not cohort.report:
            raise NotFound(f"Run {run_id} made no report.")
        return Reply(local_path(cohort.run.require_file(cohort.report)).read_bytes(), HTML)


class CohortPage(Handler):
    def respond(self, run_id: str) -> Reply:
        cohort = self.catalogue.current_cohort(run_id)
        edits = cohort.edits()
        selection = _selection(self)
        selected = selection.apply(cohort.entries, edits)
        n_pages = max(1, math.ceil(len(selected) / _SLIDES_PER_PAGE))
        page = min(self.page, n_pages)
        return self.html(
            "cohort.html",
            cohort=cohort,
            edits=edits,
            selection=selection,
            menus=menus(cohort.entries),
            shown=selected[(page - 1) * _SLIDES_PER_PAGE : page * _SLIDES_PER_PAGE],
            n_selected=len(selected),
            page=page,
            n_pages=n_pages,
        )


class Thumbnail(Handler):
    def respond(self, run_id: str, number: str) -> Reply:
        cohort, entry = self.catalogue.entry(run_id, number)
        index = cohort.tile_index_of(entry)
        if not index:
            raise NotFound("The slide has no tile index. `cdnet gc` may have freed it.")
        return Reply(thumbnail(index), JPEG)


class SlidePage(Handler):
    def respond(self, run_id: str, number: str) -> Reply:
        cohort, entry = self.catalogue.entry(run_id, number)
        slide, problem = None, ""
        try:
            slide = self.catalogue.slide(run_id, number)
        except Refusal as refusal:
            problem = str(refusal)
        selection = _selection(self)
        previous, following = selection.neighbours(entry, cohort.entries, cohort.edits)
        edits = cohort.edits_of(entry)
        return self.html(
            "slide.html",
            cohort=cohort,
            entry=entry,
            slide=slide,
            problem=problem,
            selection=selection,
            previous=previous,
            following=following,
            edits=edits,
            stored_edits=_EDITS.dump_python(edits, mode="json"),
        )


class Overview(Handler):
    def respond(self, run_id: str, number: str) -> Reply:
        return _jpeg(self.catalogue.slide(run_id, number).picture.overview)


class LayerSquare(Handler):
    def respond(self, run_id: str, number: str, name: str, *place: str) -> Reply:
        slide = self.catalogue.slide(run_id, number)
        square = Square.at(slide.bounds, *map(int, place))
        if square and name == "slide":
            return _jpeg(slide.picture.draw(square))
        if square and (layer := slide.layer(name)):
            return _png(layer.draw(square))
        raise NotFound("The slide has no such layer, or no such square.")


class Maps(Handler):
    def respond(self, run_id: str, number: str) -> Reply:
        maps = self.catalogue.slide(run_id, number).maps
        return self.html("maps.html", maps=maps, address=self.request.path.removesuffix("/maps"))


class TopPatch(Handler):
    def respond(self, run_id: str, number: str, rank: str) -> Reply:
        slide = self.catalogue.slide(run_id, number)
        if int(rank) >= len(slide.maps.top):
            raise NotFound("The slide has no such patch.")
        x, y, _ = slide.maps.top[int(rank)]
        return _jpeg(slide.picture.read(x, y, slide.maps.patches.size, _TOP_PATCH_PX))


class SlideEdits(Handler):
    SUPPORTED_METHODS = ("POST",)

    def respond(self, run_id: str, number: str) -> Reply:
        _, entry = self.catalogue.entry(run_id, number)
        if not entry.tiling:
            raise Refusal("Only a slide that cdnet tiled can be edited.")
        try:
            edits = _EDITS.validate_json(self.request.body)
        except ValidationError as error:
            raise Refusal(f"These are not a slide's edits: {error.errors()[0]['msg']}.") from None
        left, top, *_ = entry.tiling.get("bounds") or (0, 0)
        saved = save_edits(self.catalogue.storage, entry.slide, edits, run_id, (left, top))
        return Reply(_EDITS.dump_json(saved, include={"number"}), "application/json")


def _selection(handler: Handler) -> Selection:
    given = [field.name for field in fields(Selection) if field.name in handler.request.query_arguments]
    return Selection(**{name: handler.get_query_argument(name, strip=False) for name in given})


def _png(pixels: np.ndarray) -> Reply:
    """Many squares of a layer have one colour. Those are sent as one pixel, which the browser stretches."""
    packed = np.ascontiguousarray(pixels).view(np.uint32)
    if packed.min() == packed.max():
        pixels = pixels[:1, :1]
    _, png = cv2.imencode(".png", cv2.cvtColor(pixels, cv2.COLOR_RGBA2BGRA))
    return Reply(png.tobytes(), "image/png")


def _jpeg(pixels: np.ndarray) -> Reply:
    return Reply(simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), quality=85, colorsubsampling="420"), JPEG)
