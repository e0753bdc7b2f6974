import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import cdnet.models  # noqa: F401
from benchmarks.reference import ReferenceCDNet
from cdnet.config.pretrain import PretrainSettings
from cdnet.models.baselines import TNT
from cdnet.models.cdnet import CDNet
from cdnet.models.description import describe_trained
from cdnet.models.network import UNIT_MEAN, UNIT_STD
from tests.models.helpers import relative_error, roughen, textured


def with_reference(width=48, heads=2, depth=2):
    torch.manual_seed(0)
    ours, reference = roughen(CDNet(width, heads, depth)), ReferenceCDNet(width, heads, depth)
    reference.load_state_dict(ours.state_dict())
    return ours, reference


@pytest.mark.parametrize(
    ("changes", "parameters"),
    [
        ({}, 23_545_272),
        ({"size": "medium"}, 40_795_704),
        ({"encoder": "vit@5x"}, 21_665_664),
        ({"encoder": "tnt@5x"}, 23_383_584),
        ({"encoder": "simclr@20x"}, 11_176_512 - 9_600),  # ResNet-18 less its batch norms' scales and shifts
    ],
)
def test_parameter_counts_are_the_methods(changes, parameters):
    with torch.device("meta"):
        network = describe_trained(PretrainSettings(**changes)).build()
    assert sum(parameter.numel() for parameter in network.parameters()) == parameters


def test_the_reference_does_the_methods_arithmetic():
    with torch.device("meta"), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        ReferenceCDNet()(torch.empty(1, 3, 224, 224), torch.empty(1, 3, 896, 896))
    assert counter.get_total_flops() == 2 * 5_292_131_328


@pytest.mark.parametrize(("name", "width"), [("cdnet_tiny", 96), ("cdnet_small", 384), ("cdnet_medium", 512)])
def test_timm_builds_it_and_it_equals_the_reference(name, width):
    model, tiles = timm.create_model(name).eval(), textured(1)
    reference = ReferenceCDNet(width, model.context[0].heads, model.depth)
    reference.load_state_dict(model.state_dict())
    with torch.inference_mode():
        features = model(tiles / 255)
        assert features.shape == (1, width)
        torch.testing.assert_close(features, reference.from_tiles(tiles), atol=1e-4, rtol=0)


def test_timm_conventions():
    model = timm.create_model("cdnet_tiny", num_classes=5)
    assert model(torch.rand(2, 3, 128, 128)).shape == (2, 5)
    config = timm.data.resolve_model_data_config(model)
    assert (config["input_size"], config["mean"], config["std"]) == ((3, 896, 896), UNIT_MEAN, UNIT_STD)
    with pytest.raises(RuntimeError, match="No pretrained weights"):
        timm.create_model("cdnet_tiny", pretrained=True)
    with pytest.raises(ValueError, match="multiples of 64"):
        model(torch.rand(1, 3, 224, 224))


@settings(max_examples=12)
@given(n=st.integers(1, 3), cells=st.sampled_from([1, 2, 6, 14]), as_float=st.booleans(), last=st.booleans())
def test_outputs_and_gradients_equal_the_reference(n, cells, as_float, last):
    (ours, reference), tiles = with_reference(), textured(n, 64 * cells)
    given_tiles = tiles / 255 if as_float else tiles
    given_tiles = given_tiles.contiguous(memory_format=torch.channels_last) if last else given_tiles
    got, wanted = ours(given_tiles), reference.from_tiles(tiles)
    with torch.inference_mode():
        assert relative_error(ours(given_tiles), wanted) < 1e-4
    assert relative_error(got, wanted) < 1e-4
    upstream = torch.randn_like(got)
    got.backward(upstream)
    wanted.backward(upstream)
    for name, parameter in ours.named_parameters():
        assert relative_error(parameter.grad, reference.get_parameter(name).grad) < 2e-3, name


def test_input_scaling_folded_into_the_weights_equals_scaling_the_pixels():
    (ours, reference), tiles = with_reference(), textured(2, 128)
    mean, std = (0.5, 0.4, 0.3), (0.2, 0.3, 0.25)
    scaled = CDNet(48, 2, 2, mean, std)
    scaled.load_state_dict(ours.state_dict())
    detail = (tiles / 255 - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
    assert relative_error(scaled(tiles), reference(F.avg_pool2d(detail, 4), detail)) < 1e-4


def test_the_feature_depends_on_the_detail_tile():
    (ours, _), detail = with_reference(), textured(2, 256) / 255
    context = F.avg_pool2d(detail, 4)
    features = ours.encode(context, detail)
    assert relative_error(ours.encode(context, torch.ones_like(detail)), features) > 0.01
    assert relative_error(ours.encode(context, detail.flip(0)), features) > 0.01


def test_dropping_every_branch_leaves_only_the_class_token():
    (ours, _), detail = with_reference(), textured(2, 128) / 255
    context = F.avg_pool2d(detail, 4)
    keep = torch.tensor([0.0, 1.0]).expand(2, 2, 2)
    dropped, kept = ours.encode(context, detail, keep)
    torch.testing.assert_close(dropped, ours.norm(ours.cls + ours.context_pos[:, :1]).flatten())
    torch.testing.assert_close(kept, ours.encode(context, detail)[1])


def test_initialisation():
    torch.manual_seed(0)
    model = timm.create_model("cdnet_tiny")
    for layer in (model.context[0].qkv, model.detail[1].fc1, model.fuse[0]):
        assert layer.weight.std().item() == pytest.approx(0.02, rel=0.1)
        assert not layer.bias.any()


def test_tnt_equals_timms_forward_pass_and_takes_other_sizes():
    ours, image = roughen(TNT(48, 2, 2, UNIT_MEAN, UNIT_STD)).eval(), textured(2, 224) / 255
    assert relative_error(ours.encode(image), ours.model(image)) < 1e-5
    assert ours.encode(image[..., :96, :96]).shape == (2, 48)
