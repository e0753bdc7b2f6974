"""Real servers for tests: finding the programs that `make servers` unpacks, and running them on loopback."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

_FOLDERS = (
    *("kubernetes/bin", "node/bin", "node/usr/bin", "node/lib/cni"),
    *("prometheus/usr/bin", "seaweedfs/bin", "slurm/usr/sbin"),
)


def program(name):
    """The program's path. Without it the test is skipped, except in CI."""
    folders = [str(Path(sys.prefix, "servers", folder)) for folder in _FOLDERS]
    if found := shutil.which(name, path=os.pathsep.join([*folders, os.environ["PATH"]])):
        return found
    give_up = pytest.fail if os.environ.get("CDNET_REQUIRE_SERVERS") else pytest.skip
    return give_up(f"{name} is not installed: `make servers` fetches it, with micromamba or apt-get")


def free_ports(n):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(n)]
    ports = [held.getsockname()[1] for held in sockets]
    for held in sockets:
        held.close()
    return ports


@contextmanager
def serving(name, *arguments, log):
    """Runs the program for the length of the block, with its output in the file `log`."""
    with log.open("wb") as output:
        process = subprocess.Popen([program(name), *map(str, arguments)], stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def wait_for(condition, seconds=120, pause=0.05):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} did not come true in {seconds} seconds"
        time.sleep(pause)
    return value
