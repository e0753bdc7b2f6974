from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import openslide
import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.v2.functional as TF
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.recfunctions import structured_to_unstructured

from cdnet import compute
from cdnet.config.pretrain import PretrainSettings
from cdnet.pretrain import jpeg, views_cpu, views_gpu
from cdnet.pretrain.loader import CpuViewMaker, GpuViewMaker
from cdnet.pretrain.packs import Packs
from cdnet.pretrain.recipes import CONTRAST, draw, draw_drop_path, draw_windows, view_recipes
from cdnet.pretrain.sampling import samples
from cdnet.pretrain.schedule import plan_schedule
from tests.models.helpers import textured
from tests.pretrain.helpers import quick

CPU = torch.device("cpu")
DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else CPU


def recipes(**changes):
    return [recipe for group in view_recipes(PretrainSettings(**changes)) for recipe in group]


def drawn(recipe, n, seed):
    rng = np.random.default_rng(seed)
    return draw(recipe, draw_windows(recipe.window_px, n, rng), rng)


def on_cpu(tile, choices, recipe):
    images = [image.permute(1, 2, 0).contiguous().numpy() for image in (views_gpu.context_of(tile[None])[0], tile)]
    return [torch.from_numpy(view).permute(2, 0, 1).float() for view in views_cpu.render(images, choices[0], recipe)]


def on_gpu(tile, choices, recipe):
    tiles, matrix = tile[None].to(DEVICE), torch.from_numpy(structured_to_unstructured(choices)).to(DEVICE)
    return [view[0].float().cpu() for view in views_gpu.render([views_gpu.context_of(tiles), tiles], matrix, recipe)]


