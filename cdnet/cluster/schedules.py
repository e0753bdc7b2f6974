"""Named schedules, each of which is a recurring run in Kubeflow.

Kubeflow cannot edit a recurring run, so a change creates a new one and then removes the old one.
The user's choices are kept in the recurring run's description, which holds only 255 characters.
The cluster options do not fit there, so they are kept in the description of the pipeline version.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from cdnet.cluster.cron import next_times, zone_named
from cdnet.cluster.kubeflow import Kubeflow, PipelineVersion, RunSpec
from cdnet.cluster.package import Package
from cdnet.errors import Refusal, check_version
from cdnet.events import Listener

_VERSION = 2
_OPTIONS_PREFIX = "Compiled by cdnet with "
_TIMES_SHOWN = 3


class Choices(BaseModel):
    """The options of a schedule as the user gave them, so that a change can keep those that it does not give."""

    format: Literal["cdnet schedule"]
    version: int = _VERSION
    cron: str
    timezone: str
    cluster_timezone: str
    experiment: str
    cluster: dict[str, Any]
    """The options that the pipeline was compiled with. Empty if it was given as a compiled file."""

    def as_description(self) -> str:
        """Returns the description of the recurring run. Version 1 also kept the cluster options in it."""
        return self.model_copy(update={"version": _VERSION, "cluster": {}}).model_dump_json()


@dataclass
class Schedule:
    spec: RunSpec
    choices: Choices
    cron: str
    """The cron in Kubeflow's format and time zone."""
    enabled: bool = True
    ids: list[str] = field(default_factory=list)
    """The ids of its recurring runs, oldest first. There are several only if a change was interrupted."""

    def as_dict(self) -> dict[str, Any]:
        return {
            "name": self.spec.name,
            **self.choices.model_dump(exclude={"format", "version"}),
            "kubeflow_cron": self.cron,
            "paused": not self.enabled,
            "next": [time.isoformat() for time in self._next_times()],
            "parameters": self.spec.parameters,
        }

    def as_line(self) -> str:
        times = ", ".join(f"{time:%a %d %b %H:%M}" for time in self._next_times())
        state = f"next {times}" if self.enabled else "paused"
        return f"{self.spec.name}: '{self.choices.cron}' in {self.choices.timezone}; {state}"

    def _next_times(self) -> list[datetime]:
        """Returns the times of the next runs in the user's time zone."""
        if not self.enabled:
            return []
        now = datetime.now(zone_named(self.choices.cluster_timezone))
        zone = zone_named(self.choices.timezone)
        return [time.astimezone(zone) for time in next_times(self.cron, now, _TIMES_SHOWN)]


def by_name(kubeflow: Kubeflow) -> dict[str, Schedule]:
    """Returns cdnet's schedules. Recurring runs that were created by other means are left out."""
    ours = []
    for run in kubeflow.recurring_runs():
        with suppress(ValidationError):
            ours.append((run, Choices.model_validate_json(run.description or "")))

    found: dict[str, Schedule] = {}
    for run, choices in sorted(ours, key=lambda pair: pair[0].created_at):
        name = run.display_name
        check_version(f"The schedule {name}", choices.version, _VERSION)
        reference = run.pipeline_version_reference
        version = PipelineVersion(reference.pipeline_id, reference.pipeline_version_id)
        if not choices.cluster:
            choices.cluster = _cluster_options(kubeflow, version)
        parameters = run.runtime_config.parameters if run.runtime_config else {}
        spec = RunSpec(name, version, parameters, choices.experiment, run.service_account)
        schedule = Schedule(spec, choices, run.trigger.cron_schedule.cron, run.mode == "ENABLE")
        if name in found:  # an interrupted change left the older recurring run behind
            schedule.enabled |= found[name].enabled
            schedule.ids = found[name].ids
        schedule.ids.append(run.recurring_run_id)
        found[name] = schedule
    return dict(sorted(found.items()))


def find(kubeflow: Kubeflow, name: str) -> Schedule:
    found = by_name(kubeflow)
    if name not in found:
        raise Refusal(f"There is no schedule {name!r}. `cdnet schedule list` shows the schedules.")
    return found[name]


def version_for(
    kubeflow: Kubeflow, package: Package, choices: Choices, kept: PipelineVersion | None, listener: Listener
) -> PipelineVersion:
    """Returns a version of the package that records its cluster options. That is `kept`, if it already does."""
    if kept and _cluster_options(kubeflow, kept) == choices.cluster:
        return kept
    description = _OPTIONS_PREFIX + json.dumps(choices.cluster, sort_keys=True) if choices.cluster else ""
    return kubeflow.upload(package.with_description(description), listener)


def remove(kubeflow: Kubeflow, schedule: Schedule) -> None:
    for recurring_run_id in schedule.ids:
        kubeflow.delete_recurring_run(recurring_run_id)


def set_enabled(kubeflow: Kubeflow, schedule: Schedule, enabled: bool) -> None:
    """Enables or disables the newest recurring run, and disables any that an interrupted change left behind."""
    *leftovers, newest = schedule.ids
    for recurring_run_id in leftovers:
        kubeflow.set_enabled(recurring_run_id, False)
    kubeflow.set_enabled(newest, enabled)


def _cluster_options(kubeflow: Kubeflow, version: PipelineVersion) -> dict[str, Any]:
    _, prefix, options = kubeflow.description_of(version).partition(_OPTIONS_PREFIX)
    return json.loads(options) if prefix else {}
