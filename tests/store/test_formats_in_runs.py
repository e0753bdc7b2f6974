"""The formats that OpenSlide does not read, and ICC profiles, from the slide files to the store."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from cdnet.artifacts import packs, tile_index
from cdnet.artifacts.run_features import features_of
from cdnet.executors.local import execute
from cdnet.models.folder import save_encoder
from tests.models.helpers import untrained
from tests.slides.test_formats import LOSSLESS, LOSSY, PICTURE, PROFILE
from tests.slides.writers import TILED, write_tiff
from tests.store.test_remote_slides import outcome


def test_slides_in_a_bucket_are_tiled_as_on_disk(gcs, plan, tmp_path):
    (folder := tmp_path / "slides").mkdir()
    for name in ("strips.tif", "channels.ome.tif", "jpeg.ome.tif", "deep.czi", "a.qptiff", "dicom"):
        (LOSSLESS | LOSSY)[name](folder / name)
    local = outcome(plan("tile", tmp_path / "local", folder))
    assert [row["n_tiles"] for row, _ in local.values()] == [1] * 6
    assert outcome(plan("tile", tmp_path / "remote", gcs.upload(folder, gcs.bucket()))) == local


def test_a_profile_changes_the_features_and_the_packs_keys_of_its_slide(plan, tmp_path):
    slides = [
        write_tiff(tmp_path / "plain.tif", PICTURE, **TILED),
        write_tiff(tmp_path / "profiled.tif", PICTURE, iccprofile=PROFILE, **TILED),
    ]
    (encoder := tmp_path / "encoder").mkdir()
    save_encoder(untrained("vit@5x"), encoder)
    features, keys, said = [], set(), []
    for wanted in ("false", "true"):
        pairs = [f"tiling.apply_icc={wanted}"]
        run = plan("embed", tmp_path / "store", *slides, pairs=pairs, encoders=[str(encoder)], execute=False)
        run.listener = said.append
        execute(run)
        files = {name: Path(bag.file) for name, bag in features_of(run).bags.items()}
        features.append({name: pq.read_table(file)["features"].to_pylist() for name, file in files.items()})
        keys |= {packs.key(run.settings.pretrain, tiled) for tiled in tile_index.stored(run, run.plan.slides)}
    before, after = features
    assert np.allclose(before["plain"], after["plain"], atol=1e-4)
    assert not np.allclose(before["profiled"], after["profiled"], atol=1e-4)
    assert len(keys) == 4
    [warning] = [event.text for event in said if "ICC" in event.text]
    assert warning.endswith("plain")
