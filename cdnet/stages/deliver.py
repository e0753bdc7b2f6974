"""Hands over a prediction: it writes the report if there are labels, and copies the files out of the store.

The other commands that take `--out` use the same functions, from `operations.saving`.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import pyarrow as pa

from cdnet.artifacts.assessment import Assessment
from cdnet.artifacts.metrics_table import metric_rows
from cdnet.artifacts.prediction_tables import FILES
from cdnet.errors import Refusal
from cdnet.graph.order import Command
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.graph.stage import Stage
from cdnet.parallel import map_concurrently
from cdnet.report.file_names import file_names
from cdnet.report.sheets import as_csv
from cdnet.slides.discover import STORE_MARKER
from cdnet.stages import heatmap, report
from cdnet.store.out_folder import Files, OutFolder, files_under, within
from cdnet.store.uris import is_under, join

METRICS, PREDICTIONS = "metrics.csv", FILES["predictions_csv"]
_SLIDES = (report.FILE, "slides.csv", "masks")
_SCORES = (report.FILE, METRICS, "figures")
_MODEL = (*_SCORES, PREDICTIONS, FILES["patient_predictions_csv"], "model", "heatmaps", "targets")
_NAMES: dict[Command, tuple[str, ...]] = {
    "tile": _SLIDES,
    "run": (*_MODEL, *_SLIDES),
    "evaluate": (*_MODEL, *_SLIDES),
    "study": (*_SCORES, *_SLIDES, "study.md", "study.csv", "rows"),
    "predict": (*_SCORES, *FILES.values(), "heatmaps"),
}
"""What each command may write at the top of the folder."""


class Delivered(TypedDict, total=False):
    report: str
    out: str
    out_files: dict[str, str]
    """The URI of each file and folder at the top of `out`, by its name."""


class DeliverStage(Stage[Delivered]):
    def run(self, run: Run) -> TaskResult:
        predicted = run.output("predict")
        result = TaskResult()
        if "assessment" in predicted and run.settings.predict.report:
            result = report.write_report(run, predicted)
        if not (out := run.settings.predict.out):
            return result
        files = prediction_files(run, {**predicted, **heatmap.STAGE.output(run), **result.results})
        delivered = write_out(open_out(out, "predict", run.plan.store), "predict", files)
        return TaskResult(work=result.work, results={**result.results, **delivered})

    def prepare(self, run: Run) -> None:
        if out := run.settings.predict.out:
            open_out(out, "predict", run.plan.store)


STAGE = DeliverStage()


def open_out(out: str, command: Command, store: str, dry: bool = False) -> OutFolder:
    """Refuses a folder that cannot take this command's results, or that would lose something to them."""
    if command not in _NAMES:
        raise Refusal(f"`cdnet {command}` has no results for --out. They are those of: {', '.join(_NAMES)}.")
    folder = OutFolder(out)
    if is_under(folder.uri, store) or any(is_under(store, join(folder.uri, name)) for name in _NAMES[command]):
        raise Refusal(f"--out {folder.uri} would mix the results with the store {store}. Give a folder outside it.")
    folder.check(_NAMES[command])
    if command == "predict" and folder.holds(PREDICTIONS):  # Those may be of other slides.
        raise Refusal(f"{folder.uri} already holds {PREDICTIONS}. Remove the earlier results, or give another --out.")
    replaceable = {"tile", command, *(("run", "evaluate") if command in ("run", "evaluate") else ())}
    if others := folder.commands() - replaceable:
        raise Refusal(
            f"{folder.uri} holds the results of `cdnet {min(others)}`, which those of `cdnet {command}` would replace. "
            "Remove them, or give another --out."
        )
    if not dry:
        folder.require_writable()
    return folder


def write_out(folder: OutFolder, command: Command, files: Files) -> Delivered:
    folder.write(command, files)
    tops = sorted({name.partition("/")[0] for name in files})
    return Delivered(out=folder.uri, out_files={name: join(folder.uri, name) for name in tops})


def prediction_files(run: Run, results: Mapping[str, Any]) -> Files:
    files = heat_map_files(results.get("heatmaps", {})) | score_files(run, results)
    tables = {name: results[key] for key, name in FILES.items()}
    # This table comes last, since a folder that has it counts as finished.
    return files | {name: tables[name] for name in sorted(tables, key=lambda name: name == PREDICTIONS)}


def score_files(run: Run, results: Mapping[str, Any]) -> Files:
    """Returns the metrics, the report and its figures, as far as the results have them."""
    files: Files = {}
    if "assessment" in results:
        files[METRICS] = metrics_csv([({"target": run.plan.target}, results["assessment"])])
    if "report" in results:
        files[report.FILE] = results["report"]
        files |= within("figures", report.figure_files(run, results))
    return files


def metrics_csv(assessments: Sequence[tuple[Mapping[str, str | None], str]]) -> bytes:
    """Takes the URI of each assessment, after the columns that name it."""
    rows = [row for columns, uri in assessments for row in metric_rows(Assessment.at(uri), columns)]
    return as_csv(pa.Table.from_pylist(rows))


def heat_map_files(stored: Mapping[str, str]) -> Files:
    """Takes each slide's folder in the store, by its id."""
    names = file_names(stored)

    def files_of(slide_id: str) -> Files:
        folder = f"heatmaps/{names[slide_id]}"
        return files_under(stored[slide_id], folder) | not_slides(folder)

    return {name: source for files in map_concurrently(files_of, stored) for name, source in files.items()}


def not_slides(folder: str) -> Files:
    """Returns the marker that keeps a search for slides from taking this folder's pictures for some."""
    return {f"{folder}/{STORE_MARKER}": b""}
