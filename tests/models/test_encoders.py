"""One contract for every encoder, and the folder that stores one."""

import copy
import json
import shutil

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from cdnet.config.encoders import parse_frozen
from cdnet.config.pretrain import TRAINED
from cdnet.cuda_graphs import FixedBatches
from cdnet.errors import Refusal
from cdnet.models.encoder import frozen_encoder, fuse
from cdnet.models.folder import load_encoder, save_encoder
from tests.models.helpers import publish, relative_error, roughen, textured, untrained

GRIDS = {
    **{name: 4 if name.endswith(("20x", "regions")) else 1 for name in TRAINED},
    "published-vit@10x": 2,
    "published-resnet@5x": 1,
    "vit@20x+vit@5x": 4,
    "cdnet-regions+vit@5x": 4,
    "cdnet+published-vit@10x": 2,
}


@pytest.fixture(scope="module")
def tiles():
    return textured(5)


def make(name, folder):
    if "+" in name:
        return fuse(*(make(part, folder) for part in name.split("+")))
    if name in TRAINED:
        return untrained(name)
    model, scale = name.split("@")
    if model == "published-vit":
        publish(folder, "vit_tiny_patch16_224", depth=1)
    else:
        publish(folder, "resnet18")
    return frozen_encoder(parse_frozen(f"{folder}@{scale}"))


@pytest.mark.parametrize(("name", "grid"), GRIDS.items())
def test_contract(name, grid, tiles, tmp_path):
    encoder = make(name, tmp_path / "hub")
    tiles = tiles[: 5 if grid == 1 else 2]
    features = encoder.embed(tiles)
    assert encoder.grid == grid
    assert features.shape == (len(tiles), grid * grid, encoder.width)
    assert features.dtype == torch.float32
    assert features.isfinite().all()
    assert relative_error(features[0], features[1]) > 1e-2
    assert encoder.embed(tiles[:0]).shape == (0, grid * grid, encoder.width)

    alone = tiles[-1:].contiguous(memory_format=torch.channels_last)
    assert relative_error(encoder.embed(alone), features[-1:]) < 1e-4
    called = encoder(tiles[:1] / 255)
    assert called.shape == ((1, encoder.width) if grid == 1 else (1, grid * grid, encoder.width))
    assert relative_error(called.flatten(), features[0].flatten()) < 1e-4

    save_encoder(encoder, tmp_path / "saved")
    shutil.rmtree(tmp_path / "hub", ignore_errors=True)
    assert sorted(path.name for path in (tmp_path / "saved").iterdir()) == [
        "config.json",
        "encoder.json",
        "encoder.safetensors",
    ]
    loaded = load_encoder(tmp_path / "saved")
    assert (loaded.name, loaded.training) == (encoder.name, False)
    assert relative_error(loaded.embed(tiles[:1]), features[:1]) < 1e-5


def test_patches_are_in_row_major_order(tiles):
    encoder = untrained("vit@20x")
    second_row_third_column = encoder.networks[0].encode(tiles[:1, :, 224:448, 448:672])
    assert relative_error(encoder.embed(tiles[:1])[:, 6], second_row_third_column) < 1e-4


def test_late_fusion_gives_each_patch_the_vector_of_the_square_around_it(tiles, tmp_path):
    fine, coarse = untrained("vit@20x"), make("published-vit@10x", tmp_path)
    fused = fuse(fine, coarse).embed(tiles[:1])[0]
    around = [0, 0, 1, 1, 0, 0, 1, 1, 2, 2, 3, 3, 2, 2, 3, 3]
    torch.testing.assert_close(fused, torch.cat([fine.embed(tiles[:1])[0], coarse.embed(tiles[:1])[0, around]], 1))


