"""Features are read in the shapes that publishers use, and other files are refused by their true cause."""

import json
import pickle

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from cdnet.artifacts.feature_set import open_features
from cdnet.errors import Refusal
from cdnet.exchange import shapes
from tests.cohort.test_exchange import FEATURES, XY, export, imported, write_h5

TENSOR, CORNERS = torch.from_numpy(FEATURES), torch.from_numpy(XY)
DSMIL = "0,1,2,3\n" + "".join(",".join(f"{value:.4f}" for value in row) + "\n" for row in FEATURES)
WITH_CORNERS = {
    "uni2.h5": lambda path: write_h5(
        path, features=FEATURES[None], coords=XY[None], coords_patching=XY, annots=np.zeros((1, 3, 1))
    ),
    "gigapath.pt": lambda path: torch.save({"tile_embeds": TENSOR.half(), "coords": CORNERS.float()}, path),
    "brain.safetensors": lambda path: save_file({"features": TENSOR.bfloat16(), "coords": CORNERS}, path),
    "packed.npz": lambda path: np.savez_compressed(path, feats=np.asfortranarray(FEATURES), coords=XY),
}
BARE = {
    "brain.pt": lambda path: torch.save(TENSOR.bfloat16()[:, None], path),
    "legacy.pth": lambda path: torch.save(TENSOR, path, _use_new_zipfile_serialization=False),
    "half.npy": lambda path: np.save(path, FEATURES.astype(">f2")[None]),
    "unnamed.npz": lambda path: np.savez(path, FEATURES.astype(float)),
    "dsmil.csv": lambda path: path.write_text(DSMIL),
}


@pytest.mark.parametrize("name", WITH_CORNERS | BARE)
def test_each_shape_gives_the_same_rows_piece_by_piece(tmp_path, monkeypatch, name):
    monkeypatch.setattr(shapes, "_VALUES_PER_READ", 8)
    (WITH_CORNERS | BARE)[name](tmp_path / name)
    (tmp_path / "labels.csv").write_text("0,label\na.csv,1\n")
    for source in (tmp_path, tmp_path / name):
        (slide,) = imported(source).values()
        assert slide.slide_id == name.partition(".")[0]
        assert np.array_equal(slide.features, FEATURES)
        assert np.array_equal(slide.places.xy, XY) if name in WITH_CORNERS else slide.places.xy is None


def test_a_slide_encoders_vector_is_one_row_with_no_place(tmp_path):
    job = {"coords": {"patch_size": 512, "level0_magnification": 40, "target_magnification": 20}}
    write_h5(tmp_path / "job/slide_features_titan/s.h5", attributes=job, features=FEATURES[0], coords=XY)
    write_h5(tmp_path / "stamp/s.h5", {"encoder": "titan", "feat_type": "slide"}, feats=FEATURES[0])
    for folder in ("job", "stamp"):
        slide = imported(tmp_path / folder)["s"]
        assert (slide.features.tolist(), slide.places.xy, slide.encoder) == ([FEATURES[0].tolist()], None, "titan")


def test_clams_tensors_take_their_corners_from_the_patches_folder(tmp_path):
    write_h5(tmp_path / "patches/s.h5", attributes={"coords": {"patch_size": 512, "patch_level": 0}}, coords=XY)
    (tmp_path / "pt_files").mkdir()
    torch.save(TENSOR, tmp_path / "pt_files/s.pt")
    places = imported(tmp_path)["s"].places
    assert (places.xy.tolist(), places.size) == (XY.tolist(), 512)


def test_a_slide2vec_job_that_was_moved_keeps_its_encoder_and_grid(tmp_path):
    for folder in ("tiles", "tile_embeddings"):
        (tmp_path / "job" / folder).mkdir(parents=True)
    np.savez_compressed(tmp_path / "job/tile_embeddings/s.1.npz", features=FEATURES, tile_index=np.arange(3))
    np.savez_compressed(tmp_path / "job/tiles/s.1.coordinates.npz", x=XY[:, 0], y=XY[:, 1], tile_index=np.arange(3))
    sizes = {"requested_tile_size_px": 256, "requested_spacing_um": 0.5, "tile_size_lv0": 512}
    about = sizes | {"encoder_name": "uni", "coordinates_npz_path": "/elsewhere/tiles/s.1.coordinates.npz"}
    (tmp_path / "job/tile_embeddings/s.1.meta.json").write_text(json.dumps(about))
    tiling = {"slide": {"dimensions": [2000, 1500], "base_spacing_um": 0.25}, "tiling": {"overlap": 0.5}}
    (tmp_path / "job/tiles/s.1.coordinates.meta.json").write_text(json.dumps(tiling))
    export(tmp_path / "job", "trident", tmp_path / "out")
    with h5py.File(tmp_path / "out/20x_256px_128px_overlap/features_uni/s.1.h5") as file:
        assert np.array_equal(file["coords"], XY)
        assert [file["coords"].attrs[name] for name in ("patch_size_level0", "level0_width")] == [512, 2000]


def owkin(path):
    np.save(path, FEATURES)
    path.with_name("metadata.json").write_text("{}")


REFUSED = {
    "TCGA-LUAD.tar.gz": (lambda path: path.write_bytes(b"\x1f\x8b"), "Unpack it"),
    "s.pkl": (lambda path: path.write_bytes(pickle.dumps(FEATURES)), "is a pickle"),
    "numpy.pt": (lambda path: torch.save(FEATURES, path), "pickled Python objects .*numpy"),
    "objects.npy": (lambda path: np.save(path, np.array([{}])), "pickled Python objects"),
    "list.pt": (lambda path: torch.save([TENSOR], path), "holds list"),
    "words.npy": (lambda path: np.save(path, np.array(["a"])), "array of real numbers"),
    "regions.pt": (lambda path: torch.save(torch.zeros(2, 256, 4), path), r"shape \(2, 256, 4\)"),
    "two.npz": (lambda path: np.savez(path, a=FEATURES, b=FEATURES), "which array.*a, b"),
    "lfs.h5": (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "pictures.h5": (lambda path: write_h5(path, imgs=FEATURES, coords=XY), "it has coords, imgs"),
    "cut.csv": (lambda path: path.write_text(DSMIL[:-12]), "Expected 4 columns"),
    "features.npy": (owkin, "columns may be coordinates"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_read_is_refused_by_its_cause(tmp_path, name):
    write, cause = REFUSED[name]
    write(tmp_path / name)
    for source in (tmp_path, tmp_path / name):
        with pytest.raises(Refusal, match=cause) as refusal:
            open_features(str(source))
        assert name in str(refusal.value)


@pytest.mark.parametrize(("mpp", "step", "size"), [(0.2325, 512, 512), (0.2325, 551, 551), (0.2325, 384, 512)])
def test_a_declared_size_follows_the_coordinates_in_being_nominal_or_true(tmp_path, mpp, step, size):
    write_h5(tmp_path / "s.h5", features=FEATURES, coords=np.array([[0, 0], [step, 0], [2 * step, 0]]))
    places = imported(tmp_path, mpp, patch_um=128)["s"].places
    assert (places.size, places.overlap) == (size, 1 - step / size)
