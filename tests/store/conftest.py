import pytest

from cdnet.config.settings import load_settings
from cdnet.executors import local
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from cdnet.store.outputs import Store


@pytest.fixture(params=["gcs", "s3"])
def cloud(request):
    """Each storage service in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["folder", "gcs", "s3"])
def store(request, tmp_path):
    """An empty store on each back end in turn."""
    root = tmp_path if request.param == "folder" else request.getfixturevalue(request.param).bucket()
    return Store(f"{root}/store")


@pytest.fixture(scope="session")
def plan():
    """Prepares a run in this process, and carries it out unless told not to."""

    def plan(goal, store, *slides, pairs=(), execute=True, **more):
        settings = load_settings("tiny", None, ["reading.workers=1", "cohort.max_failed_fraction=1", *pairs])
        run = prepare(Request(goal, str(store), settings, list(map(str, slides)), **more), lambda _: None)
        if execute:
            local.execute(run)
        return run

    return plan
