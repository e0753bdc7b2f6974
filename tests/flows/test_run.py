"""`cdnet run` and the commands around it, on a small drawn cohort."""

import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import tifffile
import torch

import cdnet as package
from cdnet.config.settings import load_settings
from cdnet.errors import Refusal
from cdnet.executors import local
from cdnet.operations.demo import CLASSES, VARIED_STROMA, draw_tissue
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from cdnet.slide_io import devices
from cdnet.store.backends import folder as folder_backend
from cdnet.store.backends.folder import FolderStorage
from tests.support import QUICK, attempt, by_slide, cdnet, command, computed, read_sheet, refused, rows, write_sheet

NOTHING = dict.fromkeys(("tile", "pack", "pretrain", "embed", "evaluate", "report"), 0)


def inputs(folder, store):
    return "--slides", folder / "slides", "--labels", folder / "labels.csv", "--store", store


@pytest.fixture(scope="module")
def place(drawn, tmp_path_factory):
    """The cohort with a slide that has no row, a row that has no slide and a broken file, on an awkward path."""
    folder = shutil.copytree(drawn, tmp_path_factory.mktemp("run") / "python3.11 é {{$}}")
    (folder / "slides/broken.svs").write_bytes(b"not a slide")
    table = [row for row in read_sheet(folder / "labels.csv") if row[0] != "D07-2"]
    write_sheet(folder / "labels.csv", [*table, ("broken", "D00", CLASSES[0]), ("gone", "D99", CLASSES[0])])
    return folder


@pytest.fixture(scope="module")
def first(place):
    return cdnet("run", *inputs(place, place / "store"), *QUICK, new_interpreter=True)


def test_every_slide_is_accounted_for(first):
    slides = by_slide(first["slides"])
    assert (slides.pop("broken")["status"], len(slides)) == ("failed", 12)
    assert {(row["status"], row["n_tiles"], row["mpp"]) for row in slides.values()} == {("ok", 4, 0.5)}
    before_tiling = first["stderr"].partition("\ntile ")[0]
    assert "gone" in before_tiling
    assert "D07-2" in before_tiling
    assert "This will take about" in first["stderr"]
    assert set(by_slide(first["predictions"])) == set(slides) - {"D07-2"}
    assert len(first["features"]) == 11
    page = Path(first["report"]).read_text()
    assert all(
        text in page for text in ("not diagnosis", "broken", "No test patient was among", "visible only above 5×")
    )
    assert page.count('alt="Attention over') == sum(row["split"] == "test" for row in rows(first["predictions"]))


def test_pretraining_that_did_not_learn_is_warned_of(first):
    [warning] = (text for text in first["warnings"] if "is not shown to have learnt" in text)
    assert first["stderr"].count(warning) == 1
    assert "only 4 steps" in Path(first["report"]).read_text().partition("<h2>")[0]


@pytest.mark.slow
def test_that_warning_is_repeated_wherever_the_encoder_is_used(first, place):
    [warning] = (text for text in first["warnings"] if "is not shown to have learnt" in text)
    slides, labels = ("--slides", place / "slides"), ("--labels", place / "labels.csv")
    for given in (
        ("pretrain", *slides, *labels),
        ("embed", *slides, *labels, "--encoder", first["model"]),
        ("evaluate", "--features", first["feature_set"], *labels),
    ):
        again = cdnet(*given, "--store", place / "store", *QUICK)
        assert warning in again["warnings"] and again["stderr"].count(warning) == 1


def test_the_result_says_what_did_the_work(first):
    reading = {"devices": ["cpu"], "decoders": ["jpeg"], "precisions": [], "fallbacks": []}
    network = reading | {"precisions": ["float32"]}
    expected = {"tile": reading, "pack": reading, "pretrain": network, "embed": network}
    assert first["compute"] == expected | {"evaluate": network | {"decoders": []}}


def test_only_labelled_training_slides_are_packed(first, place):
    packed = {pq.read_schema(file).metadata[b"slide_id"].decode() for file in place.glob("store/pack/*/*/*.parquet")}
    assert packed == {row["slide_id"] for row in rows(first["predictions"]) if row["split"] == "train"}


def test_a_second_run_computes_nothing_even_without_the_packs(first, place):
    shutil.move(place / "store/pack", place / "packs")
    again = cdnet("run", *inputs(place, place / "store"), *QUICK, "--set", "pretrain.checkpoint_seconds=5")
    shutil.move(place / "packs", place / "store/pack")
    assert computed(again) == NOTHING
    assert again["work"]["tile"]["failed"] == 1
    assert list(again["compute"]) == ["tile"]  # the broken slide is tried again
    assert all(again[key] == first[key] for key in ("slides", "encoder", "features", "model", "metrics", "report"))


