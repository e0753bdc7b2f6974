"""Parts that end in each way that a real one can. `python -m tests.benchmarks.faulty_parts` runs them."""

import os
import signal
import subprocess
import time
from pathlib import Path

from benchmarks.gpu.command import run_as_program
from benchmarks.gpu.parts import Part
from benchmarks.gpu.results import Row, read_json


def save_a_row(context, name, **details):
    context.save_row(Row(name, "tiles/s", "A baseline", rate=6.0, baseline_rate=2.0, details=details))


def raises(context):
    save_a_row(context, "Before the error")
    raise RuntimeError("CUDA out of memory")


def crashes(context):
    save_a_row(context, "Before the crash")
    os.kill(os.getpid(), signal.SIGSEGV)


def hangs(context):
    """One child stays in the part's process group. The other leaves it, as cdnet's workers do."""
    children = [subprocess.Popen(["sleep", "600"], process_group=group) for group in (None, 0)]
    save_a_row(context, "Before the hang", processes=[os.getpid(), *(child.pid for child in children)])
    time.sleep(600)


def succeeds(context):
    save_a_row(context, "After them all", saved_so_far=read_json(Path(os.environ["RESULTS_FILE"])))


SHARES = {raises: 30, crashes: 30, hangs: 6, succeeds: 120}
"""Out of `--seconds=120`, the part that hangs gets under six seconds, and no other is short of time."""
PARTS = [Part(part.__name__, f"tests.benchmarks.faulty_parts:{part.__name__}", share) for part, share in SHARES.items()]

if __name__ == "__main__":
    run_as_program(PARTS)
