import shutil
import urllib.request
from contextlib import suppress

import pytest

from cdnet.cluster import kubeflow
from cdnet.pipelines import submission
from tests.ops.kubeflow_api import IMAGE, PLACES, KubeflowApi
from tests.ops.lab import Lab, draw
from tests.servers import free_ports, serving, wait_for


@pytest.fixture(scope="session")
def first_lab(tmp_path_factory):
    """A store with one finished run."""
    draw(slides := tmp_path_factory.mktemp("slides"))
    lab = Lab(slides, tmp_path_factory.mktemp("first") / "store")
    return lab, lab.run()


@pytest.fixture
def lab(first_lab, tmp_path):
    """A copy of that store at another path."""
    return Lab(first_lab[0].slides, shutil.copytree(first_lab[0].store, tmp_path / "my store"))


@pytest.fixture
def first(first_lab, lab):
    """The result of the store's first run, with the copy's paths."""
    original, result = first_lab
    return result | {name: result[name].replace(str(original.store), str(lab.store)) for name in ("model", "encoder")}


@pytest.fixture
def api(monkeypatch):
    server = KubeflowApi()
    monkeypatch.setenv("KF_PIPELINES_ENDPOINT", server.url)
    monkeypatch.setattr(kubeflow, "_POLL_SECONDS", 0)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    """The options that submit a pipeline which is compiled already."""
    file = tmp_path_factory.mktemp("compiled") / "pipeline.yaml"
    file.write_bytes(submission.package_of(None, {"image": IMAGE}, print).text)
    return ("--pipeline", file, *PLACES)


@pytest.fixture
def gateway(tmp_path):
    """The address of a real Pushgateway."""
    address = f"127.0.0.1:{free_ports(1)[0]}"

    def is_ready():
        with suppress(OSError):
            return urllib.request.urlopen(f"http://{address}/-/ready").read()

    options = (f"--web.listen-address={address}", "--persistence.file=")
    with serving("prometheus-pushgateway", *options, log=tmp_path / "gateway.log"):
        wait_for(is_ready)
        yield address
