"""Runs the light stages in this process, and the others as Slurm jobs."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cdnet.config.slurm import SlurmSettings
from cdnet.executors import heartbeat, remote
from cdnet.executors.base import Executor
from cdnet.executors.local import LocalExecutor
from cdnet.executors.slurm import client
from cdnet.executors.slurm.batch import Batch
from cdnet.executors.slurm.folder import private_folder
from cdnet.executors.slurm.resources import check_with_slurm
from cdnet.executors.slurm.submission import require_image
from cdnet.executors.slurm.tasks import Task
from cdnet.graph.monitor import monitored
from cdnet.graph.run import Run
from cdnet.graph.stage import Stage, load_stages


@dataclass
class SlurmExecutor(Executor):
    run: Run
    _folder: Path | None = None

    def execute_stage(self, stage: Stage[Any]) -> None:
        needed = [] if stage.resources == "small" else remote.tasks_for_workers(self.run, stage)
        if needed:
            tasks = [Task(owner, stage.name, number) for owner, number in needed]
            with _exiting_on_signals(), heartbeat.beating(self.run):
                Batch(self.run, stage, tasks, self._job_folder()).complete()
            self.run.restart_clock()
        LocalExecutor(self.run).execute_stage(stage)  # This records the tasks that had nothing to compute.

    def _job_folder(self) -> Path:
        if not self._folder:
            self._folder = private_folder(self.run.settings.slurm) / self.run.plan.run_id
            self._folder.mkdir(mode=0o700)
            self.run.note(f"The jobs' logs are in {self._folder}. If this command is stopped, it cancels its jobs.")
        return self._folder


def check(settings: SlurmSettings) -> None:
    """Refuses all that can be known to fail without running a job."""
    client.require_programs()
    require_image(settings)
    private_folder(settings)
    check_with_slurm(settings)


def execute(run: Run) -> None:
    """Carries out a whole run whose plan is stored."""
    with monitored(run):
        for stage in load_stages(run.plan.stages):
            if stage.resources == "small":  # The others run in other processes.
                stage.prepare(run)
        SlurmExecutor(run).execute(run.plan.stages)


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Makes `kill` and a closed terminal raise, as Ctrl-C does, so that the jobs are cancelled.

    A signal that is ignored, as under `nohup`, or that the calling program handles, is left alone.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGTERM, signal.SIGHUP) if is_main_thread else ()
    caught = [number for number in signals if signal.getsignal(number) == signal.SIG_DFL]

    def leave(number: int, _: object) -> None:
        for other in caught:  # A closing terminal sends SIGHUP twice, and the second must not stop scancel.
            signal.signal(other, signal.SIG_IGN)
        sys.exit(128 + number)

    for number in caught:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)
