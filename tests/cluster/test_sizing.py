"""A process in a pod sizes itself by the pod's cores, though it sees all of the node's."""

import os
from contextlib import closing

import pytest
import torch

from cdnet import parallel
from cdnet.config.tiling import ReadingSettings
from cdnet.errors import Refusal
from cdnet.models.cpu import WorkerThreads
from cdnet.pretrain import launch, loop
from cdnet.slides.prefetch import Prefetcher
from tests.pretrain.helpers import quick


@pytest.fixture(autouse=True)
def large_node(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(104), raising=False)
    monkeypatch.setattr(parallel, "_CGROUP", tmp_path)
    (tmp_path / "cpu").mkdir()
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("files", "request_cores", "cores"),
    [
        ({}, "", 104),
        ({"cpu.max": "max 100000\n"}, "8", 8),
        ({"cpu.max": "150000 100000\n"}, "", 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, "200", 104),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, "8", 1),
    ],
    ids=["no cgroup", "a request", "a v2 limit", "no v1 limit", "a v1 limit"],
)
def test_the_cores_are_the_least_of_the_node_the_limit_and_the_request(
    files, request_cores, cores, tmp_path, monkeypatch
):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("CDNET_CORES", request_cores)
    assert parallel.usable_cores() == parallel.worker_cores() == cores


def test_a_small_task_knows_the_cores_of_the_large_ones(monkeypatch):
    monkeypatch.setenv("CDNET_CORES", "1")
    monkeypatch.setenv("CDNET_WORKER_CORES", "200")
    assert (parallel.usable_cores(), parallel.worker_cores()) == (1, 200)


@pytest.mark.parametrize("text", ["0", "500m"])
def test_cores_that_are_no_whole_number_are_refused(text, monkeypatch):
    monkeypatch.setenv("CDNET_CORES", text)
    with pytest.raises(Refusal, match="CDNET_CORES must be a whole number"):
        parallel.usable_cores()


def test_the_decoders_and_the_read_ahead_follow_the_request(monkeypatch):
    monkeypatch.setenv("CDNET_CORES", "6")
    with closing(Prefetcher(ReadingSettings(), batch_size=16, device="cpu")) as prefetcher:
        assert (prefetcher._n_workers, prefetcher._ahead) == (6, 9)


def test_pytorch_keeps_to_a_limit_and_gets_its_threads_back(monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text("100000 100000")
    monkeypatch.setattr(loop, "train_in_this_process", lambda *_: torch.get_num_threads())
    assert launch.pretrain([], quick(processes=1), checkpoints=tmp_path, out=tmp_path, on_progress=print) == 1
    with closing(WorkerThreads()):
        assert torch.get_num_threads() == 1
    assert torch.get_num_threads() == 4
