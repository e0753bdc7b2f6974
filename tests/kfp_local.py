"""Running a pipeline under `kfp.local`, inside a test's own process."""

import builtins
import io
import warnings
from contextlib import contextmanager, redirect_stdout

import pytest
from kfp import local
from kfp.local.config import LocalExecutionConfig

from cdnet.events import Event


@contextmanager
def kfp_session(folder):
    """Gives a list that holds the tasks' events afterwards."""
    events, log = [], io.StringIO()
    try:
        with pytest.MonkeyPatch.context() as patch, redirect_stdout(log), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="kfp")  # It warns that images and resources mean nothing here.
            for owner, name in ((LocalExecutionConfig, "instance"), (builtins, "print")):  # kfp replaces both.
                patch.setattr(owner, name, getattr(owner, name))
            local.init(local.SubprocessRunner(use_venv=False), pipeline_root=str(folder / "tasks"))
            yield events
    finally:
        print(log.getvalue())
        events += filter(None, map(Event.from_line, log.getvalue().splitlines()))
