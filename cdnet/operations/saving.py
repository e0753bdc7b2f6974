"""Gathers a run's results under readable names, for `--out`."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

from cdnet.artifacts.assessment import Assessment, members_of_fold
from cdnet.artifacts.feature_set import Features, open_features
from cdnet.artifacts.maps import preview_uri, slide_rows
from cdnet.artifacts.model import ModelCard
from cdnet.artifacts.prediction_tables import FILES
from cdnet.artifacts.run_features import features_of
from cdnet.errors import Corrupt, ReadOnly, Refusal
from cdnet.events import Listener
from cdnet.graph import history
from cdnet.graph.children import evaluation_runs, target_runs
from cdnet.graph.run import Run
from cdnet.parallel import map_concurrently
from cdnet.report.file_names import file_names
from cdnet.report.gallery import gallery_pages
from cdnet.report.html import render_template
from cdnet.report.sheets import as_csv
from cdnet.stages import compare, deliver, heatmap, report
from cdnet.statistics.estimate import TITLES, Estimate
from cdnet.store import tables
from cdnet.store.keys import digest
from cdnet.store.out_folder import Files, OutFolder, files_under, within
from cdnet.store.uris import is_file, local_path
from cdnet.tasks import TASKS

_MAPS_AT_EACH_END = 6
"""Heat maps are drawn for this many of the worst test predictions, and as many of the best."""

Results = Mapping[str, Any]


def save_results(run: Run, folder: OutFolder) -> dict[str, Any]:
    """Writes the folder, and returns the keys that join the command's result."""
    results = _relocated(run, run.result())
    if run.plan.goal == "predict":
        files = deliver.prediction_files(run, results)
    else:
        files = _slide_files(run, results)
        if run.plan.goal == "tile":
            files[report.FILE] = _contents_page("Tissue", results)
        elif run.plan.study:
            files |= _study_files(run, results)
        elif run.plan.targets:
            files |= _target_files(run, results)
        else:
            files |= _test_files(run, results) | _model_files(run, results)
    return dict(deliver.write_out(folder, run.plan.goal, files))


def save_past_run(run: Run, out: str, listener: Listener) -> dict[str, Any]:
    """Writes the same folder for a run that has finished, here or on a cluster."""
    run.listener = listener
    if history.status(run).state != "finished" and not (run.plan.parent and run.recorded("report")):
        raise Refusal(f"Run {run.plan.run_id} has not finished, so it has no results to export.")
    folder = deliver.open_out(out, run.plan.goal, run.plan.store)
    result = run.result()
    if uri := run.plan.features or result.get("feature_set"):
        run.features = _features_if_left(run, uri)
    return {"run": run.plan.run_id} | save_results(run, folder)


def _features_if_left(run: Run, uri: str) -> Features:
    """A past run's features may have been freed or moved since. Its scores are then still worth having."""
    try:
        return open_features(run.relocate(uri), run.store.storage)
    except Refusal as refusal:
        run.warn(f"Heat maps and pre-training figures are left out, since the features cannot be read. {refusal}")
        return Features({})


def _relocated(run: Run, value: Any) -> Any:
    """Returns results whose URIs hold even if the store has been moved since the run."""
    if isinstance(value, Mapping):
        return {key: _relocated(run, inner) for key, inner in value.items()}
    return run.relocate(value) if isinstance(value, str) else value


def _slide_files(run: Run, results: Results) -> Files:
    """Returns the table of slides and the gallery of masks. Imported features have neither."""
    table = results.get("slides") or features_of(run).slides_table
    if not (table and is_file(table)):
        return {}
    slides = Features({}, slides_table=table)
    rows = slide_rows(slides)
    previews = {slide_id: uri for slide_id, row in rows.items() if (uri := preview_uri(slides, row))}
    if run.first_store:  # Since a past run, `cdnet gc` may have freed some.
        previews = dict(compress(previews.items(), map_concurrently(is_file, previews.values())))
    pictures = {slide_id: f"{name}.jpg" for slide_id, name in file_names(previews).items()}
    masks: Files = {pictures[slide_id]: uri for slide_id, uri in previews.items()}
    masks.update(gallery_pages(list(rows.values()), pictures))
    return within("masks", masks) | deliver.not_slides("masks") | {"slides.csv": _csv(table, "preview", "bounds")}


def _test_files(run: Run, results: Results) -> Files:
    """Returns one model's report, figures, metrics and predictions."""
    sheets = {FILES[f"{key}_csv"]: _csv(results[key]) for key in ("predictions", "patient_predictions")}
    return deliver.score_files(run, results) | sheets


