"""Gathers the embedded slides into a feature set for each encoder."""

from collections.abc import Sequence
from pathlib import Path

import pyarrow.parquet as pq

from cdnet.artifacts import tile_index
from cdnet.artifacts.dependence import measure_dependence
from cdnet.artifacts.encoders import StoredEncoder
from cdnet.artifacts.feature_set import FILE, FeatureSet, SlideEntry
from cdnet.artifacts.slide_table import SlideTable, write_slide_table
from cdnet.errors import Refusal
from cdnet.graph.failures import stop_before_training, warn_of_slides
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.graph.stage import Folder, Stage
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.parallel import map_concurrently
from cdnet.stages import embed
from cdnet.store.keys import digest
from cdnet.store.outputs import Output
from cdnet.store.uris import is_under, relative


class Collected(SlideTable):
    features: list[str]
    """The first encoder's file for each slide."""
    feature_set: str
    feature_sets: list[str]
    """One for each encoder."""


class CollectStage(Stage[Collected]):
    folders = {"feature_set": Folder("feature sets")}

    def run(self, run: Run) -> TaskResult:
        for result in run.task_results()["embed"]:
            warn_of_slides(run, result.failures, "failed")
        slides = tile_index.usable(run, run.plan.slides)
        encoders = embed.encoders_of(run)
        by_encoder = [_feature_files(run, slides, encoder) for encoder in encoders]
        damaged = {}
        for tiled, *files in zip(slides, *by_encoder, strict=True):
            # Encoders that read different levels may lose different tiles.
            damaged[tiled.slide_id] = max(file.facts["n_damaged"] for file in files)
        warn_of_slides(run, {name: f"{n:,} of its tiles" for name, n in damaged.items() if n}, "lost to damage")

        table = write_slide_table(run, damaged)
        feature_sets = [
            _write_feature_set(run, encoder, slides, files, table["slides"])
            for encoder, files in zip(encoders, by_encoder, strict=True)
        ]
        features = [file.uri(embed.FILE) for file in by_encoder[0]]
        output = Collected(**table, features=features, feature_set=feature_sets[0], feature_sets=feature_sets)
        stop_before_training(run, output)
        if not run.plan.model:  # A report on these features shows it, and may be made without the slides.
            for encoder in encoders:
                measure_dependence(run, encoder)
        return TaskResult(results=output)


STAGE = CollectStage()


def _feature_files(run: Run, slides: Sequence[TiledSlide], encoder: StoredEncoder) -> list[Output]:
    files = []
    for tiled, output in zip(slides, embed.find_all(run, slides, encoder), strict=True):
        if not output:
            raise Refusal(f"The features of slide {tiled.slide_id} were removed from the store during the run.")
        files.append(output)
    return files


def _count_rows(file: Output) -> int:
    """An early manifest does not record them."""
    return file.facts.get("rows") or pq.read_metadata(file.path(embed.FILE)).num_rows


def _write_feature_set(
    run: Run, encoder: StoredEncoder, slides: Sequence[TiledSlide], files: Sequence[Output], slide_table: str
) -> str:
    def movable(uri: str) -> str:
        """Returns a place in the store relative to the feature set, so that the store can be moved."""
        return f"../../../{relative(uri, run.plan.store)}" if is_under(uri, run.plan.store) else uri

    def write(folder: Path) -> None:
        members = [
            SlideEntry(
                slide_id=tiled.slide_id,
                slide=tiled.slide.content,
                mpp=tiled.facts["mpp"],
                file=movable(file.uri(embed.FILE)),
                rows=rows,
                content=file.manifest.digests[embed.FILE],
                in_regions=bool(tiled.slide.regions),
                mask_is_edited=tiled.slide.mask_is_edited,
            )
            for tiled, file, rows in zip(slides, files, map_concurrently(_count_rows, files), strict=True)
        ]
        feature_set = FeatureSet(
            encoder=StoredEncoder(movable(encoder.uri), encoder.content),
            tiling=run.settings.tiling,
            slides=movable(slide_table),
            members=members,
        )
        (folder / FILE).write_bytes(feature_set.dump())

    inputs = [(file.uri(), bool(tiled.slide.regions)) for tiled, file in zip(slides, files, strict=True)]
    edited = [tiled.slide_id for tiled in slides if tiled.slide.mask_is_edited]
    key = digest(FeatureSet.VERSION, encoder, run.settings.tiling, slide_table, inputs, *edited)
    output, _ = run.store.ensure("feature_set", key, write)
    return output.uri(FILE)
