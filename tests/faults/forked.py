"""Commands in processes of their own, forked from one that has made the slow imports, so that a kill costs little."""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

_SLOW_IMPORTS = ["torch._dynamo", "matplotlib.backends.backend_svg", "sklearn.linear_model"] + [
    f"cdnet.{name}"
    for name in (
        *("cli.main", "cli.summary", "operations.commands", "slides.stream", "slides.tiling", "pretrain.loop"),
        *("mil.evaluation", "report.page", "report.slide_sheet", "report.qupath"),
        *("operations.export", "stages.promote", "operations.garbage", "models.folder"),
    )
]
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, *_SLOW_IMPORTS])


@dataclass
class Ended:
    status: int
    stdout: str
    stderr: str

    @property
    def killed(self):
        return self.status == -signal.SIGKILL

    @property
    def result(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout) | {"stderr": self.stderr}

    @property
    def refusal(self):
        assert self.status == 1 and "Traceback" not in self.stderr, self.stderr
        return self.stderr.rpartition("cdnet: ")[2]


def cdnet(*arguments, tmpdir, fault=None):
    """`fault` is called first, in the new process."""
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, name) for name in ("stdout", "stderr")]
        environment = os.environ | {"TMPDIR": str(tmpdir), "CUDA_VISIBLE_DEVICES": ""}
        process = _FORKS.Process(target=_command, args=([*map(str, arguments), "--json"], environment, logs, fault))
        process.start()
        process.join(600)
        process.kill()
        return Ended(process.exitcode, *(log.read_text() for log in logs))


def _command(arguments, environment, logs, fault):
    import torch

    from cdnet.cli.main import main

    for number, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), number)
    os.environ.update(environment)
    sys.argv, tempfile.tempdir = ["cdnet", *arguments], None
    torch.set_num_threads(1)
    if fault:
        fault()
    main()
