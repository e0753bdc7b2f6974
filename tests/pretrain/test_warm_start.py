import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from cdnet.config.pretrain import PretrainSettings
from cdnet.config.settings import load_settings
from cdnet.errors import Refusal
from cdnet.executors import local
from cdnet.models.description import describe_trained
from cdnet.models.encoder import Encoder
from cdnet.models.folder import load_encoder
from cdnet.models.warm_start import check_warm_start
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from cdnet.pretrain.loop import build_objective
from cdnet.pretrain.ranks import Ranks
from cdnet.pretrain.schedule import plan_schedule
from tests.models.helpers import publish, relative_error, roughen, textured
from tests.pretrain.helpers import quick, run, weights
from tests.slides.drawing import glass, paint, write_slide

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)


def publish_vit(folder, seed=0, **changes):
    arguments = {"embed_dim": 96, "num_heads": 3, "depth": 2} | changes
    vit = roughen(publish(folder, "vit_tiny_patch16_224", MEAN, STD, **arguments), seed)
    safetensors.torch.save_file(vit.state_dict(), folder / "model.safetensors")
    return vit


def at_step_0(settings):
    return build_objective(plan_schedule(18, settings), Ranks(torch.device("cpu"))).trained_network


@pytest.mark.parametrize("name", ["cdnet", "cdnet-regions", "vit@5x"])
@torch.no_grad()
def test_step_0_equals_the_vit(name, tmp_path):
    vit, tiles, settings = publish_vit(tmp_path), textured(2), quick(encoder=name, warm_start=str(tmp_path))
    wanted = vit((F.avg_pool2d(tiles / 255, 4) - torch.tensor(MEAN)[:, None, None]) / torch.tensor(STD)[:, None, None])
    features = Encoder([describe_trained(settings)], [at_step_0(settings)]).embed(tiles)
    assert relative_error(features[..., :96], wanted[:, None].expand(-1, features.shape[1], -1)) < 1e-4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"embed_dim": 48}, "it is 48 wide"),
        ({"depth": 3}, "other names or shapes"),
        ({"init_values": 0.1}, "other names or shapes"),
        ({"num_heads": 6}, "other features"),
        ({"global_pool": "avg", "fc_norm": False}, "other features"),
    ],
)
def test_a_vit_that_does_not_fit_is_refused(changes, cause, tmp_path):
    publish_vit(tmp_path, **changes)
    with pytest.raises(Refusal, match=f"{cause}.*width 96, 3 heads, 2 blocks"):
        at_step_0(quick(warm_start=str(tmp_path)))


def test_checking_it_draws_none_of_the_callers_random_numbers(tmp_path):
    publish_vit(tmp_path)
    before = torch.get_rng_state()
    check_warm_start(quick(warm_start=str(tmp_path)))
    assert torch.equal(torch.get_rng_state(), before)


def test_it_is_refused_before_any_slide_is_packed(tmp_path):
    publish_vit(tmp_path / "vit", depth=1)
    slide = write_slide(tmp_path / "a.svs", paint(glass(2688, 896), 0, 0, 1792, 896))
    settings = load_settings("tiny", pairs=[f"pretrain.warm_start={tmp_path / 'vit'}", "pretrain.batch_size=2"])
    with pytest.raises(Refusal, match="warm_start cannot use"):
        local.execute(prepare(Request("pretrain", str(tmp_path / "store"), settings, [slide]), lambda _: None))
    assert not (tmp_path / "store/pack").exists()


def test_other_architectures_refuse_it_and_other_runs_keys_do_not_hold_it():
    with pytest.raises(Refusal, match="not simclr@5x"):
        load_settings(pairs=["pretrain.encoder=simclr@5x", "pretrain.warm_start=vit_small_patch16_224.dino"])
    assert not any(name.startswith("warm") and name != "warmup_fraction" for name in PretrainSettings().recipe())


@pytest.mark.slow
def test_the_detail_stream_learns_faster_than_the_vit_and_two_ranks_agree(packs, tmp_path):
    publish_vit(tmp_path / "vit")
    settings = quick(warm_start=str(tmp_path / "vit"), max_steps=4)
    run(packs, settings, tmp_path / "one")
    start, end = at_step_0(settings), load_encoder(tmp_path / "one/out").networks[0]

    def moved(name):
        return (end.get_parameter(name) - start.get_parameter(name)).abs().mean()

    assert moved("fuse.0.weight") > 20 * moved("context.0.qkv.weight") > 0
    assert moved("detail_embed.weight") > 0

    run(packs, settings.model_copy(update={"processes": 2}), tmp_path / "two")
    distance = (
        weights(tmp_path / "one") - torch.cat([value.flatten() for value in start.state_dict().values()])
    ).norm()
    assert (weights(tmp_path / "two") - weights(tmp_path / "one")).norm() < 0.05 * distance
