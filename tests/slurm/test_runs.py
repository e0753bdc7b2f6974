"""Whole commands on a real Slurm, beside the same commands on this machine."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import cdnet as package
from cdnet import api
from tests.servers import wait_for
from tests.slurm.cluster import slurm
from tests.slurm.lab import log_in, outputs, pairs
from tests.support import QUICK, cdnet, computed, read_sheet, refused, rows, write_sheet

LONG = pairs("pretrain.max_steps=24", "pretrain.epochs=1000")
"""Pre-training that lasts long enough to be interrupted."""
ENDLESS = pairs("pretrain.max_steps=100000", "pretrain.epochs=1000000")

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def packed_store(cohort, tmp_path_factory):
    store = tmp_path_factory.mktemp("packed")
    cdnet("pretrain", "--slides", cohort / "slides", "--labels", cohort / "labels.csv", *QUICK, "--store", store)
    shutil.rmtree(store / "encoder")
    return store


@pytest.fixture
def packed(lab, packed_store):
    """Both stores start with tile indices and packs, so the first job is that of pre-training."""
    for store in (lab.store, lab.local_store):
        shutil.copytree(packed_store, store)


@slow
def test_a_cancelled_and_then_requeued_command_gives_the_local_results(lab):
    """The first job is cancelled while it waits. The next command's is requeued while it runs."""
    held = lab.start("tile", *lab.slides, *lab.on_slurm("slurm.options=hold"))
    wait_for(lambda: "Submitted 2 Slurm jobs" in held.said)
    slurm("scancel", lab.jobs()[0].partition("_")[0])
    assert "(tile) was cancelled" in held.refusal()

    again = lab.start("tile", *lab.slides, *lab.on_slurm())
    slurm("scontrol", "requeue", lab.running_job("tile"))
    assert computed(again.result()) == {"tile": 12}
    assert "was requeued" in again.said

    cdnet("tile", *lab.slides, "--store", lab.local_store)
    assert len(outputs(lab.store)) == 12 and outputs(lab.store) == outputs(lab.local_store)
    submitted = lab.jobs()
    assert computed(cdnet("tile", *lab.slides, *lab.on_slurm())) == {"tile": 0}
    assert lab.jobs() == submitted
    assert not (lab.folder / "injected").exists()


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("slurm.partition=absent", "invalid partition specified: absent"),
        ("slurm.gpus=2", "set slurm.gpus=0"),
        ("slurm.nodes=3", "a job for pre-training"),
        ("slurm.options=wrong=1", "unrecognized option '--wrong=1'"),
        ("slurm.image=absent.sif", "which is no file"),
    ],
)
def test_what_slurm_would_not_run_is_refused_before_planning(lab, setting, cause):
    with pytest.raises(package.Refusal, match=cause):
        api.tile(lab.slides[1], store=lab.store, settings=[*lab.on_slurm(setting)[3::2]])
    assert not lab.store.exists()


@slow
def test_a_run_and_its_prediction_equal_the_local_ones_after_interruptions(lab):
    """Pre-training is cancelled once and requeued once, and so is a shard of the embedding."""
    arguments = ("run", *lab.cohort, *LONG, *lab.on_slurm())
    first = lab.start(*arguments)
    job, _ = lab.training_job()
    slurm("scancel", job)
    message = first.refusal()
    assert f"Slurm job {job} (pretrain) was cancelled" in message and log_in(message).is_file()

    second = lab.start(*arguments)
    job, step = lab.training_job()
    slurm("scontrol", "requeue", job)
    wait_for(lambda: any(lab.store.glob("embed/*/manifest-*")), seconds=300, pause=0.01)
    slurm("scontrol", "requeue", lab.running_job("embed"))
    result = second.result()
    assert result["work"]["pretrain"]["resumed_from_step"] >= step
    assert second.said.count("was requeued") == second.said.count("resumes from its checkpoint") == 2

    local = cdnet("run", *lab.cohort, *LONG, "--store", lab.local_store)
    assert outputs(lab.store) == outputs(lab.local_store)
    assert result["metrics"] == local["metrics"] and result.keys() >= local.keys() - {"stderr"}
    assert not any(computed(cdnet("run", *lab.cohort, *LONG, "--store", lab.store)).values())

    predicted = cdnet("predict", *lab.slides, "--model", result["model"], "--out", lab.folder / "out", *lab.on_slurm())
    expected = cdnet("predict", *lab.slides, "--model", local["model"], "--store", lab.local_store)
    assert rows(predicted["predictions"]) == rows(expected["predictions"])
    assert len(list((lab.folder / "out/heatmaps").iterdir())) == 12


