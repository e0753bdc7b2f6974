"""Published encoders in the embed step: read from the pyramid, and sharing a network with their fusions."""

import numpy as np
import pytest
import torch

import cdnet
from cdnet.artifacts import encoders
from cdnet.models.encoder import Encoder
from tests.models.helpers import publish
from tests.slides.drawing import PURPLE, glass, paint, write_slide


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    home = tmp_path_factory.mktemp("embedding")
    write_slide(home / "a.svs", paint(paint(glass(2688, 896), 0, 0, 896, 896), 896, 0, 896, 896, PURPLE), levels=(1, 4))
    publish(home / "model", "test_resnet")
    return home


def test_each_encoder_gets_its_own_pixels_and_a_shared_network_runs_once(lab, monkeypatch):
    tiles_seen, embed = [], Encoder.embed

    def counted(self, tiles):
        tiles_seen.extend([(self.name.rpartition("@")[2], tiles.shape[-1])] * len(tiles))
        return embed(self, tiles)

    monkeypatch.setattr(Encoder, "embed", counted)
    fine, coarse, small = (f"{lab}/model@{scale}" for scale in ("10x", "5x", "5x-pyramid"))
    result = cdnet.embed(lab / "a.svs", [fine, coarse, f"{fine}+{coarse}", small], store=lab / "store")
    assert sorted(tiles_seen) == 2 * [("10x", 896)] + 2 * [("5x", 896)] + 2 * [("5x-pyramid", 224)]

    fine, coarse, fused, small = (cdnet.read_features(found, "a") for found in result.json["feature_sets"])
    tiles = torch.cat(list(cdnet.read_tiles(lab / "a.svs", coarse.xy)))
    with torch.no_grad():
        plain = cdnet.load_encoder(result.encoder)(tiles / 255).flatten(0, 1)
    np.testing.assert_allclose(fine.features, plain, atol=1e-5)
    np.testing.assert_array_equal(fused.features, np.hstack([fine.features, coarse.features.repeat(4, 0)]))
    assert (small.xy.tolist(), small.size) == (coarse.xy.tolist(), 896)
    apart = np.linalg.norm(small.features - coarse.features, axis=1)
    assert 0 < apart.max() < 0.1 * np.linalg.norm(np.diff(coarse.features, axis=0))


def test_an_encoders_error_on_its_first_batch_is_the_one_that_is_raised(lab, tmp_path, monkeypatch):
    def embed(self, tiles):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Encoder, "embed", embed)
    with pytest.raises(torch.OutOfMemoryError):
        cdnet.embed(lab / "a.svs", f"{lab}/model@5x", store=tmp_path)


def test_two_folders_are_joined_under_any_name(tmp_path):
    halves = [tmp_path / "a@uni.edu" / "c++" / name for name in ("one", "two")]
    for half in halves:
        half.mkdir(parents=True)
        (half / "encoder.json").touch()
    assert encoders.parts(f"{halves[0]}+{halves[1]}") == [str(half) for half in halves]
