"""What needs no Slurm, and the endings that the tests' Slurm cannot bring about."""

import os
import shlex
from types import SimpleNamespace

import pytest

from cdnet import api
from cdnet.config.settings import load_settings
from cdnet.config.slurm import SlurmSettings
from cdnet.errors import Refusal
from cdnet.events import Event
from cdnet.executors.slurm import job
from cdnet.executors.slurm.client import JobStatus
from cdnet.executors.slurm.folder import private_folder
from cdnet.executors.slurm.logs import Log
from cdnet.executors.slurm.resources import sbatch_options
from cdnet.executors.slurm.submission import python_command
from cdnet.executors.slurm.tasks import Task

ON_SLURM = load_settings(pairs=["slurm.partition=cpu"])


@pytest.mark.parametrize(
    ("pair", "cause"),
    [
        ("slurm.account=lab\ntouch x", "only letters"),
        ('slurm.options=["comment=a\\ntouch x"]', "no quote, backslash or line break"),
        ("slurm.options=[time=5]", "set slurm.hours"),
        ("slurm.options=[array=1-9]", "could not follow"),
        ("slurm.partition=", "slurm.gpus has no effect until slurm.partition"),
    ],
)
def test_settings_that_would_break_a_script_or_be_ignored_are_refused(pair, cause):
    with pytest.raises(Refusal, match=cause):
        load_settings(pairs=["slurm.partition=cpu", "slurm.gpus=2", pair])


def test_a_machine_without_slurm_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Refusal, match="sbatch is not on PATH"):
        api.tile(tmp_path, store=tmp_path / "store", settings={"slurm.partition": "cpu"})


def test_a_folder_that_others_could_change_is_refused(tmp_path):
    settings = SlurmSettings(partition="cpu", folder=str(tmp_path / "lab/jobs"))
    assert private_folder(settings).stat().st_mode & 0o777 == 0o700
    for path in (tmp_path / "lab/jobs", tmp_path / "lab"):
        path.chmod(0o777)
        with pytest.raises(Refusal, match=f"Other users can change {path},"):
            private_folder(settings)
    with pytest.raises(Refusal, match="no %"):
        private_folder(SlurmSettings(partition="cpu", folder=str(tmp_path / "%j")))


def test_pretraining_gets_cores_and_memory_for_each_gpu():
    settings = SlurmSettings(partition="cpu", gpu_partition="gpu", gpus=4, nodes=2)
    names = ("partition", "nodes", "gres", "cpus-per-task", "mem")
    asked = {kind: list(map(sbatch_options(settings, kind).get, names)) for kind in ("cpu", "gpu", "launcher")}
    assert asked == {
        "cpu": ["cpu", 1, None, 8, "32G"],
        "gpu": ["gpu", 1, "gpu:1", 8, "32G"],
        "launcher": ["gpu", 2, "gpu:4", 32, "128G"],
    }


def test_a_container_gets_the_gpus_and_no_mount_of_a_bucket(tmp_path):
    command = python_command(SlurmSettings(partition="cpu", image="/cdnet.sif"), True, tmp_path, "gs://bucket/store")
    mount = f"type=bind,source={tmp_path},destination={tmp_path}"
    assert shlex.join(command) == f"apptainer exec --nv --mount {mount} /cdnet.sif python3 -I"


def test_a_job_refuses_another_version_of_cdnet():
    with pytest.raises(Refusal, match=r"the command has 0\.0\.1"):
        job._open(job.Order(os.devnull, "tile", 0, os.devnull, "0.0.1"))


def test_a_log_is_read_in_whole_lines(tmp_path):
    log = Log(tmp_path / "log")
    line = Event("note", "whole").as_line()
    log.path.write_text(f"{line[:20]}\n{line[:30]}")
    assert log.new_events() == []
    log.path.write_text(f"{line[:20]}\n{line}\n")
    assert log.new_events() == [Event("note", "whole")] and log.new_events() == []


@pytest.fixture
def task(tmp_path):
    return Task(
        SimpleNamespace(settings=ON_SLURM, note=lambda _: None), "embed", 0, job_id="7", _logs=[Log(tmp_path / "log")]
    )


def test_a_job_that_is_out_of_memory_names_the_setting(task):
    with pytest.raises(Refusal, match=r"job 7 \(embed\) ran out of memory. Raise slurm.memory_gb, which is 32"):
        task.check_ended(JobStatus("OUT_OF_MEMORY"))


def test_jobs_that_time_out_are_queued_again_only_while_they_get_further(task):
    def end(state, done):
        task.progress = Event("progress", "", "embed", done, 100)
        task.check_ended(JobStatus(state))

    for done in range(1, 6):
        end("TIMEOUT", done)
    for state in ["PREEMPTED"] * 5 + ["NODE_FAIL", "TIMEOUT"]:
        end(state, 5)
    with pytest.raises(Refusal, match=r"reached its time limit, and the last 3 jobs got no further.*slurm.hours"):
        end("TIMEOUT", 5)
