"""Shows where the model looked on each scored slide, as pictures, a table and a QuPath file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cdnet.artifacts.imported_maps import ImportedMaps
from cdnet.artifacts.maps import Maps, SlideView, slide_rows
from cdnet.artifacts.run_features import features_of
from cdnet.errors import Corrupt, Refusal, Unwritable
from cdnet.graph.costs import Cost, Forecast
from cdnet.graph.failures import warn_of_slides
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.results import TaskResult, tally
from cdnet.graph.run import Run
from cdnet.graph.stage import Folder, Stage
from cdnet.parallel import map_ahead, map_concurrently, thread_pool, usable_cores
from cdnet.report.tile_map import PatchMap
from cdnet.report.views.base import View
from cdnet.slide_io import inventory
from cdnet.slide_io.ranged import SlideCopy
from cdnet.slide_io.slide_cache import SlideCache
from cdnet.slides.workers import TaskFailed, Workers
from cdnet.stages import embed, predict
from cdnet.store import tables
from cdnet.store.keys import digest, file_digest
from cdnet.store.uris import is_bucket, is_file, local_path
from cdnet.wording import examples

VERSION = 6
TABLE, GEOJSON = "tiles.parquet", "qupath.geojson"


@dataclass(frozen=True)
class _MapJob:
    slide_id: str
    inputs: str
    """A digest of the features, their coordinates and the model."""
    predicted: str | float
    """The slide's prediction, which the caption also states."""
    caption: list[str]
    top_tiles: int
    slide: PlannedSlide | None
    """The slide to read. With None, the maps are drawn on the stored preview."""
    members: list[bool] | None = None
    """Which of the model's classifiers to use. With None, it is all of them."""

    @property
    def chosen(self) -> np.ndarray | slice:
        return np.array(self.members) if self.members else slice(None)

    @property
    def key(self) -> str:
        slide = self.slide and (self.slide.content, self.top_tiles)
        return digest(VERSION, self.inputs, self.caption, slide, self.members)


class Heatmaps(TypedDict, total=False):
    heatmaps: dict[str, str]
    """Each slide's folder."""


class HeatmapStage(Stage[Heatmaps]):
    resources = "cpu"
    folders = {"heatmap": Folder("heat maps")}
    unit = "slides"

    def run(self, run: Run) -> TaskResult:
        assert run.plan.model
        if not run.settings.predict.heatmaps:
            return TaskResult()
        if not _has_slides(run):
            run.note("No heat maps are drawn. To draw them for these features, give their slides too, with --slides.")
            return TaskResult()
        return draw_maps(run, run.plan.model, _predictions(run), {})

    def needs_worker(self, run: Run) -> bool:
        assert run.plan.model
        if not (run.settings.predict.heatmaps and _has_slides(run)):
            return False
        *_, jobs = _plan_maps(run.quiet(), run.plan.model, _predictions(run), {})
        return not all(run.store.find_all("heatmap", [job.key for job in jobs]))

    def estimate(self, run: Run, forecast: Forecast) -> Cost | None:
        """Counts only the disk. This task keeps a copy of each feature file that it fetches."""
        if run.plan.features or not (run.settings.predict.heatmaps and is_bucket(run.plan.store)):
            return None
        rows = embed.forecast_rows(run, forecast) if forecast.costs["embed"].seconds else []
        return Cost(scratch_bytes=sum(row.feature_bytes(row.missing) for row in rows))


STAGE = HeatmapStage()


def draw_maps(run: Run, model: str, rows: Sequence[dict[str, Any]], members: Mapping[str, list[bool]]) -> TaskResult:
    """Draws the slides in these rows of a predictions table. One whose maps cannot be drawn keeps its prediction.

    `members` says which classifiers scored a slide, by its id, unless all did.
    """
    maps, imported, jobs = _plan_maps(run, model, rows, members)
    outputs = run.store.find_all("heatmap", [job.key for job in jobs])
    cached = {job.slide_id: output.uri() for job, output in zip(jobs, outputs, strict=True) if output}
    drawn, problems = _draw_all(run, maps, imported, [job for job in jobs if job.slide_id not in cached])
    warn_of_slides(run, problems, "has no heat map", table=None)
    work = tally(len(drawn), len(cached), failed=len(problems))
    return TaskResult(work=work, results=Heatmaps(heatmaps=dict(sorted((cached | drawn).items()))))


def _has_slides(run: Run) -> bool:
    return bool(features_of(run).slides_table or run.plan.slide_paths)


def _predictions(run: Run) -> list[dict[str, Any]]:
    return tables.read_table(local_path(predict.STAGE.output(run)["predictions"])).to_pylist()


