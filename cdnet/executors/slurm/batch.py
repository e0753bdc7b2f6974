"""The jobs of one stage, from their submission to their results."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cdnet.events import Event
from cdnet.executors.slurm import client, submission
from cdnet.executors.slurm.client import JobStatus
from cdnet.executors.slurm.job import Order
from cdnet.executors.slurm.tasks import Task
from cdnet.graph.run import Run
from cdnet.graph.stage import Stage
from cdnet.wording import count, examples

_LOG_SECONDS = 0.5
_LONGEST_POLL_SECONDS = 30.0
"""Slurm is asked less and less often, down to this, since a whole cluster shares its controller."""
_QUIET_SECONDS = 60.0
"""How long jobs wait before the user is told why."""
_REMINDER_SECONDS = 3600.0
"""How often that is repeated. A silent run writes no heartbeat, so `cdnet gc` would take it for dead."""


@dataclass
class Batch:
    run: Run
    stage: Stage[Any]
    tasks: list[Task]
    folder: Path
    _said: set[tuple[str, Event]] = field(default_factory=set)
    _progress: Event | None = None
    _next_reminder: float = field(default_factory=lambda: time.monotonic() + _QUIET_SECONDS)

    @property
    def name(self) -> str:
        """The name of its jobs in Slurm. It ends as the run's id does."""
        return f"cdnet-{self.stage.name}-{self.run.plan.run_id.rpartition('-')[2]}"

    def complete(self) -> None:
        """Returns when every task has its result. If it ends in any other way, it cancels the jobs."""
        try:
            self._submit(self.tasks)
            self._wait()
        except BaseException:
            self._cancel()
            raise

    def _submit(self, tasks: list[Task]) -> None:
        orders = []
        for task in tasks:
            # Without a shard, a job also ends its run if this is the last stage. Only a child's is left to the job.
            shard = task.number if task.run is self.run else None
            orders.append(Order(task.run.uri, task.stage, shard, self.run.uri, version("cdnet")))
        settings = self.run.settings.slurm
        jobs = submission.submit(orders, self.name, self.stage.resources, settings, self.folder, self.run.plan.store)
        for task, job in zip(tasks, jobs, strict=True):
            task.follow(job)
        ids = examples([task.job_id for task in tasks])
        self.run.note(f"Submitted {count(len(jobs), 'Slurm job')} for {self.stage.name}: {ids}.")

    def _wait(self) -> None:
        unfinished = self.tasks
        started = next_poll = time.monotonic()
        while unfinished:
            time.sleep(_LOG_SECONDS)
            now = time.monotonic()
            statuses = None
            if now >= next_poll:
                next_poll = now + min(_LONGEST_POLL_SECONDS, (now - started) / 20)
                statuses = self._statuses()
            self._relay(unfinished)  # The logs are read second, so that they are whole for a job that has ended.
            if statuses is not None:
                unfinished = [task for task in unfinished if not self._settle(task, _status_of(task, statuses))]
                self._tell_of_waiting([_status_of(task, statuses) for task in unfinished])
        self.run.listener(Event("progress", stage=self.stage.name))  # Nothing is left, which ends a progress bar.

    def _statuses(self) -> dict[str, JobStatus] | None:
        """Returns None while the controller is away. Jobs go on running then, so that is no reason to stop."""
        try:
            return client.statuses(self.name)
        except client.CommandFailed as failure:
            self._say(self.run, Event("warning", f"Slurm does not answer, and will be asked again: {failure}"))
            return None

    def _settle(self, task: Task, status: JobStatus) -> bool:
        """Returns whether the task is finished. One that was interrupted gets a new job."""
        if not status.has_ended:
            task.check_unfinished(status)
            return False
        self._refresh(task)
        if task.has_result:
            return True
        task.check_ended(status)
        self._submit([task])
        return False

    def _refresh(self, task: Task) -> None:
        """NFS remembers for a minute that a name was missing, unless its folder is opened again."""
        storage = self.run.store.storage
        for name in ("", task.run.folder, *self.stage.folders) if storage.is_local else ():
            with suppress(FileNotFoundError):
                os.scandir(storage.uri(name)).close()

    def _relay(self, tasks: list[Task]) -> None:
        """Passes on the jobs' messages, and their progress as one sum."""
        for task in tasks:
            for event in task.new_messages():
                self._say(task.run, event)
        if reports := [task.progress for task in self.tasks if task.progress]:
            text = reports[0].text if len(reports) == 1 else ""
            done, total = sum(report.done for report in reports), sum(report.total for report in reports)
            progress = Event("progress", text, self.stage.name, done, total)
            if progress != self._progress:
                self._progress = progress
                self.run.listener(progress)

    def _say(self, run: Run, event: Event) -> None:
        """Says once what every shard says, such as a warning about the nodes."""
        if event.kind == "finished" or (run.plan.run_id, event) not in self._said:
            self._said.add((run.plan.run_id, event))
            run.listener(event)

    def _tell_of_waiting(self, statuses: list[JobStatus]) -> None:
        reasons = [status.reason for status in statuses if status.state == "PENDING"]
        if reasons and time.monotonic() >= self._next_reminder:
            self._next_reminder = time.monotonic() + _REMINDER_SECONDS
            why = examples(sorted(set(reasons)))
            self.run.note(f"Slurm has yet to start {count(len(reasons), 'job')} for {self.stage.name}: {why}.")

    def _cancel(self) -> None:
        try:
            client.cancel(self.name)
        except client.CommandFailed as failure:
            self.run.warn(f"The jobs could not be cancelled: {failure}. Run `scancel --name {self.name}`.")


def _status_of(task: Task, statuses: dict[str, JobStatus]) -> JobStatus:
    """An array that is cancelled while it waits is listed as one job."""
    return statuses.get(task.job_id) or statuses.get(task.job_id.partition("_")[0]) or JobStatus()
