"""Telling the user which slides have a problem, and stopping a run in which too many have failed."""

from collections.abc import Mapping, Set
from typing import Any

from cdnet.errors import TooManyFailures
from cdnet.graph.results import TaskResult
from cdnet.graph.run import STOPPED, Run
from cdnet.wording import count

_MOST_LISTED = 10


def warn_of_slides(run: Run, reasons: Mapping[str, str], problem: str, table: str | None = "slides") -> None:
    """Lists the first few slides, each as "ID PROBLEM: REASON". `table` names the table that has the others."""
    for slide_id in sorted(reasons)[:_MOST_LISTED]:
        run.warn(f"{slide_id} {problem}: {reasons[slide_id]}")
    rest = len(reasons) - _MOST_LISTED
    if rest > 0:
        run.warn(f"The {table} table gives the reasons for {rest:,} more." if table else f"There are {rest:,} more.")


def refuse_too_many(run: Run, failures: Mapping[str, str]) -> None:
    """Applies the limit to all the run's slides, and to those of each of its several targets."""
    wanted = {slide.slide_id for slide in run.plan.slides if slide.wanted}
    _refuse_among(run, wanted, failures)
    for target in run.plan.targets:
        _refuse_among(run, target.labels.keys() & wanted, failures, f"{target.name}: ")


def _refuse_among(run: Run, wanted: Set[str], failures: Mapping[str, str], prefix: str = "") -> None:
    failed = len(wanted & failures.keys())
    fraction = run.settings.cohort.max_failed_fraction
    allowed = max(1, fraction * len(wanted)) if fraction else 0
    if failed and failed == len(wanted):
        raise TooManyFailures(f"{prefix}No slide could be read: {failed:,} of {failed:,} failed.")
    if failed > allowed:
        raise TooManyFailures(
            f"{prefix}{failed:,} of {count(len(wanted), 'slide')} failed, more than {fraction:.0%}. "
            "Repair or remove them, or raise cohort.max_failed_fraction."
        )


def stop_before_training(run: Run, output: Mapping[str, Any]) -> None:
    """Refuses to train on what is left, if too many slides have failed. Any other run goes on to its end.

    The calling stage stays unfinished, so a retry refuses again. Its `output` is still recorded for the user.
    """
    try:
        if run.plan.trains:
            refuse_too_many(run, run.failures())
    except TooManyFailures:
        run.record(STOPPED, TaskResult(results=output))
        raise