def test_the_commands_share_the_runs_work(first, place):
    given = (*inputs(place, place / "store"), *QUICK)
    assert cdnet("pretrain", *given)["encoder"] == first["encoder"]
    assert computed(cdnet("embed", *given, "--encoder", first["encoder"])) == {"tile": 0, "embed": 1}  # D07-2
    evaluated = cdnet("evaluate", "--features", first["feature_set"], *given[2:])
    assert evaluated["predictions"] == first["predictions"]
    assert computed(cdnet("run", *given, "--dry-run")["dry_run"]) == dict.fromkeys(list(NOTHING)[:4], 0)


def test_the_python_interface_gives_the_stored_features(first, place):
    table = rows(first["features"][0])
    xy = [(row["x"], row["y"]) for row in table]
    tiles = torch.cat(list(package.read_tiles(place / "slides" / f"{table[0]['slide_id']}.svs", xy)))
    with torch.no_grad():
        features = package.load_encoder(first["encoder"])(tiles / 255)
    np.testing.assert_allclose(features, [row["features"] for row in table], atol=2e-3)


def test_a_copied_model_predicts_what_was_evaluated(first, place, tmp_path):
    model = shutil.copytree(first["model"], tmp_path / "model")
    assert {file.suffix for file in model.iterdir()} == {".json", ".md", ".safetensors"}
    result = cdnet("predict", "--model", model, *inputs(place, tmp_path / "store"), new_interpreter=True)
    predicted = by_slide(result["predictions"])
    for row in rows(first["predictions"]):
        assert predicted[row["slide_id"]]["split"] == row["split"]
        if row["split"] == "test":
            assert predicted[row["slide_id"]]["p_diffuse"] == pytest.approx(row["p_diffuse"], abs=1e-4)
    assert result["metrics"] == {name: pytest.approx(own, abs=1e-4) for name, own in first["metrics"].items()}
    (model / "encoder.safetensors").write_bytes(b"cut")
    assert "damaged" in refused("predict", "--model", model, *inputs(place, tmp_path / "store"))


def test_a_moved_store_still_opens(first, place, tmp_path):
    moved = shutil.copytree(place / "store", tmp_path / "moved")
    features = moved / Path(first["feature_set"]).relative_to(place / "store")
    (place / "store").rename(place / "away")
    try:
        result = cdnet("evaluate", "--features", features, "--labels", place / "labels.csv", *QUICK, cwd=tmp_path)
    finally:
        (place / "away").rename(place / "store")
    assert Path(result["model"], "encoder.json").is_file()


def test_an_encoder_that_saw_held_out_patients_is_refused(first, place, tmp_path):
    given = (*inputs(place, tmp_path), *QUICK, "--encoder", first["encoder"], "--set", "split.seed=3")
    assert "held-out patient" in refused("run", *given)
    allowed = cdnet("run", *given, "--set", "split.allow_pretraining_overlap=true")
    assert "was pre-trained, without labels, on slides of" in Path(allowed["report"]).read_text()


def test_pretraining_without_a_sheet_spares_the_projects_test_set(first, place):
    result = cdnet("pretrain", "--slides", place / "slides", "--store", place / "store", *QUICK, "--dry-run")
    tested = [row["slide_id"] for row in rows(first["predictions"]) if row["split"] == "test"]
    assert f"stay out of pre-training: {', '.join(tested)}" in result["stderr"]


def test_changes_redo_just_what_they_touch(first, own, tmp_path):
    given = ("embed", "--slides", own / "slides", "--encoder", first["encoder"], "--store", tmp_path / "store")
    before = cdnet(*given)
    Path(before["features"][0]).unlink()
    shutil.copy(own / "slides/D01-1.svs", own / "slides/D02-1.svs")
    os.utime(own / "slides/D03-1.svs")
    assert computed(cdnet(*given)) == {"tile": 1, "embed": 2}


def test_a_copy_under_another_patient_is_refused_before_tiling(own, tmp_path):
    shutil.copy(own / "slides/D01-1.svs", own / "slides/D03-1.svs")
    assert "D01-1 and D03-1 are identical" in refused("run", *inputs(own, tmp_path / "store"), *QUICK)
    assert not (tmp_path / "store/tile").exists()


