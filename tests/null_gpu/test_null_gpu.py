"""Memory, graphs and compilations on the null GPU, which `scenarios.py` describes."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from cdnet.models.folder import save_encoder
from tests.models.helpers import untrained
from tests.slides.drawing import glass, paint, write_slide

ROOT = Path(__file__).parents[2]
LAUNCHER = ROOT.parent / "shared/gpu/null/run"
CARDS = {
    "H100": {"NULL_SM": "90", "NULL_GIB": "80"},
    "L4": {"NULL_SM": "89", "NULL_GIB": "22"},
    "T4": {"NULL_SM": "75", "NULL_GIB": "15"},
}

pytestmark = [
    pytest.mark.skipif(not LAUNCHER.is_file(), reason="the null GPU in ../shared/gpu/null is absent"),
    pytest.mark.skipif(not (torch.version.cuda and shutil.which("gcc")), reason="needs gcc and a CUDA build of torch"),
]
each_card = pytest.mark.parametrize("card", ["H100", pytest.param("L4", marks=pytest.mark.slow), "T4"])


def machine(card, gpus=1):
    return CARDS[card] | {"NULL_GPUS": str(gpus)}


def python(*arguments, variables):
    """The options with which `subprocess` starts Python on the null GPU."""
    environment = os.environ | variables | {"OMP_NUM_THREADS": "1"}
    return {"args": [LAUNCHER, ".venv/bin/python", *arguments], "cwd": ROOT, "env": environment, "text": True}


def printed(done):
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def attempt():
    """Runs a scenario. They all share one process's imports."""

    def attempt(name, folder, variables):
        print(json.dumps([name, str(folder), variables]), file=server.stdin, flush=True)
        return subprocess.CompletedProcess(**json.loads(server.stdout.readline()))

    options = python("-m", "tests.null_gpu.scenarios", variables={})
    with subprocess.Popen(**options, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        yield attempt


@pytest.fixture
def scenario(attempt, tmp_path):
    return lambda name, card, gpus=1: printed(attempt(name, tmp_path, machine(card, gpus)))


def growth(records, figure):
    return max(record[figure] for record in records) - records[0][figure]


@each_card
def test_slides_of_any_size_compile_nothing_new_and_take_no_more_memory(card, scenario):
    found = scenario("encoder_over_slides", card)
    assert growth(found["slides"], "compilations") == 0
    assert growth(found["slides"], "gib") < 0.5
    assert {slide["graphs"] for slide in found["slides"]} == {0 if card == "T4" else 2}
    assert found["published_precisions"] == ["torch.float16"]


@pytest.mark.parametrize("card", ["H100", "L4"])
def test_no_graph_outlives_its_weights(card, scenario):
    found = scenario("encoder_graphs", card)
    assert found["alive"] == {"on the CPU": 0, "in use": 1, "deleted": 0}
    assert [step for step, recorded in found["recorded"].items() if not recorded] == ["again"]


@each_card
def test_a_fit_frees_its_graphs_and_takes_little_memory(card, scenario):
    found = scenario("classifier_fits", card)
    assert all(fit["replays"] > 0 and fit["graphs"] == 0 for fit in found["fits"])
    assert growth(found["fits"], "gib") < 0.1
    assert found["peak_gib"] < 4.5


def test_graphs_that_end_do_no_harm_to_those_that_stay(scenario):
    assert scenario("graphs_beside_others", "H100") == {"freed": 0, "violations": 0}


@each_card
def test_the_gpu_goes_on_decoding_in_the_same_memory(card, scenario):
    calls = scenario("decoding_over_slides", card)["calls"]
    assert all(call["readers"] == ["nvtiff", "nvtiff", "jpeg"] for call in calls)
    assert growth(calls, "gib") < 1


@pytest.mark.parametrize("card", [pytest.param("H100", marks=pytest.mark.slow), "T4"])
def test_training_compiles_once_and_takes_no_more_memory(card, scenario):
    steps = scenario("training_steps", card)["steps"]
    assert (steps[0]["compilations"] > 0) == (card != "T4")
    assert growth(steps, "compilations") == 0
    assert growth(steps[4:], "gib") < 0.1


def test_a_training_process_whose_step_hangs_ends_and_says_where(attempt, tmp_path):
    done = attempt("hung_training", tmp_path, machine("T4"))
    assert done.returncode == 1
    assert "Timeout" in done.stderr and "in hang" in done.stderr


def test_the_second_gpus_process_leaves_the_first_alone(scenario):
    assert scenario("second_gpu", "T4", gpus=2) == {"training": [1], "reading": [1], "embedding": [1]}


def test_the_command_shares_slides_between_two_gpus_and_says_what_did_the_work(tmp_path):
    save_encoder(untrained("cdnet"), tmp_path / "encoder")
    (tmp_path / "slides").mkdir()
    for number in range(6):
        write_slide(tmp_path / f"slides/{number}.svs", paint(glass(1792), number, 0, 1500, 896))
    options = [f"--{name}={tmp_path / name}" for name in ("slides", "encoder", "store")]
    options.append("--set=tiling.min_focus=0")  # The null GPU computes no values, so no patch looks sharp.
    command = python("-m", "cdnet", "embed", *options, "--json", variables=machine("T4", gpus=2))
    result = printed(subprocess.run(**command, capture_output=True, timeout=900))
    assert result["work"]["embed"] == {"computed": 6, "cached": 0, "failed": 0}
    used = result["compute"]["embed"]
    assert used["devices"] == ["Null (cuda:0)", "Null (cuda:1)"]
    assert (used["precisions"], used["decoders"]) == (["float32"], ["jpeg"])
    assert any("has no bfloat16" in fallback for fallback in used["fallbacks"])
