"""Processes that are forked from one that has made the slow imports. A new interpreter would spend seconds on those."""

import multiprocessing
import os
import sys
import tempfile
import threading
from multiprocessing.connection import wait
from pathlib import Path
from subprocess import CompletedProcess

_SLOW_IMPORTS = ["torch._dynamo", "timm", "matplotlib.backends.backend_svg", "sklearn.linear_model", "kfp.dsl"] + [
    f"cdnet.{name}"
    for name in (
        *("cli.main", "cli.summary", "operations.commands", "slides.stream", "slides.tiling", "pretrain.loop"),
        *("mil.evaluation", "report.page", "report.slide_sheet", "report.qupath"),
        *("operations.export", "stages.promote", "operations.garbage", "models.folder"),
    )
]
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, *_SLOW_IMPORTS])
_TIMEOUT_SECONDS = 900
_polling = threading.Lock()
"""Starting a process polls all the others, and only one thread at a time may do that."""


def run(function, *arguments, variables=None, cwd=None, context=_FORKS):
    """Calls a module-level function in a process of its own, and returns what `subprocess.run` would."""
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, name) for name in ("stdout", "stderr")]
        environment = os.environ | (variables or {})
        process = context.Process(target=_call, args=(function, arguments, environment, cwd or Path.cwd(), logs))
        with _polling:
            process.start()
        has_ended = wait([process.sentinel], _TIMEOUT_SECONDS)
        with _polling:
            if not has_ended:
                process.kill()
            process.join()
        return CompletedProcess(arguments, process.exitcode, *(log.read_text() for log in logs))


def _call(function, arguments, environment, cwd, logs):
    for number, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), number)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    function(*arguments)


def command(*arguments):
    """The `cdnet` command, for `run` to call."""
    from cdnet.cli.main import main

    sys.argv = ["cdnet", *map(str, arguments)]
    main()