@slow
def test_two_nodes_pretrain_as_two_local_processes_do_although_they_are_preempted(lab, packed):
    started = lab.start("pretrain", *lab.cohort, *LONG, *lab.on_slurm("slurm.nodes=2"))
    _, step = lab.training_job()
    assert lab.jobs("pretrain", fields="%N") == ["node[1-2]"]
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    assert started.result()["work"]["pretrain"]["resumed_from_step"] >= step
    assert "was requeued" in started.said

    cdnet("pretrain", *lab.cohort, *LONG, *pairs("pretrain.processes=2"), "--store", lab.local_store)
    assert outputs(lab.store) == outputs(lab.local_store)


@slow
@pytest.mark.parametrize("partition", ["graceful", "scavenger"])
def test_pretraining_goes_on_however_the_partition_preempts(lab, packed, partition):
    """The first gives a grace time, and the second cancels in place of requeueing."""
    started = lab.start("pretrain", *lab.cohort, *LONG, *lab.on_slurm(f"slurm.partition={partition}", "slurm.shards=1"))
    _, step = lab.training_job()
    slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    assert started.result()["work"]["pretrain"]["resumed_from_step"] >= step


@slow
def test_pretraining_is_queued_again_at_its_time_limit_and_a_kill_is_explained(lab, packed):
    started = lab.start("pretrain", *lab.cohort, *ENDLESS, *lab.on_slurm("slurm.shards=1"))
    job, _ = lab.training_job()
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=4")
    wait_for(lambda: "resumes from its checkpoint" in started.said, seconds=300)
    assert f"Slurm job {job} (pretrain) stopped for its time limit" in started.said

    # The kernel ends a process that takes too much memory in the same way.
    os.kill(lab.task_process().pid, signal.SIGKILL)
    message = started.refusal()
    assert "most likely for its memory. Raise slurm.memory_gb, which is 2" in message
    assert log_in(message).is_file()


@slow
def test_a_study_of_two_encoders_equals_the_local_one(lab, packed):
    study = ("study", *lab.cohort, "--encoder", "cdnet", "--encoder", "vit@5x")
    result = cdnet(*study, *lab.on_slurm("slurm.shards=1"))
    assert (len(lab.jobs("pretrain")), len(lab.jobs("evaluate"))) == (2, 2)
    assert computed(result) == computed(cdnet(*study, "--store", lab.local_store))
    assert outputs(lab.store) == outputs(lab.local_store)


@slow
def test_several_targets_get_a_job_each_and_only_gpu_jobs_get_gpus(lab, cohort):
    header, *body = read_sheet(cohort / "labels.csv")
    sheet = write_sheet(lab.folder / "two.csv", [[*header, "grade"], *([*row, row[2][::-1]] for row in body)])
    run = ("run", *lab.slides, "--labels", sheet, *lab.cohort[4:], *pairs("cohort.label_column=[label, grade]"))
    gpus = ("slurm.gpus=1", "slurm.gpu_type=mock", "slurm.gpu_partition=gpu", "slurm.partition=default")
    result = cdnet(*run, *lab.on_slurm(*gpus, "slurm.shards=1"))
    assert lab.jobs("evaluate", fields="%P %b") == ["gpu gres:gpu:mock:1"] * 2
    assert lab.jobs("pack", fields="%P %b") == ["batch N/A"]
    local = cdnet(*run, "--store", lab.local_store)
    assert result["targets"].keys() == local["targets"].keys() == {"label", "grade"}
    assert outputs(lab.store) == outputs(lab.local_store)


@slow
def test_only_a_shard_with_new_slides_gets_a_job(lab, cohort):
    cdnet("tile", *(f"--slides={path}" for path in sorted(cohort.glob("slides/*"))[1:]), "--store", lab.store)
    assert computed(cdnet("tile", *lab.slides, *lab.on_slurm("slurm.shards=3"))) == {"tile": 1}
    assert len(lab.jobs()) == 1


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGTERM], ids=lambda number: number.name)
def test_a_command_that_is_stopped_cancels_its_jobs(lab, number):
    arguments = ("tile", *lab.slides, *lab.on_slurm("slurm.options=hold"))
    started = lab.start(*arguments, prefix=("env", "--default-signal"))
    wait_for(lambda: lab.jobs())
    started.send_signal(number)
    assert started.wait(60) == 128 + number
    assert set(lab.jobs(fields="%T")) == {"CANCELLED"}


@slow
def test_under_nohup_and_inside_a_job_a_command_goes_on(lab, monkeypatch):
    for name, value in {"SLURM_MEM_PER_CPU": "99999", "SBATCH_PARTITION": "absent", "SQUEUE_PARTITION": "gpu"}.items():
        monkeypatch.setenv(name, value)
    started = lab.start("tile", *lab.slides, *lab.on_slurm(), prefix=["nohup"])
    wait_for(lambda: "Submitted" in started.said)
    started.send_signal(signal.SIGHUP)
    assert computed(started.result()) == {"tile": 12}