def test_input_scaling_is_stored_with_the_weights(tiles, tmp_path):
    encoder = untrained("vit@5x", input_scaling="imagenet")
    save_encoder(encoder, tmp_path)
    (part,) = json.loads((tmp_path / "encoder.json").read_text())["parts"]
    assert part["preprocessing"] == {"mpp": 2.0, "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    assert part["recipe"]["views"] == "authors"
    mean, std = (torch.tensor(part["preprocessing"][key])[:, None, None] for key in ("mean", "std"))
    by_hand = untrained("vit@5x", input_scaling="unit").networks[0].encode((F.avg_pool2d(tiles / 255, 4) - mean) / std)
    assert relative_error(load_encoder(tmp_path).embed(tiles)[:, 0], by_hand) < 1e-4


@pytest.mark.parametrize(
    ("tiles", "message"),
    [(torch.zeros(1, 3, 896, 896), "uint8"), (torch.zeros(1, 896, 896, 3, dtype=torch.uint8), "shape")],
)
def test_wrong_input_is_named(tiles, message):
    with pytest.raises(ValueError, match=message):
        untrained("cdnet").embed(tiles)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda weights: {f"module.{name}": value for name, value in weights.items()}, "do not fit"),
        (lambda weights: dict(list(weights.items())[1:]), "Missing key"),
        (lambda weights: weights | {"networks.0.cls": torch.zeros(3)}, "size mismatch"),
        (lambda weights: weights | {"networks.0.cls": weights["networks.0.cls"] / 0}, "not finite"),
    ],
)
def test_weights_load_fully_or_not_at_all(damage, message, tmp_path):
    save_encoder(untrained("cdnet"), tmp_path)
    path = tmp_path / "encoder.safetensors"
    path.write_bytes(safetensors.torch.save(damage(safetensors.torch.load(path.read_bytes()))))
    with pytest.raises(Refusal, match=message):
        load_encoder(tmp_path)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("encoder.json", lambda data: data.replace(b'"version": 2', b'"version": 3'), "format version 3"),
        ("encoder.json", lambda data: data.replace(b'"kind": "cdnet"', b'"kind": "other"'), "architecture.*kind"),
        ("encoder.json", lambda data: data.replace(b'"mpp": 2.0', b'"mpp": 0.03'), "mpp.*0.25"),
        ("encoder.json", lambda data: b"[]", "no format version"),
        ("encoder.json", lambda data: data[:20], "cannot be read"),
        ("encoder.safetensors", lambda data: data[:-9], "cannot be read"),
    ],
)
def test_damaged_or_newer_folders_are_refused(file, damage, message, tmp_path):
    save_encoder(untrained("cdnet"), tmp_path)
    (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    with pytest.raises(Refusal, match=message):
        load_encoder(tmp_path)


def test_fixed_batches_serve_any_number_of_tiles(as_if_on_a_gpu):
    output = {size: torch.empty(size) for size in (2, 8)}  # a graph overwrites its one output
    batches = FixedBatches(lambda x: output[len(x)].copy_(2 * x), (2, 8), torch.device("cpu"))
    for n in range(1, 21):
        assert torch.equal(torch.cat(list(batches(torch.arange(float(n))))), 2 * torch.arange(float(n)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cdnet", "vit@20x+tnt@5x"])
def test_the_gpu_route_gives_the_same_features(name, tiles, request, monkeypatch):
    encoder = make(name, None)
    wanted = encoder.embed(tiles[:3])
    if torch.cuda.is_available():
        encoder.cuda()
    else:
        request.getfixturevalue("as_if_on_a_gpu")
        monkeypatch.setattr("cdnet.models.inference._GRAPH_BATCHES", (2,))
    assert F.cosine_similarity(encoder.embed(tiles[:3]).cpu(), wanted, dim=-1).min() > 0.999
    assert all(inference._graphs for inference in encoder._inferences.values())


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_moved_or_copied_encoder_embeds_with_its_own_weights(tiles):
    def assert_right(encoder):
        wanted = copy.deepcopy(encoder).cpu().embed(tiles[:3])
        assert F.cosine_similarity(encoder.embed(tiles[:3]).cpu(), wanted, dim=-1).min() > 0.999

    encoder = untrained("cdnet").cuda()
    assert_right(encoder)
    roughen(encoder.cpu(), seed=1)
    new_tensor = torch.ones(384, 384, device="cuda")  # takes the place of freed weights
    assert_right(encoder.cuda())
    assert_right(roughen(copy.deepcopy(encoder).cpu(), seed=2).cuda())
    assert_right(encoder)
    assert new_tensor.eq(1).all()
