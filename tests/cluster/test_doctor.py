import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from cdnet.cli.main import app
from cdnet.config.settings import load_settings
from cdnet.operations.demo import draw_cohort
from cdnet.operations.doctor import access, examine, machine
from cdnet.store.outputs import open_storage


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    draw_cohort(folder := tmp_path_factory.mktemp("cohort"), patients=1)
    return folder / "slides"


def test_every_check_runs_whatever_the_others_find(slides, gcs):
    store, source = gcs.bucket(), gcs.bucket()
    gcs.upload(slides, source)
    options = ["--store", store, "--slides", source, "--gpus", "99", "--namespace", "kubeflow", "--json"]
    done = CliRunner().invoke(app, ["doctor", *options])
    found = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert done.exit_code == 1
    assert [name for name, check in found.items() if check["status"] == "failed"] == ["gpus", "cluster"]
    assert "not 99" in found["gpus"]["text"] and "no Kubernetes cluster" in found["cluster"]["text"]
    assert "JPEG 2000 by" in found["decoders"]["text"]
    assert found["slides"]["text"] == "2 slides, with 8 tiles on the first 2."
    assert not open_storage(store).children("")


def test_a_bucket_that_cannot_be_written_to(gcs):
    store = gcs.bucket()
    gcs.faults(403, only="upload")
    finding = examine("store", lambda: access.store(store))
    assert finding.status == "failed" and store in finding.text


def test_a_slide_that_cannot_be_read(tmp_path):
    (tmp_path / "cut.svs").write_bytes(b"II*\0")
    finding = examine("slides", lambda: access.slides([str(tmp_path)], str(tmp_path / "store"), load_settings()))
    assert finding.status == "failed" and "cut: " in finding.text


def test_a_small_disk_is_a_warning():
    finding = examine("scratch", lambda: machine.scratch(load_settings(pairs=["storage.slide_cache_gb=1e9"])))
    assert finding.status == "warning" and "TMPDIR" in finding.text


def test_the_dockerfile_passes_hadolint():
    hadolint, dockerfile = Path(sys.executable).with_name("hadolint"), Path(__file__).parents[2] / "Dockerfile"
    done = subprocess.run([hadolint, dockerfile], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_the_image_asks_for_the_driver_libraries_of_the_hardware_jpeg_decoder():
    dockerfile = (Path(__file__).parents[2] / "Dockerfile").read_text()
    [capabilities] = re.findall(r"NVIDIA_DRIVER_CAPABILITIES=(\S+)", dockerfile)
    assert {"compute", "utility", "video"} <= set(capabilities.split(","))
