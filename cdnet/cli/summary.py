"""The lines that a command prints for its result."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from cdnet.report.gallery import FIRST_PAGE
from cdnet.report.study import as_text
from cdnet.report.tile_map import SUMMARY
from cdnet.statistics.estimate import TITLES, Estimate
from cdnet.store import tables
from cdnet.store.uris import join, local_path
from cdnet.tasks import TASKS
from cdnet.tasks.base import Row, Task
from cdnet.wording import count

_OTHER_SCORES = {
    "validation_metrics": "on the validation slides",
    "site_held_out": "with the test slides' sites held out",
    "clinical_alone": "from the covariates alone",
    "features_alone": "from the features alone",
    "gain_over_clinical": "is what the features add to the covariates",
    "floor": "by mean pooling",
    "colour_alone": "from colour alone",
    "gain_over_colour": "is the model minus colour alone",
    "site_alone": "when predicting from the site alone",
}
"""The result's keys that also hold the main metric, each with the words after its figure."""
_SHORT_TITLES = TITLES | {"kappa": "Kappa"}
_WHY_UNDEFINED = {
    "auc": "a class has no test slide",
    "kappa": "the test slides all have one grade",
    "pearson_r": "the test slides are too few or too alike",
    "c_index": "no test slide has an event while another is still followed",
}
_COMPUTE = {"devices": "on", "precisions": "in", "decoders": "decoded by"}
_OUTPUTS = {
    "slides": "Slides",
    "encoder": "Encoder",
    "feature_sets": "Feature set",
    "predictions": "Predictions",
    "model": "Model",
    "report": "Report",
}
_SAVED = {
    "model": "Model",
    "predictions.csv": "Predictions",
    "metrics.csv": "Metrics",
    "study.md": "Table",
    "rows": "Rows",
    "targets": "Targets",
    "figures": "Figures",
    "heatmaps": "Heat maps",
    "slides.csv": "Slides",
    "masks": "Masks",
    "report.html": "Report",
}
"""What `--out` may hold."""
_ONLY_IN_THE_STORE = ("encoder", "feature_sets")
_MOST_SLIDES_LISTED = 20
_MOST_WARNINGS = 3


def summary(result: dict[str, Any]) -> Iterator[str]:
    if "dry_run" in result:
        yield from _dry_run(result["dry_run"])
    elif "rows" in result:
        yield from _study(result)
    elif result.get("targets"):
        yield from _targets(result)
    else:
        yield from _compute(result["compute"])
        yield from _scores(result)
        yield from _warnings(result)
        yield from _predictions(result) if "predictions_csv" in result else _outputs(result)
    yield from saved_lines(result)


def saved_lines(result: dict[str, Any]) -> Iterator[str]:
    """Yields the readable names in the folder of `--out`, if the result has one."""
    if "out_files" not in result:
        return
    yield ""
    yield _line("Results", result["out"])
    for name, title in _SAVED.items():
        if uri := result["out_files"].get(name):
            yield _line(title, join(uri, FIRST_PAGE) if name == "masks" else uri)


def _line(title: str, text: object) -> str:
    return f"{title:<12} {text}"


def _dry_run(estimate: dict[str, Any]) -> Iterator[str]:
    tiles = f"{count(estimate['n_tiles'], 'tile')}, " if estimate["n_tiles"] else ""  # Given features need none.
    yield f"Dry run: {tiles}about {estimate['hours']:.2f} hours and {estimate['disk_gb']:.2f} GB of disk."
    for stage, work in estimate["work"].items():
        yield _line(stage, f"{work['computed']:,} to compute, {work['cached']:,} cached")


def _targets(result: dict[str, Any]) -> Iterator[str]:
    """Yields what the targets share, and then the lines of each."""
    yield from _compute(result["compute"])
    yield from _outputs(result)
    for own in result["targets"].values():
        yield ""
        yield from _scores(own)
        yield from _warnings(own)
        if "out" not in result:
            yield from _outputs({key: value for key, value in own.items() if key not in result})


def _study(result: dict[str, Any]) -> Iterator[str]:
    yield as_text(result["rows"], result["notes"])
    if "out" in result:
        return
    yield ""
    uris = {"Table": result["table"]} | {row["name"]: row["report"] for row in result["rows"]}
    width = max(map(len, uris))
    for title, uri in uris.items():
        yield f"{title:<{width}}  {uri}"


