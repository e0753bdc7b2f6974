"""Each of the CPU's fast paths beside its reference implementation."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.layers import SwiGLUPacked
from timm.models.vision_transformer import ResPostBlock, VisionTransformer
from torch import nn

from cdnet import compute
from cdnet.models import cpu, fast_vit
from cdnet.models.folding import fold_batch_norms
from cdnet.models.network import shrink
from cdnet.models.packed import POINTWISE, PackedConvolution
from cdnet.models.wrapped import WrappedNetwork, pooled_output
from tests.models.helpers import relative_error, roughen, textured

IMAGES = textured(3, 64) / 255


def used(model):
    """With the statistics that training leaves in its batch norms."""
    torch.manual_seed(0)
    for norm in (layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)):
        norm.running_mean.normal_(0, 0.1)
        norm.running_var.uniform_(0.7, 1.5)
        roughen(norm)
    return model.eval().requires_grad_(False)


def norms(model):
    return sum(isinstance(layer, nn.BatchNorm2d) for layer in model.modules())


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "mobilenetv3_small_050"])
def test_a_folded_network_has_no_norms_and_the_same_features(name):
    torch.manual_seed(0)
    model = used(timm.create_model(name, num_classes=0))
    before, folded = model(IMAGES), fold_batch_norms(model, 64)
    assert norms(model) and not norms(folded)
    assert relative_error(folded(IMAGES), before) < 1e-5 and torch.equal(model(IMAGES), before)


@pytest.mark.parametrize("bias", [torch.arange(24.0)[::2], torch.ones(1).expand(12), torch.ones(1), torch.ones(1, 12)])
def test_another_librarys_linear_layer_may_have_any_bias(bias):
    x, weight = torch.randn(5, 8), torch.randn(12, 8)
    with torch.no_grad(), cpu.FastLinear():
        fast = F.linear(x, weight, bias)
    assert relative_error(fast, F.linear(x, weight, bias)) < 1e-5


class Odd(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.conv, self.norm, self.act, self.how = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), how

    def forward(self, x):
        raw = self.conv(x)
        if self.how == "branches":
            out = self.act(self.norm(raw)) + raw
        elif self.how == "activates first":
            out = self.norm(self.act(raw))
        elif self.how == "looks at values":
            out = self.norm(raw) if x.sum() > 0 else raw
        else:  # tracing takes `+=` for a new tensor, and so misses that `out` changes
            alias = out = self.norm(raw)
            alias += 1
        return out.mean((2, 3))


@pytest.mark.parametrize("how", ["branches", "activates first", "looks at values", "writes in place"])
def test_what_cannot_be_folded_keeps_its_features(how):
    model = used(Odd(how))
    assert relative_error(fold_batch_norms(model, 64)(IMAGES), model(IMAGES)) < 1e-5


def test_a_published_transformer_gives_its_own_features():
    model = roughen(timm.create_model("test_vit", num_classes=0, img_size=64)).eval()
    mean, std = torch.tensor([[0.4, 0.5, 0.6], [0.2, 0.3, 0.4]])
    expected = model((IMAGES - mean[:, None, None]) / std[:, None, None])
    with torch.no_grad():
        got = WrappedNetwork(model, 64, mean.tolist(), std.tolist()).encode(textured(3, 64))
    assert relative_error(got, expected) < 1e-5


@pytest.fixture
def fallbacks(monkeypatch):
    texts = []
    monkeypatch.setattr(compute, "fall_back", texts.append)
    return texts


def small_vit(**changes):
    torch.manual_seed(0)
    arguments = {"img_size": 64, "embed_dim": 48, "depth": 3, "num_heads": 3, "num_classes": 0} | changes
    return roughen(VisionTransformer(**arguments)).eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("changes", "last_tokens"),
    [
        ({}, 1),
        ({"qkv_bias": False, "pre_norm": True, "act_layer": "gelu_tanh"}, 1),
        ({"init_values": 0.5, "reg_tokens": 4, "no_embed_class": True, "dynamic_img_size": True}, 1),
        ({"patch_size": 14}, 1),
        ({"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU, "global_pool": ""}, 17),
        ({"global_pool": "avg"}, 17),
        ({"global_pool": "map"}, 17),
        ({"qk_norm": True}, 17),
        ({"block_fn": ResPostBlock}, 17),
    ],
)
def test_a_rewritten_transformer_has_the_same_features(changes, last_tokens, fallbacks):
    model = small_vit(**changes)
    before, fast = pooled_output(model, IMAGES), fast_vit.speed_up_vit(model, 64)
    assert fallbacks == [] and not any(type(layer) is nn.Linear for layer in fast.blocks[0].modules())
    assert fast.forward_features(IMAGES).shape[1] == last_tokens
    for count in (3, 1):
        assert relative_error(pooled_output(fast, IMAGES[:count]), before[:count]) < 1e-5
    assert torch.equal(pooled_output(model, IMAGES), before)


def test_a_very_large_transformer_keeps_one_copy_of_its_weights(monkeypatch):
    monkeypatch.setattr(fast_vit, "_MAX_PACKED_WEIGHTS", 1000)
    model = small_vit()
    fast = fast_vit.speed_up_vit(model, 64)
    assert fast.blocks[0].mlp.fc1.weight is model.blocks[0].mlp.fc1.weight
    assert fast.forward_features(IMAGES).shape[1] == 1 and relative_error(fast(IMAGES), model(IMAGES)) < 1e-5


def test_a_transformer_that_a_rewrite_would_change_is_kept_with_a_warning(fallbacks):
    model = small_vit()
    model.blocks[-1].attn.register_forward_hook(lambda layer, inputs, output: 2 * output)
    assert fast_vit.speed_up_vit(model, 64) is model
    assert ["changes its features" in text for text in fallbacks] == [True]


def test_a_packed_weight_is_not_converted_again_for_any_shape(capfd):
    weight = torch.randn(256, 144, 1, 1)
    convolution = PackedConvolution(weight, None, POINTWISE)
    inputs = [torch.randn(4, side, side, 144).permute(0, 3, 1, 2) for side in (1, 7)]
    for x in inputs:
        assert relative_error(convolution(x), F.conv2d(x, weight)) < 1e-5
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        for x in inputs:
            convolution(x)
    log = capfd.readouterr().out
    assert log.count(",convolution,") == 2 and ",reorder," not in log


@pytest.mark.parametrize("factor", [2, 4])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_shrinking_bytes_is_exact(factor, layout):
    tiles = torch.cat([textured(2, 64), torch.full((1, 3, 64, 64), 255, dtype=torch.uint8)]).to(memory_format=layout)
    assert torch.equal(shrink(tiles, factor), F.avg_pool2d(tiles.float(), factor) * (1 / 255))


@pytest.mark.parametrize("weights", [1, 10**9])
def test_workers_keep_the_order_and_leave_the_threads_as_they_were(weights, monkeypatch, request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(3)
    monkeypatch.setattr(cpu, "usable_cores", lambda: 3)
    with closing(cpu.WorkerThreads()) as workers:
        for batch in map(torch.arange, range(1, 9)):
            assert torch.equal(workers.run(torch.neg, batch, weights), -batch)
        threads = workers.run(lambda part: torch.full_like(part, torch.get_num_threads()), torch.arange(4), weights)
    assert threads.tolist() == [1, 1, 1, 1 if weights == 1 else 3]
    with ThreadPoolExecutor() as later:
        assert later.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3
