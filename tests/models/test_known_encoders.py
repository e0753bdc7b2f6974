"""Encoders by short name. No real weights are at hand, so each one is a shrunken stand-in with the same layers."""

import json
from fractions import Fraction
from types import SimpleNamespace

import pytest
import timm
import torch

from cdnet.artifacts import encoders
from cdnet.config.encoders import parse_frozen
from cdnet.config.known_encoders import KNOWN, UNSUPPORTED
from cdnet.errors import Refusal
from cdnet.models import published
from cdnet.models.encoder import frozen_encoder
from cdnet.models.folder import load_encoder, save_encoder
from cdnet.store.outputs import Store
from tests.docs.pages import ROOT, Page
from tests.models.helpers import publish, relative_error

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
BIOPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
LUNIT = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)
HALF = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)

SMALL = {"depth": 1, "embed_dim": 24, "num_heads": 2}
SCALES = {"init_values": 0.5}
SWIGLU = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
TOKENS = {"img_size": 224, "global_pool": "", "mlp_ratio": 5.3375, **SCALES}
UNI2 = {"no_embed_class": True, "reg_tokens": 8, "mlp_ratio": 5.33334, **SCALES, **SWIGLU}
GIGAPATH = {"img_size": 224, "patch_size": 16, "mlp_ratio": 5.33334}

# The architecture, the arguments in config.json, those that the caller must add, the colours, and the first image
# token if the mean is appended.
STAND_INS = {
    "uni": ("vit_large_patch16_224", {}, SCALES, IMAGENET, None),
    "uni2-h": ("vit_giant_patch14_224", {}, UNI2, IMAGENET, None),
    "virchow": ("vit_huge_patch14_224", TOKENS, SWIGLU, IMAGENET, 1),
    "virchow2": ("vit_huge_patch14_224", TOKENS | {"reg_tokens": 4}, SWIGLU, IMAGENET, 5),
    "h-optimus-0": ("vit_giant_patch14_reg4_dinov2", {"img_size": 224}, SCALES, BIOPTIMUS, None),
    "h0-mini": ("vit_base_patch14_reg4_dinov2", TOKENS, SWIGLU, BIOPTIMUS, None),
    "prov-gigapath": ("vit_giant_patch14_dinov2", GIGAPATH, {}, IMAGENET, None),
    "lunit": ("vit_small_patch8_224", {}, {}, LUNIT, None),
    "kaiko-vitl14": ("vit_large_patch14_reg4_dinov2", {}, {"dynamic_img_size": True}, HALF, None),  # saved at 518 px
}


def image(px=224):
    return torch.rand(1, 3, px, px, generator=torch.Generator().manual_seed(0))


def standardised(colours, px=224):
    mean, std = (torch.tensor(values)[:, None, None] for values in colours)
    return (image(px) - mean) / std


def stored(name, folder):
    """The description and the network, after saving and loading."""
    save_encoder(frozen_encoder(parse_frozen(name)), folder)
    encoder = load_encoder(folder)
    return encoder.description.parts[0], encoder.networks[0]


