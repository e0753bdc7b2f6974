"""What a job runs on each of its nodes."""

import os
import signal
import socket
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import submitit

from cdnet.errors import Refusal
from cdnet.executors import heartbeat, remote, task_log
from cdnet.graph.monitor import monitored
from cdnet.graph.run import Run
from cdnet.graph.stage import ShardedStage, load_stage
from cdnet.parallel import CORES_VARIABLE
from cdnet.pretrain.job import Preempted
from cdnet.pretrain.launch import AS_NODE_VARIABLE
from cdnet.store.uris import is_bucket, is_file

_PORTS = range(20_000, 30_000)
"""For pre-training's nodes to meet at. They lie below the ports that Linux hands out by itself."""


@dataclass(frozen=True)
class Order:
    """All that a job is told."""

    plan: str
    stage: str
    shard: int | None
    waiting_plan: str
    """The plan of the run that waits for the job, which is the parent if `plan` is a child's."""
    version: str


def main(order: Order) -> None:
    """Exits with `Preempted.STATUS` if SIGTERM stops it, and then a later job can go on from what it has stored."""
    # submitit ignores SIGTERM. Here it ends the process at once, except while training catches it to save a checkpoint.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGCONT, signal.SIG_DFL)
    os.environ[CORES_VARIABLE] = os.environ["SLURM_CPUS_PER_TASK"]
    with task_log.reporting():
        run = _open(order)
        heartbeat.stop_when_abandoned(Run.open(order.waiting_plan, task_log.log_event))
        environment = submitit.JobEnvironment()
        if environment.num_nodes > 1:
            os.environ.update(_torchrun_variables(run, environment))
        if environment.node > 0:
            load_stage(order.stage).assist(run)
        elif not _finishes(run, order):
            raise Preempted


def _finishes(run: Run, order: Order) -> bool:
    with monitored(run):
        try:
            remote.run_stage(run, order.stage, order.shard)
        except Preempted:  # The run has not failed, so the monitor must not see this.
            return False
    return True


def _open(order: Order) -> Run:
    """Refuses a node that has another cdnet, or lacks the files. Otherwise each slide would fail as if damaged."""
    if version("cdnet") != order.version:
        raise Refusal(
            f"The job has cdnet {version('cdnet')}, and the command has {order.version}. Build slurm.image again."
        )
    if not is_file(order.plan):
        raise _unseen(f"the store, which has {order.plan}")
    run = Run.open(order.plan, task_log.log_event)
    if isinstance(load_stage(order.stage), ShardedStage):
        paths = [slide.path for slide in run.plan.slides if not (slide.unreadable or is_bucket(slide.path))]
        for folder in sorted({Path(path).resolve().parent for path in paths}):
            if not folder.is_dir():
                raise _unseen(f"the slides in {folder}")
    return run


def _unseen(what: str) -> Refusal:
    remedy = "Use a file system that the nodes share, or a bucket."
    if "APPTAINER_CONTAINER" in os.environ:
        remedy += " If it is shared, name its folder in APPTAINER_BIND, so that the container sees it."
    return Refusal(f"The node {socket.gethostname()} cannot see {what}. {remedy}")


def _torchrun_variables(run: Run, environment: submitit.JobEnvironment) -> dict[str, str]:
    """Describes the job's nodes as Kubeflow Trainer does, so that training starts in the same way on both."""
    return {
        AS_NODE_VARIABLE: "1",
        "PET_NNODES": str(environment.num_nodes),
        "PET_NODE_RANK": str(environment.node),
        "PET_NPROC_PER_NODE": str(run.settings.pretrain.processes or max(1, run.settings.slurm.gpus)),
        "PET_MASTER_ADDR": environment.hostnames[0],
        "PET_MASTER_PORT": str(_PORTS[int(environment.raw_job_id) % len(_PORTS)]),
    }
