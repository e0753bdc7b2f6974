"""The whole pipeline on real tissue."""

import pkgutil
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import by_slide, cdnet, computed, read_sheet, rows, write_sheet


def draw_lung_cohort(shared, folder):
    """Most slides are at 20×, since one at 40× takes many times as long to write and to read."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(shared / "tools")
        patch.setattr(sys, "argv", ["lung_cohort.py", str(folder)])
        patch.setattr("lung_cohort.SCANS", [(20, "jpeg")] * 13 + [(40, "jpeg"), (40, 33005)])
        pkgutil.resolve_name("lung_cohort:main")()


@pytest.mark.slow
def test_the_lung_cohort_is_classified_cached_and_extended(shared, tmp_path):
    draw_lung_cohort(shared, tmp_path)
    given = ("--slides", tmp_path / "slides", "--store", tmp_path / "store")
    run = ("run", *given, "--labels", tmp_path / "labels.csv", "--preset", "tiny", "--set", "split.outer_folds=3")
    run += ("--set", "pretrain.max_steps=60", "--set", "mil.site_folds=0")  # The demo's test runs the whole preset.
    result = cdnet(*run)
    assert [row["n_tiles"] for row in rows(result["slides"])] == [4] * 36
    assert {row["mpp"] for row in rows(result["slides"])} == {0.25, 0.5}
    assert sorted(result["compute"]["embed"]["decoders"]) == ["jpeg", "jpeg2000"]
    assert result["metrics"]["auc"]["value"] >= 0.85
    assert "All folds share one encoder" in Path(result["report"]).read_text()
    assert set(computed(cdnet(*run)).values()) == {0}
    pancreas = ("--slides", shared / "data/slides/ectopic-pancreas-20x.svs", "--store", tmp_path / "empty")
    flagged = cdnet("predict", "--model", result["model"], *pancreas)["flagged"]
    assert "far from the training cohort" in flagged["ectopic-pancreas-20x"]

    shutil.copy(shared / "data/slides/CMU-1-Small-Region.svs", tmp_path / "slides/new.svs")
    write_sheet(tmp_path / "labels.csv", [*read_sheet(tmp_path / "labels.csv"), ("new", "P999", "S0", "LUAD")])
    grown = cdnet(*run, "--encoder", result["encoder"])
    assert computed(grown) == {"tile": 1, "embed": 1, "evaluate": 1, "report": 1}
    folds = by_slide(grown["predictions"])
    assert all(folds[row["slide_id"]]["fold"] == row["fold"] for row in rows(result["predictions"]))


@pytest.mark.slow
def test_the_full_size_model_trains_on_and_embeds_real_slides(shared, tmp_path):
    names = ("breast-lobular-40x.svs", "ectopic-pancreas-20x.svs")
    given = [*(part for name in names for part in ("--slides", shared / "data/slides" / name)), "--store", tmp_path]
    short = ("pretrain.batch_size=2", "pretrain.max_steps=3", "pretrain.tiles_per_slide=3")
    encoder = cdnet("pretrain", *given, *(part for pair in short for part in ("--set", pair)))["encoder"]
    assert np.isfinite([row["loss"] for row in rows(Path(encoder, "health.parquet"))]).all()

    result = cdnet("embed", *given, "--encoder", encoder)
    for tiles, features, size in zip(result["tiles"], result["features"], (1772, 852), strict=True):
        places = [sorted((row["x"], row["y"], row["size"]) for row in rows(uri)) for uri in (tiles, features)]
        assert places[0] == places[1]
        assert places[0][0][2] == size
        vectors = np.array([row["features"] for row in rows(features)])
        assert vectors.shape[1] == 384
        assert len(np.unique(vectors, axis=0)) == len(vectors) > 5
