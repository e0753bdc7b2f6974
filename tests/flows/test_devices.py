"""GPUs' processes, played by CPUs."""

import os
import signal
import warnings
from pathlib import Path

import pytest
import torch

from cdnet.config.settings import load_settings
from cdnet.errors import Refusal
from cdnet.stages.runs.run import Plan, Run
from cdnet.stages.tiling import devices


def work(run, jobs, device):
    reader = run.settings.reading.reader
    for job in jobs:
        if job == "doomed" or (job == "crash" and reader == "auto"):
            os.kill(os.getpid(), signal.SIGKILL)
        if job == "spoil" and reader == "auto":
            os.environ["SPOILT"] = "1"
        if "SPOILT" in os.environ:
            raise RuntimeError("an illegal memory access")
        if job == "slow":
            warnings.warn("a fast path gave way", stacklevel=1)
        Path(run.plan.store, job).write_text(reader)
    return {job: "a reason" for job in jobs if job == "bad"}


@pytest.fixture
def share(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "devices", lambda: ["one"])
    monkeypatch.setattr(devices, "_MOST_A_TURN", 2)
    plan, events = Plan(run_id="r", goal="embed", store=str(tmp_path), settings=load_settings(), slides=[]), []
    return lambda *jobs: (
        devices.on_every_device(Run(plan, events.append), "embed", work, jobs, [3] * len(jobs)),
        events,
    )


def test_a_crash_or_a_spoilt_device_costs_no_slide(share, tmp_path):
    failures, events = share("a", "crash", "slow", "bad", "spoil", "b", "c")
    assert failures == {"bad": "a reason"}
    on_cpu = {file.name for file in tmp_path.iterdir() if file.read_text() == "cpu"}
    assert on_cpu == {"a", "crash", "spoil", "b"} and len(list(tmp_path.iterdir())) == 7
    crashed, gave_way, spoilt = (event.text for event in events if event.kind == "warning")
    assert "crashed (Killed)" in crashed and gave_way == "a fast path gave way" and "illegal" in spoilt
    assert (events[-1].done, events[-1].total) == (21, 21)


def test_a_gpu_that_cuda_cannot_start_is_not_used(monkeypatch):
    """Under too old a driver, NVML still counts it."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert devices.devices() == ["cpu"]


def test_a_crash_that_is_no_decoders_stops_the_step(share):
    with pytest.raises(Refusal, match="embed step stopped on one"):
        share("doomed")
