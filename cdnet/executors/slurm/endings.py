"""What the status of a job without a result means."""

import re
import signal

from cdnet.config.slurm import SlurmSettings
from cdnet.executors.slurm.client import JobStatus
from cdnet.pretrain.job import Preempted

_ENDLESS_WAITS = re.compile(r"PartitionTimeLimit|PerJobLimit$")
"""Slurm may accept a job that exceeds a limit of its partition, account or QOS, and then never start it."""
_ENDINGS = {
    "CANCELLED": "was cancelled",
    "COMPLETED": "ended, but this machine does not see its result in the store",
    "DEADLINE": "passed its deadline",
    "UNLISTED": "has no result, and Slurm no longer lists it. It may have been cancelled while it waited",
}


def interruption(status: JobStatus) -> str | None:
    """Says what interrupted the job, if another may simply go on from there."""
    if status.state == "PREEMPTED":
        return "was preempted"
    if status.state in ("NODE_FAIL", "BOOT_FAIL"):
        return "lost its node"
    if status.state == "TIMEOUT":
        return "reached its time limit"
    if status.state == "FAILED" and status.exit_code == Preempted.STATUS:
        return "stopped for its time limit or for preemption"
    return None


def failure(status: JobStatus, settings: SlurmSettings) -> str:
    """Says why the job ended for good."""
    more_memory = "Raise slurm.memory_gb" + (f", which is {settings.memory_gb}" if settings.memory_gb else "")
    if status.state == "OUT_OF_MEMORY":
        return f"ran out of memory. {more_memory}"
    if status.state == "FAILED" and status.exit_code == 128 + signal.SIGKILL:
        return f"was killed, most likely for its memory. {more_memory}"
    return _ENDINGS.get(status.state, f"failed with exit code {status.exit_code}")


def never_starts(status: JobStatus) -> bool:
    return status.state == "PENDING" and bool(_ENDLESS_WAITS.search(status.reason))
