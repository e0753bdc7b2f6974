"""The processes that drive GPUs, tested on CPUs."""

import os
import signal
import time
import warnings
from pathlib import Path

import pytest

from cdnet import compute
from cdnet.config.settings import load_settings
from cdnet.errors import Refusal
from cdnet.graph.plan import Plan
from cdnet.graph.run import Run
from cdnet.slide_io import devices


def work(run, jobs, device):
    reader = run.settings.reading.reader
    for job in jobs:
        if job == "doomed" or (job == "crash" and reader == "auto"):
            os.kill(os.getpid(), signal.SIGKILL)
        if job == "spoil" and reader == "auto":
            os.environ["SPOILT"] = "1"
        if "SPOILT" in os.environ:
            raise RuntimeError("an illegal memory access")
        if job == "hang" and reader == "auto":
            time.sleep(600)
        for done in range(7 * (job == "steady")):  # longer in all than the time limit
            time.sleep(1)
            run.progress("embed", done, 7)
        if job == "slow":
            warnings.warn("the bucket is slow", stacklevel=1)
            compute.fall_back("a fast path fell back")
        Path(run.plan.store, job).write_text(reader)
    return {job: "a reason" for job in jobs if job == "bad"}


@pytest.fixture
def share(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "devices", lambda: ["one"])
    monkeypatch.setattr(devices, "_MAX_JOBS_PER_CHUNK", 2)

    def share(*jobs, settings=()):
        plan = Plan(run_id="r", goal="embed", store=str(tmp_path), settings=load_settings(pairs=settings), slides=[])
        events = []
        return devices.on_every_device(Run(plan, events.append), "embed", work, jobs, [3] * len(jobs)), events

    return share


def test_a_crash_or_a_spoilt_device_costs_no_slide(share, tmp_path):
    told = []
    with compute.recording(told.append):
        failures, events = share("a", "crash", "slow", "bad", "spoil", "b", "c")
    assert failures == {"bad": "a reason"}
    on_cpu = {file.name for file in tmp_path.iterdir() if file.read_text() == "cpu"}
    assert on_cpu == {"a", "crash", "spoil", "b"} and len(list(tmp_path.iterdir())) == 7
    crashed, fell_back, spoilt = (fact.text for fact in told)
    assert [event.text for event in events if event.kind == "warning"] == ["the bucket is slow"]
    assert "crashed (Killed)" in crashed and fell_back == "a fast path fell back"
    assert spoilt.startswith("On one, RuntimeError: an illegal memory access.")
    assert (events[-1].done, events[-1].total) == (21, 21)


@pytest.mark.slow
def test_a_device_that_makes_no_progress_is_started_anew(share, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "_QUIET_SECONDS", 5)
    with pytest.warns(UserWarning, match="no answer in 6 s"):
        failures, _ = share("a", "steady", "hang", "b", settings=["reading.timeout_seconds=1"])
    assert failures == {}
    readers = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert readers == {"a": "auto", "steady": "auto", "hang": "cpu", "b": "cpu"}


def test_a_crash_that_happens_without_gpu_decoding_too_stops_the_step(share):
    with pytest.raises(Refusal, match="embed step stopped on one"):
        share("doomed")
