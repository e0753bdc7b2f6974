"""The measure of focus, on real tissue and on drawn patches."""

import numpy as np
import pytest
import torch

from benchmarks import focus as benchmark
from cdnet.config.tiling import MIN_FOCUS
from cdnet.operations.demo import draw_tissue
from cdnet.slides.focus import measure_focus, why_unmeasurable
from tests.slides.drawing import glass, index, read, texture


@pytest.fixture(scope="module")
def drawn():
    return draw_tissue("diffuse", np.zeros((2, 3)), np.random.default_rng(0))[:896, :896].copy()


@pytest.mark.parametrize("name", ["CMU-1-Small-Region", "1065626"])
def test_blur_is_caught_on_real_tissue_and_sharp_tissue_is_kept(shared, name):
    path = shared / f"data/slides/{name}.svs"
    found = index(path)
    number = found.tissue.argmax()
    [tile], tissue = read(path, found.xy[[number]]), found.patches[4][number].reshape(4, 4)
    for treatment in ("sharp", "sharp, JPEG 30", "sharp, pale", "sharp, 10× scan", "σ = 4", "σ = 4, noise, JPEG 70"):
        treated = benchmark.TREATMENTS[treatment](tile)
        for grid in ("20×", "10×", "5×", "tile"):
            focus = benchmark.focus_of_tissue(treated, tissue, grid, 1 if "10×" in treatment else 0.5)
            assert set(focus < MIN_FOCUS) == {treatment.startswith("σ")}, (treatment, grid)


@pytest.mark.parametrize(("side", "across"), [(1024, 1), (224, 8), (196, 4), (97, 8), (32, 7)])
def test_one_limit_serves_every_size_and_scale(drawn, side, across):
    sharp, blurred, unreadable = (
        measure_focus(benchmark.cut(tile, side, across), 448 / across / side, 0.5)
        for tile in (drawn, benchmark.blurred(drawn), benchmark.blurred(drawn, 12))
    )
    assert sharp.min() > MIN_FOCUS > blurred.max()
    assert (unreadable < MIN_FOCUS).float().mean() > 0.9


def test_glass_has_no_contrast_to_judge_and_a_sliver_of_tissue_on_it_is_sharp(drawn):
    sliver = glass(896)
    sliver[:, :130] = drawn[:, :130]
    for empty in (glass(896), benchmark.noisy(glass(896)), glass(896, colour=0)):
        assert measure_focus(benchmark.cut(empty, 224, 4), 0.5, 0.5).isnan().all()
    assert measure_focus(benchmark.cut(sliver, 896, 1), 0.5, 0.5) > MIN_FOCUS


@pytest.mark.parametrize(
    ("side", "mpp", "scan_mpp", "cause"),
    [(224, 4, 0.5, "encoder's pixels"), (224, 0.5, 2, "the scan is coarser"), (64, 0.5, 0.5, "narrower")],
)
def test_what_cannot_be_judged_is_not_guessed(drawn, side, mpp, scan_mpp, cause):
    patches = torch.from_numpy(benchmark.blurred(drawn)[None, :side, :side]).permute(0, 3, 1, 2)
    assert cause in why_unmeasurable(side, mpp, scan_mpp)
    assert measure_focus(patches, mpp, scan_mpp).isnan().all()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_measures_what_the_cpu_does(drawn):
    patches = torch.cat([benchmark.cut(tile, 224, 4) for tile in (drawn, benchmark.blurred(drawn))])
    on_gpu = measure_focus(patches.cuda(), 0.5, 0.5).cpu()
    torch.testing.assert_close(on_gpu, measure_focus(patches, 0.5, 0.5), atol=0.01, rtol=0.02)


@pytest.mark.parametrize("fill", [0, 255])
@pytest.mark.parametrize("in_focus", [False, True])
def test_the_step_to_what_lies_off_the_slide_is_not_detail(in_focus, fill):
    patches = torch.tensor(texture(224, 224, in_focus=in_focus)).permute(2, 0, 1).repeat(4, 1, 1, 1)
    patches[0, :, :, 130:] = patches[1, :, 150:] = patches[2, :, :, :60] = patches[3, :, 200:, 120:] = fill
    assert ((measure_focus(patches, 0.5, 0.5) > MIN_FOCUS) == in_focus).all()