def _model_files(run: Run, results: Results) -> Files:
    """Returns the model, and its heat maps."""
    run.require_file(f"{results['model']}/model.json")
    return files_under(results["model"], "model") | deliver.heat_map_files(_draw_maps(run, results))


def _draw_maps(run: Run, results: Results) -> dict[str, str]:
    """Draws each map with the classifiers that scored the slide, since those of other folds learnt from it."""
    features = features_of(run)
    drawable = features.members if features.slides_table else features.bags.keys() & run.plan.slide_paths
    rows = tables.read_table(local_path(results["predictions"])).to_pylist()
    tested = [row for row in rows if row["split"] == "test" and row["slide_id"] in drawable]
    if not (tested and run.settings.predict.heatmaps):
        return {}
    shown = ModelCard.at(results["model"]).task.worst_first(tested)
    del shown[_MAPS_AT_EACH_END:-_MAPS_AT_EACH_END]
    folds = Assessment.at(results["assessment"]).member_folds
    members = {row["slide_id"]: members_of_fold(folds, row["fold"]).tolist() for row in shown}
    try:
        return heatmap.draw_maps(run, results["model"], shown, members).results["heatmaps"]
    except (Corrupt, ReadOnly) as refusal:
        run.warn(f"The heat maps are left out. {refusal}")
        return {}


def _target_files(run: Run, results: Results) -> Files:
    children = {str(child.plan.target): child for child in target_runs(run)}
    files = _part_files(run, "targets", children, with_model=list(children))
    return files | _overview_files(run, results, "targets", children, ", ".join(children))


def _study_files(run: Run, results: Results) -> Files:
    """Only the chosen row gets its model, since each holds a copy of its encoder."""
    children = {row["name"]: child for row, child in zip(results["rows"], evaluation_runs(run), strict=True)}
    files = _part_files(run, "rows", children, with_model=[results.get("chosen")])
    files |= {compare.TEXT: results["table"], compare.SHEET: results["table_csv"]}
    return files | _overview_files(run, results, "rows", children, f"{run.settings.cohort.target}: study")


def _part_files(parent: Run, folder: str, children: Mapping[str, Run], with_model: Sequence[str | None]) -> Files:
    """Returns a folder for each child run: each target, or each row of a study."""
    files: Files = {}
    for name, own_folder in file_names(children).items():
        child = children[name]
        child.features = child.features or _features_if_left(parent, str(child.plan.features))
        results = _relocated(parent, child.result())
        own = _test_files(child, results) | (_model_files(child, results) if name in with_model else {})
        files |= within(f"{folder}/{own_folder}", own)
    return files


def _overview_files(run: Run, results: Results, folder: str, children: Mapping[str, Run], title: str) -> Files:
    """Returns the metrics, the figure and the page that set child runs side by side."""
    task = TASKS[run.settings.task.kind]
    main = task.HEADLINE[0]
    folders = file_names(children)
    parts = []
    assessments = []
    for name, child in children.items():
        own = child.output("evaluate")
        parts.append(
            {
                "name": name,
                "folder": f"{folder}/{folders[name]}",
                "is_chosen": name == results.get("chosen"),
                "validation": own.get("validation_metrics", {}).get(main),
                "test": own["metrics"][main],
                "warnings": [] if run.plan.study else child.output("report").get("warnings", []),
            }
        )
        columns = {"row": name} if run.plan.study else {}
        assessments.append((columns | {"target": child.plan.target}, run.relocate(own["assessment"])))
    scores = {part["name"]: Estimate(**part["test"]) for part in parts}

    def draw() -> dict[str, bytes]:
        from cdnet.report.figures import as_files, forest_plot

        return as_files({"comparison": forest_plot("Test scores", scores, main, task.CHANCE)})

    figures = report.stored_files(run, digest(report.VERSION, "comparison", list(scores.items()), main), draw)
    svg = figures["comparison.svg"]
    chart = local_path(svg).read_bytes() if isinstance(svg, str) else svg
    page = _contents_page(title, results, parts=parts, chart=chart, metric=TITLES[main])
    return within("figures", figures) | {deliver.METRICS: deliver.metrics_csv(assessments), report.FILE: page}


def _contents_page(title: str, results: Results, **sections: Any) -> bytes:
    values = {"parts": None, "chart": None} | {key: results.get(key) for key in ("notes", "slide_counts")} | sections
    return render_template("contents.html", page_title=title, **values).encode()


def _csv(uri: str, *left_out: str) -> bytes:
    table = tables.read_table(local_path(uri))
    return as_csv(table.select([name for name in table.column_names if name not in left_out]))
