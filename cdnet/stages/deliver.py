"""Copies a prediction's files out of the store, into one folder with plain names."""

import shutil
from pathlib import Path

from cdnet.artifacts.prediction_tables import FILES
from cdnet.errors import Refusal
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.store.scratch import draft_folder
from cdnet.store.uris import is_bucket, local_path, local_paths

HEATMAPS = "heatmaps"


def check_destination(run: Run) -> Path | None:
    """Nothing of the user's is overwritten, and no earlier prediction's files are mixed with these."""
    if not (out := run.settings.predict.out):
        return None
    if is_bucket(out):
        raise Refusal(f"--out must be a local folder, not {out}. For results in a bucket, put the store there.")
    folder = local_path(out)
    if taken := [name for name in (*FILES.values(), HEATMAPS) if (folder / name).exists()]:
        raise Refusal(f"{folder} already holds {taken[0]}. Remove the earlier results, or give another --out.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def deliver(run: Run) -> None:
    if not (folder := check_destination(run)):
        return
    result = run.result()
    maps = result.get("heatmaps", {})
    with draft_folder(folder) as draft:  # so that neither a kill nor a full disk leaves half a table
        for slide_id, source in zip(maps, local_paths([*maps.values()]), strict=True):
            shutil.copytree(source, draft / HEATMAPS / Path(slide_id).name, ignore=shutil.ignore_patterns(".*"))
        for key, name in FILES.items():
            shutil.copyfile(local_path(result[key]), draft / name)
        for path in sorted(draft.iterdir()):
            path.rename(folder / path.name)
    run.record("deliver", TaskResult(results={"out": str(folder)}))
