"""Shows where the model looked on each scored slide, as pictures, a table and a QuPath file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cdnet.artifacts.maps import Maps, slide_rows
from cdnet.artifacts.run_features import features_of
from cdnet.errors import Corrupt, Refusal, Unwritable
from cdnet.graph.failures import warn_of_slides
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.results import TaskResult, tally
from cdnet.graph.run import Run
from cdnet.graph.stage import Folder, Stage
from cdnet.parallel import map_ahead, map_concurrently, thread_pool, usable_cores
from cdnet.report.tile_map import PatchMap
from cdnet.report.views.base import View
from cdnet.slide_io import inventory
from cdnet.slide_io.slide_cache import CHANGED, SlideCache, is_unchanged
from cdnet.slides.workers import TaskFailed, Workers
from cdnet.stages import predict
from cdnet.store import tables
from cdnet.store.keys import digest, file_digest
from cdnet.store.uris import is_file, local_path
from cdnet.wording import examples

VERSION = 4
TABLE, GEOJSON = "tiles.parquet", "qupath.geojson"


@dataclass(frozen=True)
class _MapJob:
    slide_id: str
    inputs: str
    """A digest of the features and the model."""
    predicted: str | float
    """The slide's prediction, which the caption also states."""
    caption: list[str]
    top_tiles: int
    slide: PlannedSlide | None
    """The slide to read. With None, the maps are drawn on the stored preview."""

    @property
    def key(self) -> str:
        return digest(VERSION, self.inputs, self.caption, self.slide and (self.slide.content, self.top_tiles))


class Heatmaps(TypedDict, total=False):
    heatmaps: dict[str, str]
    """Each slide's folder."""


class HeatmapStage(Stage[Heatmaps]):
    resources = "cpu"
    folders = {"heatmap": Folder("heat maps")}
    unit = "slides"

    def run(self, run: Run) -> TaskResult:
        """A slide whose maps cannot be drawn keeps its prediction."""
        assert run.plan.model
        if not run.settings.predict.heatmaps:
            return TaskResult()
        features = features_of(run)
        if not features.slides_table:
            run.note("Heat maps need a feature set, which says where the patches and the slides are. None are drawn.")
            return TaskResult()
        maps = Maps(run.plan.model, features, slide_rows(features))
        slides = _slides_to_read(run, maps)
        model = file_digest(maps.classifier), maps.view
        top_tiles = run.settings.predict.top_tiles
        jobs = []
        for row in tables.read_table(local_path(predict.STAGE.output(run)["predictions"])).to_pylist():
            name = row["slide_id"]
            inputs = digest(features.bags[name].content, model)
            caption = _caption(maps.view, row)
            jobs.append(_MapJob(name, inputs, row["predicted"], caption, top_tiles, slides.get(name)))

        outputs = run.store.find_all("heatmap", [job.key for job in jobs])
        cached = {job.slide_id: output.uri() for job, output in zip(jobs, outputs, strict=True) if output}
        drawn, problems = _draw_all(run, maps, [job for job in jobs if job.slide_id not in cached])
        warn_of_slides(run, problems, "has no heat map", table=None)
        work = tally(len(drawn), len(cached), failed=len(problems))
        return TaskResult(work=work, results=Heatmaps(heatmaps=dict(sorted((cached | drawn).items()))))


STAGE = HeatmapStage()


def _caption(view: View, row: dict[str, Any]) -> list[str]:
    lines = [f"{view.caption(row)}: {row['slide_id']}"]
    if row["flagged"]:
        lines += [f"Flagged: {reason}" for reason in row["reason"].split("; ")]
    return lines


def _slides_to_read(run: Run, maps: Maps) -> dict[str, PlannedSlide]:
    """Returns the slides whose top patches are wanted, and whose files still hold what was embedded."""
    if not run.settings.predict.top_tiles:
        return {}
    if not run.plan.features:
        return {slide.slide_id: slide for slide in run.plan.slides}
    members = features_of(run).members
    paths = [row["path"] for name, row in maps.rows.items() if name in members]
    paths = list(compress(paths, map_concurrently(is_file, paths)))
    files = inventory.find(paths, run.settings.storage, named=paths) if paths else []
    now = {slide.content: slide for slide in inventory.take(files, run, remember=True)}
    if gone := [name for name, member in members.items() if member.slide not in now]:
        run.warn(f"These slides have moved or changed since they were embedded, so have no top tiles: {examples(gone)}")
    return {name: now[member.slide] for name, member in members.items() if member.slide in now}


def _draw_all(run: Run, maps: Maps, jobs: Sequence[_MapJob]) -> tuple[dict[str, str], dict[str, str]]:
    """Returns the folders by slide id, and why the other slides have none."""
    folders: dict[str, str] = {}
    problems: dict[str, str] = {}
    if not jobs:
        return folders, problems
    reading = run.settings.reading
    cores = min(len(jobs), reading.workers or usable_cores())
    with (
        thread_pool(cores) as pool,
        SlideCache(run.settings.storage) as cache,
        Workers(cores * any(job.slide for job in jobs), reading.timeout_seconds) as workers,
    ):

        def draw(job: _MapJob) -> None:
            try:
                folders[job.slide_id] = _draw(run, maps, cache, workers, job)
            except (Corrupt, Unwritable):  # These are not this slide's fault.
                raise
            except Refusal as refusal:
                problems[job.slide_id] = str(refusal)

        for done, _ in enumerate(map_ahead(pool, draw, jobs, 2 * cores), 1):
            run.progress("heatmap", done, len(jobs))
    return folders, problems


def _draw(run: Run, maps: Maps, cache: SlideCache, workers: Workers, job: _MapJob) -> str:
    import simplejpeg

    from cdnet.slides.thumbnail import Thumbnails, read_thumbnails

    patches = maps.patch_map(job.slide_id, job.predicted)
    seen = None
    if job.slide:
        corners = {row: patches.xy[row].tolist() for row in patches.top(job.top_tiles).tolist()}
        try:
            with cache.whole(job.slide) as path:
                if not (path and is_unchanged(job.slide)):
                    raise TaskFailed(CHANGED)
                reader = run.settings.reading.reader
                apply_icc = (features_of(run).tiling or run.settings.tiling).apply_icc
                seen = workers.call(read_thumbnails, path, corners, patches.size, reader, apply_icc)
        except TaskFailed as failure:
            run.warn(f"{job.slide_id} has no top tiles: {failure}")
    if not seen:
        preview = maps.preview(job.slide_id)
        if not preview:
            raise Refusal("neither the slide nor its stored preview and scanned area can be read.")
        jpeg, bounds = preview
        job = replace(job, slide=None)
        seen = Thumbnails(bounds, simplejpeg.decode_jpeg(jpeg), {})

    def write(folder: Path) -> None:
        from cdnet.report.qupath import write_geojson
        from cdnet.report.slide_sheet import pictures

        for name, picture in pictures(patches, seen.overview, seen.bounds, seen.squares, job.caption):
            (folder / name).write_bytes(picture)
        write_geojson(patches, seen.bounds, folder / GEOJSON)
        pq.write_table(_table(job.slide_id, patches), folder / TABLE)

    return run.store.ensure("heatmap", job.key, write)[0].uri()


def _table(slide_id: str, patches: PatchMap) -> pa.Table:
    n_rows = len(patches.xy)
    values = patches.columns()
    columns = [pa.repeat(slide_id, n_rows), *patches.xy.T, np.full(n_rows, patches.size), *values.values()]
    return pa.table(columns, schema=tables.tile_scores([*values]))
