from cdnet.artifacts.lineage import Lineage
from cdnet.config.settings import load_settings
from cdnet.executors import local
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from tests.pretrain.test_warm_start import publish_vit


def test_other_start_weights_make_another_encoder_whose_lineage_is_not_complete(drawn, tmp_path):
    pairs = [f"pretrain.warm_start={tmp_path / 'vit'}", "pretrain.max_steps=2", "pretrain.batch_size=4"]
    request = Request(
        "pretrain", str(tmp_path / "store"), load_settings("tiny", pairs=pairs), [str(drawn / "slides/D01-1.svs")]
    )

    def trained(seed):
        publish_vit(tmp_path / "vit", seed)
        local.execute(run := prepare(request, lambda _: None))
        return run.result()["encoder"]

    assert trained(0) == (first := trained(0)) != trained(1)
    assert not Lineage.at(first).complete
