"""The paths that only large bags and large cohorts take, on small data with lowered limits."""

import io
import json
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from typer.testing import CliRunner

import cdnet
from cdnet.artifacts.feature_set import open_features
from cdnet.cli.main import app
from cdnet.config.evaluation import MilSettings
from cdnet.mil import batches, fitting, parquet_bags, stack, stepping, training_bags
from cdnet.mil.networks import NETWORKS
from cdnet.mil.networks.base import Dropout
from cdnet.mil.recipes import recipes_for
from cdnet.operations import garbage
from cdnet.store.outputs import Store
from cdnet.store.scratch import scratch_folder
from cdnet.tasks.classification import Classification
from tests.mil.reference import as_bags, fit_classes
from tests.mil.test_training import logits, toy
from tests.support import write_bags, write_sheet


@pytest.mark.parametrize("kind", NETWORKS)
def test_folded_weights_and_steps_in_pieces_train_as_the_reference_path(kind, monkeypatch):
    def hide_every_third(self, x):
        return x * (torch.arange(x.shape[-1]) % 3 > 0) if self.training else x

    monkeypatch.setattr(Dropout, "forward", hide_every_third)
    bags, labels, members = toy(12, 3)
    bags = [3 * bag + 5 for bag in bags]
    settings = {"classifier": kind, "epochs": 2, "batch_size": 6, "whiten": True, "lr": 1e-3}
    expected = fit_classes(bags, labels, members, **settings)
    expected_logits = logits(expected, bags)
    monkeypatch.setattr(stack, "_MAX_NUMBERS_TO_STANDARDISE", 0)
    monkeypatch.setattr(stepping, "_MAX_CPU_NUMBERS", 100)
    np.testing.assert_allclose(logits(expected, bags), expected_logits, atol=1e-4)
    found = fit_classes(bags, labels, members, **settings)
    np.testing.assert_allclose(logits(found, bags), expected_logits, atol=2e-3)


def test_features_far_from_zero_are_not_folded(monkeypatch):
    bags, labels, members = toy()
    bags = [bag + 4096 for bag in bags]
    fitted = fit_classes(bags, labels, members, epochs=1)
    expected = logits(fitted, bags)
    monkeypatch.setattr(stack, "_MAX_NUMBERS_TO_STANDARDISE", 0)
    np.testing.assert_array_equal(logits(fitted, bags), expected)


@pytest.mark.parametrize("rounds", [False, True])
def test_a_large_bag_keeps_its_order_and_its_moments(rounds, monkeypatch):
    monkeypatch.setattr(training_bags, "_NUMBERS_AT_ONCE", 1000)
    monkeypatch.setattr(training_bags, "_MAX_NUMBERS_IN_SINGLE_PRECISION", 0 if rounds else 10**9)
    rng = np.random.default_rng(0)
    slides = [rng.normal(size, 500, (size, 3)).astype(np.float16).astype(np.float32) for size in (5, 2000, 3000, 700)]
    bags = as_bags(slides, slides_per_bag=[1, 2, 1])
    assert bags.dtype == (np.float16 if rounds else np.float32)
    for index, bag in enumerate([slides[0], np.concatenate(slides[1:3]), slides[3]]):
        np.testing.assert_array_equal(bags[index], bag)
        np.testing.assert_array_equal(bags.patches(index, [4, 0, 4]), bag[[4, 0, 4]])
        np.testing.assert_allclose([bags.means[index], bags.variances[index]], [bag.mean(0), bag.var(0)], rtol=1e-3)


def test_a_sub_bag_of_a_large_bag_is_one_run_of_the_file_and_spans_the_slide(monkeypatch):
    monkeypatch.setattr(batches, "_MAX_BYTES_IN_MEMORY", 0)
    bags = as_bags([np.arange(15_000, dtype=np.float32)[:, None]])
    asked = []
    monkeypatch.setattr(bags, "rows", lambda wanted, read=bags.rows: asked.append(wanted) or read(wanted))
    rng = np.random.default_rng(0)
    taken = np.array([batches.Batches(bags).take(np.array([0]), 256, rng).features.cpu().ravel() for _ in range(200)])
    assert max((np.diff(wanted) != 1).sum() for wanted in asked) <= 1  # A run may wrap around the bag's end.
    assert np.diff(np.sort(taken)).min() > 0 and np.diff(np.sort(taken)).max() < 4 * 15_000 / 256
    assert len(np.unique(taken)) > 14_000


