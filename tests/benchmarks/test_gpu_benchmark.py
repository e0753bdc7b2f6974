"""`python -m benchmarks.gpu`, on the CPU. These tests check what it reports, and never how fast anything is."""

import os
import subprocess
import sys
import time
from pathlib import Path
from textwrap import dedent
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.gpu import decoders, dino
from benchmarks.gpu.parts import DEFAULT_SECONDS, PARTS, time_limit
from benchmarks.gpu.results import Row, read_json
from benchmarks.gpu.table import format_report
from benchmarks.gpu.worker import FINDINGS
from cdnet.compute import Compute

ROOT = Path(__file__).parents[2]
FAULTY = "tests.benchmarks.faulty_parts"
ABSENT = (
    "kfp",
    "kfp_server_api",
    "kubernetes",
    "google.api_core",
    "google.auth",
    "google.cloud",
    "gcp_storage_emulator",
    "cronsim",
    "openpyxl",
    "pydicom",
    "shapely",
    "tzlocal",
)
"""A machine that is set up only for PyTorch and slides lacks these."""


def command(module, out, *arguments):
    return [sys.executable, "-m", module, "--out", str(out), *arguments]


def run(module, out, *arguments, **variables):
    environment = os.environ | {"RESULTS_FILE": str(out)} | variables
    done = subprocess.run(command(module, out, *arguments), cwd=ROOT, env=environment, capture_output=True, text=True)
    return SimpleNamespace(status=done.returncode, report=done.stdout, log=done.stderr, document=read_json(out))


def rows_of(document):
    return {row["name"]: row for part in document["parts"].values() for row in part.get("rows", [])}


