import pytest

from cdnet.config.settings import load_settings
from cdnet.executors import local
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request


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
