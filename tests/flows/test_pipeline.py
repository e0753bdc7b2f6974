"""The Kubeflow pipeline as users compile it, and as they call it under `kfp.local`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from cdnet.config.settings import load_settings
from cdnet.errors import Refusal
from cdnet.events import Event
from cdnet.stages.prepare import Request, prepare
from cdnet.stages.survey import survey
from cdnet.stages.tile import tile
from tests.support import QUICK

PIPELINE = Path(__file__).parents[2] / "pipelines/tcga_lung.py"
IMAGE = "example.org/cdnet@sha256:" + "0" * 64

SCRIPT = """
import json, sys
from kfp import local
from cdnet.pipelines.tcga_lung import tcga_lung

local.init(local.SubprocessRunner(use_venv=False), pipeline_root="tasks")
outputs = tcga_lung(**json.loads(sys.argv[1])).outputs
found = {"model": outputs["model"], "metrics": outputs["metrics"].metadata, "report": outputs["report"].path}
json.dump(found, open("outputs.json", "w"))
"""


def test_the_compiled_pipeline(tmp_path):
    options = ["--compile", tmp_path / "p.yaml", "--image", IMAGE, "--volume", "slides", "--gpus", "4"]
    subprocess.run([sys.executable, PIPELINE, *options], check=True)
    spec, platform = yaml.safe_load_all((tmp_path / "p.yaml").read_text())
    containers = {name[5:]: executor["container"] for name, executor in spec["deploymentSpec"]["executors"].items()}
    assert {container["image"] for container in containers.values()} == {IMAGE}
    assert "pip install" not in json.dumps(containers)
    gpus = {name: c.get("resources", {}).get("accelerator", {}).get("resourceCount") for name, c in containers.items()}
    assert {name: n for name, n in gpus.items() if n} == {"tile": "1", "pretrain": "4", "embed": "1", "evaluate": "1"}

    dags = [spec["root"], *(component for component in spec["components"].values() if "dag" in component)]
    tasks = {name: task for dag in dags for name, task in dag["dag"]["tasks"].items()}
    assert sum("parameterIterator" in task for task in tasks.values()) == 4
    for name in containers:
        assert not tasks[name].get("cachingOptions", {}).get("enableCache")
        assert tasks[name]["retryPolicy"]["maxRetryCount"] == 2
    pods = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
    assert all(pods[f"exec-{name}"]["pvcMount"][0]["mountPath"] == "/data" for name in containers)
    assert pods["exec-embed"]["emptyDirMounts"][0]["medium"] == "Memory"


def test_three_shards_under_kfp_local_give_metrics_and_a_report(drawn, tmp_path):
    arguments = {"slides": str(drawn / "slides"), "labels": str(drawn / "labels.csv"), "store": str(tmp_path / "store")}
    arguments |= {"preset": "tiny", "settings": " ".join(QUICK[3::2]), "shards": 3}
    done = subprocess.run([sys.executable, "-c", SCRIPT, json.dumps(arguments)], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()[-3000:]
    outputs = json.loads((tmp_path / "outputs.json").read_text())
    assert outputs["metrics"]["auc_low"] <= outputs["metrics"]["auc"] <= outputs["metrics"]["auc_high"]
    assert (outputs["metrics"]["slides_ok"], outputs["metrics"]["tiles"]) == (12, 48)
    assert "cdnet report" in Path(outputs["report"]).read_text()
    assert Path(outputs["model"], "model.json").is_file()
    receipts = [json.loads(file.read_text()) for file in tmp_path.glob("store/runs/*/embed-*.json")]
    assert [receipt["work"]["computed"] for receipt in receipts] == [4, 4, 4]


def test_a_warning_inside_a_task_becomes_an_event():
    code = "import warnings, cdnet.components.task as task\nwith task.reporting(): warnings.warn('gave way')"
    line = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert Event.from_line(line) == Event("warning", "gave way")


def test_a_missing_shard_fails_the_merge(drawn, tmp_path):
    run = prepare(Request("tile", str(tmp_path), load_settings(), [str(drawn / "slides")], shards=2), lambda _: None)
    tile(run, 0)
    with pytest.raises(Refusal, match="Shard 1 of the tile step did not finish"):
        survey(run)


def test_a_slide_replaced_during_the_run_is_not_stored_under_its_old_content(own, tmp_path):
    run = prepare(Request("tile", str(tmp_path / "s"), load_settings(), [str(own / "slides")]), lambda _: None)
    (own / "slides/D02-1.svs").write_bytes((own / "slides/D01-1.svs").read_bytes())
    tile(run)
    assert run.failures("tile") == {"D02-1": "the file changed during the run"}


def test_an_interpreter_whose_path_has_a_space(drawn, tmp_path):
    (tmp_path / "my venv").symlink_to(sys.prefix)
    python = tmp_path / "my venv" / Path(sys.executable).relative_to(sys.prefix)
    given = ["run", "--slides", drawn / "slides", "--labels", drawn / "labels.csv"]
    done = subprocess.run([python, "-m", "cdnet", *given], cwd=tmp_path, capture_output=True, text=True)
    assert "48 tiles on 12 slides" in done.stderr
