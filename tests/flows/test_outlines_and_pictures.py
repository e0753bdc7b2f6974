"""`cdnet outlines`, `cohort.masks` and `cdnet patches`, as a user runs them."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import openslide
import pytest
import torch
from PIL import Image

import cdnet
from cdnet.artifacts.feature_set import open_features
from cdnet.geometry import TileSpec
from cdnet.slides.mask import SlideMask
from cdnet.slides.placement import place, placement_of, standard_placement
from tests.ops.commands import refusal, result
from tests.prediction.conftest import untrained
from tests.slides.drawing import damage, error, glass, grid, paint, texture, write_leica, write_slide
from tests.slides.test_annotations import feature, square
from tests.support import by_slide, rows

T = 896
ONE_WORKER = "--set", "reading.workers=1"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Holds a slide whose scanned area does not start at the origin, and a store."""
    folder = tmp_path_factory.mktemp("home")
    (folder / "slides").mkdir()
    write_leica(folder / "slides/a.scn", paint(glass(3 * T, T), 300, 200, 1000, 450), x=700, y=300, side=4 * T)
    return folder


def run(home, command, *options):
    return result(command, "--slides", home / "slides", "--store", home / "store", *ONE_WORKER, *options)


def table(folder):
    with (folder / "patches.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_outlines_come_back_and_a_corrected_file_is_never_replaced(home, tmp_path):
    masks = "--set", f"cohort.masks={tmp_path}"
    exported = run(home, "outlines", "--out", tmp_path)
    document = json.loads((file := tmp_path / "a.geojson").read_text())
    [ring] = document["features"][0]["geometry"]["coordinates"]
    assert np.min(ring, axis=0) == pytest.approx([300, 200], abs=28)
    assert rows(run(home, "tile", *masks)["tiles"][0]) == rows(exported["tiles"][0])

    document["features"].append(feature(square(2, 0, unit=T)))
    file.write_text(json.dumps(document))
    assert by_slide(run(home, "tile", *masks)["slides"])["a"]["n_tiles"] == 3
    file = file.rename(tmp_path / "a.scn.geojson")
    assert run(home, "outlines", "--out", tmp_path)["edited"] == ["a"]
    assert list(tmp_path.iterdir()) == [file] and json.loads(file.read_text()) == json.loads(json.dumps(document))


@pytest.mark.parametrize("setting", ["cohort.regions", "cohort.masks"])
def test_a_slide_has_at_most_one_file_and_some_slide_has_one(home, tmp_path, setting):
    command = "tile", "--slides", home / "slides", "--store", home / "store", "--set", f"{setting}={tmp_path}"
    assert f"{setting} is {tmp_path}, which holds no file named" in refusal(*command)
    (tmp_path / "a.geojson").touch()
    (tmp_path / "a.xml").touch()
    assert "holds a.geojson and a.xml for the slide a" in refusal(*command)


def test_pictures_on_an_overlapping_grid_show_their_place_and_are_never_replaced(home, tmp_path):
    grid = "--scale", "20x", "--set", "tiling.patch_px=256", "--set", "tiling.overlap=0.5", "--out", tmp_path
    exported = run(home, "patches", *grid)
    listed = table(tmp_path)
    assert exported["n_patches"] == len(listed) == len(list(tmp_path.glob("a/*.png"))) > 30
    with openslide.OpenSlide(home / "slides/a.scn") as slide:
        for row in listed:
            x, y = int(row["x"]), int(row["y"])
            assert ((x - 700) % 128, (y - 300) % 128, row["file"]) == (0, 0, f"a/a_x{x}_y{y}.png")
            expected = np.asarray(slide.read_region((x, y), 0, (256, 256)))[..., :3]
            assert error(np.asarray(Image.open(tmp_path / row["file"])), expected) < 1

    assert run(home, "patches", *grid)["work"]["patches"] == {"computed": 0, "cached": 1, "failed": 0}
    assert table(tmp_path) == listed
    with pytest.raises(cdnet.Refusal, match="does not hold this slide's patches"):
        run(home, "patches", *grid, "--format", "jpeg")
    (tmp_path / "patches.csv").write_text("file,grade\n")
    with pytest.raises(cdnet.Refusal, match="not cdnet's own"):
        run(home, "patches", *grid)


def test_the_pictures_of_a_feature_set_give_its_features(home, tmp_path):
    slide = shutil.copy(home / "slides/a.scn", tmp_path)
    options = {"store": tmp_path / "store", "settings": {"reading.workers": 1}}
    encoder = untrained("vit@20x", tmp_path / "vit")
    (tmp_path / "a.geojson").write_text(json.dumps(feature(square(1, 0, 3, unit=200))))
    masked = options | {"settings": {"reading.workers": 1, "cohort.masks": tmp_path, "tiling.min_focus": 0}}
    features = cdnet.embed(slide, encoder, **masked).feature_set
    assert open_features(features).mask_is_edited("a")
    moved = Path(slide).rename(tmp_path / "store/a.scn")
    with pytest.raises(cdnet.Refusal, match="name them with --slides"):
        cdnet.export_patches(features=features, out=tmp_path / "out", **options)

    cdnet.export_patches(moved, features=features, out=tmp_path / "out", **options)
    bag = cdnet.read_features(features, "a")
    assert len(table(tmp_path / "out")) == len(bag.xy)
    pictures = np.stack([Image.open(tmp_path / f"out/a/a_x{x}_y{y}.png") for x, y in bag.xy[:3]])
    again = cdnet.load_encoder(encoder).embed_images(torch.from_numpy(pictures).permute(0, 3, 1, 2))
    assert again[:, 0].numpy() == pytest.approx(bag.features[:3], abs=1e-3)
    same = cdnet.export_patches(moved, encoder=encoder, out=tmp_path / "out", **masked)
    assert same.json["work"]["patches"]["cached"] == 1

    write_leica(moved, glass(T), x=0, y=0, side=T)
    with pytest.raises(cdnet.Refusal, match="1 of 1 failed"):
        cdnet.export_patches(moved, features=features, out=tmp_path / "other", **options)


@pytest.mark.parametrize("spec", [TileSpec(128, 256, 7, 0.5), TileSpec(256, 224, 1, 0.25), TileSpec(112, 224, 4)])
@pytest.mark.parametrize("share", [0, 0.1])
def test_a_placement_is_found_again_from_its_corners(spec, share):
    random = np.random.default_rng(0)
    mask = SlideMask(random.random((90, 120)) < share, np.zeros((90, 120), bool), 55.5)
    placed = place(spec, mask, 0.2521, (70, 30, 6660, 4995), 0.15, 0)
    if spec.is_standard:
        placed = standard_placement(np.add(grid(3, 2, 1777), (70, 30))[: len(placed.xy)], 1777, placed.kept[:6])
    again = placement_of(random.permutation(placed.patch_corners(placed.xy, placed.kept)), spec, 0.2521, (70, 30))
    np.testing.assert_equal(vars(again), vars(placed))


def test_blurred_patches_get_no_picture(tmp_path, capsys):
    slide = write_slide(tmp_path / "a.svs", np.hstack([texture(448, 896), texture(448, 896, in_focus=False)]))
    cdnet.export_patches(slide, scale="20x", out=tmp_path / "out", store=tmp_path / "store")
    assert sorted(int(row["x"]) for row in table(tmp_path / "out")) == 4 * [0] + 4 * [224]
    assert "8 of its 16 patches left out as blurred" in capsys.readouterr().err


def test_damaged_tiles_are_left_out_of_the_pictures_with_a_warning(tmp_path):
    slide = write_slide(tmp_path / "=é.svs", paint(glass(3 * T, T), 0, 0, 3 * T, T), levels=(1, 16))
    damage(slide, [(1, 1)], "zeros")
    given = "--slides", slide, "--store", tmp_path / "store", "--scale", "5x", "--format", "jpeg"
    exported = result("patches", *given, "--out", tmp_path / "out", *ONE_WORKER)
    assert "lost to damage: 1 of its tiles" in exported["stderr"]
    assert [(row["slide_id"], row["x"]) for row in table(tmp_path / "out")] == [("'=é", "896"), ("'=é", "1792")]
    assert Image.open(tmp_path / "out/=é/=é_x896_y0.jpg").size == (224, 224)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ((), "exactly one of --scale"),
        (("--scale", "20x", "--encoder", "resnet18@20x"), "exactly one of --scale"),
        (("--scale", "20"), "The range is"),
        (("--scale", "20x", "--format", "gif"), "Choose png or jpeg"),
    ],
)
def test_a_wrong_choice_of_pictures_is_refused(home, tmp_path, options, cause):
    assert cause in refusal("patches", "--slides", home / "slides", "--out", tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()
