"""Running a pipeline under `kfp.local`, inside a test's own process."""

import builtins
import io
import json
import warnings
from contextlib import contextmanager, redirect_stdout
from itertools import pairwise

import pytest
from kfp import local
from kfp.dsl.executor import Executor
from kfp.local import subprocess_task_handler
from kfp.local.config import LocalExecutionConfig

from cdnet.events import Event
from tests import forked


def execute_task(full_command):
    """Does in this process what a task's command does: it loads the component's text, and calls its function."""
    given, names = dict(pairwise(full_command)), {}
    exec(full_command[full_command.index("--executor_input") - 1], names)
    Executor(json.loads(given["--executor_input"]), names[given["--function_to_execute"]]).execute()


def _run_task_forked(full_command, env_vars=None):
    """Replaces the new interpreter that `kfp.local` starts for a task."""
    done = forked.run(execute_task, full_command, variables=env_vars)
    print(done.stdout + done.stderr)
    return done.returncode


@contextmanager
def kfp_session(folder, new_interpreters=False):
    """Gives a list that holds the tasks' events afterwards."""
    events, log = [], io.StringIO()
    try:
        with pytest.MonkeyPatch.context() as patch, redirect_stdout(log), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="kfp")  # It warns that images and resources mean nothing here.
            for owner, name in ((LocalExecutionConfig, "instance"), (builtins, "print")):  # kfp replaces both.
                patch.setattr(owner, name, getattr(owner, name))
            if not new_interpreters:
                patch.setattr(subprocess_task_handler, "run_local_subprocess", _run_task_forked)
            local.init(local.SubprocessRunner(use_venv=False), pipeline_root=str(folder / "tasks"))
            yield events
    finally:
        print(log.getvalue())
        events += filter(None, map(Event.from_line, log.getvalue().splitlines()))
