"""Gathers the embedded slides into a feature set for each encoder."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from cdnet.artifacts import tile_index
from cdnet.artifacts.dependence import measure_dependence
from cdnet.artifacts.encoders import StoredEncoder
from cdnet.artifacts.feature_set import FILE, EditedEntry, FeatureSet, SlideEntry
from cdnet.artifacts.slide_table import Row, SlideTable, describe_blur, focus_columns, write_slide_table
from cdnet.errors import Refusal
from cdnet.graph.failures import stop_before_training, warn_of_slides
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.graph.stage import Folder, Stage
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.graph.unedited import unedited_run
from cdnet.stages import embed
from cdnet.store.keys import digest
from cdnet.store.outputs import Output
from cdnet.store.uris import is_under, relative
from cdnet.wording import count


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
        columns = [{name: _columns(file) for name, file in files.items()} for files in by_encoder]
        _warn_of_quality(run, columns)
        _note_unmeasured_focus(run, by_encoder)
        if run.plan.study:
            _keep_common_slides(columns)

        tables = [write_slide_table(run, rows) for rows in columns]
        kept = [
            {name: file for name, file in files.items() if rows[name]["status"] == "ok"}
            for files, rows in zip(by_encoder, columns, strict=True)
        ]
        feature_sets = [
            _write_feature_set(run, encoder, slides, files, table["slides"])
            for encoder, files, table in zip(encoders, kept, tables, strict=True)
        ]
        features = [file.uri(embed.FILE) for file in kept[0].values()]
        output = Collected(**tables[0], features=features, feature_set=feature_sets[0], feature_sets=feature_sets)
        stop_before_training(run, output)
        if not run.plan.model:  # A report on these features shows it, and may be made without the slides.
            for encoder in encoders:
                measure_dependence(run, encoder)
        return TaskResult(results=output)


STAGE = CollectStage()


def _feature_files(run: Run, slides: Sequence[TiledSlide], encoder: StoredEncoder) -> dict[str, Output]:
    files = {}
    for tiled, output in zip(slides, embed.find_all(run, slides, encoder), strict=True):
        if not output:
            raise Refusal(f"The features of slide {tiled.slide_id} were removed from the store during the run.")
        files[tiled.slide_id] = output
    return files


def _unedited_files(run: Run, encoder: StoredEncoder) -> list[tuple[TiledSlide, Output]]:
    """Returns the edited slides as they were before, with their features. A slide that has none is left out."""
    view = unedited_run(run)
    slides = tile_index.usable(view, view.plan.slides) if view.plan.slides else []
    files = zip(slides, embed.find_all(view, slides, encoder), strict=True)
    return [(tiled, file) for tiled, file in files if file and file.facts["rows"]]


def _columns(file: Output) -> Row:
    """Returns what a slide's features add to its row of the slide table. A slide is empty if they have no rows."""
    facts = file.facts
    row = {"status": "ok", "n_damaged": facts["n_damaged"]}
    row |= focus_columns(facts["n_patches"], facts["n_sharp"], facts["n_blurred"])
    if facts["rows"]:
        return row
    reason = "no patch of the encoder's grid has enough tissue that is free of ink."
    if row["blurred"]:
        reason = f"blurred throughout: {describe_blur(row)}."
    return row | {"status": "empty", "reason": reason}


def _warn_of_quality(run: Run, by_encoder: Sequence[Mapping[str, Row]]) -> None:
    """Names each slide that has a problem with any of the encoders."""
    rows = [(name, row) for columns in by_encoder for name, row in columns.items()]
    damaged = {name: f"{row['n_damaged']:,} of its tiles" for name, row in rows if row["n_damaged"]}
    empty = {name: row["reason"] for name, row in rows if row["status"] == "empty"}
    blurred = {name: describe_blur(row) for name, row in rows if row["blurred"] and name not in empty}
    warn_of_slides(run, damaged, "lost to damage")
    warn_of_slides(run, empty, "is empty")
    if run.plan.model:  # The prediction flags blurred slides itself, and the model has settled the limit.
        return
    warn_of_slides(run, blurred, "is mostly blurred")
    n_blurred = sum(row["n_blurred"] for row in by_encoder[0].values())
    if n_blurred and run.settings.tiling.min_focus:
        n_patches = sum(row["n_patches"] for row in by_encoder[0].values())
        whose = "of the first encoder " if len(by_encoder) > 1 else ""
        run.note(
            f"{n_blurred:,} of {n_patches:,} patches {whose}left out as blurred. To keep them, set tiling.min_focus=0."
        )


def _note_unmeasured_focus(run: Run, by_encoder: Sequence[Mapping[str, Output]]) -> None:
    slides = defaultdict(set)
    for files in by_encoder:
        for name, file in files.items():
            if reason := file.facts["why_unmeasurable"]:
                slides[reason].add(name)
    for reason, names in slides.items():
        run.note(f"Focus is not checked on {count(len(names), 'slide')}, because {reason}.")


def _keep_common_slides(by_encoder: Sequence[Mapping[str, Row]]) -> None:
    """Makes a slide that is empty with one encoder empty with all, so that a study compares them on the same slides."""
    empty = {name: row["reason"] for rows in by_encoder for name, row in rows.items() if row["status"] == "empty"}
    for rows in by_encoder:
        for name, reason in empty.items():
            if rows[name]["status"] == "ok":
                rows[name].update(status="empty", reason=f"with another encoder of the study, {reason}")


def _write_feature_set(
    run: Run, encoder: StoredEncoder, slides: Sequence[TiledSlide], files: Mapping[str, Output], slide_table: str
) -> str:
    """Lists those of the slides that are in `files`."""
    listed = [(tiled, files[tiled.slide_id]) for tiled in slides if tiled.slide_id in files]

    def movable(uri: str) -> str:
        """Returns a place in the store relative to the feature set, so that the store can be moved."""
        return f"../../../{relative(uri, run.plan.store)}" if is_under(uri, run.plan.store) else uri

    def entry(tiled: TiledSlide, file: Output) -> SlideEntry:
        return SlideEntry(
            slide_id=tiled.slide_id,
            slide=tiled.slide.content,
            mpp=tiled.facts["mpp"],
            file=movable(file.uri(embed.FILE)),
            rows=file.facts["rows"],
            content=file.manifest.digests[embed.FILE],
            in_regions=bool(tiled.slide.regions),
            mask_is_edited=tiled.slide.mask_is_edited,
            colour=file.facts["colour"],
        )

    unedited = {tiled.slide_id: entry(tiled, file) for tiled, file in _unedited_files(run, encoder)}
    edits = [
        EditedEntry(
            slide_id=slide.slide_id,
            slide=slide.content,
            strokes=slide.strokes_content,
            excluded=slide.excluded,
            unedited=unedited.get(slide.slide_id),
        )
        for slide in run.plan.slides
        if slide.is_edited
    ]

    def write(folder: Path) -> None:
        feature_set = FeatureSet(
            encoder=StoredEncoder(movable(encoder.uri), encoder.content),
            tiling=run.settings.tiling,
            slides=movable(slide_table),
            members=[entry(tiled, file) for tiled, file in listed],
            edited=edits,
        )
        (folder / FILE).write_bytes(feature_set.dump())

    inputs = [(file.uri(), bool(tiled.slide.regions)) for tiled, file in listed]
    edited = [tiled.slide_id for tiled in slides if tiled.slide.mask_is_edited]
    key = digest(FeatureSet.VERSION, encoder, run.settings.tiling, slide_table, inputs, *edited, *edits)
    output, _ = run.store.ensure("feature_set", key, write)
    return output.uri(FILE)
