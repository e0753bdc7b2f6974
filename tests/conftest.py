import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.buckets import gcs, gcs_server  # noqa: F401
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


@pytest.fixture(scope="session")
def shared():
    """The folder of real data and tools beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("the real data in ../shared/data is absent")
    return folder