def test_detection_takes_larger_sub_bags_the_fewer_slides_there_are():
    task = Classification(["normal", "tumor"], mil=MilSettings(classifier="auto"))
    assert [recipes_for(task, np.full(slides, 15_000))[0].sub_bag for slides in (80, 800)] == [2500, 512]


def test_one_parquet_file_is_read_in_little_memory_even_with_one_row_group(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_bags, "_VALUES_PER_READ", 2**16)
    values = np.random.default_rng(0).random(2**23, np.float32)
    table = pa.table({"slide_id": ["s"] * 2**11, "features": pa.FixedSizeListArray.from_arrays(values, 2**12)})
    pq.write_table(table, tmp_path / "f", compression="none", use_dictionary=False)
    before = pa.total_allocated_bytes()
    held = [pa.total_allocated_bytes() - before for _ in parquet_bags.parquet_parts(tmp_path / "f")]
    assert max(held) < values.nbytes / 4


def write_cohort(folder, patches):
    bags = {f"s{n}": np.random.default_rng(n).normal(n % 2, 1, (patches, 4)).astype(np.float32) for n in range(20)}
    sheet = [(name, f"p{n}", "ab"[n % 2], f"h{n // 2 % 3}") for n, name in enumerate(bags)]
    return bags, write_sheet(folder / "l.csv", [("slide_id", "patient_id", "label", "site"), *sheet])


def test_features_in_a_bucket_give_way_to_the_scratch_file_and_come_back_when_needed(gcs, tmp_path, monkeypatch):
    bags, sheet = write_cohort(tmp_path, 3)
    root = f"{gcs.bucket()}/features"
    for name, bag in bags.items():
        with h5py.File(data := io.BytesIO(), "w") as file:
            file["features"] = bag
        gcs.put(f"{root}/copied-{name}.h5", data.getvalue())
    sheet.write_text(sheet.read_text().replace("\ns", "\ncopied-s"))
    features = open_features(root)
    assert list(scratch_folder().rglob("copied-*"))
    cdnet.evaluate(features=root, labels=sheet, store=tmp_path / "store", settings={"mil.classifier": "mean_pooling"})
    assert not list(scratch_folder().rglob("copied-*"))
    bag = features.bags["copied-s3"]
    np.testing.assert_array_equal(next(bag.read(bag.file))[1], bags["s3"])


def test_an_interrupted_evaluation_of_large_bags_resumes_to_the_same_model(tmp_path, monkeypatch):
    def evaluate(store):
        settings = {"mil.classifier": "auto", "mil.epochs": 2, "mil.folds": 2, "mil.site_folds": 2}
        return cdnet.evaluate(features=features, labels=sheet, store=tmp_path / store, settings=settings)

    def run_epoch(training, run=fitting._Training.run_epoch):
        epochs.append(training.epoch)
        if len(epochs) == 6:
            raise KeyboardInterrupt
        run(training)

    bags, sheet = write_cohort(tmp_path, training_bags.LARGE_BAG + 1)
    features = write_bags(tmp_path / "f.parquet", bags)
    whole = evaluate("whole")
    epochs = []
    monkeypatch.setattr(fitting, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(fitting._Training, "run_epoch", run_epoch)
    with pytest.raises(KeyboardInterrupt):
        evaluate("broken")
    assert "checkpoints" not in garbage.find_garbage(Store(str(tmp_path / "broken")).storage, days=1).groups
    resumed = evaluate("broken")
    assert epochs[6:] == [1, 0, 1]  # This is the second half of the networks that hold out sites.
    assert resumed.predictions == whole.predictions and resumed.metrics == whole.metrics
    for name in ("classifier.safetensors", "reference.safetensors"):
        assert Path(resumed.model, name).read_bytes() == Path(whole.model, name).read_bytes()
    assert len({path.read_bytes() for path in tmp_path.glob("*/evaluate/*/*/assessment.json")}) == 1
    assert not list(tmp_path.glob("broken/checkpoints/*"))


def test_a_dry_run_of_evaluate_gives_its_hours_and_stores_nothing(tmp_path):
    bags, sheet = write_cohort(tmp_path, 3)
    inputs = "--features", write_bags(tmp_path / "f.parquet", bags), "--labels", sheet, "--store", tmp_path / "store"
    done = CliRunner().invoke(app, ["evaluate", *map(str, inputs), "--dry-run", "--json"], catch_exceptions=False)
    estimate = json.loads(done.stdout)["dry_run"]
    assert estimate["hours"] > 0 and estimate["work"]["evaluate"]["computed"] == 1
    assert not [path for path in tmp_path.glob("store/**/*") if path.is_file()]
