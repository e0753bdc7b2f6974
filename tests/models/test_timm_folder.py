"""A stored encoder's folder is a timm model's folder too."""

import subprocess
import sys

import pytest
import timm
import torch

from cdnet.config.pretrain import PretrainSettings
from cdnet.models.description import describe_trained
from cdnet.models.encoder import Encoder, fuse
from cdnet.models.folder import save_encoder

TILES = torch.rand(1, 3, 896, 896, generator=torch.Generator().manual_seed(0))


def untrained(name):
    part = describe_trained(PretrainSettings(encoder=name, size="tiny", input_scaling="he"))
    return Encoder([part], [part.build()])


@pytest.mark.parametrize("names", [["cdnet"], ["cdnet-regions"], ["vit@20x"], ["cdnet", "simclr@5x"]])
def test_timm_loads_the_same_network_from_a_models_folder(names, tmp_path):
    first, *others = map(untrained, names)
    encoder = fuse(first, *others) if others else first
    save_encoder(encoder, tmp_path)
    (tmp_path / "classifier.safetensors").write_bytes(b"sorts before the encoder's weights")
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        torch.testing.assert_close(model(transform(TILES[0])[None]), encoder(TILES))
    assert model.num_features == encoder.width


@pytest.mark.parametrize("name", ["cdnet", "cdnet-regions"])
def test_cdnet_takes_a_new_head_and_other_encoders_refuse_one(name, tmp_path):
    save_encoder(encoder := untrained(name), tmp_path)
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True, num_classes=3)
    assert model(TILES).shape == (1, 3)
    torch.testing.assert_close(model.forward_features(TILES), encoder(TILES))
    save_encoder(untrained("vit@5x"), tmp_path)
    with pytest.raises(ValueError, match="no head"):
        timm.create_model(f"local-dir:{tmp_path}", pretrained=True, num_classes=3)


def test_our_networks_load_without_timm_which_still_learns_of_them(tmp_path):
    save_encoder(untrained("cdnet"), tmp_path)
    script = (
        "import sys, cdnet; cdnet.load_encoder(sys.argv[1]); assert 'timm' not in sys.modules\n"
        "import cdnet.models.baselines, timm; assert timm.is_model('cdnet_small')"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
