"""Carries out one request and prints its outcome."""

import json
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from cdnet.cli.predict import verdicts
from cdnet.cli.terminal import Terminal, printable
from cdnet.errors import TooManyFailures
from cdnet.executors import local
from cdnet.graph.run import Run
from cdnet.mil.statistics import Estimate
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from cdnet.stages.survey import dry_run
from cdnet.wording import count

_FIGURES = (
    ("metrics", "auc", "AUC", ""),
    ("site_held_out", "auc", "", " with the test slides' sites held out"),
    ("floor", "auc", "", " by mean pooling"),
    ("site_alone", "auc", "", " by site alone"),
    ("metrics", "accuracy", "Accuracy", ""),
)
_COMPUTE = {"devices": "on", "precisions": "in", "decoders": "decoded by"}
_PLACES = {
    "slides": "Slides",
    "encoder": "Encoder",
    "feature_sets": "Feature set",
    "predictions": "Predictions",
    "model": "Model",
    "report": "Report",
}


def carry_out(request: Request, as_json: bool, dry: bool = False) -> dict[str, Any]:
    failure = None
    with talking() as terminal:
        run = prepare(request, terminal, dry)
        if dry:
            result = dry_run(run)
        else:
            try:
                execute(run)
            except TooManyFailures as error:
                failure = error
            result = run.result()
    show(result, as_json, summary(result))
    if as_json and "report" in result:
        terminal.say(f"Report: {result['report']}")
    if failure:
        raise failure
    return result


def execute(run: Run) -> None:
    if run.plan.goal == "run":
        from cdnet.pipelines.local import run_locally

        run_locally(run)
    else:
        local.execute(run)


@contextmanager
def talking() -> Iterator[Terminal]:
    # Whatever libraries print is not our result.
    with Terminal() as terminal, redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: terminal.say(str(message), "yellow")
        try:
            yield terminal
        except KeyboardInterrupt:
            terminal.say("Interrupted. Run the same command again to resume.", "yellow")
            raise


def show(result: dict[str, Any], as_json: bool, lines: Iterable[str]) -> None:
    text = json.dumps(result) if as_json else printable("\n".join(lines))
    sys.stdout.buffer.write(f"{text}\n".encode(sys.stdout.encoding, "backslashreplace"))
    sys.stdout.flush()


def summary(result: dict[str, Any]) -> Iterator[str]:
    if outlook := result.get("dry_run"):
        tiles = count(outlook["n_tiles"], "tile")
        yield f"Dry run: {tiles}, about {outlook['hours']:.2f} hours and {outlook['disk_gb']:.2f} GB of disk."
        for stage, work in outlook["work"].items():
            yield f"{stage:<12} {work['computed']:,} to compute, {work['cached']:,} cached"
    yield from _what_did_the_work(result.get("compute", {}))
    if result.get("target"):
        yield f"{'Target':<12} {result['target']}"
    for key, name, title, remark in _FIGURES:
        if result.get(key):
            estimate = Estimate(**result[key][name])
            why = ": a class has no test slide" if title == "AUC" and estimate.value is None else ""
            yield f"{title:<12} {estimate}{remark}{why}"
    yield from _by_class(result)
    if "predictions_csv" in result:
        yield from verdicts(result)
        return
    for place, title in _PLACES.items():
        uris = result.get(place, [])
        yield from (f"{title:<12} {uri}" for uri in ([uris] if isinstance(uris, str) else uris))
    if in_use := result.get("promotion", {}).get("in_use"):
        yield f"{'In use':<12} {in_use}"


def _by_class(result: dict[str, Any]) -> Iterator[str]:
    positive = result.get("positive_class")
    if positive:
        yield f"{'Positive':<12} {positive}"
    if positive and "metrics" in result:
        for name in ("sensitivity", "specificity"):
            yield f"{name.capitalize():<12} {Estimate(**result['metrics'][name])}"
    else:
        for name, figure in result.get("recall", {}).items():
            yield f"{'Recall':<12} {Estimate(**figure)} of {name}"


def _what_did_the_work(compute: dict[str, dict[str, list[str]]]) -> Iterator[str]:
    for stage, used in compute.items():
        phrases = [f"{words} {' and '.join(used[kind])}" for kind, words in _COMPUTE.items() if used[kind]]
        yield f"{stage.capitalize():<12} {', '.join(phrases)}"
        yield from (f"{'  Warning':<12} {fallback}" for fallback in used["fallbacks"])
