"""Starts a real Slurm with two nodes, and ends it whatever happens."""

import os
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.servers import program, wait_for

_CLIENTS = ("sbatch", "srun", "squeue", "scancel", "scontrol", "sinfo")
_UNSHARE = ("unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc")
_ENTERED = {"net": "net", "mount": "mnt", "uts": "uts", "pid": "pid_for_children"}
_SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"


@contextmanager
def two_nodes(folder):
    """Meanwhile PATH has Slurm's commands, and they reach only this cluster."""
    if sys.platform != "linux" or os.geteuid() or not shutil.which("ip", path=_SYSTEM_PATH):
        pytest.skip("a real Slurm needs root on Linux, and the program ip")
    probe = [*_UNSHARE, "mount", "-t", "overlay", "overlay", "-o", f"lowerdir={folder}:/usr", "/usr"]
    if subprocess.run(probe, capture_output=True).returncode:
        pytest.skip("a real Slurm needs the right to make namespaces and overlay mounts")
    packages = Path(program("slurmctld-wlm")).resolve().parents[2]
    command = [*_UNSHARE, "bash", Path(__file__).with_name("two_nodes.sh"), packages]
    options = {"cwd": folder, "env": {"PATH": _SYSTEM_PATH}, "text": True, "start_new_session": True}
    # Leaving this closes the script's input and waits for it. The input also closes if this process is killed.
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options) as script,
        pytest.MonkeyPatch.context() as patch,
    ):
        assert script.stdout.readline(), f"Slurm did not start. Its logs are in {folder}."
        _write_clients(folder / "bin", script.pid)
        patch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
        patch.delenv("SLURM_CONF", raising=False)
        wait_for(lambda: slurm("sinfo", "--noheader", "--partition=batch", "--format=%D %t") == "2 idle", pause=0.2)
        yield folder


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def jobs(states="all", fields="%i"):
    """Those fields of each job, oldest first."""
    return slurm("squeue", "--noheader", "--array", "--sort=i", f"--states={states}", f"--format={fields}").splitlines()


def _write_clients(folder, pid):
    """Each of these scripts runs the real command inside the cluster's namespaces."""
    folder.mkdir()
    enter = [shutil.which("nsenter"), *(f"--{kind}=/proc/{pid}/ns/{file}" for kind, file in _ENTERED.items())]
    for name in _CLIENTS:
        # A job inherits this PATH, and so finds the real srun.
        path = f"PATH={shlex.quote(os.environ['PATH'])}"
        line = f'{path} exec {shlex.join(enter)} /usr/bin/env --chdir="$PWD" /usr/bin/{name} "$@"'
        (folder / name).write_text(f"#!/bin/sh\n{line}\n")
        (folder / name).chmod(0o755)
