"""The prediction pipeline, compiled and under `kfp.local`."""

import pytest
import yaml
from kfp import compiler

import cdnet
from cdnet.graph.run import Run
from cdnet.pipelines.placement import LOCAL, Cluster
from cdnet.pipelines.predict import build
from cdnet.promotion.manual import promote_by_hand
from tests.kfp_local import kfp_session
from tests.prediction.planting import CLASSES, command, read_csv
from tests.support import rows


def test_it_compiles_and_classifies_without_a_gpu(tmp_path):
    compiler.Compiler().compile(build(Cluster(image="example.org/cdnet:1")), str(tmp_path / "predict.yaml"))
    spec, _ = yaml.safe_load_all((tmp_path / "predict.yaml").read_text())
    containers = {name[5:]: executor["container"] for name, executor in spec["deploymentSpec"]["executors"].items()}
    assert {container["image"] for container in containers.values()} == {"example.org/cdnet:1"}
    assert "accelerator" in containers["embed"]["resources"]
    assert "accelerator" not in containers["predict"]["resources"]


def test_it_gives_what_the_command_gives_with_the_model_in_use(study, tmp_path):
    slides, found = [study.home / f"slides/s0{n}.svs" for n in (1, 2)], {}
    with pytest.raises(cdnet.Refusal, match="in use"):
        command("predict", "--slides", slides[0], "--store", tmp_path)
    promote_by_hand(Run.open(f"{study.store}/runs/{study.evaluated.json['run']}/plan.json", lambda event: None))

    with kfp_session(tmp_path):
        outputs = build(LOCAL)(slides="\n".join(map(str, slides)), store=str(study.store)).outputs
        found.update(table=rows(outputs["predictions"]), sheet=read_csv(outputs["sheet"].path))
        found.update(outputs["metrics"].metadata)

    assert [row["predicted"] for row in found["table"]] == [CLASSES[1], CLASSES[0]]
    assert [row["slide_id"] for row in found["sheet"]] == ["s01", "s02"]
    assert (found["slides_ok"], found["slides_flagged"]) == (2, 0)
    again = command("predict", "--slides", slides[0], "--slides", slides[1], "--store", study.store)
    assert "predict   1 cached" in again.stderr
    assert "heatmap   2 cached" in again.stderr