def test_a_cohort_too_small_for_the_papers_schedule_is_refused_with_advice(drawn, tmp_path):
    assert "--preset tiny" in refused("run", *inputs(drawn, tmp_path))
    assert not (tmp_path / "encoder").exists()


def test_a_dry_run_forecasts_and_stores_nothing(drawn, tmp_path):
    estimate = cdnet("run", *inputs(drawn, tmp_path / "store"), "--preset", "tiny", "--dry-run")["dry_run"]
    assert (estimate["n_tiles"], computed(estimate)["tile"]) == (48, 12)
    assert 0 < estimate["hours"] < 1
    assert not (tmp_path / "store").exists()


def test_a_first_dry_run_reads_whole_only_the_slides_that_may_be_copies(own, tmp_path, monkeypatch):
    def plan(dry):
        request = Request("run", str(tmp_path / "store"), load_settings("tiny"), [str(own / "slides")], sheet)
        return prepare(request, lambda _: None, dry).plan

    read, sheet, checksum = [], str(own / "labels.csv"), folder_backend.file_crc32c
    monkeypatch.setattr(folder_backend, "file_crc32c", lambda path: read.append(path.stem) or checksum(path))
    dry_plan = plan(dry=True)
    assert read == []

    original = (own / "slides/D02-1.svs").read_bytes()
    shutil.copyfile(own / "slides/D01-1.svs", own / "slides/D02-1.svs")
    with pytest.raises(Refusal, match="D01-1 and D02-1 are identical"):
        plan(dry=True)
    assert sorted(read) == ["D01-1", "D02-1"]

    (own / "slides/D02-1.svs").write_bytes(original)
    real = plan(dry=False)
    assert [slide.case for slide in dry_plan.slides] == [slide.case for slide in real.slides]
    assert plan(dry=True).slides == real.slides


def test_a_cached_command_reads_each_manifest_of_an_index_once(drawn, tmp_path, monkeypatch):
    request = Request("tile", str(tmp_path), load_settings(), [str(drawn / "slides")])
    local.execute(prepare(request, lambda _: None))
    names, read = [], FolderStorage.read
    monkeypatch.setattr(FolderStorage, "read", lambda self, name: names.append(name) or read(self, name))
    local.execute(prepare(request, lambda _: None))
    assert sum(name.startswith("tile/") for name in names) == 12


@pytest.mark.parametrize("name", ["tile", "run"])
def test_too_many_failures_fail_the_run_after_its_object(own, tmp_path, name):
    for file in sorted((own / "slides").iterdir())[:3]:
        file.write_bytes(b"")
    done = attempt(name, *inputs(own, tmp_path / "store"), *QUICK, "--json")
    assert done.returncode == 1
    assert "3 of 12 slides failed" in done.stderr
    assert json.loads(done.stdout)["slide_counts"] == {"ok": 9, "empty": 0, "failed": 3, "tiles": 36}


def test_the_sheets_mpp_overrides_one_slide(drawn, tmp_path):
    sheet = write_sheet(tmp_path / "s.csv", [("slide_id", "mpp"), ("D01-1", "0.25")])
    slides = by_slide(cdnet("tile", "--slides", drawn / "slides", "--labels", sheet, "--store", tmp_path)["slides"])
    assert [(slides[name]["mpp"], slides[name]["mpp_source"]) for name in ("D01-1", "D02-1")] == [
        (0.25, "override"),
        (0.5, "metadata"),
    ]


def test_a_killed_run_leaves_no_process_behind_and_resumes(drawn, tmp_path):
    given = (
        "run",
        *inputs(drawn, tmp_path),
        *QUICK,
        "--set",
        "pretrain.max_steps=40",
        "--set",
        "pretrain.batch_size=4",
    )
    process = subprocess.Popen(command(*given, "--set", "pretrain.checkpoint_seconds=0"), start_new_session=True)
    while not list(tmp_path.glob("checkpoints/*/*.safetensors")):
        assert process.poll() is None
        time.sleep(0.05)
    process.send_signal(signal.SIGKILL)
    process.wait()
    with pytest.raises(ProcessLookupError):
        for _ in range(600):
            os.killpg(process.pid, 0)
            time.sleep(0.1)
    work = cdnet(*given)["work"]
    assert 0 < work["pretrain"]["resumed_from_step"] < 40
    assert work["tile"]["computed"] == work["pack"]["computed"] == 0
    assert not list(tmp_path.glob("checkpoints/*"))


