"""The whole pipeline on a bucket against the same on disk, and freeing the store that it leaves."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from typer.testing import CliRunner

from cdnet.artifacts import tile_index
from cdnet.cli.main import app
from cdnet.errors import Refusal
from cdnet.graph import history
from cdnet.operations import garbage
from cdnet.operations.demo import draw_cohort
from cdnet.promotion import registry
from cdnet.store.outputs import Store
from cdnet.store.uris import is_file, join, local_path
from tests.fault_proxy import FAULTS
from tests.support import cdnet, computed, model_in_use, rows, run_stages

PAIRS = ("pretrain.max_steps=2", "pretrain.batch_size=4", "mil.epochs=3", "mil.folds=2", "reading.workers=1")
STEPS = ("tile", "survey", "pack", "pretrain", "embed", "collect", "evaluate", "report", "promote")


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    draw_cohort(folder := tmp_path_factory.mktemp("cohort"), patients=8)
    return folder


@pytest.fixture(scope="module")
def run_here(plan):
    def run_here(cohort, store, *pairs, steps=STEPS):
        run = plan("run", store, f"{cohort}/slides", labels=f"{cohort}/labels.csv", pairs=PAIRS + pairs, execute=False)
        run_stages(run, *steps)
        return run

    return run_here


@pytest.fixture(scope="module")
def local(cohort, run_here, tmp_path_factory):
    return run_here(cohort, tmp_path_factory.mktemp("store"))


@pytest.mark.parametrize("cloud", ["gcs", pytest.param("s3", marks=pytest.mark.slow)], indirect=True)
def test_two_pipelines_racing_on_a_faulty_bucket_give_the_local_results(cloud, cohort, local, run_here):
    root, store = cloud.upload(cohort, cloud.bucket()), f"{cloud.bucket()}/store"
    cloud.faults(*FAULTS, share=0.05)
    given = ["--slides", f"{root}/slides", "--labels", f"{root}/labels.csv", "--store", store, "--preset", "tiny"]
    given += [f"--set={pair}" for pair in PAIRS]
    with ThreadPoolExecutor(2) as pool:
        one, other = pool.map(lambda _: cdnet("run", *given), range(2))
    assert set(cloud.injected) == set(FAULTS)

    cloud.reset()
    expected = local.result()
    for name in ("tiles", "encoder", "features", "feature_set", "predictions", "model"):
        assert one[name] == other[name]
    assert one["metrics"] == expected["metrics"]
    assert rows(local_path(one["predictions"])) == rows(expected["predictions"])
    for ours, theirs in zip(one["features"], expected["features"], strict=True):
        assert ours.split("/")[-3] == theirs.split("/")[-3]
        assert local_path(ours).read_bytes() == Path(theirs).read_bytes()
    assert "data:image/jpeg" in local_path(one["report"]).read_text()
    storage = Store(store).storage
    assert len(registry.Registry(storage, one["project"]).decisions) == 1
    assert garbage.LEFTOVERS not in garbage.find_garbage(storage, days=0).groups

    cloud.reset()
    assert not any(computed(run_here(root, store).result()).values())
    assert not any(cloud.downloaded(place) for place in (f"{root}/slides", f"{store}/embed", f"{store}/tile"))


@pytest.fixture(params=["folder", "gcs", "s3"])
def store(request, local, tmp_path, monkeypatch):
    """A copy of the local run's store, so also one that has been moved."""
    monkeypatch.setattr(garbage, "_SKEW_SECONDS", 0)
    if request.param == "folder":
        return Store(str(shutil.copytree(local.plan.store, tmp_path / "store")))
    cloud = request.getfixturevalue(request.param)
    return Store(cloud.upload(local.plan.store, f"{cloud.bucket()}/store"))


def gc(store, *options):
    done = CliRunner().invoke(app, ["gc", "--store", store.storage.uri(), "--json", *options], catch_exceptions=False)
    return {kind: found["count"] for kind, found in json.loads(done.stdout)["kinds"].items()}


