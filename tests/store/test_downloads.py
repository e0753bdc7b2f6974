"""How many bytes of a bucket's slides a run downloads, when the slide cache holds only one slide."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from cdnet.artifacts.maps import SlideView
from cdnet.config.storage import StorageSettings
from cdnet.executors import remote
from cdnet.graph.run import Run
from cdnet.models.folder import save_encoder
from cdnet.report.tile_map import PatchMap
from cdnet.slide_io.ranged import SlideCopy
from cdnet.slide_io.slide_cache import SlideCache
from cdnet.slides.workers import Workers
from cdnet.store import partial
from tests.models.helpers import publish, untrained
from tests.slides.drawing import damage, glass, paint, write_slide
from tests.support import write_sheet

PAIRS = ("storage.slide_cache_gb=1e-6", "mil.classifier=mean_pooling", "mil.folds=2", "predict.top_tiles=1")
SCORES = SimpleNamespace(shown_class=None)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """These slides are a thousandth of the usual size."""
    monkeypatch.setattr(partial, "BLOCK_BYTES", 1024)


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """Each slide is a strip that is long enough for its overview to come from a smaller level."""
    folder = tmp_path_factory.mktemp("cohort")
    (folder / "slides").mkdir()
    strip = glass(16384, 896)
    for number in range(8):
        write_slide(folder / f"slides/{number}.svs", paint(strip, 900, 0, 4480 + number, 896), levels=(1, 8, 32))
    write_sheet(folder / "labels.csv", [("slide_id", "patient_id", "label"), *((n, n, "ab"[n % 2]) for n in range(8))])
    save_encoder(untrained("vit@20x"), folder / "vit@20x")
    return folder


def whole_downloads(cloud, uri, size):
    """Counts the requests that fetched all of an object. Each of these slides fits in one."""
    return sum(request.size == size for request in cloud.requests if request.kind == "download" and request.uri == uri)


def as_pods(run):
    """Runs each shard and stage as a pod does, which starts from the stored plan alone."""
    for stage in run.plan.stages:
        for task in remote.list_tasks(Run.open(run.uri, lambda _: None), stage):
            remote.run_stage(Run.open(task.plan, lambda _: None), stage, task.shard)
    remote.run_stage(Run.open(run.uri, lambda _: None), stage)
    return run.result()


@pytest.fixture(scope="module")
def model(plan, cohort):
    given = {"labels": str(cohort / "labels.csv"), "encoders": [str(cohort / "vit@20x")], "pairs": PAIRS}
    return plan("run", cohort / "store", cohort / "slides", **given).result()["model"]


def assert_downloaded(cloud, uris, folder, times):
    """Beyond the whole downloads, there are the ranges of tiling and of the heat maps, each read twice."""
    for uri in uris:
        size = (folder / uri.rpartition("/")[2]).stat().st_size
        assert whole_downloads(cloud, uri, size) == times
        assert cloud.downloaded(uri) < (times + 0.75) * size


@pytest.mark.slow
def test_a_prediction_downloads_each_slide_once_with_its_top_patches(cloud, plan, cohort, model, tmp_path):
    root = cloud.bucket()
    uris = [cloud.upload(cohort / f"slides/{number}.svs", f"{root}/{number}.svs") for number in range(2)]
    run = plan("predict", tmp_path, root, model=model, pairs=PAIRS, execute=False)
    assert cloud.downloaded() == sum(slide.size for slide in run.plan.slides) * ("s3:" in root)  # for the checksums
    cloud.requests.clear()
    maps = as_pods(run)["heatmaps"]
    assert len(maps) == 2 and all(any(Path(folder).glob("top*")) for folder in maps.values())
    assert_downloaded(cloud, uris, cohort / "slides", times=1)


def test_encoders_at_two_scales_share_one_download(gcs, plan, cohort, tmp_path):
    root = gcs.bucket()
    uris = [gcs.upload(cohort / f"slides/{number}.svs", f"{root}/{number}.svs") for number in range(2)]
    coarse = tmp_path / "coarse"
    publish(coarse, "vit_tiny_patch16_224", stored={"depth": 1}, depth=1)
    run = plan("embed", tmp_path / "store", root, pairs=PAIRS, encoders=[str(cohort / "vit@20x"), f"{coarse}@5x"])
    assert run.result()["work"]["embed"]["computed"] == 4
    assert_downloaded(gcs, uris, cohort / "slides", times=1)


@pytest.mark.slow
def test_a_run_in_pods_downloads_each_slide_once(cloud, plan, cohort):
    root = cloud.upload(cohort / "slides", cloud.bucket())
    given = {"labels": str(cohort / "labels.csv"), "encoders": [str(cohort / "vit@20x")], "pairs": PAIRS}
    assert as_pods(plan("run", f"{cloud.bucket()}/store", root, shards=2, execute=False, **given))["report"]
    uris = [f"{root}/{number}.svs" for number in range(8)]
    assert_downloaded(cloud, uris, cohort / "slides", times=2 if "s3:" in root else 1)


@pytest.mark.parametrize("is_damaged", [False, True])
def test_top_patches_by_ranges_are_those_on_disk(gcs, plan, cohort, tmp_path, is_damaged):
    path = tmp_path / "a.svs"
    path.write_bytes((cohort / "slides/0.svs").read_bytes())
    if is_damaged:  # The overview then needs the full scan.
        damage(path, [(0, 0)], "noise", page=1)
    uri = gcs.upload(path, f"{gcs.bucket()}/a.svs")
    patches = PatchMap(np.array([[0, 0], [1000, 255], [16160, 672]]), 224, {None: np.arange(3.0)}, SCORES)
    views = []
    with SlideCache(StorageSettings()) as cache, Workers(1, 60) as workers:
        for place in (path, uri):
            [slide] = plan("tile", tmp_path / "store", place, execute=False).plan.slides
            with SlideCopy(slide, cache) as copy:
                views.append(SlideView.read(copy, patches, 3, workers, "auto"))
    local, fetched = views
    assert whole_downloads(gcs, uri, path.stat().st_size) == is_damaged
    assert is_damaged or gcs.downloaded(uri) < path.stat().st_size / 2
    assert np.array_equal(local.overview, fetched.overview)
    assert local.top.keys() == fetched.top.keys() == {0, 1, 2}
    assert all(np.array_equal(local.top[row], fetched.top[row]) for row in local.top)
