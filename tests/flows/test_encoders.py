"""Every encoder through the command line."""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from cdnet.config.pretrain import TRAINED
from tests.support import QUICK, attempt, cdnet, computed, refused, rows


@pytest.fixture(scope="module")
def given(drawn, tmp_path_factory):
    slides = (part for name in ("D01-1", "D02-1") for part in ("--slides", drawn / "slides" / f"{name}.svs"))
    return *slides, "--store", tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def trained(given):
    quick = (*given, *QUICK, "--set", "pretrain.batch_size=4")
    return {name: cdnet("pretrain", *quick, "--set", f"pretrain.encoder={name}")["encoder"] for name in TRAINED}


def publish(folder, model):
    folder.mkdir()
    config = {"architecture": "resnet18", "num_classes": 1000, "pretrained_cfg": model.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    return folder


def features_of(feature_set):
    path = Path(feature_set)
    return [rows(path.parent / member["file"]) for member in json.loads(path.read_text())["members"]]


def test_all_encoders_embed_in_one_pass_and_a_fusion_joins_its_halves(given, trained, tmp_path):
    published = publish(tmp_path / "published", timm.create_model("resnet18"))
    names = trained | {"published@5x": f"{published}@5x", "fused@20x": f"{trained['vit@20x']}+{trained['vit@5x']}"}
    result = cdnet("embed", *given, *(part for uri in names.values() for part in ("--encoder", uri)))
    assert computed(result)["embed"] == 2 * len(names)

    found = {}
    for name, feature_set in zip(names, result["feature_sets"], strict=True):
        table, size = features_of(feature_set)[0], 224 if name.endswith(("@20x", "regions")) else 896
        found[name] = {(row["x"], row["y"]): row["features"] for row in table}
        assert set(found[name]) == {(x, y) for x in range(896, 2688, size) for y in range(896, 2688, size)}
        assert {row["size"] for row in table} == {size}
        assert len(np.unique(list(found[name].values()), axis=0)) == len(table)
    for (x, y), joined in found["fused@20x"].items():
        halves = found["vit@20x"][x, y] + found["vit@5x"][x - x % 896, y - y % 896]
        np.testing.assert_allclose(joined, halves, atol=1e-4)


def test_features_that_are_not_finite_are_never_published(given, tmp_path):
    model = timm.create_model("resnet18")
    torch.nn.init.constant_(model.conv1.weight, 1e38)
    done = attempt("embed", *given, "--encoder", f"{publish(tmp_path / 'overflows', model)}@5x", "--json")
    assert done.returncode == 1
    assert json.loads(done.stdout)["features"] == []
    assert "NaN or infinity" in rows(json.loads(done.stdout)["slides"])[0]["reason"]


@pytest.mark.parametrize(
    ("name", "message"), [("cdnet", "no published weights"), ("resnet18", "@20x"), ("./nowhere", "not an encoder")]
)
def test_a_name_that_gives_no_trained_encoder_is_refused(given, name, message):
    assert message in refused("embed", *given, "--encoder", name)