@slow
def test_the_job_of_a_killed_command_saves_a_checkpoint_and_stops(lab, packed, monkeypatch):
    quick = "from cdnet.executors import heartbeat; heartbeat.BEAT_SECONDS, heartbeat.PATIENCE_SECONDS = 0.2, 5"
    (lab.folder / "sitecustomize.py").write_text(f"import sys\nif 'multiprocessing' not in str(sys.orig_argv): {quick}")
    monkeypatch.setenv("PYTHONPATH", str(lab.folder), prepend=os.pathsep)
    started = lab.start("pretrain", *lab.cohort, *ENDLESS, *lab.on_slurm("slurm.shards=1"))
    lab.training_job()
    started.kill()
    wait_for(lambda: lab.jobs("pretrain", "failed"), pause=0.5)
    assert any(lab.store.glob("checkpoints/*/*"))


@slow
def test_a_job_that_would_never_start_is_cancelled(lab):
    assert "PartitionTimeLimit. Lower slurm.hours" in refused("tile", *lab.slides, *lab.on_slurm("slurm.hours=13"))
    assert set(lab.jobs(fields="%T")) == {"CANCELLED"}


@slow
def test_folders_that_the_nodes_cannot_see_are_named(lab, cluster):
    unseen = cluster / "login-only"
    slides = shutil.copytree(lab.slides[1], unseen / "slides")
    assert f"cannot see the slides in {slides}" in refused("tile", "--slides", slides, *lab.on_slurm())
    assert "Set slurm.folder" in refused("tile", *lab.slides, *lab.on_slurm(f"slurm.folder={unseen}/logs"))
    lab.store = unseen / "store"
    message = refused("tile", *lab.slides, *lab.on_slurm())
    assert "cannot see the store" in message and log_in(message).is_file()


@slow
def test_a_job_that_crashes_is_reported_with_its_traceback(lab, monkeypatch):
    crash = "import cdnet.executors.remote as remote; remote.run_stage = lambda *_: 1 / 0"
    (lab.folder / "sitecustomize.py").write_text(crash)
    monkeypatch.setenv("PYTHONPATH", str(lab.folder), prepend=os.pathsep)
    message = lab.start("tile", *lab.slides, *lab.on_slurm()).refusal()
    assert "failed with exit code 1" in message and "ZeroDivisionError" in message
    assert "Traceback" in log_in(message).read_text()


@slow
def test_jobs_run_in_an_apptainer_image(lab, packed, cohort, monkeypatch):
    """The image is nearly empty. Its python3 is a script that starts this one, whose folders are bound into it."""
    if not shutil.which("apptainer"):
        pytest.skip("apptainer is not installed")
    root = lab.folder / "image"
    (root / "opt/bin").mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    checkout = Path(package.__file__).parents[1]
    python = root / "opt/bin/python3"
    python.write_text(
        f'#!/bin/sh\nshift\necho "in $APPTAINER_NAME"\nPYTHONPATH={checkout} exec {sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    slurm("apptainer", "build", lab.folder / "cdnet.sif", root)
    bound = dict.fromkeys(
        ["/usr", checkout, sys.base_prefix, Path(sys.prefix).resolve(), f"{lab.folder}/scratch:/var/tmp"]
    )
    (lab.folder / "scratch").mkdir()
    monkeypatch.setenv("APPTAINER_BIND", ",".join(map(str, bound)))
    monkeypatch.setenv("APPTAINERENV_PREPEND_PATH", "/opt/bin")
    monkeypatch.setenv("APPTAINER_NO_PRIVS", "1")  # The tests run as root, and a cluster's users do not.
    monkeypatch.setenv("APPTAINER_NO_MOUNT", "tmp,cwd")  # Otherwise it would see all the tests' folders anyway.
    image = lab.on_slurm(f"slurm.image={lab.folder}/cdnet.sif", "slurm.shards=1")
    assert "APPTAINER_BIND" in refused("tile", *lab.slides, *image, *pairs("tiling.min_tissue=0.3"))

    monkeypatch.setenv("APPTAINER_BIND", str(cohort), prepend=",")
    assert computed(cdnet("tile", *lab.slides, *image, *pairs("tiling.min_tissue=0.3"))) == {"tile": 12}
    started = lab.start("pretrain", *lab.cohort, *LONG, *image)
    job, step = lab.training_job()
    slurm("scontrol", "requeue", job)
    assert started.result()["work"]["pretrain"]["resumed_from_step"] >= step
    assert all("in cdnet.sif" in log.read_text() for log in lab.logs.glob("*/*_log.out"))
    cdnet("pretrain", *lab.cohort, *LONG, "--store", lab.local_store)
    assert outputs(lab.store).items() >= outputs(lab.local_store).items()
