"""Runs a Kubeflow pipeline on this machine with `kfp.local`, turning its tasks' logs back into events."""

import builtins
import errno
import io
import os
import re
import shlex
import shutil
import sys
import tempfile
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
from cdnet.pipelines.tcga_lung import tcga_lung
from cdnet.stages.runs.run import Run
from cdnet.store.scratch import filling_scratch

_LINES_KEPT = 40
_FULL_BYTES = 1 << 16
_COLOUR = re.compile(r"\x1b\[\d+m")


class _Log(io.TextIOBase):
    """Stands in for standard output, where kfp mixes its own lines with the tasks'."""

    def __init__(self, listener: Listener) -> None:
        self.listener, self.lines, self._unfinished = listener, deque[str](maxlen=_LINES_KEPT), ""
        self.refusal: Refusal | None = None

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in lines:
            if not (event := Event.from_line(line)):
                self.lines.extend([_COLOUR.sub("", line)] if line.strip() else [])
            elif event.kind in ("refusal", "failures"):
                self.refusal = (Refusal if event.kind == "refusal" else TooManyFailures)(event.text)
            else:
                self.listener(event)
        return len(text)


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
    ):
        try:
            call()
        except RuntimeError:
            ending = "\n".join(log.lines)
            if not log.refusal and shutil.disk_usage(root).free < _FULL_BYTES:  # kfp could not write its own files
                raise OSError(os.strerror(errno.ENOSPC)) from None
            raise log.refusal or Refusal(
                f"A task of the pipeline crashed or was killed. Its log ends:\n{ending}"
            ) from None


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