def with_config(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def as_pickle(folder, weights):
    (folder / "model.safetensors").unlink()
    torch.save(weights, folder / "pytorch_model.bin")


@pytest.mark.parametrize("name", STAND_INS)
def test_the_hub_and_a_folder_give_the_publishers_features(name, hub, tmp_path, monkeypatch):
    architecture, stated, added, colours, first = STAND_INS[name]
    for argument in SMALL.keys() & KNOWN[name].arguments.keys():
        monkeypatch.setitem(KNOWN[name].arguments, argument, SMALL[argument])
    for folder in (hub(KNOWN[name].repository), tmp_path / "copy"):
        model = publish(folder, architecture, stored=stated | SMALL, **stated | added | SMALL)
    as_pickle(folder, model.state_dict())
    tokens = model.forward_features(standardised(colours))
    wanted = torch.cat([tokens[:, 0], tokens[:, first:].mean(1)], 1) if first else tokens[:, 0]

    for given in (name, f"{name}:{folder}"):
        part, network = stored(given, tmp_path / "saved")
        assert relative_error(network.encode(image()), wanted) < 1e-4
        assert (part.preprocessing.input_px, part.preprocessing.mpp) == (224, 0.5)
        assert part.recipe["precision"] == ("bfloat16" if name == "uni2-h" else "float16")


def small_dinov2(folder):
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2Config(hidden_size=24, num_hidden_layers=1, num_attention_heads=2, image_size=518)
    model = transformers.Dinov2Model(config).eval()
    model.save_pretrained(folder)
    return model


def test_midnight_needs_no_processor_and_keeps_its_pooling(tmp_path):
    model = small_dinov2(tmp_path)
    as_pickle(tmp_path, model.state_dict())
    tokens = model(standardised(HALF)).last_hidden_state
    _, network = stored(f"Midnight:{tmp_path}", tmp_path / "saved")
    assert relative_error(network.encode(image()), torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)) < 1e-4
    with pytest.raises(Refusal, match="NAME:FOLDER"):
        published.fetch(parse_frozen(f"{tmp_path}@20x"))


def test_a_transformers_model_gets_the_size_that_its_processor_crops_to(tmp_path):
    model = small_dinov2(tmp_path)
    sizes = {"size": {"shortest_edge": 256}, "crop_size": {"height": 112, "width": 112}}
    processor = pytest.importorskip("transformers").BitImageProcessor(image_mean=LUNIT[0], image_std=LUNIT[1], **sizes)
    processor.save_pretrained(tmp_path)
    part, network = stored(f"{tmp_path}@20x", tmp_path / "saved")
    assert part.preprocessing.input_px == 112
    assert relative_error(network.encode(image(112)), model(standardised(LUNIT, 112)).last_hidden_state[:, 0]) < 1e-4


def test_a_network_that_a_repositorys_code_defines_is_not_replaced_by_the_librarys(tmp_path):
    small_dinov2(tmp_path)
    with_config(tmp_path, auto_map={"AutoModel": "modeling_dinov2.Dinov2ModelWithRegisters"})
    with pytest.raises(Refusal, match="never runs"):
        published.fetch(parse_frozen(f"{tmp_path}@20x"))


@pytest.mark.parametrize("classes", [0, 1000])
def test_layer_scales_are_read_from_the_weights(classes, tmp_path):
    model = publish(tmp_path, "vit_tiny_patch16_224", *IMAGENET, stored=SMALL, **SMALL, **SCALES)
    with_config(tmp_path, num_classes=classes)
    _, network = stored(f"{tmp_path}@20x", tmp_path / "saved")
    assert relative_error(network.encode(image()), model(standardised(IMAGENET))) < 1e-4


@pytest.mark.parametrize(("depth", "reason"), [(1, "no place for"), (3, "lacks weights")])
def test_dropping_a_classifier_hides_no_other_mismatch(depth, reason, tmp_path):
    publish(tmp_path, "vit_tiny_patch16_224", stored=SMALL | {"depth": depth}, **SMALL | {"depth": 2})
    with_config(tmp_path, num_classes=1000)
    with pytest.raises(Refusal, match=reason):
        published.fetch(parse_frozen(f"{tmp_path}@20x"))


