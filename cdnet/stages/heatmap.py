"""Shows where the model looked on each classified slide, as pictures, a table and a QuPath file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import TypedDict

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
from cdnet.parallel import map_ahead, thread_pool, usable_cores
from cdnet.report.tile_map import TileMap, chance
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
_LOOKUPS = 16


@dataclass(frozen=True)
class _Job:
    slide_id: str
    inputs: str
    """A digest of the features and the model."""
    caption: list[str]
    top_tiles: int
    slide: PlannedSlide | None
    """None to draw from the store alone."""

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
        if not (features := features_of(run)).slides_table:
            run.note("Heat maps need a feature set, which says where the tiles and the slides are. None are drawn.")
            return TaskResult()
        maps = Maps(run.plan.model, features, slide_rows(features))
        results = predict.STAGE.output(run)
        rows, slides = tables.read_table(local_path(results["predictions"])).to_pylist(), _slides(run, maps)
        model, jobs = (file_digest(maps.classifier), maps.card.classes, maps.card.calibration), []
        for row in rows:
            name, predicted = row["slide_id"], row["predicted"]
            caption = [f"{predicted} ({chance(row[f'p_{predicted}'])}): {name}"]
            caption += [f"Flagged: {reason}" for reason in row["reason"].split("; ")] if row["flagged"] else []
            inputs = digest(features.bags[name].content, model)
            jobs.append(_Job(name, inputs, caption, run.settings.predict.top_tiles, slides.get(name)))

        found = zip(jobs, run.store.find_all("heatmap", [job.key for job in jobs]), strict=True)
        folders = {job.slide_id: output.uri() for job, output in found if output}
        drawn, problems = _draw_all(run, maps, [job for job in jobs if job.slide_id not in folders])
        warn_of_slides(run, problems, "has no heat map", None)
        work = tally(len(drawn), len(folders), failed=len(problems))
        return TaskResult(work=work, results=Heatmaps(heatmaps=dict(sorted((folders | drawn).items()))))


STAGE = HeatmapStage()


def _slides(run: Run, maps: Maps) -> dict[str, PlannedSlide]:
    """Those whose files are wanted for top tiles, and still hold what was embedded."""
    if not run.settings.predict.top_tiles:
        return {}
    if not run.plan.features:
        return {slide.slide_id: slide for slide in run.plan.slides}
    members = features_of(run).members
    paths = [row["path"] for name, row in maps.rows.items() if name in members]
    with thread_pool(_LOOKUPS) as pool:
        paths = list(compress(paths, pool.map(is_file, paths)))
    files = inventory.find(paths, run.settings.storage) if paths else []
    now = {slide.content: slide for slide in inventory.take(files, run, remember=True)}
    if gone := [name for name, member in members.items() if member.slide not in now]:
        run.warn(f"These slides have moved or changed since they were embedded, so have no top tiles: {examples(gone)}")
    return {name: now[member.slide] for name, member in members.items() if member.slide in now}


def _draw_all(run: Run, maps: Maps, jobs: Sequence[_Job]) -> tuple[dict[str, str], dict[str, str]]:
    """The folders by slide id, and why the other slides have none."""
    folders, problems = dict[str, str](), dict[str, str]()
    if not jobs:
        return folders, problems
    reading = run.settings.reading
    cores = min(len(jobs), reading.workers or usable_cores())
    with (
        thread_pool(cores) as pool,
        SlideCache(run.settings.storage) as cache,
        Workers(cores * any(job.slide for job in jobs), reading.timeout_seconds) as workers,
    ):

        def draw(job: _Job) -> None:
            try:
                folders[job.slide_id] = _draw(run, maps, cache, workers, job)
            except (Corrupt, Unwritable):  # no fault of this slide's
                raise
            except Refusal as refusal:
                problems[job.slide_id] = str(refusal)

        for done, _ in enumerate(map_ahead(pool, draw, jobs, 2 * cores), 1):
            run.progress("heatmap", done, len(jobs))
    return folders, problems


def _draw(run: Run, maps: Maps, cache: SlideCache, workers: Workers, job: _Job) -> str:
    import simplejpeg

    from cdnet.slides.thumbnail import Thumbnails, read_thumbnails

    tiles, seen = maps.tiles(job.slide_id), None
    if job.slide:
        corners = {row: tiles.xy[row].tolist() for row in tiles.top(job.top_tiles).tolist()}
        try:
            with cache.whole(job.slide) as path:
                if not (path and is_unchanged(job.slide)):
                    raise TaskFailed(CHANGED)
                seen = workers.call(read_thumbnails, path, corners, tiles.size, run.settings.reading.reader)
        except TaskFailed as failure:
            run.warn(f"{job.slide_id} has no top tiles: {failure}")
    if not seen:
        if not (preview := maps.preview(job.slide_id)):
            raise Refusal("neither the slide nor its stored preview and scanned area can be read.")
        job, seen = replace(job, slide=None), Thumbnails(preview[1], simplejpeg.decode_jpeg(preview[0]), {})

    def write(folder: Path) -> None:
        from cdnet.report.qupath import write_geojson
        from cdnet.report.slide_sheet import pictures

        for name, picture in pictures(tiles, seen.overview, seen.bounds, seen.squares, job.caption):
            (folder / name).write_bytes(picture)
        write_geojson(tiles, seen.bounds, folder / GEOJSON)
        pq.write_table(_table(job.slide_id, tiles), folder / TABLE)

    return run.store.ensure("heatmap", job.key, write)[0].uri()


def _table(slide_id: str, tiles: TileMap) -> pa.Table:
    n, values = len(tiles.xy), tiles.columns()
    columns = [pa.repeat(slide_id, n), *tiles.xy.T, np.full(n, tiles.size), *values.values()]
    return pa.table(columns, schema=tables.tile_scores([*values]))
