import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from cdnet.config.encoders import FrozenSpec, parse_frozen
from cdnet.errors import Refusal
from cdnet.models import published
from cdnet.models.encoder import frozen_encoder
from cdnet.models.folder import load_encoder, save_encoder
from tests.models.helpers import publish, relative_error, textured


def context(tiles, mean, std):
    return (F.avg_pool2d(tiles / 255, 4) - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]


@pytest.mark.parametrize(
    ("name", "source", "mpp"),
    [
        ("resnet18@20x", "resnet18.tv_in1k", 0.5),
        ("resnet18-imagenet@5X", "resnet18.tv_in1k", 2),
        ("vit_small_patch16_224.dino@0.5", "vit_small_patch16_224.dino", 0.5),
        ("resnet18@0.75", "resnet18.tv_in1k", 0.75),
        ("resnet18@2.5x", "resnet18.tv_in1k", 4),
        ("MahmoodLab/UNI@10x", "hf-hub:MahmoodLab/UNI", 1),
        ("hf-hub:owner/name@main@2", "hf-hub:owner/name@main", 2),
        ("/models/mine@1.0", "local-dir:/models/mine", 1),
    ],
)
def test_names(name, source, mpp):
    assert (parse_frozen(name).source, parse_frozen(name).mpp) == (source, mpp)
    assert parse_frozen(parse_frozen(name).name) == parse_frozen(name)


def test_the_pyramid_is_asked_for_by_name_and_is_no_different_at_20x():
    assert parse_frozen("resnet18@2-Pyramid").name == "resnet18.tv_in1k@5x-pyramid"
    assert parse_frozen("resnet18@10x-pyramid") == FrozenSpec("resnet18.tv_in1k", 1, pyramid=True)
    assert parse_frozen("resnet18@20x-pyramid") == parse_frozen("resnet18@20x")


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("resnet18", "resnet18@20x"),
        ("resnet18@60x", "40x to 2.5x"),
        ("resnet18@20", "such as @20x"),
        ("resnet18@nan", "40x to 2.5x"),
        ("resnet18@0x", "40x to 2.5x"),
        ("cdnet", "pretrain.encoder=cdnet"),
        ("cdnet_small@20x", "pretrain.encoder=cdnet"),
        ("vit@5x", "pretrain.encoder=vit@5x"),
        ("@20x", "names no model"),
    ],
)
def test_names_that_are_refused_with_advice(name, advice):
    with pytest.raises(Refusal, match=advice):
        parse_frozen(name)


@given(st.text("ab/@x.0125-: ", max_size=12))
def test_any_name_is_understood_or_refused(name):
    try:
        assert parse_frozen(name).grid in (1, 2, 4)
    except Refusal as refusal:
        assert name in str(refusal)


def test_imagenet_resnet_has_torchvisions_weights_and_imagenet_scaling(hub):
    model, tiles = publish(hub("timm/resnet18.tv_in1k"), "resnet18"), textured(1)
    encoder = frozen_encoder(parse_frozen("resnet18@5x"))
    wanted = model(context(tiles, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)))
    assert sum(parameter.numel() for parameter in encoder.parameters()) == 11_176_512
    assert relative_error(encoder.embed(tiles)[:, 0], wanted) < 1e-4


def test_a_model_gets_its_own_input_size_unless_the_caller_needs_another(tmp_path):
    model, image = publish(tmp_path, "vit_tiny_patch16_384", (0, 0, 0), (1, 1, 1), depth=1), torch.rand(1, 3, 384, 384)
    spec = parse_frozen(f"{tmp_path}@20x")
    encoder = frozen_encoder(spec)
    assert (encoder.spec.patch_px, encoder.spec.patch_um) == (384, 192)
    assert relative_error(encoder.networks[0].encode(image), model(image)) < 1e-4
    assert published.fetch(spec, 224)[1].model.patch_embed.img_size == (224, 224)


def test_a_model_is_never_given_random_weights(hub):
    publish(hub("owner/short"), "vit_tiny_patch16_224", stored={"depth": 2}, depth=1)
    weightless = hub("owner/weightless")
    publish(weightless, "resnet10t")
    (weightless / "model.safetensors").unlink()
    for name, reason in {
        "owner/short": "lacks weights",
        "owner/weightless": "cannot be loaded",
        "owner/absent": "cannot be loaded",
        "resnet1": "Similar names",
        "resnet18.no_such_tag": "no_such_tag",
        "vit_huge_patch14_224.untrained": "untrained",
    }.items():
        with pytest.raises(Refusal, match=reason):
            frozen_encoder(parse_frozen(f"{name}@20x"))


def test_a_model_in_the_transformers_format(hub, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    model, folder, tiles = transformers.ViTModel(config, add_pooling_layer=False).eval(), hub("owner/vit"), textured(1)
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(image_mean=[0.4, 0.5, 0.6], image_std=[0.2, 0.3, 0.4]).save_pretrained(folder)
    save_encoder(frozen_encoder(parse_frozen(f"{folder}@5x")), tmp_path / "saved")
    wanted = model(context(tiles, (0.4, 0.5, 0.6), (0.2, 0.3, 0.4))).last_hidden_state[:, 0]
    assert relative_error(load_encoder(tmp_path / "saved").embed(tiles)[:, 0], wanted) < 1e-4
    assert published.count(parse_frozen(f"{folder}@5x"))[-2:] == (32, 224)

    config.num_hidden_layers = 2
    config.save_pretrained(folder)
    with pytest.raises(Refusal, match="lacks weights"):
        frozen_encoder(parse_frozen(f"{folder}@5x"))
