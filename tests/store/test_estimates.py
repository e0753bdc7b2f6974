"""A dry run's time and disk follow the encoder, the grid and the classifier, and are held to a pod's disk."""

from dataclasses import replace

import numpy as np
import pytest
import timm

from cdnet.artifacts import tile_index
from cdnet.artifacts.workloads import networks_of
from cdnet.config.evaluation import MilSettings
from cdnet.config.known_encoders import KNOWN
from cdnet.config.task import TaskSettings
from cdnet.errors import Refusal
from cdnet.geometry import TileSpec
from cdnet.graph.estimates import estimate
from cdnet.mil.cost import CohortSize, core_seconds
from cdnet.models.counting import count_work
from cdnet.operations.dry_run import dry_run
from cdnet.slide_io import read_time
from cdnet.stages.tile import tile_in_memory
from cdnet.store import partial
from cdnet.store.scratch import SCRATCH_VARIABLE, require_scratch_space
from cdnet.tasks.classification import Classification
from tests.models.helpers import publish
from tests.slides.drawing import glass, paint, write_slide
from tests.support import run_stages, write_bags, write_sheet


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("estimates")
    write_slide(folder / "a.svs", paint(glass(5376, 2688), 0, 0, 5376, 2688), levels=(1, 4, 28))
    return folder


@pytest.fixture(scope="module")
def tiled(plan, home):
    run = plan("tile", home / "store", home / "a.svs")
    return tile_index.stored(run, run.plan.slides)[0]


@pytest.fixture
def embedding(plan, home, tiled):
    """Estimates the embedding of a thousand slides like that one."""

    def embedding(*encoders, pairs=(), **more):
        run = plan("embed", home / "store", home / "a.svs", pairs=pairs, encoders=encoders, execute=False, **more)
        return estimate(run, [tiled] * 1000)

    return embedding


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr(read_time, "_FEWEST_TILES", 10**9)


def test_time_follows_the_architecture_and_disk_the_width(embedding, tiled):
    small, giant = embedding("kaiko-vits16"), embedding("midnight")
    assert giant["hours"] > 40 * small["hours"]
    assert (small["disk_gb"], giant["disk_gb"]) == pytest.approx([tiled.n_tiles * 16 * 4e-6 * n for n in (384, 3072)])
    assert embedding("kaiko-vits16@5x")["disk_gb"] == pytest.approx(small["disk_gb"] / 16)
    overlapping = embedding("kaiko-vits16", pairs=["tiling.overlap=0.5"])
    assert overlapping["hours"] == pytest.approx(4 * small["hours"], rel=0.1)
    assert (small["assumed_gpu"], embedding("midnight", gpus=1)["assumed_gpu"]) == (None, "H100")


def test_a_network_that_two_encoders_share_counts_once(embedding):
    apart, with_fusion = embedding("uni", "phikon"), embedding("uni", "phikon", "uni+phikon")
    assert with_fusion["hours"] == pytest.approx(apart["hours"], rel=0.01)
    assert with_fusion["disk_gb"] == pytest.approx(2 * apart["disk_gb"])


def test_a_known_shape_agrees_with_pytorchs_count():
    stated = KNOWN["lunit"].shape._replace(depth=1).workload()
    counted = count_work(lambda: timm.create_model("vit_small_patch8_224", num_classes=0, depth=1), 224)
    assert (counted.multiply_adds, counted.width) == (stated.multiply_adds, stated.width)


def test_a_model_is_counted_without_its_weights_and_at_its_own_size(plan, home, tmp_path):
    publish(tmp_path / "model", "vit_tiny_patch16_384", depth=1)
    (tmp_path / "model/model.safetensors").unlink()
    run = plan("tile", home / "store", home / "a.svs", execute=False)
    [network] = networks_of(run, f"{tmp_path}/model@20x")
    assert (network.layout.input_px, network.work.width) == (384, 192)

    said = []
    [network] = networks_of(replace(run, listener=said.append), f"{tmp_path}/absent@20x")
    assert network.work.width == 1024 and "for a ViT-L in its place" in said[0].text


