"""Disks that are really full, and a store that really cannot be written."""

import os
import resource
import shutil
import signal
import subprocess
from functools import partial

import pytest

from tests.faults.injection import WRITES, AtNextWrite, Fill
from tests.faults.lab import COMMANDS, assert_nothing_was_made_twice, contents
from tests.support import cdnet, computed


@pytest.mark.parametrize("events", [("os.mkdir",), pytest.param(WRITES, marks=pytest.mark.slow)], ids=["folder", "any"])
def test_the_disk_fills_before_each_kind_of_write(new_lab, undisturbed, small_disk, events, tmp_path):
    small_disk(new_lab.disk)
    fill, blamed = Fill(new_lab.disk), set()
    fault = AtNextWrite(new_lab.disk, events, fill, tmp_path / "injected")
    for command in COMMANDS:
        while (ended := getattr(new_lab, command)(fault)).status:
            assert "No space left on device" in ended.refusal, fault.injected()[-1]
            assert "failed:" not in ended.stderr and "has no heat map" not in ended.stderr
            blamed.update(
                place for place in (new_lab.store, new_lab.out, new_lab.exported) if str(place) in ended.refusal
            )
            assert str(new_lab.disk) in ended.refusal, fault.injected()[-1]
            fill.file.unlink()
            has_arrived = command == "predict" and "predictions.csv" in contents(new_lab.out)
            if has_arrived:  # The disk filled after that.
                assert contents(new_lab.out) == undisturbed.outcome["out"]
                shutil.rmtree(new_lab.out)
        fill.file.unlink(missing_ok=True)
    assert len(blamed) == 3
    assert new_lab.outcome() == undisturbed.outcome
    assert_nothing_was_made_twice(new_lab, undisturbed)


def test_gc_frees_a_disk_that_is_full(lab, undisturbed, small_disk):
    small_disk(lab.disk)
    shutil.copytree(undisturbed.saved / "disk/store", lab.store)
    Fill(lab.disk)()
    assert "cdnet gc" in lab.run().refusal
    assert lab.gc().result["kinds"]["pack"]["count"] == 6
    assert not any(computed(lab.run().result).values())


def limit_files(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_limit_on_the_size_of_files_is_named(lab):
    shutil.rmtree(lab.store / "evaluate")
    assert f"the store {lab.store}: File too large" in lab.run(partial(limit_files, 100_000)).refusal
    assert not list(lab.store.glob("evaluate/*/*"))


@pytest.mark.parametrize(
    "size", ["64k", *(pytest.param(size, marks=pytest.mark.slow) for size in ("512k", "1m", "3m"))]
)
def test_a_full_tmpdir_stops_a_run_on_a_bucket_and_fails_no_slide(lab, undisturbed, gcs, small_disk, size):
    root = gcs.upload(lab.inputs, gcs.bucket())
    given = "run", "--slides", f"{root}/slides", "--labels", lab.sheet, *lab.settings, "--store", f"{root}/store"
    small_disk(lab.tmpdir, size)
    ended = lab.cdnet(*given)
    assert str(lab.tmpdir) in ended.refusal and "failed:" not in ended.stderr
    small_disk(lab.tmpdir)
    result = lab.cdnet(*given).result
    assert result["metrics"] == undisturbed.results["run"]["metrics"]
    assert [uri.split("/")[-3] for uri in result["features"]] == [
        uri.split("/")[-3] for uri in undisturbed.results["run"]["features"]
    ]


@pytest.fixture
def read_only(lab, mount):
    if mount("--bind", "-o", "ro", lab.store, on=lab.store):
        yield lab
    elif os.geteuid():
        subprocess.run(["chmod", "-R", "a-w", lab.store], check=True)
        yield lab
        subprocess.run(["chmod", "-R", "u+w", lab.store], check=True)
    else:
        pytest.skip("only a mount stops root from writing, and this root may not mount")


def test_a_read_only_store_serves_all_that_it_holds(read_only, undisturbed):
    assert read_only.all_commands() == {}
    assert "read-only" in read_only.results["run"]["stderr"]
    assert read_only.outcome() == undisturbed.outcome
    assert read_only.cdnet("runs", "--store", read_only.store).result


def test_a_read_only_store_refuses_new_work_and_lends_its_model(read_only, undisturbed, tmp_path):
    lab = read_only
    read_only.pairs = ("mil.seed=1",)
    assert f"{lab.store} is read-only, and this has to change its evaluate folder" in lab.run().refusal
    assert "read-only" in lab.gc().refusal
    shutil.rmtree(lab.out)
    lab.new = lab.new.rename(lab.new.with_name("other.svs"))
    assert "--model, --encoder and --features may still name" in lab.predict().refusal
    lab.new, lab.store = lab.new.rename(lab.new.with_name("new.svs")), tmp_path
    assert lab.predict().result
    assert contents(lab.out) == undisturbed.outcome["out"]


@pytest.mark.slow
def test_the_pipelines_own_tasks_run_from_a_read_only_store(read_only, undisturbed):
    result = cdnet("run", "--slides", read_only.slides, "--labels", read_only.sheet, *read_only.options)
    assert not any(computed(result).values())
    assert result["report"] == undisturbed.results["run"]["report"]


def test_a_bucket_that_may_only_be_read_serves_what_it_holds(lab, gcs):
    store = gcs.upload(lab.store, f"{gcs.bucket()}/store")
    given = "embed", "--slides", lab.slides, "--encoder", lab.results["run"]["encoder"], "--store", store
    features = lab.cdnet(*given).result["features"]
    gcs.faults("403", only="^(upload|delete)")
    assert lab.cdnet(*given).result["features"] == features
    assert "is read-only" in lab.cdnet(*given, "--slides", lab.new).refusal
