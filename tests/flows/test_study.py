"""A study of two rows, under `kfp.local` and from the command line."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from kfp import compiler
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

from cdnet.artifacts.feature_set import open_features
from cdnet.artifacts.lineage import Lineage
from cdnet.cli.main import app
from cdnet.cluster.trainjob import LAYOUT_VARIABLE
from cdnet.config.study import TABLES, choose
from cdnet.errors import Refusal
from cdnet.graph.children import evaluation_runs
from cdnet.graph.history import find_run, live_runs
from cdnet.operations.export import slides_of
from cdnet.pipelines.placement import Cluster
from cdnet.pipelines.study import build, study
from cdnet.report.study import as_markdown
from cdnet.stages import compare
from cdnet.store.outputs import Store
from tests.kfp_local import kfp_session
from tests.support import by_slide, computed, rows

ROWS = ("cdnet", "cdnet+vit@20x")
SETTINGS = ("pretrain.max_steps=2", "pretrain.batch_size=4", "mil.epochs=2", "split.test_fraction=0.4")


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def inputs(folder, store="store"):
    given = ["--slides", folder / "slides", "--labels", folder / "labels.csv", "--store", folder / store]
    return [*given, "--preset", "tiny", *(f"--set={pair}" for pair in SETTINGS)]


@pytest.fixture(scope="module")
def done(drawn, tmp_path_factory):
    """The pipeline, called with its parameters on two shards, on a cohort with one broken slide."""
    folder = shutil.copytree(drawn, tmp_path_factory.mktemp("study") / "cohort")
    (folder / "slides/D03-1.svs").write_bytes(b"not a slide")
    places = {
        name: str(folder / file)
        for name, file in {"slides": "slides", "labels": "labels.csv", "store": "store"}.items()
    }
    arguments = places | {"preset": "tiny", "settings": " ".join(SETTINGS), "encoders": "\n".join(ROWS), "shards": 2}
    with kfp_session(folder) as events:
        study(**arguments)
    again = invoke("study", *inputs(folder), "--table", "1", *(f"--encoder={name}" for name in ROWS), "--json")
    return folder, events, json.loads(again)


def test_each_slide_is_packed_and_embedded_once_for_all_rows(done):
    folder, events, again = done
    finished = [(event.stage, event.text) for event in events if event.kind == "finished"]
    work = {
        step: sum(int(text.split()[0]) for stage, text in finished if stage == step and "computed" in text)
        for step in computed(again)
    }
    trained = sum(row["split"] != "test" for row in rows(again["rows"][0]["predictions"]))
    assert work == {"tile": 11, "pack": trained, "pretrain": 2, "embed": 22, "evaluate": 2, "report": 2}
    assert [stage for stage, _ in finished].count("embed") == 2
    assert by_slide(again["slides"])["D03-1"]["reason"].startswith("unreadable")
    assert not live_runs(Store(str(folder / "store")).storage)


def test_a_second_study_and_a_plain_run_compute_nothing(done):
    folder, _, again = done
    assert set(computed(again).values()) == {0}
    for command in (["run", "--set=pretrain.encoder=cdnet"], ["study", *(f"--encoder={name}" for name in ROWS)]):
        estimate = json.loads(invoke(*command, *inputs(folder), "--dry-run", "--json"))["dry_run"]
        assert set(computed(estimate).values()) == {0}


def test_a_study_took_as_long_as_its_members(done):
    listed = json.loads(invoke("runs", "--store", done[0] / "store", "--json"))["runs"]
    first = min((run for run in listed if run["command"] == "study"), key=lambda run: run["run"])
    parts = [sum(run["seconds"].values()) for run in listed if run["run"].startswith(first["run"])]
    assert first["total_seconds"] == pytest.approx(sum(parts)) and first["total_seconds"] > max(parts)


def test_the_table_holds_what_the_predictions_give(done):
    result, scores = done[2], []
    for row in result["rows"]:
        tested = [line for line in rows(row["predictions"]) if line["split"] == "test"]
        scores.append(roc_auc_score([t["label"] == "diffuse" for t in tested], [t["p_diffuse"] for t in tested]))
        assert row["metrics"]["auc"]["value"] == pytest.approx(scores[-1])
    first, second = result["rows"]
    assert second["difference"]["auc"]["value"] == pytest.approx(scores[1] - scores[0])
    assert (first["paper"], second["paper"]) == ({"auc": 0.958, "accuracy": 0.911}, None)
    sheet = list(csv.DictReader(Path(result["table_csv"]).read_text("utf-8-sig").splitlines()))
    assert [(line["encoder"], float(line["auc"])) for line in sheet] == list(
        zip(ROWS, map(pytest.approx, scores), strict=True)
    )
    assert result["table"] in invoke("runs", "show", result["run"], "--store", done[0] / "store")
    text = Path(result["table"]).read_text()
    assert "Paper's AUC" in text
    assert "1 labelled slide ended empty or failed" in text
    assert "They were not measured here" in text
    assert "\\<b\\>a\\|b" in as_markdown([first | {"name": "<b>a|b"}], [])

    alone, fused = (rows(open_features(row["feature_set"]).bags["D00-1"].file) for row in result["rows"])
    assert len(fused) == 16 * len(alone)
    assert fused[0]["features"][:96] == pytest.approx(alone[0]["features"], abs=1e-5)


def test_the_notes_name_the_rows_whose_pretraining_did_not_learn(done):
    shared, fused_only = (note for note in done[2]["notes"] if "is not shown to have learnt" in note)
    assert shared.startswith("Pre-training of cdnet ")
    assert fused_only.startswith(f"{ROWS[1]}: Pre-training of ")


def test_the_notes_warn_of_an_encoder_that_learnt_from_unnamed_patients(done, monkeypatch):
    folder, _, result = done
    monkeypatch.setattr(Lineage, "at", lambda _: Lineage(slides=["other"], nameless=["other"]))
    study = find_run(Store(str(folder / "store")).storage, result["run"])
    notes = compare._notes(study.plan, study.plan.study, [run.result() for run in evaluation_runs(study)])
    assert sum("check that they are not from test patients" in note for note in notes) == 1


@pytest.mark.parametrize("format_", ["clam", "trident", "stamp"])
def test_a_feature_set_comes_back_from_each_layout(done, tmp_path, format_):
    ours = open_features(feature_set := done[2]["rows"][1]["feature_set"])
    invoke("export", "--features", feature_set, "--format", format_, "--out", tmp_path / "out")
    back = open_features(str(tmp_path / "out"))
    assert (back.bags.keys(), back.maker) == (ours.bags.keys(), ours.maker)
    for slide in slides_of(back, {}, tmp_path):
        own = rows(ours.bags[slide.slide_id].file)
        assert np.array_equal(slide.features, [row["features"] for row in own])
        assert [(x, y, slide.places.size) for x, y in slide.places.xy] == [(r["x"], r["y"], r["size"]) for r in own]


def test_a_dry_run_of_table_1_counts_shared_work_once_and_stores_nothing(done):
    folder = done[0]
    estimate = json.loads(invoke("study", *inputs(folder, "new"), "--dry-run", "--json"))["dry_run"]
    assert estimate["encoders"] == list(TABLES["1"].rows)
    assert computed(estimate) == {"tile": 11, "pack": done[2]["work"]["pack"]["cached"], "pretrain": 6, "embed": 110}
    assert estimate["hours"] > 0
    assert not (folder / "new").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--table", "3"], "no table '3'"),
        (["--encoder", "resnet18"], "names no scale"),
        (["--encoder", "cdnet-region"], "Did you mean cdnet-regions"),
        (["--encoder", "resnet81@20x", "--dry-run"], "no model named 'resnet81'"),
        (["--encoder", "cdnet+resnet18@5x+resnet18@20x"], "joins two encoders"),
        (["--encoder", "cdnet+vit@10x"], "pre-trained on your slides"),
    ],
)
def test_a_wrong_row_is_refused_before_any_work(drawn, arguments, message):
    with pytest.raises(Refusal, match=message):
        invoke("study", *inputs(drawn), *arguments)
    assert not (drawn / "store").exists()


def test_varied_settings_are_crossed_with_the_encoders_and_bring_no_table(done):
    def planned(*options):
        return json.loads(invoke("study", *inputs(done[0]), "--vary=mil.seed=0,1", *options, "--dry-run", "--json"))

    crossed = planned(*(f"--encoder={name}" for name in ROWS))["dry_run"]
    assert crossed["rows"] == [f"{name} seed={seed}" for name in ROWS for seed in (0, 1)]
    assert planned("--set=pretrain.encoder=cdnet")["dry_run"]["rows"] == ["cdnet seed=0", "cdnet seed=1"]


def test_a_table_and_a_preset_bring_each_other():
    assert choose("2", None, [])[:2] == choose(None, "camelyon16", [])[:2] == ("2", "camelyon16")
    assert choose(None, "tiny", []) == ("1", "tiny", list(TABLES["1"].rows))
    assert choose(None, None, ["cdnet"]) == (None, "tcga-lung", ["cdnet"])


def test_the_compiled_study_gives_gpus_only_to_the_tasks_that_compute(tmp_path):
    image = "example.org/cdnet@sha256:" + "0" * 64
    compiler.Compiler().compile(build(Cluster(image, gpus=4)), str(tmp_path / "study.yaml"))
    spec, _ = yaml.safe_load_all((tmp_path / "study.yaml").read_text())
    containers = {name[5:]: executor["container"] for name, executor in spec["deploymentSpec"]["executors"].items()}
    assert {container["image"] for container in containers.values()} == {image}
    with_gpu = {name for name, container in containers.items() if "accelerator" in container.get("resources", {})}
    assert with_gpu == {"tile", "embed", "evaluate"}
    assert LAYOUT_VARIABLE in {variable["name"] for variable in containers["pretrain"]["env"]}