def test_gc_frees_what_it_showed_and_a_kept_model_loses_nothing(store, cohort, local, run_here):
    storage, n_packs = store.storage, sum(slide.pretrains for slide in local.plan.slides)
    run_here(cohort, storage.uri(), "tiling.min_tissue=0.5", steps=STEPS[:2]).finish()
    foreign = ["tile/notes.txt", f"tile/{'a' * 32}/mine", f"slides/{'a' * 32}.svs", f"mine/{'a' * 32}/{'b' * 12}/x"]
    foreign += [f"checkpoints/{key * 32}/epoch-000000001.safetensors" for key in "ac"]  # an MLflow run's id looks so
    checkpoint = f"checkpoints/{'a' * 32}/{'b' * 16}-000000001.safetensors"
    for name in (*foreign, f"embed/{'a' * 32}/{'b' * 12}/features.parquet", checkpoint):
        storage.create(name, b"1")
    before = storage.listing("").keys()
    assert gc(store) == {"pack": n_packs}
    shown = gc(store, "--days=0")
    assert shown == {"leftovers": 1, "checkpoints": 1, "pack": n_packs, "tile": len(local.plan.slides), "slides": 1}
    assert storage.listing("").keys() == before

    assert gc(store, "--days=0", "--delete") == shown
    assert gc(store, "--days=0") == {}
    assert storage.listing("pack").keys() <= {"pack/"} and not storage.read(checkpoint)
    assert not storage.listing(f"embed/{'a' * 32}")
    assert all(storage.read(name) for name in foreign)
    assert is_file(join(model_in_use(storage.uri()), "classifier.safetensors"))
    assert not any(computed(run_here(cohort, storage.uri(), steps=STEPS[:6]).result()).values())


def test_gc_spares_all_that_a_live_run_will_look_for_until_it_is_dead(store, cohort, local, run_here, monkeypatch):
    storage = store.storage
    monkeypatch.setattr(registry, "kept_models", lambda _: [])  # as after six more promotions
    assert {"tile", "pack", "embed", "evaluate"} <= gc(store, "--days=0").keys()
    now = time.time()
    monkeypatch.setattr(history, "start_time", lambda _: now)  # an id tells whole seconds only
    live = run_here(cohort, storage.uri(), steps=())
    time.sleep(1)  # An S3 server tells whole seconds only.
    storage.create(f"embed/{'a' * 32}/{'b' * 12}/features.parquet", b"half")
    assert gc(store, "--days=0", "--delete") == {}

    monkeypatch.setattr(history, "LIVE_DAYS", 0)
    assert {"leftovers", "tile", "pack", "embed", "evaluate"} <= gc(store, "--days=0", "--delete").keys()
    assert not tile_index.stored(live, live.plan.slides)
    assert store.find("encoder", local.result()["encoder"].split("/")[-2])


def test_gc_keeps_results_and_a_model_that_was_never_judged(store, local):
    store.storage.delete(store.storage.listing(f"projects/{local.plan.project}/models"))
    assert gc(store, "--days=0", "--delete").keys() == {"tile", "pack", "embed", "slides", "feature_set"}
    for place in ("predictions", "report"):
        assert is_file(local.result()[place].replace(local.plan.store, store.storage.uri()))


def test_gc_puts_everything_back_if_a_run_begins_meanwhile(store, cohort, run_here, monkeypatch):
    storage, delete = store.storage, store.storage.delete
    before, found = storage.listing("pack").keys(), garbage.find_garbage(storage, days=0)
    monkeypatch.setattr(storage, "delete", lambda names: (delete(names), run_here(cohort, storage.uri(), steps=())))
    with pytest.raises(Refusal, match="nothing was removed"):
        found.remove()
    assert before and storage.listing("pack").keys() == before


def test_gc_removes_a_link_and_not_what_it_leads_to(plan, cohort, tmp_path):
    mine = shutil.copytree(cohort / "slides", tmp_path / "mine")
    plan("tile", tmp_path / "store", mine, execute=False).finish()
    store, before = Store(str(tmp_path / "store")), sorted(mine.iterdir())
    output, _ = store.ensure("heatmap", "a" * 32, lambda _: None)
    Path(output.uri("slides")).symlink_to(mine)
    assert gc(store, "--days=0", "--delete") == {"heatmap": 1}
    assert sorted(mine.iterdir()) == before and not store.storage.children("heatmap")


def test_gc_refuses_a_folder_that_is_no_store(tmp_path):
    with pytest.raises(Refusal, match="not a cdnet store"):
        gc(Store(str(tmp_path)))
