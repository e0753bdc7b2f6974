import os
import shlex
import uuid

import pytest

from acceptance.installation import Installation
from cdnet.store.backends import storage_at
from cdnet.store.uris import join
from tests.ops.lab import FIRST, draw, sheet_rows
from tests.support import write_sheet


def pytest_addoption(parser):
    add = parser.getgroup("Kubeflow").addoption
    add("--host", metavar="URL", default=os.environ.get("KF_PIPELINES_ENDPOINT"), help="The Kubeflow Pipelines API.")
    add("--namespace", metavar="NAME", default="kubeflow", help="Where the runs' pods start. [default: kubeflow]")
    add("--account", metavar="NAME", default="pipeline-runner", help="The tasks' account. [default: pipeline-runner]")
    add("--prefix", metavar="URI", help="A gs:// or s3:// prefix that this machine and the pods can write.")
    add("--cluster", metavar="OPTIONS", help="The cluster options of `cdnet submit`, with at least --image.")


@pytest.fixture(scope="session")
def installation(request, tmp_path_factory):
    """The user's Kubeflow, with a small cohort in a new folder under --prefix. The folder is removed at the end."""
    options = request.config.option
    missing = [f"--{name}" for name in ("host", "prefix", "cluster") if not getattr(options, name)]
    if missing:
        pytest.exit(f"Give {' and '.join(missing)}, as docs/kubernetes.md shows.", pytest.ExitCode.USAGE_ERROR)

    name = f"cdnet-acceptance-{uuid.uuid4().hex[:8]}"
    folder = join(options.prefix, name)
    cluster = shlex.split(options.cluster)
    found = Installation(options.host, options.namespace, options.account, cluster, name, folder)

    drawn = tmp_path_factory.mktemp("cohort")
    draw(drawn)
    storage = storage_at(folder)
    storage.create("labels.csv", write_sheet(drawn / "labels.csv", sheet_rows(range(FIRST))).read_bytes())
    for number, slide in enumerate(sorted(drawn.glob("*.svs"))[: FIRST + 2]):
        subfolder = "slides" if number < FIRST else "new-slides"
        storage.create(f"{subfolder}/{slide.name}", slide.read_bytes())

    yield found
    found.terminate_runs()
    storage_at(join(options.prefix)).remove(name)


@pytest.fixture(scope="session")
def first_run(installation):
    """The run that fills the store. It pre-trains on two nodes."""
    return installation.submit(*installation.cluster, "--nodes", 2, *installation.cohort)
