"""Processes that are forked from one that has made the slow imports. A new interpreter would spend seconds on those."""

import multiprocessing
import os
import sys
import tempfile
import threading
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from subprocess import CompletedProcess
from unittest.mock import patch

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.fork_server"])
_TIMEOUT_SECONDS = 900
polling = threading.RLock()
"""Starting a process polls all the others, and only one thread at a time may do that."""


def run(function, *arguments, variables=None, cwd=None, context=FORKS):
    """Calls a module-level function in a process of its own, and returns what `subprocess.run` would."""
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, name) for name in ("stdout", "stderr")]
        environment = os.environ | (variables or {})
        process = context.Process(target=_call, args=(function, arguments, environment, cwd or Path.cwd(), logs))
        start(process)
        has_ended = wait([process.sentinel], _TIMEOUT_SECONDS)
        with polling:
            if not has_ended:
                process.kill()
            process.join()
        return CompletedProcess(arguments, process.exitcode, *(log.read_text() for log in logs))


def start(process):
    """The first call also starts the server, which must find `tests` whatever the working directory is."""
    with polling:
        if isinstance(process, FORKS.Process) and not forkserver._forkserver._forkserver_address:
            with patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parents[1])):
                forkserver.ensure_running()
        process.start()


def _call(function, arguments, environment, cwd, logs):
    for number, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), number)
    os.chdir(cwd)
    adopt(environment)
    function(*arguments)


def adopt(environment):
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None


def command(*arguments):
    """The `cdnet` command, for `run` to call."""
    from cdnet.cli.main import main

    sys.argv = ["cdnet", *map(str, arguments)]
    main()
