"""The Kubeflow pipeline as users compile it, and as they call it under `kfp.local`."""

import json
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from kfp import dsl
from sklearn import metrics

from cdnet.components import display, steps
from cdnet.config.settings import load_settings
from cdnet.errors import Refusal
from cdnet.events import Event
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.graph.shards import busy, deal
from cdnet.pipelines import command
from cdnet.pipelines.placement import Cluster
from cdnet.pipelines.tcga_lung import build
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from cdnet.stages.pretrain import pretrain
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
found["charts"] = outputs["charts"].metadata
json.dump(found, open("outputs.json", "w"))
"""


def test_the_compiled_pipeline(tmp_path):
    options = ["--compile", tmp_path / "p.yaml", "--image", IMAGE, "--volume", "slides", "--gpus", "4"]
    options += ["--nodes", "2", "--scratch-gb", "70", "--pushgateway", "http://gateway:9091"]
    options += ["--retry-policy", "Always"]
    subprocess.run([sys.executable, PIPELINE, *options], check=True)
    spec, platform = yaml.safe_load_all((tmp_path / "p.yaml").read_text())
    containers = {name[5:]: executor["container"] for name, executor in spec["deploymentSpec"]["executors"].items()}
    assert {container["image"] for container in containers.values()} == {IMAGE}
    assert "pip install" not in json.dumps(containers)
    gpus = {name: c.get("resources", {}).get("accelerator", {}).get("resourceCount") for name, c in containers.items()}
    assert {name: n for name, n in gpus.items() if n} == {"tile": "1", "embed": "1", "evaluate": "1"}
    assert [containers[name]["resources"]["cpuRequest"] for name in ("promote-if-plain", "promote")] == [1, 8]
    layout = json.loads(containers["pretrain"]["env"][0]["value"])
    assert (layout["image"], layout["nodes"], layout["gpus"], layout["volume"]) == (IMAGE, 2, 4, "slides")
    settings = containers["cohort"]["env"][0]["value"].split()
    assert settings == ["monitoring.pushgateway=http://gateway:9091", "storage.slide_cache_gb=35"]
    assert spec["root"]["dag"]["tasks"]["cohort"]["dependentTasks"] == ["check-image"]
    assert not any(gpus.get(name) for name in spec["root"]["dag"]["tasks"])  # only in loops, which may be empty
    del containers["check-image"]

    dags = [spec["root"], *(component for component in spec["components"].values() if "dag" in component)]
    tasks = {name: task for dag in dags for name, task in dag["dag"]["tasks"].items()}
    assert sum("parameterIterator" in task for task in tasks.values()) == 5
    for name in containers:
        assert not tasks[name].get("cachingOptions", {}).get("enableCache")
        retry = tasks[name]["retryPolicy"]
        assert (retry["maxRetryCount"], retry["policy"]) == (2, "POLICY_ALWAYS")
        assert int(retry["backoffMaxDuration"].removesuffix("s")) > 3600 * layout["max_hours"]
    pods = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
    assert all(pods[f"exec-{name}"]["pvcMount"][0]["mountPath"] == "/data" for name in containers)
    mounts = {mount["mountPath"]: mount for mount in pods["exec-embed"]["emptyDirMounts"]}
    assert (mounts["/dev/shm"]["medium"], mounts["/tmp"]["sizeLimit"]) == ("Memory", "70G")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "give --compile or --host"),
        (["--compile", "p.json"], "ends in .yaml"),
        (["--compile", "absent/p.yaml"], "No such file"),
        (["--compile", "p.yaml", "--slides", "s"], "only --host takes --slides s"),
        (["--compile", "p.yaml", "--nodes", "0"], "--nodes must be 1 or more"),
        (["--compile", "p.yaml", "--max-hours", "nan"], "--max-hours must be"),
        (["--compile", "p.yaml", "--image", "repository@"], "not an image's name"),
        (["--compile", "p.yaml", "--volume", "/mnt/slides"], "not the name of a PersistentVolumeClaim"),
        (["--compile", "p.yaml", "--retry-policy", "often"], "is one of Always"),
        (["--compile", "p.yaml", "--pushgateway", "ftp://x"], "monitoring.pushgateway"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["tcga_lung.py", *options])
    with pytest.raises(SystemExit):
        command.main(build)
    assert message in capsys.readouterr().err


def test_by_default_an_earlier_kubeflow_meets_no_retry_policy():
    assert "POLICY_" not in str(build(Cluster(IMAGE)).pipeline_spec)


def test_an_image_of_another_version_is_named():
    steps.check_image.python_func(version("cdnet"))
    with pytest.raises(SystemExit, match=f"holds cdnet {version('cdnet')}, but cdnet 9.9 compiled"):
        steps.check_image.python_func("9.9")


@given(st.lists(st.integers(0, 1000), max_size=40), st.integers(1, 9))
def test_no_shard_could_hand_a_slide_to_another_and_end_sooner(sizes, shards):
    work = {str(number): size for number, size in enumerate(sizes)}
    hands = deal(work, shards)
    assert sorted(name for hand in hands for name in hand) == sorted(work)
    loads = [sum(map(work.get, hand)) for hand in hands]
    for hand, load in zip(hands, loads, strict=True):
        assert all(load - work[name] <= min(loads) for name in hand if work[name])


def test_only_shards_with_new_slides_get_a_task(drawn, tmp_path):
    slides = sorted(map(str, drawn.glob("slides/*.svs")))
    for given_slides, expected, computed in ((slides[:4], [0, 1, 2], 4), (slides[:6], [0, 1], 2), (slides[:6], [], 0)):
        run = prepare(Request("tile", str(tmp_path), load_settings(), given_slides, shards=3), lambda _: None)
        assert busy(run, "tile") == expected
        for number in expected:
            tile(run, number)
        survey(run)
        work = run.result()["work"]["tile"]
        assert (work["computed"], work["cached"]) == (computed, len(given_slides) - computed)


def test_a_slide_that_fails_in_every_run_takes_no_gpu(tmp_path):
    (tmp_path / "cut.svs").write_bytes(b"II*\0")
    run = prepare(Request("tile", str(tmp_path / "s"), load_settings(), [str(tmp_path)], gpus=4), lambda _: None)
    assert busy(run, "tile") == []
    assert list(run.failures("tile")) == ["cut"]


@pytest.mark.parametrize("classes", [["a", "b"], ["a", "b", "p_c"]])
def test_kubeflows_charts_agree_with_scikit_learn(classes, tmp_path):
    rng = np.random.default_rng(0)
    labels, scores = rng.choice(classes, 50), rng.dirichlet(np.ones(len(classes)), 50).round(1)
    predicted = np.array(classes)[scores.argmax(1)]
    columns = {"split": ["train"] * 10 + ["test"] * 40, "label": labels, "predicted": predicted}
    pq.write_table(pa.table(columns | {f"p_{c}": scores[:, at] for at, c in enumerate(classes)}), tmp_path / "p")
    display.show_charts(str(tmp_path / "p"), charts := dsl.ClassificationMetrics())
    matrix = [row["row"] for row in charts.metadata["confusionMatrix"]["rows"]]
    assert matrix == metrics.confusion_matrix(labels[10:], predicted[10:], labels=classes).tolist()
    points = [(point["falsePositiveRate"], point["recall"]) for point in charts.metadata["confidenceMetrics"]]
    first = int(len(classes) == 2)
    expected = metrics.roc_auc_score((labels[10:, None] == classes[first:]).ravel(), scores[10:, first:].ravel())
    assert metrics.auc(*zip(*points, strict=True)) == pytest.approx(expected)


def test_three_shards_under_kfp_local_give_metrics_and_a_report(drawn, tmp_path):
    arguments = {"slides": str(drawn / "slides"), "labels": str(drawn / "labels.csv"), "store": str(tmp_path / "store")}
    arguments |= {"preset": "tiny", "settings": " ".join(QUICK[3::2]), "shards": 3}
    done = subprocess.run([sys.executable, "-c", SCRIPT, json.dumps(arguments)], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()[-3000:]
    outputs = json.loads((tmp_path / "outputs.json").read_text())
    assert outputs["metrics"]["auc_low"] <= outputs["metrics"]["auc"] <= outputs["metrics"]["auc_high"]
    assert (outputs["metrics"]["slides_ok"], outputs["metrics"]["tiles"]) == (12, 48)
    assert {"confidenceMetrics", "confusionMatrix"} <= outputs["charts"].keys()
    assert "cdnet report" in Path(outputs["report"]).read_text()
    assert Path(outputs["model"], "model.json").is_file()
    receipts = [json.loads(file.read_text()) for file in tmp_path.glob("store/runs/*/embed-?.json")]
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


def test_an_index_lost_during_the_run_stops_it_before_pretraining(drawn, tmp_path):
    run = prepare(Request("pretrain", str(tmp_path), load_settings("tiny"), [str(drawn / "slides")]), lambda _: None)
    tile(run)
    run.record("pack", TaskResult())
    min(tmp_path.glob("tile/*/*/tiles.parquet")).unlink()
    with pytest.raises(Refusal, match=r"tile indices of D\d\d-\d were lost"):
        pretrain(Run.open(run.uri, lambda _: None))


def test_an_interpreter_whose_path_has_a_space(drawn, tmp_path):
    (tmp_path / "my venv").symlink_to(sys.prefix)
    python = tmp_path / "my venv" / Path(sys.executable).relative_to(sys.prefix)
    options = ["run", "--slides", drawn / "slides", "--labels", drawn / "labels.csv"]
    done = subprocess.run([python, "-m", "cdnet", *options], cwd=tmp_path, capture_output=True, text=True)
    assert "48 tiles on 12 slides" in done.stderr
