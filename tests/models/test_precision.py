"""Published encoders in half precision: on a GPU if there is one, and otherwise under the CPU's autocast."""

import json

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import cdnet
from cdnet import compute
from cdnet.config.encoders import parse_frozen
from cdnet.errors import Refusal
from cdnet.models import gpu
from cdnet.models.encoder import frozen_encoder, fuse
from cdnet.models.folder import load_encoder, save_encoder
from cdnet.models.precision import precision_on
from tests.models.helpers import publish, textured, untrained
from tests.slides.drawing import index

CPU = torch.device("cpu")


@pytest.fixture
def on_gpu(request):
    """Embeds as a GPU does. Gives the features, and what did the work."""

    def embed(encoder, tiles):
        if torch.cuda.is_available():
            encoder.cuda()
        else:
            request.getfixturevalue("as_if_on_a_gpu")
        with compute.recording(lambda fact: None) as used:
            return encoder.embed(tiles).cpu(), used

    return embed


class ProductsAsOnAGpu(TorchDispatchMode):
    """Sums products of float16 in float32 and rounds the result, as a GPU does. Most CPUs are very slow at float16."""

    PRODUCTS = ("addmm", "mm", "linear", "conv2d", "convolution")

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if (
            operation.overloadpacket.__name__ in self.PRODUCTS
            and arguments[0].is_cpu
            and arguments[0].dtype == torch.float16
        ):
            return operation(*tree_map_only(torch.Tensor, torch.Tensor.float, arguments), **options or {}).half()
        return operation(*arguments, **options or {})


def small_vit(folder, scale="20x"):
    publish(folder, "vit_tiny_patch16_224", depth=1)
    return frozen_encoder(parse_frozen(f"{folder}@{scale}"))


def share_of_spread(features, exact):
    """The root mean square of the error, over that of the patches' distance from their mean."""
    features, exact = features.flatten(0, 1), exact.flatten(0, 1)
    return ((features - exact).norm() / (exact - exact.mean(0)).norm()).item()


@pytest.mark.gpu
def test_a_published_encoder_runs_in_float16_within_a_hundredth_of_the_spread(on_gpu, tmp_path):
    encoder, tiles = small_vit(tmp_path), textured(2)
    exact = encoder.embed(tiles)
    features, used = on_gpu(encoder, tiles)
    assert 0 < share_of_spread(features, exact) < 0.01
    assert (used.precisions, used.fallbacks, features.dtype) == (["float16"], [], torch.float32)


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("vit_small_patch16_224.dino", "float16"),
        ("resnet18", "float16"),
        ("mobilenetv3_small_100.lamb_in1k", "float32"),  # float16 moves its features by about 3%
    ],
)
def test_real_encoders_stay_within_a_hundredth_on_real_tissue(name, precision, on_gpu, shared):
    try:
        encoder = frozen_encoder(parse_frozen(f"{name}@20x"))
    except Refusal as refusal:
        pytest.skip(f"the model cannot be fetched: {refusal}")
    path = shared / "data/slides/ectopic-pancreas-20x.svs"
    found = index(path)
    tiles = next(cdnet.read_tiles(path, [found.xy[np.argmax(found.tissue)]]))
    exact = encoder.embed(tiles)
    with ProductsAsOnAGpu():
        features, used = on_gpu(encoder, tiles)
    assert share_of_spread(features, exact) < 0.01
    assert used.precisions == [precision]
    assert len(used.fallbacks) == (precision == "float32")


@pytest.mark.gpu
def test_a_batch_that_overflows_float16_is_embedded_in_float32(on_gpu, tmp_path):
    encoder, tiles = small_vit(tmp_path), textured(1)
    embedding, scale = encoder.networks[0].model.patch_embed.proj, [1]
    embedding.register_forward_hook(lambda layer, inputs, output: output * scale[0])
    assert on_gpu(encoder, tiles)[1].precisions == ["float16"]
    scale[0] = 1e6
    features, used = on_gpu(encoder, tiles)
    assert features.isfinite().all()
    assert "float32" in used.precisions and "overflows float16" in used.fallbacks[0]


def test_too_few_patches_to_try_float16_on_run_in_float32(on_gpu, tmp_path):
    _, used = on_gpu(small_vit(tmp_path, "5x"), textured(2))
    assert (used.precisions, used.fallbacks) == (["float32"], [])


def test_each_half_of_a_fusion_has_its_own_precision(on_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr("cdnet.models.inference._GRAPH_BATCHES", (1,))
    _, used = on_gpu(fuse(untrained("simclr@5x"), small_vit(tmp_path)), textured(1))
    assert used.precisions == ["bfloat16", "float16"]


def test_a_publishers_bfloat16_is_kept_where_the_gpu_has_it(as_if_on_a_gpu, tmp_path, monkeypatch):
    (part,) = small_vit(tmp_path).description.parts
    uni2 = part.model_copy(update={"recipe": {"source": "hf-hub:MahmoodLab/UNI2-h@main"}})
    assert [precision_on(CPU, one) for one in (part, uni2)] == [torch.float16, torch.bfloat16]
    monkeypatch.setattr(gpu, "has_bfloat16", lambda device: False)
    assert [precision_on(CPU, one) for one in (part, uni2)] == [torch.float16, torch.float32]


@pytest.mark.parametrize("field", ["dtype", "torch_dtype"])
def test_bfloat16_in_a_transformers_configuration_is_stored_with_the_encoder(field, as_if_on_a_gpu, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    transformers.ViTModel(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor().save_pretrained(tmp_path)
    about = json.loads((tmp_path / "config.json").read_text())
    del about["dtype"]
    for stated, expected in (("float32", torch.float16), ("bfloat16", torch.bfloat16)):
        (tmp_path / "config.json").write_text(json.dumps(about | {field: stated}))
        save_encoder(frozen_encoder(parse_frozen(f"{tmp_path}@5x")), tmp_path / stated)
        assert precision_on(CPU, load_encoder(tmp_path / stated).description.parts[0]) == expected