def _plan_maps(
    run: Run, model: str, rows: Sequence[dict[str, Any]], members: Mapping[str, list[bool]]
) -> tuple[Maps, ImportedMaps | None, list[_MapJob]]:
    features = features_of(run)
    maps = Maps(model, features, slide_rows(features))
    if not features.slides_table:
        rows = [row for row in rows if row["slide_id"] in run.plan.slide_paths]
    names = [row["slide_id"] for row in rows]
    imported = None if features.slides_table else ImportedMaps(run, maps, names)
    slides = imported.slides if imported else _slides_to_read(run, maps, names)
    scorer = file_digest(maps.classifier), maps.view
    top_tiles = run.settings.predict.top_tiles
    jobs = []
    for row in sorted(rows, key=lambda row: features.bags[row["slide_id"]].file):
        name = row["slide_id"]
        inputs = digest(features.bags[name].content, scorer, imported and imported.key(name))
        caption = _caption(maps.view, row)
        jobs.append(_MapJob(name, inputs, row["predicted"], caption, top_tiles, slides.get(name), members.get(name)))
    return maps, imported, jobs


def _caption(view: View, row: dict[str, Any]) -> list[str]:
    lines = [f"{view.caption(row)}: {row['slide_id']}"]
    if row.get("flagged"):
        lines += [f"Flagged: {reason}" for reason in row["reason"].split("; ")]
    return lines


def _slides_to_read(run: Run, maps: Maps, names: Sequence[str]) -> dict[str, PlannedSlide]:
    """Returns the slides whose top patches are wanted, and whose files still hold what was embedded."""
    if not run.settings.predict.top_tiles:
        return {}
    if not run.plan.features:
        return {slide.slide_id: slide for slide in run.plan.slides}
    members = {name: features_of(run).members[name] for name in names}
    paths = [run.plan.slide_paths.get(name, row["path"]) for name, row in maps.rows.items() if name in members]
    paths = list(compress(paths, map_concurrently(is_file, paths)))
    files = inventory.find(paths, run.settings.storage, named=paths) if paths else []
    now = {slide.content: slide for slide in inventory.take(files, run, remember=True)}
    if gone := [name for name, member in members.items() if member.slide not in now]:
        run.warn(f"These slides have moved or changed since they were embedded, so have no top tiles: {examples(gone)}")
    return {name: now[member.slide] for name, member in members.items() if member.slide in now}


def _draw_all(
    run: Run, maps: Maps, imported: ImportedMaps | None, jobs: Sequence[_MapJob]
) -> tuple[dict[str, str], dict[str, str]]:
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
                if imported:
                    view = imported.view(job.slide_id, job.predicted, job.top_tiles, cache, workers, job.chosen)
                else:
                    job, view = _view_of_own_features(run, maps, cache, workers, job)
                folders[job.slide_id] = _store(run, job, view)
            except (Corrupt, Unwritable):  # These are not this slide's fault.
                raise
            except Refusal as refusal:
                problems[job.slide_id] = str(refusal)

        for done, _ in enumerate(map_ahead(pool, draw, jobs, 2 * cores), 1):
            run.progress("heatmap", done, len(jobs))
    return folders, problems


def _view_of_own_features(
    run: Run, maps: Maps, cache: SlideCache, workers: Workers, job: _MapJob
) -> tuple[_MapJob, SlideView]:
    """Reads the slide, or else its stored preview. In that case, the job that is returned has no slide."""
    import simplejpeg

    from cdnet.report.heatmap import without_grid

    patches = maps.patch_map(job.slide_id, job.predicted, job.chosen)
    if job.slide:
        try:
            apply_icc = (features_of(run).tiling or run.settings.tiling).apply_icc
            with SlideCopy(job.slide, cache) as copy:
                reader = run.settings.reading.reader
                return job, SlideView.read(copy, patches, job.top_tiles, workers, reader, apply_icc)
        except TaskFailed as failure:
            run.warn(f"{job.slide_id} has no top tiles: {failure}")
    preview = maps.preview(job.slide_id)
    if not preview:
        raise Refusal("neither the slide nor its stored preview and scanned area can be read.")
    jpeg, bounds = preview
    return replace(job, slide=None), SlideView(patches, bounds, without_grid(simplejpeg.decode_jpeg(jpeg)), {})


def _store(run: Run, job: _MapJob, view: SlideView) -> str:
    def write(folder: Path) -> None:
        from cdnet.report.qupath import write_geojson
        from cdnet.report.slide_sheet import pictures

        for name, picture in pictures(view.patches, view.overview, view.bounds, view.top, [*job.caption, *view.doubts]):
            (folder / name).write_bytes(picture)
        write_geojson(view.patches, view.bounds, folder / GEOJSON)
        pq.write_table(_table(job.slide_id, view.patches), folder / TABLE)

    return run.store.ensure("heatmap", job.key, write)[0].uri()


def _table(slide_id: str, patches: PatchMap) -> pa.Table:
    n_rows = len(patches.xy)
    values = patches.columns()
    columns = [pa.repeat(slide_id, n_rows), *patches.xy.T, np.full(n_rows, patches.size), *values.values()]
    return pa.table(columns, schema=tables.tile_scores([*values]))