def _compute(by_stage: dict[str, dict[str, list[str]]]) -> Iterator[str]:
    for stage, used in by_stage.items():
        phrases = [f"{words} {' and '.join(used[kind])}" for kind, words in _COMPUTE.items() if used[kind]]
        yield _line(stage.capitalize(), ", ".join(phrases))
        for fallback in used["fallbacks"]:
            yield _line("  Warning", fallback)


def _scores(result: dict[str, Any]) -> Iterator[str]:
    if result.get("target"):
        yield _line("Target", result["target"])
    if "metrics" in result:
        yield from _headline(result)
    positive = result.get("positive_class")
    if positive:
        yield _line("Positive", positive)
    if positive and "metrics" in result:
        yield _line("Threshold", f"{result['threshold']:.3g}")
        for metric in ("sensitivity", "specificity", "ppv", "npv"):
            yield _line(TITLES[metric], Estimate(**result["metrics"][metric]))
    else:
        for name, recall in result.get("recall", {}).items():
            yield _line("Recall", f"{Estimate(**recall)} of {name}")


def _warnings(result: dict[str, Any]) -> Iterator[str]:
    """Yields the first few warnings, and counts the others that the report has."""
    warnings = result.get("warnings", [])
    for text in warnings[:_MOST_WARNINGS]:
        yield _line("Warning", text)
    if "report" in result and (others := warnings[_MOST_WARNINGS:]):
        yield _line("", f"The report has {count(len(others), 'more warning')}.")


def _headline(result: dict[str, Any]) -> Iterator[str]:
    main, *others = TASKS[result["task"]].HEADLINE
    metrics = {name: Estimate(**estimate) for name, estimate in result["metrics"].items()}
    why = f": {_WHY_UNDEFINED[main]}" if metrics[main].value is None else ""
    yield _line(_SHORT_TITLES[main], f"{metrics[main]}{why}")
    for key, remark in _OTHER_SCORES.items():
        if key in result and result[key][main]["value"] is not None:
            yield _line("", f"{Estimate(**result[key][main])} {remark}")
    for name in others:
        yield _line(_SHORT_TITLES[name], metrics[name])
    if "mae_of_median" in metrics:
        yield _line("", f"{metrics['mae_of_median']} when always predicting the median")


def _outputs(result: dict[str, Any]) -> Iterator[str]:
    for key, title in _OUTPUTS.items():
        if "out" in result and key not in _ONLY_IN_THE_STORE:
            continue
        uris = result.get(key, [])
        for uri in [uris] if isinstance(uris, str) else uris:
            yield _line(title, uri)
    if "promotion" in result and "out" not in result:
        yield _line("In use", result["promotion"]["in_use"])


def _predictions(result: dict[str, Any]) -> Iterator[str]:
    rows = tables.read_table(local_path(result["predictions"])).to_pylist()
    task = TASKS[result["task"]]()
    if len(rows) > _MOST_SLIDES_LISTED:
        yield f"{count(len(rows), 'slide')}: {_overview(task, rows)}; {sum(row['flagged'] for row in rows):,} flagged."
    else:
        width = max((len(row["slide_id"]) for row in rows), default=0)
        for row in rows:
            flag = f"  FLAGGED, {row['reason']}" if row["flagged"] else ""
            yield f"{row['slide_id']:<{width}}  {task.describe(row)}{flag}"
    if unscored := result["flagged"].keys() - {row["slide_id"] for row in rows}:
        yield f"{count(len(unscored), 'slide')} could not be scored."
    yield _line("Model", result["model"])
    if "out" in result:
        return
    if "report" in result:
        yield _line("Report", result["report"])
    yield _line("By slide", result["predictions_csv"])
    yield _line("By patient", result["patient_predictions_csv"])
    folders = list(result.get("heatmaps", {}).values())
    if len(folders) == 1:
        yield _line("Heat maps", join(folders[0], SUMMARY))
    elif folders:
        yield _line("Heat maps", "Add --out DIR to gather them from the store.")


def _overview(task: Task, rows: Sequence[Row]) -> str:
    """Returns how many slides have each prediction or, if the predictions are numbers, their range."""
    predicted = [row["predicted"] for row in rows]
    if isinstance(predicted[0], str):
        return ", ".join(f"{number:,} {name}" for name, number in Counter(predicted).most_common())
    lowest, highest = (task.describe({"predicted": end(predicted)}) for end in (min, max))
    return f"from {lowest} to {highest}"
