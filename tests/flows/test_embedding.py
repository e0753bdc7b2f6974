"""Published encoders in the embed step: on any grid, from the pyramid, and sharing a network with their fusions."""

import warnings

import cv2
import numpy as np
import pytest
import tifffile
import timm
import torch

import cdnet
from benchmarks.fidelity import plain_features
from cdnet.artifacts import encoders
from cdnet.models.encoder import Encoder
from tests.models.helpers import publish, relative_error
from tests.slides.drawing import PURPLE, glass, paint, write_slide
from tests.support import refused


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    home = tmp_path_factory.mktemp("embedding")
    write_slide(home / "a.svs", paint(paint(glass(2688, 896), 0, 0, 896, 896), 896, 0, 896, 896, PURPLE), levels=(1, 4))
    publish(home / "model", "vit_tiny_patch16_224", depth=1, embed_dim=24)
    return home


@pytest.fixture
def seen(monkeypatch):
    """The scale of the network, and the side in pixels, of every image that is encoded."""
    images_seen, embed = [], Encoder.embed_images

    def counted(self, images):
        images_seen.extend([(self.name.rpartition("@")[2], images.shape[-1])] * len(images))
        return embed(self, images)

    monkeypatch.setattr(Encoder, "embed_images", counted)
    return images_seen


def test_each_encoder_gets_its_own_pixels_and_a_shared_network_runs_once(lab, seen):
    fine, coarse = (f"{lab}/model@{scale}" for scale in ("10x", "5x"))
    result = cdnet.embed(lab / "a.svs", [fine, coarse, f"{fine}+{coarse}"], store=lab / "store")
    assert sorted(seen) == 8 * [("10x", 224)] + 2 * [("5x", 224)] + 2 * [("5x", 448)]

    fine, coarse, fused = (cdnet.read_features(found, "a") for found in result.json["feature_sets"])
    tiles = torch.cat(list(cdnet.read_tiles(lab / "a.svs", coarse.xy)))
    with torch.no_grad():
        plain = cdnet.load_encoder(result.encoder)(tiles / 255).flatten(0, 1)
    width = plain.shape[1]
    spread = np.linalg.norm(np.diff(coarse.features, axis=0))
    assert np.linalg.norm(fine.features - plain.numpy(), axis=1).max() < 0.1 * spread
    np.testing.assert_array_equal(fused.features[:, :width], fine.features)
    assert np.linalg.norm(fused.features[:, width:] - coarse.features.repeat(4, 0), axis=1).max() < 0.1 * spread


def test_patches_of_glass_are_not_encoded(lab, seen, tmp_path):
    slide = write_slide(tmp_path / "b.svs", paint(glass(1792, 896), 0, 0, 448, 672))
    result = cdnet.embed(slide, f"{lab}/model@20x", store=tmp_path / "store")
    assert len(seen) == len(cdnet.read_features(result.feature_set, "b").xy) == 6


@pytest.mark.parametrize(
    ("scale", "patch_px", "overlap", "size", "stride"),
    [("20x", 256, 0.25, 256, 192), ("20x", 512, 0.5, 512, 256), ("0.75", 128, 0, 192, 192)],
)
def test_any_grid_gives_the_features_of_the_plain_route(lab, scale, patch_px, overlap, size, stride):
    settings = {"tiling.patch_px": patch_px, "tiling.overlap": overlap}
    result = cdnet.embed(lab / "a.svs", f"{lab}/model@{scale}", store=lab / "store", settings=settings)
    bag = cdnet.read_features(result.feature_set, "a")
    assert bag.size == size and len(np.unique(bag.xy, axis=0)) == len(bag.xy)
    assert set(np.diff(np.unique(bag.xy[:, 0]))) == {stride} and 1792 - size <= bag.xy[:, 0].max() < 1792

    model = timm.create_model(f"local-dir:{lab}/model", pretrained=True).eval()
    plain = plain_features(lab / "a.svs", bag.xy, size, patch_px, model)
    nearest = torch.cdist(torch.tensor(bag.features), plain).argmin(1)
    assert (nearest == torch.arange(len(plain))).float().mean() > 0.9
    assert relative_error(torch.tensor(bag.features), plain) < 0.01


@pytest.mark.parametrize("fault", [None, "cast", "shift"])
def test_a_smaller_level_is_read_only_if_it_matches_the_full_scan(lab, tmp_path, fault):
    picture = paint(glass(1792, 1792), 0, 0, 896, 896, contrast=40)
    small = cv2.resize(picture, (448, 448), interpolation=cv2.INTER_AREA)
    small = {None: small, "cast": small - np.uint8([0, 3, 0]), "shift": np.roll(small, 8, axis=1)}[fault]
    with tifffile.TiffWriter(tmp_path / "b.svs") as tiff:
        for level in (picture, small):
            tiff.write(level, tile=(256, 256), description="Aperio Image Library|MPP = 0.5", metadata=None)
    names = [f"{lab}/model@5x", f"{lab}/model@5x-pyramid"]
    with warnings.catch_warnings(action="ignore"):
        result = cdnet.embed(tmp_path / "b.svs", names, store=tmp_path / "store")
    checked, unchecked = (cdnet.read_features(found, "b").features for found in result.json["feature_sets"])
    assert np.array_equal(checked, unchecked) == (fault is None)
    assert any("smaller level differs" in text for text in result.json["compute"]["embed"]["fallbacks"]) == bool(fault)


def test_a_new_grid_reuses_the_tiling_and_not_the_features(lab, tmp_path):
    for number, settings in enumerate(({}, {"tiling.patch_px": 448}, {"tiling.overlap": 0.25})):
        work = cdnet.embed(lab / "a.svs", f"{lab}/model@5x", store=tmp_path, settings=settings).json["work"]
        assert (work["tile"]["computed"], work["embed"]["computed"]) == (number == 0, 1)


def test_a_slide_that_is_coarser_than_the_encoder_is_named(lab, capsys):
    cdnet.embed(lab / "a.svs", f"{lab}/model@40x", store=lab / "store", settings={"tiling.patch_px": 896})
    assert "a is enlarged: scanned at 0.5 µm per pixel" in " ".join(capsys.readouterr().err.split())


def test_a_grid_that_cdnet_cannot_have_is_refused_before_tiling(lab, tmp_path):
    message = refused("pretrain", "--slides", lab / "a.svs", "--store", tmp_path, "--set", "tiling.overlap=0.5")
    assert "keeps the grid" in " ".join(message.split()) and not (tmp_path / "tile").exists()


def test_an_encoders_error_on_its_first_batch_is_the_one_that_is_raised(lab, tmp_path, monkeypatch):
    def embed(self, tiles):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Encoder, "embed_images", embed)
    with pytest.raises(torch.OutOfMemoryError):
        cdnet.embed(lab / "a.svs", f"{lab}/model@5x", store=tmp_path)


def test_two_folders_are_joined_under_any_name(tmp_path):
    halves = [tmp_path / "a@uni.edu" / "c++" / name for name in ("one", "two")]
    for half in halves:
        half.mkdir(parents=True)
        (half / "encoder.json").touch()
    assert encoders.parts(f"{halves[0]}+{halves[1]}") == [str(half) for half in halves]
