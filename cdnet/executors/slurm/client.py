"""Slurm's commands, other than the submission itself.

submitit learns a job's state from `sacct`, so on a cluster without accounting it would wait for a killed job for ever.
`squeue` works everywhere, and by default it still lists a job for five minutes after its end.
"""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from submitit.helpers import clean_env

from cdnet.errors import Refusal

_PROGRAMS = ("sbatch", "srun", "squeue", "scancel")
_TIMEOUT_SECONDS = 120
_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"}
_ENDED |= {"TIMEOUT", "UNLISTED"}


class CommandFailed(Refusal):
    """One of Slurm's commands failed. The message is what it printed."""


class JobStatus(NamedTuple):
    state: str = "UNLISTED"
    exit_code: int = 0
    """As a shell gives it: 128 plus the signal's number, if a signal ended the job."""
    restarts: int = 0
    reason: str = ""
    """Why it waits."""

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED


def require_programs() -> None:
    for program in _PROGRAMS:
        if not shutil.which(program):
            raise Refusal(
                f"slurm.partition is set, but {program} is not on PATH. Run the command on the cluster's login node, "
                "outside any container, or leave out the slurm settings to work on this machine."
            )


def statuses(name: str) -> dict[str, JobStatus]:
    """Returns the status of each of this user's jobs of that name, by its id."""
    fields = "--Format=JobArrayID:|,State:|,exit_code:|,RestartCnt:|,Reason:|"
    found = {}
    for line in call(
        "squeue", *_selecting(name), "--all", "--states=all", "--array", "--noheader", fields
    ).splitlines():
        job_id, state, wait_status, restarts, reason, *_ = (field.strip() for field in line.split("|"))
        code, signal = divmod(int(wait_status) & 0xFFFF, 256)
        found[job_id] = JobStatus(state, 128 + signal % 128 if signal else code, int(restarts), reason)
    return found


def cancel(name: str) -> None:
    """Cancels by name, which also finds a job whose submission was interrupted before its id was known."""
    call("scancel", *_selecting(name))


def call(*command: str) -> str:
    try:
        with clean_environment():
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        raise CommandFailed(f"{command[0]} gave no answer in {_TIMEOUT_SECONDS} seconds") from None
    if done.returncode:
        raise CommandFailed("; ".join(done.stderr.strip().splitlines()) or f"{command[0]} failed")
    return done.stdout


@contextmanager
def clean_environment() -> Iterator[None]:
    """Hides the variables that would override our options, such as those of a job that this process runs in."""
    finding_the_cluster = {name: value for name, value in os.environ.items() if name.startswith("SLURM_CONF")}
    with clean_env([name for name in os.environ if name.startswith(("SQUEUE_", "SCANCEL_"))]):
        os.environ.update(finding_the_cluster)
        yield


def _selecting(name: str) -> list[str]:
    return [f"--user={os.getuid()}", f"--name={name}"]
