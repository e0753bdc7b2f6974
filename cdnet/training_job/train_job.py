"""Pre-training as a TrainJob, as the task that launches it sees it. `node` is what the job runs."""

import time
from urllib.parse import quote

from pydantic import ValidationError

from cdnet.artifacts import packs
from cdnet.cluster import trainjob
from cdnet.cluster.launcher import JobFailed, JobPreempted, Launcher, out_of_time
from cdnet.errors import Refusal
from cdnet.executors import heartbeat
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.pretrain.job import TrainingEvent
from cdnet.store.keys import digest
from cdnet.store.outputs import Output
from cdnet.store.uris import is_bucket
from cdnet.training_job.training import Training

_FUTILE_ATTEMPTS = 3


def train(training: Training, layout: trainjob.JobLayout, owner: trainjob.Pod) -> Output:
    """Starts another job after each that fails, for as long as they get to new checkpoints.

    A job that is pre-empted need not get to one: a Spot machine gives about 15 seconds, which may be too few for it.
    """
    run = training.run
    futile = 0
    name = f"cdnet-pretrain-{digest(run.uri)[:12]}"
    # Kubernetes expands $(NAME) in a command.
    command = ["python3", "-m", "cdnet.training_job.node", quote(run.uri)]
    fetched = sum(output.manifest.sizes[packs.FILE] for output in training.packs) if is_bucket(run.plan.store) else 0
    deadline = _first_start(run) + 3600 * layout.max_hours

    def on_line(node: str, line: str) -> None:
        try:
            event = TrainingEvent.model_validate_json(line)
        except ValidationError:
            return run.note(f"{node}: {line}")
        return event.deliver(training.tell, run.warn)

    with heartbeat.beating(run):
        while (seconds := deadline - time.time()) > 0:
            before = run.store.storage.children(training.checkpoints)
            job = trainjob.manifest(name, layout, command, seconds, fetched, run.settings.pretrain.processes)
            was_preempted = False
            try:
                Launcher(owner, job, run.note, on_line).run()
                reason = "It completed, yet stored no encoder."
            except JobFailed as failure:
                reason = str(failure)
                was_preempted = isinstance(failure, JobPreempted)
            if output := training.encoder():
                return output
            if _newest(run.store.storage.children(training.checkpoints)) != _newest(before):
                futile = 0
            elif not was_preempted:
                futile += 1
            if futile == _FUTILE_ATTEMPTS:
                raise Refusal(f"The TrainJob failed {futile} times without reaching a new checkpoint. {reason}")
            run.warn(f"{trainjob.NEWS} failed, and starts again from its checkpoint. {reason}")
    raise out_of_time()


def _first_start(run: Run) -> float:
    """A retried task gets what is left of the time limit, not a new one."""
    run.record("trainjob", TaskResult(results={"started": time.time()}))
    return run.output("trainjob")["started"]


def _newest(checkpoints: list[str]) -> str:
    return max((name for name in checkpoints if not name.endswith(".partial")), default="")
