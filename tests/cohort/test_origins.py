"""A model of imported features reads only those of its own encoder and scale."""

from pathlib import Path

import numpy as np
import pytest

import cdnet
from cdnet.artifacts.model import ModelCard
from tests.cohort.test_exchange import XY, export, write_h5
from tests.support import write_sheet

SLIDES = [f"s{n}" for n in range(12)]


def bag(slide):
    number = SLIDES.index(slide)
    return np.random.default_rng(number).normal(number % 2, 1, (3, 4)).astype("f4")


def trident(folder, slides=SLIDES, encoder="uni_v1", side=256, power=20, scanned=40):
    sizes = {"patch_size": side, "target_magnification": power, "level0_magnification": scanned}
    attributes = {"features": {"encoder": encoder}, "coords": sizes}
    for slide in slides:
        write_h5(folder / f"{slide}.h5", attributes=attributes, features=bag(slide), coords=XY)
    return folder


def stamp(folder, slides=SLIDES, **attributes):
    for slide in slides:
        write_h5(folder / f"{slide}.h5", {"extractor": "uni_v1", **attributes}, feats=bag(slide), coords=XY)
    return folder


def clam(folder, slides=SLIDES, side=256):
    sizes = {"coords": {"patch_size": side, "patch_level": 0}}
    for slide in slides:
        write_h5(folder / f"h5_files/{slide}.h5", features=bag(slide), coords=XY)
        write_h5(folder / f"patches/{slide}.h5", attributes=sizes, coords=XY)
    return folder


def evaluate(features, mpp=None, **declared):
    rows = [(slide, slide, n % 2, mpp[n] if mpp else "") for n, slide in enumerate(SLIDES)]
    sheet = write_sheet(features.with_suffix(".csv"), [("slide_id", "patient_id", "MSI", "mpp"), *rows])
    settings = {"mil.classifier": "mean_pooling", "mil.folds": 2, "cohort.label_column": "MSI"}
    return cdnet.evaluate(features, sheet, store=features.with_name("store"), settings=settings, **declared)


def scored(model, features, **declared):
    return len(cdnet.predict(model, features=features, store=features.with_name("store"), **declared).predictions)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return evaluate(trident(tmp_path_factory.mktemp("origins") / "job"))


def test_the_model_and_its_report_state_the_target_the_encoder_and_the_scale(trained):
    card = ModelCard.at(trained.model)
    assert trained.target == card.target == "MSI"
    assert str(card.origin) == "uni_v1, on patches of 128 µm at 0.5 µm per pixel"
    report = Path(trained.report).read_text()
    assert "target MSI" in report and str(card.origin) in report


def test_the_same_encoder_and_scale_are_read_from_any_scanner_and_layout(trained, tmp_path):
    job = trident(tmp_path / "job", scanned=20)
    export(job, "stamp", tmp_path / "stamp")
    assert scored(trained.model, job) == scored(trained.model, tmp_path / "stamp") == len(SLIDES)


@pytest.mark.parametrize(
    ("made", "message"),
    [
        ({"encoder": "resnet50"}, "resnet50, and not uni_v1"),
        ({"power": 10}, "of 256 µm"),
        ({"side": 224}, "of 112 µm"),
        ({"side": 512, "power": 40}, "at 0.25 µm per pixel"),
    ],
)
def test_another_encoder_or_scale_is_refused(trained, tmp_path, made, message):
    with pytest.raises(cdnet.Refusal, match=message):
        scored(trained.model, trident(tmp_path / "job", **made))


def test_what_the_files_leave_unstated_is_asked_for(trained, tmp_path):
    features = clam(tmp_path / "clam")
    for declared, message in (
        ({}, "--features-encoder"),
        ({"features_encoder": "uni_v1"}, "--patch-um"),
        ({"features_encoder": "uni_v1", "patch_um": 64}, "the model's scale"),
    ):
        with pytest.raises(cdnet.Refusal, match=message):
            scored(trained.model, features, **declared)
    assert scored(trained.model, features, features_encoder="UNI v1", patch_um=128) == len(SLIDES)


def test_an_option_cannot_overrule_the_files(trained, tmp_path):
    with pytest.raises(cdnet.Refusal, match="the features state resnet50"):
        scored(trained.model, trident(tmp_path / "a", encoder="resnet50"), features_encoder="uni_v1")
    with pytest.raises(cdnet.Refusal, match="the features state patches of 256 µm"):
        scored(trained.model, trident(tmp_path / "b", power=10), patch_um=128)


def test_a_mixture_of_scales_is_refused(tmp_path):
    trident(trident(tmp_path / "trident"), SLIDES[-1:], power=10)
    stamp(stamp(tmp_path / "stamp", tile_size_um=256.0), SLIDES[-1:], tile_size_um=128.0)
    stamp(stamp(tmp_path / "unstated", tile_size_um=256.0), SLIDES[-1:])
    for name in ("trident", "stamp", "unstated"):
        with pytest.raises(cdnet.Refusal, match=r"slide s11 has .* A model reads one scale"):
            evaluate(tmp_path / name)


def test_clams_sizes_are_compared_on_the_glass_where_the_slides_scales_are_known(tmp_path):
    scanners = [0.4990] * 6 + [0.2325] * 6
    with pytest.raises(cdnet.Refusal, match="give features that have one"):
        evaluate(clam(tmp_path / "alike"), mpp=scanners)
    with pytest.raises(cdnet.Refusal, match="--patch-um"):
        evaluate(features := clam(clam(tmp_path / "unlike"), SLIDES[6:], side=512))
    assert ModelCard.at(evaluate(features, mpp=scanners).model).origin.patch_um == 128
    with pytest.raises(cdnet.Refusal, match="of 512 level-0 pixels"):
        scored(evaluate(tmp_path / "alike").model, clam(tmp_path / "new", side=512))


def test_a_model_of_exported_features_knows_their_encoder_by_its_digest(tmp_path):
    def ours(digest):
        return stamp(tmp_path / digest, cdnet_version=1, cdnet_encoder=digest, tile_size_um=448.0)

    model = evaluate(ours("a")).model
    assert scored(model, tmp_path / "a") == len(SLIDES)
    with pytest.raises(cdnet.Refusal, match="Another encoder"):
        scored(model, ours("b"))
