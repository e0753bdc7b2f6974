"""Commands in processes of their own, forked from one that has made the slow imports, so that a kill costs little."""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

_SLOW_IMPORTS = ["torch._dynamo", "matplotlib.backends.backend_svg", "sklearn.linear_model"] + [
    f"cdnet.{name}"
    for name in (
        *("cli.main", "cli.session", "pipelines.local", "slides.stream", "slides.tiling", "pretrain.loop"),
        *("mil.evaluation", "report.page", "report.card", "report.slide_sheet", "report.qupath"),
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
    from cdnet.pipelines import local, study

    for number, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), number)
    os.environ.update(environment)
    sys.argv, tempfile.tempdir, local.run_locally = ["cdnet", *arguments], None, run_here
    local.run_pipeline, study.study = lambda call, _: call(), study_here
    torch.set_num_threads(1)
    if fault:
        fault()
    main()


def run_here(run):
    """The pipeline's steps without a process for each."""
    from cdnet.graph.monitor import watched
    from cdnet.stages import collect, embed, evaluate, pack, pretrain, promote, report, survey, tile

    with watched(run):
        for stage in (tile, survey, pack, pretrain, embed, collect, evaluate, report, promote):
            getattr(stage, stage.__name__.rpartition(".")[2])(run)
        run.finish()


def study_here(plan):
    """The study's components, in the order of its pipeline."""
    from cdnet.components import steps, study

    loops = {
        steps.shard_list: steps.tile,
        study.to_pack: steps.pack,
        study.to_pretrain: study.pretrain_one,
        study.to_embed: steps.embed,
        study.to_evaluate: study.evaluate_one,
    }
    for lister, worker in loops.items():
        for item in lister.python_func(plan):
            worker.python_func(item)
    study.compare.python_func(plan, SimpleNamespace(path=Path(tempfile.gettempdir(), "table.md")))
