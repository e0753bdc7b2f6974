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
from kfp import dsl
from sklearn import metrics

from cdnet.components import display, steps
from cdnet.events import Event
from cdnet.pipelines import command, graph
from cdnet.pipelines.placement import Cluster
from cdnet.pipelines.tcga_lung import build, tcga_lung
from tests.kfp_local import kfp_session
from tests.support import QUICK, cdnet, computed

PIPELINE = Path(__file__).parents[2] / "pipelines/tcga_lung.py"
IMAGE = "example.org/cdnet@sha256:" + "0" * 64


def test_the_compiled_pipeline(tmp_path):
    options = ["--compile", tmp_path / "p.yaml", "--image", IMAGE, "--volume", "slides", "--gpus", "4"]
    options += ["--nodes", "2", "--scratch-gb", "70", "--pushgateway", "http://gateway:9091"]
    options += ["--retry-policy", "Always", "--env", "A=1", "--env", "B=2"]
    subprocess.run([sys.executable, PIPELINE, *options], check=True)
    spec, platform = yaml.safe_load_all((tmp_path / "p.yaml").read_text())
    containers = {name[5:]: executor["container"] for name, executor in spec["deploymentSpec"]["executors"].items()}
    assert {container["image"] for container in containers.values()} == {IMAGE}
    assert "pip install" not in json.dumps(containers)
    gpus = {name: c.get("resources", {}).get("accelerator", {}).get("resourceCount") for name, c in containers.items()}
    assert {name: n for name, n in gpus.items() if n} == {"tile": "1", "embed": "1", "evaluate": "1"}
    assert [containers[name]["resources"]["cpuRequest"] for name in ("shard-list", "promote")] == [1, 6]
    variables = {name: {each["name"]: each["value"] for each in c["env"]} for name, c in containers.items()}
    layout = json.loads(variables["pretrain"]["CDNET_TRAINJOB"])
    assert (layout["image"], layout["nodes"], layout["gpus"], layout["volume"]) == (IMAGE, 2, 4, "slides")
    settings = variables["cohort"]["CDNET_COMPILED_SETTINGS"].split()
    assert settings == ["monitoring.pushgateway=http://gateway:9091"]
    assert {variables[name]["CDNET_SCRATCH_GB"] for name in ("shard-list", "embed", "evaluate")} == {"70"}
    assert (variables["embed"]["A"], variables["embed"]["B"]) == ("1", "2")
    assert spec["root"]["dag"]["tasks"]["cohort"]["dependentTasks"] == ["check-image"]
    assert not any(gpus.get(name) for name in spec["root"]["dag"]["tasks"])  # only in loops, which may be empty
    del containers["check-image"]

    dags = [spec["root"], *(component for component in spec["components"].values() if "dag" in component)]
    tasks = {name: task for dag in dags for name, task in dag["dag"]["tasks"].items()}
    assert sum("parameterIterator" in task for task in tasks.values()) == 5
    pods = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
    for name in containers:
        assert not tasks[name].get("cachingOptions", {}).get("enableCache")
        retry = tasks[name]["retryPolicy"]
        assert (retry["maxRetryCount"], retry["policy"]) == (2, "POLICY_ALWAYS")
        assert int(retry["backoffMaxDuration"].removesuffix("s")) > int(pods[f"exec-{name}"]["activeDeadlineSeconds"])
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
        (["--compile", "p.yaml", "--cores", "0"], "--cores must be 1 or more"),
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


def test_a_pipeline_of_ones_own_reuses_the_stages():
    cluster = Cluster(IMAGE)

    @dsl.pipeline
    def own(plan: str):
        collect = cluster.place(steps.collect(plan=plan).after(graph.to_features(cluster, plan)))
        cluster.fan_out(steps.evaluate, collect, gpu=True)

    stages = {name.removeprefix("exec-") for name in own.pipeline_spec.deployment_spec["executors"]}
    assert stages == {"resolve-encoder", "tile", "survey", "pack", "pretrain", "embed", "collect", "evaluate"}


def test_by_default_there_is_no_retry_policy_which_kubeflow_2_17_would_refuse():
    assert "POLICY_" not in str(build(Cluster(IMAGE)).pipeline_spec)


def test_an_image_of_another_version_is_named():
    steps.check_image.python_func(version("cdnet"))
    with pytest.raises(SystemExit, match=f"holds cdnet {version('cdnet')}, but cdnet 9.9 compiled"):
        steps.check_image.python_func("9.9")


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


@pytest.mark.parametrize("new_interpreters", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_three_shards_under_kfp_local_give_what_one_process_gives(drawn, tmp_path, new_interpreters):
    arguments = {"slides": str(drawn / "slides"), "labels": str(drawn / "labels.csv"), "store": str(tmp_path / "store")}
    arguments |= {"preset": "tiny", "settings": " ".join(QUICK[3::2]), "shards": 3}
    with kfp_session(tmp_path, new_interpreters):
        outputs = tcga_lung(**arguments).outputs
    scores = outputs["metrics"].metadata
    assert scores["auc_low"] <= scores["auc"] <= scores["auc_high"]
    assert (scores["slides_ok"], scores["tiles"]) == (12, 48)
    assert {"confidenceMetrics", "confusionMatrix"} <= outputs["charts"].metadata.keys()
    assert "cdnet report" in Path(outputs["report"].path).read_text()
    assert Path(outputs["model"], "model.json").is_file()
    shards = [json.loads(file.read_text()) for file in tmp_path.glob("store/runs/*/embed-?.json")]
    assert [shard["work"]["computed"] for shard in shards] == [4, 4, 4]

    here = cdnet("run", "--slides", drawn / "slides", "--labels", drawn / "labels.csv", *QUICK, cwd=tmp_path)
    assert computed(here)["pretrain"] == 1
    assert scores["auc"] == here["metrics"]["auc"]["value"]
    for folder in ("tile", "pack", "encoder", "embed", "evaluate"):
        assert stored(tmp_path / "store" / folder) == stored(tmp_path / "cdnet-store" / folder)
    assert len(list(tmp_path.glob("store/runs/*/end-0.json"))) == 1


def stored(folder):
    """The digest of each output's files, by its key. A health table holds times."""
    manifests = {file.parent.name: json.loads(file.read_text()) for file in folder.glob("*/manifest-0.json")}
    assert manifests
    return {key: manifest["digests"] | {"health.parquet": None} for key, manifest in manifests.items()}


def test_a_warning_inside_a_task_becomes_an_event():
    code = "import warnings, cdnet.components.task as task\nwith task.reporting(): warnings.warn('gave way')"
    line = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert Event.from_line(line) == Event("warning", "gave way")
