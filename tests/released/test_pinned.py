"""Cache keys and seeded results are those of the newest sample, so a refactoring cannot change them unseen."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from cdnet.config.pretrain import TRANSFORMER_SIZES
from tests.released.make import COHORT, FINISHED, LABELS, POOLING, SIZE, STUDY, cdnet
from tests.support import computed, rows

SAMPLE = Path(__file__).with_name("0.4.0.tar.xz")
GATED_ATTENTION = [0.7327, 0.1652, 0.8249, 0.1887, 0.6976, 0.2465]
"""The probability of the class `a` for the first six slides."""


@pytest.fixture
def sample(tmp_path, monkeypatch):
    with tarfile.open(SAMPLE) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("result.json").read_text().replace("@/", f"{tmp_path}/"))


def keys(store, folder):
    return {path.name for path in Path(store, folder).iterdir()}


def probabilities(result):
    return [row["p_a"] for row in rows(result["predictions"])]


def test_the_samples_store_is_reused(sample):
    commands = [
        f"run {COHORT} {FINISHED}",
        f"run {COHORT} {FINISHED} {POOLING}",
        "predict --slides slides/s1.svs --set predict.top_tiles=0",
        f"evaluate --features stamp {LABELS} {POOLING}",
        STUDY,
    ]
    stages = set()
    for command in commands:
        work = computed(cdnet(command))
        work.pop("report", None)  # Its key holds its own sentences, which may be reworded.
        assert set(work.values()) == {0}, command
        stages.update(work)
    assert stages == {"tile", "pack", "pretrain", "embed", "evaluate", "predict", "heatmap"}


def test_an_empty_store_gets_the_samples_keys_and_results(sample, monkeypatch):
    monkeypatch.setitem(TRANSFORMER_SIZES, "tiny", SIZE)
    weights = load_file(Path(sample["encoder"], "encoder.safetensors"))
    features = [row["features"] for uri in sample["features"] for row in rows(uri)]
    expected = probabilities(sample)
    shutil.move("store", "earlier")

    cdnet(f"pretrain {COHORT} {FINISHED}")
    now = cdnet(f"run {COHORT} {FINISHED}")

    for folder in ("tile", "pack", "encoder"):
        assert keys("store", folder) <= keys("earlier", folder), folder
    for name, values in load_file(Path(now["encoder"], "encoder.safetensors")).items():
        np.testing.assert_allclose(values, weights[name], atol=1e-4, err_msg=name)
    # Another CPU rounds differently.
    np.testing.assert_allclose([row["features"] for uri in now["features"] for row in rows(uri)], features, atol=0.03)
    assert probabilities(now) == pytest.approx(expected, abs=0.01)


def test_seeded_classifiers_repeat_their_predictions(sample):
    expected = probabilities(sample)
    shutil.rmtree("store/evaluate")
    evaluate = f"evaluate --features {sample['feature_set']} {LABELS}"
    assert probabilities(cdnet(evaluate)) == pytest.approx(expected, abs=1e-4)
    gated = probabilities(cdnet(f"{evaluate} --set mil.classifier=gated_attention"))
    assert gated[:6] == pytest.approx(GATED_ATTENTION, abs=1e-3)
