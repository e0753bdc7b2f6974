"""Real processes under torchrun, with gloo on loopback."""

import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch

from cdnet import compute
from cdnet.errors import Refusal
from cdnet.pretrain.job import Job, TrainingEvent, UnreadablePack
from tests.models.helpers import relative_error
from tests.pretrain.helpers import health, quick, run, weights

pytestmark = [pytest.mark.usefixtures("no_gpus"), pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

# A user's script, with no `__main__` guard.
SCRIPT = """
import sys
from pathlib import Path
from cdnet.pretrain.job import Job
from cdnet.pretrain.launch import pretrain
job = Job.model_validate_json(Path(sys.argv[1]).read_text())
outcome = pretrain(job.packs, job.settings, checkpoints=job.checkpoints, out=job.out, on_progress=lambda progress: None)
print(outcome.resumed_from_step)
"""


def write_job(packs, settings, folder):
    (folder / "out").mkdir(exist_ok=True)
    job = Job(packs=packs, settings=settings, checkpoints=folder / "checkpoints", out=folder / "out")
    (folder / "job.json").write_text(job.model_dump_json())
    return folder / "job.json"


def children(pid):
    return [int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def newest_step(folder):
    return max((int(path.stem.split("-")[1]) for path in folder.glob("checkpoints/*.safetensors")), default=0)


@contextmanager
def started(*command, environment=None):
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


def after_some_steps(folder, process, rng):
    """Return at a random moment after the run has checkpointed further."""
    target = newest_step(folder) + rng.randint(2, 5)
    wait_until(lambda: newest_step(folder) >= target or process.poll() is not None)
    time.sleep(rng.uniform(0, 0.05))
    assert process.poll() is None


def assert_same_training(folder, other):
    assert relative_error(weights(folder), weights(other)) < 2e-4
    for name in ("loss", "feature_rank"):
        assert health(folder)[name] == pytest.approx(health(other)[name], rel=1e-2)


@pytest.mark.parametrize(
    "changes",
    [{"views": "dino"}, pytest.param({"encoder": "simclr@5x", "simclr_learning_rate": 1e-4}, marks=pytest.mark.slow)],
)
def test_two_processes_equal_one(changes, packs, tmp_path):
    reports = []
    run(packs, quick(**changes), tmp_path / "one")
    # Five tiles: one rank has one micro-batch, the other has two.
    with compute.recording() as used:
        run(packs, quick(processes=2, micro_batch_size=2, **changes), tmp_path / "two", reports.append)
    assert used == compute.Compute(devices=["cpu"], decoders=["jpeg"], precisions=["float32"])
    assert_same_training(tmp_path / "two", tmp_path / "one")
    assert (reports[0].step, reports[-1].step) == (0, 6)


def test_two_nodes_under_kubeflows_variables_continue_a_run_of_one_process(packs, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("cdnet.checkpoints._KEPT", 6)
        run(packs, quick(checkpoint_seconds=0), tmp_path / "one")
    (tmp_path / "checkpoints").mkdir()
    (second,) = tmp_path.glob("one/checkpoints/*02.safetensors")
    second.rename(tmp_path / "checkpoints" / second.name)
    (tmp_path / "far").mkdir()  # the second node sees no checkpoint
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    common = {
        "PET_NNODES": "2",
        "PET_NPROC_PER_NODE": "1",
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": str(port),
    }

    def node(rank, folder):
        environment = os.environ | common | {"PET_NODE_RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"}
        job = write_job(packs, quick(), folder)
        return started("-m", "torch.distributed.run", "-m", "cdnet.pretrain.worker", job, environment=environment)

    with node(0, tmp_path) as first, node(1, tmp_path / "far") as other:
        last_line = first.communicate(timeout=240)[0].splitlines()[-1]
        assert (first.returncode, other.wait(60)) == (0, 0)
    assert json.loads(last_line) == {"outcome": {"steps": 6, "resumed_from_step": 2}}
    assert_same_training(tmp_path, tmp_path / "one")


@pytest.mark.slow
def test_two_ranks_survive_every_kind_of_ending(packs, tmp_path):
    settings, rng = quick(max_steps=120, checkpoint_seconds=0, processes=2), random.Random(1)
    script, job = tmp_path / "script.py", write_job(packs, settings, tmp_path)
    script.write_text(SCRIPT)

    def family(launcher):
        after_some_steps(tmp_path, launcher, rng)
        (torchrun,) = children(launcher.pid)
        workers = children(torchrun)
        assert len(workers) == 2
        return [*workers, torchrun]

    def wait_for_the_end_of(pids):
        wait_until(lambda: not any(map(is_running, pids)))
        assert not list((tmp_path / "out").iterdir())  # they did not simply finish

    with started(script, job) as launcher:
        pids = family(launcher)
        launcher.kill()
        wait_for_the_end_of(pids)
    with started(script, job) as launcher:
        pids = family(launcher)
        step = newest_step(tmp_path)
        launcher.terminate()
        assert launcher.wait(120) == 143
        wait_for_the_end_of(pids)
        assert newest_step(tmp_path) > step
    with started(script, job) as launcher:
        for victim in (1, 2):  # a rank, then torchrun: the launcher starts again by itself
            pids = family(launcher)
            os.kill(pids[victim], signal.SIGKILL)
            wait_for_the_end_of(pids)
        assert int(launcher.communicate(timeout=240)[0]) >= 8

    run(packs, quick(max_steps=120, processes=2), tmp_path / "uninterrupted")
    assert torch.equal(weights(tmp_path), weights(tmp_path / "uninterrupted"))


@pytest.mark.slow
def test_a_workers_warning_and_refusal_reach_the_caller(packs, tmp_path):
    settings = quick(learning_rate=1e30, checkpoint_seconds=0)
    with pytest.raises(Refusal, match="diverged"):
        run(packs, settings, tmp_path)
    max((tmp_path / "checkpoints").iterdir()).write_bytes(b"cut short")
    with (
        pytest.warns(UserWarning, match="skipped and deleted"),
        pytest.raises(Refusal, match=r"^Pre-training diverged"),
    ):
        run(packs, settings.model_copy(update={"processes": 2}), tmp_path)
    assert not list((tmp_path / "out").iterdir())


def test_an_unreadable_pack_is_named_across_processes(tmp_path):
    pack = tmp_path / "a.parquet"
    pack.write_bytes(b"cut short")
    worker = [sys.executable, "-m", "cdnet.pretrain.worker", write_job([pack], quick(), tmp_path)]
    line = subprocess.run(worker, capture_output=True).stdout
    with pytest.raises(UnreadablePack, match="cannot be read") as refusal:
        TrainingEvent.model_validate_json(line).deliver(print)
    assert refusal.value.path == pack
