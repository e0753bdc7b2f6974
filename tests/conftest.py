import gc
import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from cdnet.startup import collect_garbage_seldom
from tests.blank_charts import leave_charts_blank
from tests.buckets import gcs, gcs_server  # noqa: F401
from tests.forked_workers import fork_workers
from tests.seaweed import s3, s3_server  # noqa: F401

# Set before any cloud client loads, so that none looks for a metadata server or finds the developer's own account.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    BOTO_CONFIG=os.devnull,
    STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
    GCE_METADATA_HOST="127.0.0.1:9",
    GCE_METADATA_IP="127.0.0.1:9",
    KUBECONFIG=os.devnull,
    HF_HUB_DISABLE_TELEMETRY="1",
)

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
collect_garbage_seldom()

_SHORT_FILES = ("cohort", "inputs", "mil", "released")
"""No file in these folders takes long. They come last, so that no process is left to run a long file alone."""


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.parent.name in _SHORT_FILES)


def pytest_collection_finish():
    gc.freeze()  # No later collection searches the millions of objects that the imports made.


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """This comes before the test's fixtures, so that it holds for those of its module too."""
    leave_charts_blank(not item.get_closest_marker("charts"))
    fork_workers(not (item.get_closest_marker("new_workers") or item.get_closest_marker("gpu")))


@pytest.fixture(scope="session", autouse=True)
def quick_pipeline_builds():
    """kfp words an error before it knows of one. For that it inspects the stack, which takes seconds under pytest."""
    with pytest.MonkeyPatch.context() as patch:
        if module := sys.modules.get("kfp.dsl.pipeline_task"):
            name = "_ensure_container_spec_exists"
            check = getattr(module.PipelineTask, name)
            patch.setattr(module.PipelineTask, name, lambda task: task.container_spec or check(task))
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and tools beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the real data in ../shared/data is absent")
    return folder