def by_torchvision(tile, choices, recipe):
    (choice,), views, pivot = choices, [], None
    method = TF.InterpolationMode.BICUBIC if recipe.bicubic else TF.InterpolationMode.BILINEAR
    jitters = TF.adjust_brightness, None, TF.adjust_saturation, TF.adjust_hue
    for scale in (1, 4):
        left, top, width, height = (scale * int(value) for value in choice["box"])
        view = F.avg_pool2d(tile / 255, 4 // scale)
        view = TF.resized_crop(view, top, left, height, width, [scale * recipe.px] * 2, method, antialias=False)
        view = (view.flip(2) if choice["flip"] else view).clamp(0, 1)
        for kind in choice["order"].astype(int):
            amount = float(choice["jitter"][kind])
            if kind == CONTRAST:  # both resolutions turn about the context's mean grey
                pivot = TF.rgb_to_grayscale(view).mean() if pivot is None else pivot
            view = pivot.lerp(view, amount).clamp(0, 1) if kind == CONTRAST else jitters[kind](view, amount)
        view = TF.rgb_to_grayscale(view, 3) if choice["grey"] else view
        view = TF.gaussian_blur(view, [13, 13], [float(choice["sigma"])] * 2) if choice["sigma"] else view
        views.append(255 * (TF.solarize(view, 0.5) if choice["solarise"] else view))
    return views


@pytest.mark.gpu
@pytest.mark.parametrize(("render", "tolerance"), [(on_cpu, 2.5), (on_gpu, 1.5)])
@settings(max_examples=30)
@given(
    seed=st.integers(0, 10**6), recipe=st.sampled_from([*recipes(view_px=48), *recipes(view_px=48, views="dino")[:3]])
)
def test_views_equal_torchvisions(render, tolerance, seed, recipe):
    tile, choices = textured(1, seed=seed)[0], drawn(recipe, 1, seed)
    for got, wanted in zip(render(tile, choices, recipe), by_torchvision(tile, choices, recipe), strict=True):
        assert (got - wanted).abs().mean() < tolerance


@pytest.mark.gpu
@pytest.mark.parametrize("render", [on_cpu, on_gpu])
def test_both_resolutions_show_the_same_real_tissue(render, shared):
    slide = openslide.OpenSlide(shared / "data/slides/CMU-1-Small-Region.svs")
    tile = TF.pil_to_tensor(slide.read_region((750, 1500), 0, (896, 896)).convert("RGB"))
    recipe = recipes()[0]
    for seed in range(4):
        choices = drawn(recipe, 1, seed)
        choices["sigma"] = 0
        context, detail = render(tile, choices, recipe)
        pooled = F.avg_pool2d(detail, 4)
        aligned, flipped, shifted = ((v - context).abs().mean() for v in (pooled, pooled.flip(2), pooled.roll(16, 2)))
        assert 2 * aligned < min(flipped, shifted)


@pytest.mark.parametrize(
    ("recipe", "px", "area", "jitter", "blur", "solarise"),
    [
        (recipes()[1], 224, (0.08, 1), (0.8, 0.8, 0.8, 0.2), 0.5, 0),
        (recipes(views="dino")[0], 224, (0.4, 1), (0.4, 0.4, 0.2, 0.1), 1.0, 0),
        (recipes(views="dino")[1], 224, (0.4, 1), (0.4, 0.4, 0.2, 0.1), 0.1, 0.2),
        (recipes(views="dino")[9], 96, (0.05, 0.4), (0.4, 0.4, 0.2, 0.1), 0.5, 0),
    ],
)
def test_choices_follow_the_recipe(recipe, px, area, jitter, blur, solarise):
    choices = drawn(recipe, 20_000, 0)
    corner, size = choices["box"][:, :2], choices["box"][:, 2:]
    assert (recipe.px, corner.min(), (corner + size).max()) == (px, 0, 224)
    assert ((size.prod(1) / 224**2).min(), (size.prod(1) / 224**2).max()) == pytest.approx(area, abs=0.01)
    assert np.abs(np.log(size[:, 0] / size[:, 1])).max() == pytest.approx(np.log(4 / 3), abs=0.03)
    assert np.abs(choices["jitter"] - (1, 1, 1, 0)).max(0) == pytest.approx(jitter, abs=0.01)
    assert len(np.unique(choices["order"], axis=0)) == 24
    shares = [(choices[name] > 0).mean() for name in ("flip", "grey", "sigma", "solarise")]
    assert [*shares, (choices["jitter"][:, 3] != 0).mean()] == pytest.approx([0.5, 0.2, blur, solarise, 0.8], abs=0.02)


def test_smaller_views_of_a_tile_share_one_window():
    sample = next(samples(500, plan_schedule(500, quick(batch_size=500, views="dino")), 2, 0))
    boxes = np.concatenate(sample.choices)["box"]  # (views, tiles, 4)
    first, last = boxes[..., :2].min(0), (boxes[..., :2] + boxes[..., 2:]).max(0)
    assert (last - first).max() == 48
    assert 0 <= first.min() < 5 and 219 < last.max() <= 224


def test_drop_path_rises_with_depth_and_keeps_the_mean():
    keep = draw_drop_path(0.1, 12, 20_000, np.random.default_rng(0))
    assert (keep == 0).mean((0, 2)) == pytest.approx(np.arange(12) / 110, abs=0.01)
    assert keep.mean(0) == pytest.approx(1, abs=0.01)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:Tiles are decoded on the CPU.*does not work")
@pytest.mark.parametrize("changes", [{"views": "dino"}, {"encoder": "vit@20x"}, {"encoder": "tnt@5x"}])
def test_the_gpus_loader_makes_the_cpus_batches(changes, packs):
    recipe = quick(batch_size=3, colour_strength=1, **changes)
    sample = next(samples(18, plan_schedule(18, recipe), 2, 0))
    with ThreadPoolExecutor(2) as pool:
        wanted = CpuViewMaker(Packs(packs), recipe, CPU, pool)(sample)()
        got = GpuViewMaker(Packs(packs), recipe, DEVICE, pool)(sample)()
    assert [len(views.image) for views in got] == ([6, 24] if recipe.views == "dino" else [6])
    for ours, theirs in zip(got, wanted, strict=True):
        assert (ours.detail is None) == (recipe.architecture != "cdnet")
        assert torch.equal(ours.keep.cpu(), theirs.keep)
        for a, b in zip(ours[: 1 + (ours.detail is not None)], theirs, strict=False):
            assert (a.cpu().float() - b).abs().mean((1, 2, 3)).max() < (2 if DEVICE == CPU else 5)


def test_a_device_decoder_that_gives_wrong_colours_is_not_used(packs, monkeypatch):
    right = jpeg._decode_on_device
    monkeypatch.setattr(jpeg, "_decode_on_device", lambda *arguments: right(*arguments).flip(1))
    data = Packs(packs).read(0)
    with ThreadPoolExecutor(1) as pool, pytest.warns(UserWarning, match="decoded on the CPU"):
        (tile,) = jpeg.BatchDecoder(CPU, pool)([data])
    assert np.array_equal(tile.permute(1, 2, 0), jpeg.decode(data))


@pytest.mark.parametrize(("device_seconds", "chosen"), [(1, "nvjpeg"), (5, "jpeg")])
def test_the_faster_decoder_on_the_first_batch_decodes_the_rest(device_seconds, chosen, packs, monkeypatch):
    clock, calls = [0], []

    def taking(seconds, name, decode):
        def timed(*arguments):
            clock[0] += seconds
            calls.append(name)
            return decode(*arguments)

        return timed

    monkeypatch.setattr(jpeg, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(jpeg, "_decode_on_device", taking(device_seconds, "nvjpeg", jpeg._decode_on_device))
    monkeypatch.setattr(jpeg, "decode", taking(3, "jpeg", jpeg.decode))
    with ThreadPoolExecutor(1) as pool, compute.recording(lambda fact: None) as used:
        decoder = jpeg.BatchDecoder(CPU, pool)
        decoder([Packs(packs).read(0)])
        calls.clear()
        decoder([Packs(packs).read(1)])
    assert calls == used.decoders == [chosen]
    assert ["is slower" in fallback for fallback in used.fallbacks] == [True] * (chosen == "jpeg")