def test_decoding_is_timed_in_a_dry_run_with_no_download(gcs, plan, home, tmp_path, monkeypatch):
    monkeypatch.setattr(read_time, "_FEWEST_TILES", 1)
    monkeypatch.setattr(read_time, "_USUAL_SECONDS", -1)
    uri = gcs.upload(home / "a.svs", f"{gcs.bucket()}/a.svs")
    slides, _ = tile_in_memory(plan("tile", tmp_path, home / "a.svs", execute=False))
    run = plan("tile", tmp_path, uri, execute=False)
    slides = [replace(slides[0], slide=run.plan.slides[0])]
    monkeypatch.setattr(read_time, "_TILES_PER_SLIDE", 1)
    monkeypatch.setattr(partial, "BLOCK_BYTES", 4096)
    assert read_time.reading_core_seconds(run, slides, TileSpec()) > 0
    monkeypatch.setattr(partial, "BLOCK_BYTES", 1 << 30)  # No range is worth fetching now.
    assert read_time.reading_core_seconds(run, slides, TileSpec()) < 0
    assert gcs.downloaded(uri) < 0.7 * slides[0].slide.size


def test_evaluation_follows_the_cohort_and_the_classifier():
    def seconds(slides=1000, patches=15e6, width=1536, classifier="dsmil", **settings):
        size = CohortSize(slides, patches, width)
        task = Classification(("a", "b"), TaskSettings(), MilSettings(classifier=classifier, **settings))
        return core_seconds(size, task, 1, has_sites=False, on_gpu=False)

    assert seconds(classifier="mean_pooling") < seconds(classifier="auto") < seconds() / 5
    assert seconds(classifier="auto", sub_bag=2048) > 3 * seconds(classifier="auto")
    for half in ({"slides": 500, "patches": 7.5e6}, {"patches": 7.5e6}, {"width": 768}):
        assert seconds(**half) == pytest.approx(seconds() / 2, rel=0.1)


def test_a_run_that_would_fill_its_pod_is_refused_before_it_embeds(gcs, plan, home, tiled, tmp_path, monkeypatch):
    for number in range(12):
        (tmp_path / f"{number}.svs").write_text(str(number))
    sheet = [("slide_id", "patient_id", "label"), *((n, n, "ab"[n % 2]) for n in range(12))]
    given = {"labels": str(write_sheet(tmp_path / "labels.csv", sheet)), "encoders": ["uni2-h"], "execute": False}
    run = plan("run", f"{gcs.bucket()}/store", tmp_path, **given)
    facts = tiled.facts | {"n_patches": {"4": 1_000_000}}
    slides = [replace(tiled, slide=slide, facts=facts) for slide in run.plan.slides]
    monkeypatch.setenv(SCRATCH_VARIABLE, "100")
    assert estimate(run, slides)["scratch_gb"] == pytest.approx(12e6 * 1536 * 4 / 1e9)
    monkeypatch.setenv(SCRATCH_VARIABLE, "70")
    with pytest.raises(Refusal, match=r"`evaluate` needs 73\.7 GB .* limit is 70 GB.* --scratch-gb to 89"):
        estimate(run, slides)
    with pytest.raises(Refusal, match="--scratch-gb"):
        require_scratch_space(71 * 10**9, "a slide")


def test_given_features_are_estimated_and_held_to_the_limit_too(gcs, plan, tmp_path, monkeypatch):
    bags = write_bags(tmp_path / "bags.parquet", {str(n): np.full((5, 8), n, np.float32) for n in range(12)})
    sheet = [("slide_id", "patient_id", "label"), *((n, n, "ab"[n % 2]) for n in range(12))]
    given = {"labels": str(write_sheet(tmp_path / "labels.csv", sheet)), "features": str(bags), "execute": False}
    run = plan("evaluate", f"{gcs.bucket()}/store", **given)
    found = dry_run(run)["dry_run"]
    assert found["hours"] > 0 and found["scratch_gb"] == 12 * 5 * 8 * 4 / 1e9
    monkeypatch.setenv(SCRATCH_VARIABLE, "1e-6")
    with pytest.raises(Refusal, match="`evaluate` needs"):
        run_stages(run, "evaluate")