def test_a_folder_that_cannot_be_loaded_is_refused_with_its_cause(tmp_path):
    def refusal():
        with pytest.raises(Refusal) as caught:
            published.fetch(parse_frozen(f"uni:{tmp_path}"))
        assert "HF_TOKEN" not in str(caught.value)
        return str(caught.value)

    assert "no config.json" in refusal()
    model = publish(tmp_path, "vit_tiny_patch16_224", stored=SMALL, **SMALL, **SCALES)
    as_pickle(tmp_path, model.state_dict() | {"note": Fraction(1, 2)})
    assert "more than weights" in refusal()
    (tmp_path / "pytorch_model.bin").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    assert "git lfs pull" in refusal()


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("UNI", "MahmoodLab/UNI@20x"),
        ("MahmoodLab/UNI@0.5", "MahmoodLab/UNI@20x"),
        ("uni_v2", "MahmoodLab/UNI2-h@20x"),
        ("Virchow2@10x-pyramid", "paige-ai/Virchow2@10x-pyramid"),
        ("hoptimus1", "bioptimus/H-optimus-1@20x"),
        ("UNI:/data/a@b/UNI", "uni:/data/a@b/UNI@20x"),
        ("phikon_v2:weights@5x", "phikon-v2:weights@5x"),
        ("/models/UNI@20x", "local-dir:/models/UNI@20x"),
        ("/c/models--MahmoodLab--UNI/snapshots/0a@20x", "uni:/c/models--MahmoodLab--UNI/snapshots/0a@20x"),
    ],
)
def test_spellings(given, name):
    assert parse_frozen(encoders.check(given)).name == name
    assert parse_frozen(name) == parse_frozen(given)


@pytest.mark.parametrize(
    ("url", "known"),
    [
        ("https://huggingface.co/paige-ai/Virchow2", KNOWN["virchow2"]),
        ("git@hf.co:paige-ai/Virchow.git", KNOWN["virchow"]),
        ("https://huggingface.co/me/Virchow2", None),
        ("https://example.org/paige-ai/Virchow2", None),
    ],
)
def test_a_clone_is_known_by_its_origin(url, known, tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / ".git/config").write_text(f'[core]\n\tbare = false\n[remote "origin"]\n\turl = {url}\n')
    assert parse_frozen(f"{tmp_path}@20x").known == known


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ("CONCH", "`conch` package.*--features"),
        ("hibou_l@20x", "never runs"),
        ("MahmoodLab/conchv1_5@20x", "never runs"),
        ("ctranspath:/models/c", "stem"),
        ("virchov2", "Did you mean virchow2"),
        ("kaiko", "kaiko-vit"),
        ("uni:", "no folder"),
        ("unii:/models/UNI@20x", "Did you mean uni"),
    ],
)
def test_refusals(given, reason):
    with pytest.raises(Refusal, match=reason):
        encoders.check(given)


def test_short_names_join_in_a_fusion(tmp_path):
    (tmp_path / "a+b").mkdir()
    folder = f"uni:{tmp_path}/a+b"
    assert encoders.parts(folder) == [folder]
    for halves in (["uni", "Virchow2"], [folder, "resnet18@5x"], ["phikon", folder]):
        assert encoders.parts("+".join(halves)) == halves


def test_a_folder_with_a_known_name_gets_a_warning_and_a_key_of_its_own(tmp_path):
    publish(tmp_path / "Lunit", "vit_tiny_patch16_224", stored=SMALL, **SMALL)
    warnings = []
    run = SimpleNamespace(store=Store(str(tmp_path / "store")), note=print, warn=warnings.append)
    plain, named = (encoders.obtain(run, f"{prefix}{tmp_path}/Lunit@20x") for prefix in ("", "lunit:"))
    assert len(warnings) == 1 and f"'lunit:{tmp_path}/Lunit'" in warnings[0]
    means = [tuple(encoders.described(one.uri)[0]["preprocessing"]["mean"]) for one in (plain, named)]
    assert means == [(0.4, 0.5, 0.6), LUNIT[0]]


def test_the_docs_have_the_same_table():
    rows = list(Page(ROOT / "docs/encoders.md").rows)
    columns = ("Repository", "Input", "Scale", "Feature", "On a GPU", "Licence", "Checked against")
    assert {row["Short name"]: [row[column] for column in columns] for row in rows if "Short name" in row} == {
        f"`{name}`": [
            f"`{known.repository}`",
            f"{known.input_px} px",
            f"{10 / known.mpp:g}×",
            known.pooling,
            known.precision,
            known.licence,
            known.checked_against,
        ]
        for name, known in KNOWN.items()
    }
    refused = {row["Refused"]: row["Because"] for row in rows if "Refused" in row}
    assert refused == {f"`{name}`": reason for name, reason in UNSUPPORTED.items()}
