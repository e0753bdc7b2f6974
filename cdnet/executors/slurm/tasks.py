"""One task of a stage, as the waiting process follows it from job to job."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import submitit

from cdnet.errors import Refusal, TooManyFailures
from cdnet.events import Event
from cdnet.executors.slurm import endings
from cdnet.executors.slurm.client import JobStatus
from cdnet.executors.slurm.logs import Log
from cdnet.graph.run import STOPPED, Run

_FUTILE_JOBS = 3


@dataclass
class Task:
    run: Run
    """The run that it belongs to, which may be a child."""
    stage: str
    number: int
    job_id: str = ""
    progress: Event | None = None
    """The last report of its present job."""
    _logs: list[Log] = field(default_factory=list)
    _restarts: int = 0
    _least_left: float = math.inf
    _futile_jobs: int = 0

    @property
    def has_result(self) -> bool:
        return self.run.recorded(self.stage, self.number) is not None

    def follow(self, job: submitit.Job[None]) -> None:
        self.job_id = job.job_id
        self.progress = None
        self._logs = [Log(job.task(node).paths.stdout) for node in range(job.num_tasks)]
        self._restarts = 0

    def new_messages(self) -> Iterator[Event]:
        """Yields the job's new events, apart from its progress. A refusal is raised here."""
        for log in self._logs:
            for event in log.new_events():
                if event.kind == "refusal":
                    kind = TooManyFailures if self.run.recorded(STOPPED) else Refusal
                    raise kind(f"{event.text}\nThe log of {self._title} is {log.path}")
                if event.kind == "progress":
                    self.progress = event
                else:
                    yield event

    def check_unfinished(self, status: JobStatus) -> None:
        """Takes note of a job that waits or runs."""
        if endings.never_starts(status):
            raise Refusal(
                f"{self._title} would never start, since it exceeds a limit of the cluster: {status.reason}. "
                f"Lower slurm.hours, which is {self.run.settings.slurm.hours:g}, or whatever else that limit names."
            )
        if status.restarts > self._restarts:
            self._restarts = status.restarts
            self.run.note(f"{self._title} was requeued, and will go on from what it has stored.")

    def check_ended(self, status: JobStatus) -> None:
        """Refuses to go on after a job that has no result, unless it was only interrupted."""
        settings = self.run.settings.slurm
        cause = endings.interruption(status)
        if not cause:
            raise self._failure(endings.failure(status, settings), has_run=status.state == "FAILED")
        left = self.progress.total - self.progress.done if self.progress else math.inf
        if left < self._least_left:
            self._least_left = left
            self._futile_jobs = 0
        elif status.state != "PREEMPTED":
            self._futile_jobs += 1
        if self._futile_jobs == _FUTILE_JOBS:
            advice = f"If they need more time, raise slurm.hours, which is {settings.hours:g}"
            raise self._failure(f"{cause}, and the last {_FUTILE_JOBS} jobs got no further. {advice}", has_run=True)
        self.run.note(f"{self._title} {cause}. It is queued again, and will go on from what it has stored.")

    @property
    def _title(self) -> str:
        return f"Slurm job {self.job_id} ({self.stage})"

    def _failure(self, cause: str, has_run: bool) -> Refusal:
        lines = [f"{self._title} {cause}. What was stored is kept, and the same command resumes."]
        written = [log for log in self._logs if log.path.exists()]
        for log in written:
            lines.append(f"Its log is {log.path}" + (", which ends:" if log.last_lines else ""))
            lines += [f"  {line}" for line in log.last_lines]
        if has_run and not written:
            lines.append(
                f"It wrote no log at {self._logs[0].path}, so the node probably cannot see that folder. "
                "Set slurm.folder to one on a file system that the nodes share."
            )
        return Refusal("\n".join(lines))