@pytest.mark.slow
def test_the_demo_learns_tells_its_classes_apart_and_says_where_the_report_is(tmp_path):
    done = attempt("demo", cwd=tmp_path, new_interpreter=True)
    assert done.returncode == 0, done.stderr
    summary = {line[:13].strip(): line[13:] for line in done.stdout.splitlines()}
    assert float(summary["AUC"].split()[0]) >= 0.9
    page = Path(summary["Report"]).read_text()
    assert "diffuse vs glandular" in page and "Pre-training of cdnet-regions learnt" in page
    record = rows(Path(summary["Encoder"], "health.parquet"))
    first, last = (np.mean([[row["loss"], row["chance"]] for row in part], 0) for part in (record[:20], record[-20:]))
    assert last[0] < min(first[0] / 2, last[1] - 0.3)


def test_the_demos_classes_have_the_same_colours():
    stain = np.zeros((2, 3))
    one, other = (draw_tissue(label, stain, np.random.default_rng(0), VARIED_STROMA) for label in CLASSES)
    assert np.abs(one.mean((0, 1)) - other.mean((0, 1))).max() < 1
    assert np.abs(one.std((0, 1)) - other.std((0, 1))).max() < 1


def test_several_devices_share_the_slides_and_give_the_same_features(first, drawn, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "devices", lambda: ["cpu", "cpu"])
    request = Request("embed", str(tmp_path), load_settings(), [str(drawn / "slides")], encoders=[first["encoder"]])
    run = prepare(request, lambda _: None)
    local.execute(run)
    found = {table[0]["slide_id"]: table for table in map(rows, run.result()["features"])}
    assert len(found) == 12
    for table in map(rows, first["features"]):
        again = found[table[0]["slide_id"]]
        np.testing.assert_allclose([row["features"] for row in again], [row["features"] for row in table], atol=1e-4)


def test_a_later_sheet_names_the_patients_of_slides_pretrained_on_without_one(drawn, tmp_path):
    given = ("--store", tmp_path / "store", *QUICK, "--set", "pretrain.batch_size=4")
    encoder = cdnet("pretrain", "--slides", drawn / "slides/D07-2.svs", *given)["encoder"]
    others = [part for file in sorted(drawn.glob("slides/*-1.svs")) for part in ("--slides", file)]
    embedded = cdnet("embed", *others, "--encoder", encoder, *given)
    header, *table = read_sheet(drawn / "labels.csv")
    table = [(*row, "test" if row[1] in ("D06", "D07") else "train") for row in table]
    sheet = write_sheet(tmp_path / "l.csv", [(*header, "split"), *table])
    for features in (embedded["feature_set"], tmp_path / "store/embed"):
        assert "1 held-out patient (D07)" in refused("evaluate", "--features", features, "--labels", sheet, *given)

    write_sheet(sheet, [(*header, "split"), *(row for row in table if row[0] != "D07-2")])
    given = ("evaluate", "--features", embedded["feature_set"], "--labels", sheet, *given)
    assert "had no named patient" in Path(cdnet(*given)["report"]).read_text()
    write_sheet(sheet, [(*header, "split", "mpp"), *((*row, "0.25") for row in table if row[0] != "D07-2")])
    assert "made at 0.5 µm per pixel" in refused(*given)


def test_a_name_that_is_not_utf8_fails_one_slide(own, tmp_path):
    (own / "slides/D01-1.svs").rename(own / "slides" / os.fsdecode(b"caf\xe9.svs"))
    slides = by_slide(cdnet("tile", "--slides", own / "slides", "--store", tmp_path / "store")["slides"])
    assert "not UTF-8" in slides["caf\\xe9"]["reason"]
    assert sum(row["status"] == "ok" for row in slides.values()) == 11


@pytest.mark.parametrize(("lost", "status", "features"), [(1, "ok", [3]), (3, "failed", [])])
def test_damage_costs_its_tiles_and_a_mostly_damaged_slide_fails(first, own, tmp_path, lost, status, features):
    path = own / "slides/D01-1.svs"
    with tifffile.TiffFile(path) as slide, path.open("r+b") as file:
        for row, column in [(5, 5), (5, 8), (8, 5)][:lost]:
            file.seek(slide.pages[0].dataoffsets[14 * row + column])
            file.write(bytes(500))
    done = attempt("embed", "--slides", path, "--encoder", first["encoder"], "--store", tmp_path / "store", "--json")
    result = json.loads(done.stdout)
    assert rows(result["slides"])[0]["status"] == status
    assert [len(rows(uri)) for uri in result["features"]] == features
