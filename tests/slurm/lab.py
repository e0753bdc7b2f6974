"""A user of the cluster, who also has a store of local runs to compare with."""

import json
import re
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from cdnet.events import Event
from tests.servers import wait_for
from tests.slurm.cluster import jobs
from tests.support import QUICK, command


def pairs(*settings):
    return [word for pair in settings for word in ("--set", pair)]


class Lab(ExitStack):
    def __init__(self, cohort, folder):
        super().__init__()
        self.folder = folder
        # The names of the folders would run as commands if a script did not quote them.
        self.store = folder / "the store, $(touch injected)"
        self.logs = folder / "logs #1; $(touch injected)"
        self.local_store = folder / "local"
        self.slides = ("--slides", cohort / "slides")
        self.cohort = (*self.slides, "--labels", cohort / "labels.csv", *QUICK)
        self._earlier_jobs = set(jobs())

    def on_slurm(self, *more):
        small = ("slurm.cores=1", "slurm.memory_gb=2", "slurm.gpus=0", "slurm.shards=2")
        return ["--store", self.store, *pairs("slurm.partition=batch", f"slurm.folder={self.logs}", *small, *more)]

    def start(self, *arguments, prefix=()):
        """Starts the command, and returns at once."""
        started = Started([*prefix, *command(*arguments, "--json")], self.folder)
        self.enter_context(started)
        self.callback(started.kill)
        return started

    def jobs(self, stage="", states="all", fields="%i"):
        """Those fields of this test's jobs."""
        rows = (row.split("|", 2) for row in jobs(states, f"%i|%j|{fields}"))
        return [rest for id_, name, rest in rows if id_ not in self._earlier_jobs and name.startswith(f"cdnet-{stage}")]

    def running_job(self, stage):
        return wait_for(lambda: self.jobs(stage, "running"), seconds=300, pause=0.2)[0]

    def task_process(self):
        """The one process that runs a task of this test's."""
        (found,) = (p for p in psutil.Process().children(recursive=True) if _is_task(p, self.logs))
        return found

    def training_job(self, past_step=0):
        """Waits until pre-training is past that step, and returns its job and the step."""

        def step():
            lines = [line for log in self.logs.glob(f"*/{job}_0_log.out") for line in log.read_text().split("\n")[:-1]]
            done = max((event.done for event in map(Event.from_line, lines) if event), default=0)
            return done if done > past_step else None

        job = self.running_job("pretrain")
        return job, wait_for(step, seconds=300)


class Started(subprocess.Popen):
    def __init__(self, words, folder):
        self._log = folder / "stderr"
        with self._log.open("w") as log:
            super().__init__(words, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, text=True)

    @property
    def said(self):
        return self._log.read_text()

    def result(self):
        output, _ = self.communicate(timeout=600)
        assert self.returncode == 0, self.said
        return json.loads(output)

    def refusal(self):
        assert self.wait(300) == 1, self.said
        return self.said[self.said.index("cdnet: ") :]


def _is_task(process, logs):
    with suppress(psutil.Error):
        words = process.cmdline()
        return words[:1] == [sys.executable] and words[-1].startswith(str(logs))
    return False


def outputs(store):
    """The digests of the files that are results, by their keys. The files that are left out hold times or paths."""
    found = {}
    for stage in ("tile", "pack", "encoder", "embed", "evaluate"):
        for manifest in store.glob(f"{stage}/*/manifest-*"):
            digests = json.loads(manifest.read_text())["digests"].items()
            found[stage, manifest.parent.name] = {name: digest for name, digest in digests if "health" not in name}
    return found


def log_in(message):
    return Path(re.search(r"(?:Its log|The log of .*) is (.*_log\.out)", message)[1])
