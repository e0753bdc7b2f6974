import pytest
import torch

from cdnet.artifacts.dependence import measure_dependence
from cdnet.artifacts.encoders import StoredEncoder
from cdnet.config.settings import load_settings
from cdnet.executors import local
from cdnet.models.dependence import detail_shares
from cdnet.models.folder import save_encoder
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from tests.models.helpers import textured, untrained


@torch.no_grad()
def test_the_share_is_zero_without_detail_and_one_without_anything_else():
    deaf, blind, tiles = untrained("cdnet"), untrained("cdnet"), textured(6)
    for layer in deaf.networks[0].fuse:
        layer.weight.zero_()
    assert detail_shares(deaf, tiles).max() < 1e-4

    blind.networks[0].context_embed.weight.zero_()
    weight = blind.networks[0].detail_embed.weight
    weight -= torch.nn.functional.interpolate(torch.nn.functional.avg_pool2d(weight, 4), scale_factor=4)
    assert detail_shares(blind, tiles).min() > 0.99


def test_it_is_measured_once_and_serves_a_run_that_has_only_features(drawn, tmp_path, monkeypatch):
    for name in ("cdnet", "vit@5x"):
        save_encoder(untrained(name), tmp_path / name)
    encoder, common = StoredEncoder.at(str(tmp_path / "cdnet")), (str(tmp_path / "store"), load_settings("tiny"))
    run = prepare(Request("embed", *common, [str(drawn / "slides")], encoders=[encoder.uri]), lambda _: None)
    local.execute(run)
    found = measure_dependence(run, encoder)
    assert 0 < found.share < 1
    assert (found.tiles, found.slides) == (24, 6)
    assert measure_dependence(run, StoredEncoder.at(str(tmp_path / "vit@5x"))) is None

    monkeypatch.setattr("cdnet.artifacts.dependence._measure", lambda *_: pytest.fail("measured again"))
    request = Request("evaluate", *common, labels=str(drawn / "labels.csv"), features=run.result()["feature_set"])
    assert measure_dependence(run, encoder) == measure_dependence(prepare(request, lambda _: None), encoder) == found
