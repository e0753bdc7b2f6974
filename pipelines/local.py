"""Runs a Kubeflow pipeline on this machine with `kfp.local`, turning its tasks' logs back into events."""

import builtins
import errno
import io
import os
import re
import shlex
import shutil
import signal
import sys
import tempfile
import threading
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from kfp import local
from kfp.local.config import LocalExecutionConfig

from cdnet.components.task import encode
from cdnet.errors import Refusal, TooManyFailures
from cdnet.events import Event, Listener
from cdnet.graph.run import Run
from cdnet.pipelines.tcga_lung import tcga_lung
from cdnet.store.scratch import filling_scratch

_LINES_KEPT = 40
_FULL_BYTES = 1 << 16
_COLOUR = re.compile(r"\x1b\[\d+m")
_STARTED = " - INFO - Executing task '"
_FAILED = re.compile(r" - Task '(.+)' finished with status FAILURE")


class _Stopped(BaseException):
    """Not an `Exception`, which logging would swallow."""


class _Log(io.TextIOBase):
    """Stands in for standard output, where kfp mixes its own lines with the tasks'.

    kfp goes on with a loop's other tasks after a failure or an interrupt. Each is announced here before it starts, and
    ends when its log is no longer read, so a log that takes no more stops them all.
    """

    def __init__(self, listener: Listener) -> None:
        self.listener, self.lines, self._unfinished = listener, deque[str](maxlen=_LINES_KEPT), ""
        self.refusal: Refusal | None = None
        self.culprit, self.is_stopped = "A task of the pipeline", False

    def write(self, text: str) -> int:
        if self.is_stopped:
            if threading.current_thread() is threading.main_thread():
                return len(text)
            raise _Stopped
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in lines:
            if not (event := Event.from_line(line)):
                self._keep(_COLOUR.sub("", line))
            elif event.kind in ("refusal", "failures"):
                self.refusal = (Refusal if event.kind == "refusal" else TooManyFailures)(event.text)
            else:
                self.lines.clear()
                self.listener(event)
        return len(text)

    def _keep(self, line: str) -> None:
        if failed := _FAILED.search(line):
            self.culprit, self.is_stopped = f"The task {failed[1]}", True
        elif _STARTED in line:
            self.lines.clear()
        elif line.strip():
            self.lines.append(line)


def run_locally(run: Run) -> None:
    run_pipeline(lambda: tcga_lung(plan=encode(run.uri)), run.listener)


def run_pipeline(call: Callable[[], object], listener: Listener) -> None:
    """`call` calls a pipeline that was built for `placement.LOCAL`. A task's refusal is raised here."""
    log = _Log(listener)
    with (
        filling_scratch(),
        tempfile.TemporaryDirectory(prefix="cdnet-kfp-") as root,
        _session(Path(root)),
        redirect_stdout(log),
        _stopping_on_interrupt(log),
    ):
        try:
            call()
        except (RuntimeError, _Stopped):
            ending = "\n".join(log.lines)
            if not log.refusal and shutil.disk_usage(root).free < _FULL_BYTES:  # kfp could not write its own files
                raise OSError(os.strerror(errno.ENOSPC)) from None
            raise log.refusal or Refusal(
                f"{log.culprit} crashed or was killed, perhaps for want of memory. "
                f"The same command resumes from what was finished. The task's log ends:\n{ending}"
            ) from None


@contextmanager
def _stopping_on_interrupt(log: _Log) -> Iterator[None]:
    usual = signal.getsignal(signal.SIGINT)
    if usual is not signal.default_int_handler or threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        log.is_stopped = True
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


@contextmanager
def _session(root: Path) -> Iterator[None]:
    """A `kfp.local` session that leaves this process as it found it."""
    before = sys.executable, builtins.print, LocalExecutionConfig.instance
    if shlex.quote(sys.executable) != sys.executable:  # kfp puts it into a shell command unquoted
        launcher = root / "python"
        launcher.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n', encoding="utf-8")
        launcher.chmod(0o700)
        sys.executable = str(launcher)
    try:
        local.init(local.SubprocessRunner(use_venv=False), pipeline_root=str(root / "tasks"))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="kfp")  # that images and resources mean nothing here
            yield
    finally:
        sys.executable, builtins.print, LocalExecutionConfig.instance = before
