"""Hands over a prediction: it writes the report if there are labels, and copies the files out of the store."""

import shutil
from pathlib import Path
from typing import TypedDict

from cdnet.artifacts.prediction_tables import FILES
from cdnet.errors import Refusal
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.graph.stage import Stage
from cdnet.stages import heatmap, report
from cdnet.store.scratch import draft_folder
from cdnet.store.uris import is_bucket, local_path, local_paths

HEATMAPS = "heatmaps"


class Delivered(TypedDict, total=False):
    report: str
    out: str


class DeliverStage(Stage[Delivered]):
    def run(self, run: Run) -> TaskResult:
        predicted = run.output("predict")
        result = TaskResult()
        if "assessment" in predicted and run.settings.predict.report:
            result = report.write_report(run, predicted)
        folder = _destination(run)
        if not folder:
            return result
        files = {name: predicted[key] for key, name in FILES.items()}
        if "report" in result.results:
            files[report.FILE] = result.results["report"]
        maps = heatmap.STAGE.output(run).get("heatmaps", {})
        with draft_folder(folder) as draft:  # Neither a kill nor a full disk then leaves half a table.
            for slide_id, source in zip(maps, local_paths([*maps.values()]), strict=True):
                shutil.copytree(source, draft / HEATMAPS / Path(slide_id).name, ignore=shutil.ignore_patterns(".*"))
            for name, uri in files.items():
                shutil.copyfile(local_path(uri), draft / name)
            for path in sorted(draft.iterdir()):
                path.rename(folder / path.name)
        return TaskResult(work=result.work, results={**result.results, "out": str(folder)})

    def prepare(self, run: Run) -> None:
        _destination(run)


STAGE = DeliverStage()


def _destination(run: Run) -> Path | None:
    """Makes the folder of `--out`. It refuses one that holds an earlier prediction, so that nothing is overwritten."""
    out = run.settings.predict.out
    if not out:
        return None
    if is_bucket(out):
        raise Refusal(f"--out must be a local folder, not {out}. For results in a bucket, put the store there.")
    folder = local_path(out)
    for name in (*FILES.values(), HEATMAPS, report.FILE):
        if (folder / name).exists():
            raise Refusal(f"{folder} already holds {name}. Remove the earlier results, or give another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