def table_of(report):
    """The cells of each line by column, under the line's first cell."""
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in report.splitlines() if line.startswith("|")]
    return {line[0]: dict(zip(lines[0], line, strict=True)) for line in lines[2:]}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def without_cloud_libraries(tmp_path_factory):
    """Environment variables under which no Python process can import the absent libraries."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))\n")
    return {"PYTHONPATH": str(folder)}


@pytest.fixture(scope="module")
def quick(tmp_path_factory, without_cloud_libraries):
    out = tmp_path_factory.mktemp("quick") / "results.json"
    return run("benchmarks.gpu", out, "--quick", "--seconds=3000", **without_cloud_libraries)


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    return run(FAULTY, tmp_path_factory.mktemp("faulty") / "results.json", "--quick", "--seconds=120")


@pytest.mark.parametrize("module", ["kfp", "kubernetes", "google.cloud.storage"])
def test_the_cloud_libraries_are_really_absent(without_cloud_libraries, module):
    environment = os.environ | without_cloud_libraries
    done = subprocess.run([sys.executable, "-c", f"import {module}"], env=environment, capture_output=True, text=True)
    assert "ModuleNotFoundError" in done.stderr


@pytest.mark.slow
def test_every_part_runs_without_the_cloud_libraries(quick):
    assert quick.status == 0, quick.log
    statuses = {name: part["status"] for name, part in quick.document["parts"].items()}
    assert statuses == {part.name: "ok" for part in PARTS}
    tests = quick.document["parts"]["tests"]["tests"]
    assert tests["passed"] > 0 and tests["failed"] == []
    assert f"GPU tests: {tests['passed']} passed, 0 failed" in quick.report


@pytest.mark.slow
def test_the_json_names_its_format_and_the_machine(quick):
    document = quick.document
    assert (document["format"], document["version"], document["quick"]) == ("cdnet-gpu-benchmark", 1, True)
    assert document["hardware"]["gpu"] is None and document["hardware"]["cores"] >= 1
    assert {"python", "torch", "cdnet", "openslide-bin", "imagecodecs"} <= document["libraries"].keys()


@pytest.mark.slow
def test_each_row_has_its_baseline_and_says_what_did_the_work(quick):
    expected = {
        "Reading JPEG, 240 px": (["jpeg"], []),
        "Reading JPEG 2000, 240 px": (["jpeg2000"], []),
        "Reading JPEG 2000, 256 px, not joined": (["jpeg2000"], []),
        "Reading JPEG 2000, 256 px, joined": (["jpeg2000"], []),
        "Encoder, batch 2": ([], ["float32"]),
        "Slide to features, JPEG, 240 px": (["jpeg"], ["float32"]),
        "Slide to features, JPEG 2000, 256 px": (["jpeg2000"], ["float32"]),
        "25 classifiers, bags of 16 × 384": ([], ["float32"]),
        "Whole DINO loop, batch 2": (["jpeg"], ["float32"]),
    }
    rows, table = rows_of(quick.document), table_of(quick.report)
    assert list(rows) == list(table) == list(expected)
    for name, row in rows.items():
        assert (row["compute"]["decoders"], row["compute"]["precisions"]) == expected[name]
        assert row["ratio"] == row["rate"] / row["baseline_rate"] > 0
        assert table[name]["Ratio"] == f"{row['ratio']:,.2f}"
        assert (row["must"], row["verdict"]) == (None, None)


@pytest.mark.slow
def test_stored_tiles_have_about_the_bytes_of_real_ones(quick):
    for row in quick.document["parts"]["reading"]["rows"]:
        least, most = (10_000, 15_000) if "JPEG 2000" in row["name"] else (16_000, 24_000)
        assert least < row["details"]["stored_tile_bytes"] < most


def test_an_error_a_crash_and_a_hang_lose_no_row(faulty):
    statuses = [part["status"] for part in faulty.document["parts"].values()]
    assert statuses == ["failed", "crashed", "timed out", "ok"]
    assert faulty.status == 1
    names = ["Before the error", "Before the crash", "Before the hang", "After them all"]
    assert list(rows_of(faulty.document)) == list(table_of(faulty.report)) == names
    assert "The part 'hangs' timed out" in faulty.report


def test_the_log_shows_where_a_part_stopped(faulty):
    for name in ("raises", "crashes", "hangs"):
        assert f" in {name}\n" in faulty.document["parts"][name]["log"]
    assert "CUDA out of memory" in faulty.log


def test_the_json_is_written_as_the_parts_go(faulty):
    earlier = rows_of(faulty.document)["After them all"]["details"]["saved_so_far"]
    assert [part["status"] for part in earlier["parts"].values()] == ["failed", "crashed", "timed out", "running"]
    assert len(rows_of(earlier)) == 3


def test_a_part_that_times_out_leaves_no_process(faulty):
    processes = rows_of(faulty.document)["Before the hang"]["details"]["processes"]
    assert len(processes) == 3 and all(map(has_ended, processes))


def test_one_part_runs_alone_and_ends_with_the_command(tmp_path):
    out = tmp_path / "results.json"
    with subprocess.Popen(command(FAULTY, out, "--quick", "hangs"), cwd=ROOT, stdout=subprocess.PIPE) as process:
        try:
            rows = wait_for(lambda: out.exists() and rows_of(read_json(out)))
        finally:
            process.terminate()
        report = process.stdout.read().decode()
    assert process.returncode != 0
    assert {name: part["status"] for name, part in read_json(out)["parts"].items()} == {"hangs": "was interrupted"}
    assert "Before the hang" in table_of(report)
    assert wait_for(lambda: all(map(has_ended, rows["Before the hang"]["details"]["processes"])))


def run_tests_part(folder, body):
    """On a checkout whose GPU tests are `body`, beside a file that has none and cannot be imported."""
    (folder / "tests").mkdir()
    (folder / "tests/test_cluster.py").write_text("import a_library_that_is_absent\n")
    (folder / "tests/test_card.py").write_text("import pytest\n" + dedent(body).replace("@marked", "@pytest.mark.gpu"))
    worker = [sys.executable, "-m", "benchmarks.gpu.worker", "benchmarks.gpu.testing:run_tests", folder, "full", "600"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(worker, cwd=folder, env=environment, capture_output=True)
    return done.returncode, read_json(folder / FINDINGS)["tests"]


def test_a_failed_gpu_test_fails_its_part_and_is_named(tmp_path):
    body = """
        @marked
        def test_right(): assert 1 + 1 == 2
        @marked
        def test_wrong(): assert 1 + 1 == 3
        def test_unmarked(): assert 1 + 1 == 4
    """
    outcomes = {"passed": 1, "failed": ["tests/test_card.py::test_wrong"], "skipped": {}}
    assert run_tests_part(tmp_path, body) == (1, outcomes)


def test_gpu_tests_that_all_skip_are_no_success(tmp_path):
    body = """
        @marked
        def test_decoder(): pytest.skip("nvTIFF is absent")
    """
    assert run_tests_part(tmp_path, body) == (1, {"passed": 0, "failed": [], "skipped": {"nvTIFF is absent": 1}})


def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path):
    result = run("benchmarks.gpu", tmp_path / "results.json", CUDA_VISIBLE_DEVICES="")
    assert (result.status, result.report, result.document) == (2, "", {})
    assert "finds no GPU" in result.log and "--quick" in result.log


@pytest.mark.parametrize(
    ("argument", "message"),
    [("dyno", "no part 'dyno'"), ("--seconds=0", "above 0"), ("--out=no/such/folder.json", "folder that exists")],
)
def test_a_wrong_argument_is_named(tmp_path, argument, message):
    result = run("benchmarks.gpu", tmp_path / "results.json", argument)
    assert result.status == 2 and message in result.log


@pytest.mark.parametrize("share_used", [0, 0.5, 1])
@pytest.mark.parametrize("seconds", [DEFAULT_SECONDS, 60])
def test_the_limits_keep_the_total_and_starve_no_part(seconds, share_used):
    assert DEFAULT_SECONDS < 600
    left = seconds
    for position, part in enumerate(PARTS):
        limit = time_limit(PARTS[position:], left)
        assert part.seconds * seconds / DEFAULT_SECONDS - 1e-6 <= limit <= left + 1e-6
        left -= share_used * limit


@pytest.mark.parametrize(
    ("rate", "used", "shown"),
    [(1200, "nvtiff", "12: met"), (1199, "nvtiff", "12: missed"), (5000, "jpeg", "12: fell back")],
)
def test_a_figure_from_the_cpu_cannot_meet_a_target(monkeypatch, rate, used, shown):
    monkeypatch.setattr(decoders, "ON_GPU", True)
    row = Row("Reading", "tiles/s", "OpenSlide", 12, rate, 100, Compute(decoders=[used]))
    decoders.expect_decoder(row.compute, decoders.NVTIFF)
    report = format_report(
        {
            "quick": False,
            "hardware": {"gpu": {"name": "L4", "memory_gib": 22}, "cpu": "Xeon", "cores": 8},
            "libraries": {"torch": "2.11"},
            "parts": {"reading": {"status": "ok", "rows": [row.as_json()]}},
        }
    )
    cells = table_of(report)["Reading"]
    assert (cells["Target"], cells["Decoder"]) == (shown, used)
    assert ("No tile was decoded by nvtiff." in report) == (used == "jpeg")


@pytest.mark.parametrize(
    ("gib", "precision", "batch"), [(79, "bfloat16", 128), (22, "bfloat16", 64), (15, "float32", 16)]
)
def test_the_dino_batch_fits_the_card(monkeypatch, gib, precision, batch):
    monkeypatch.setattr(dino, "ON_GPU", True)
    monkeypatch.setattr(dino, "reference_precision", lambda: precision)
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda device: (gib << 30, gib << 30))
    assert dino.batch_that_fits(128) == batch
