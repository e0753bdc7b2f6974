"""What one command costs, with all the processes that it starts (Linux only)."""

import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

_SAMPLE_SECONDS = 0.25


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    megabytes: float
    """The peak of the processes' proportional set sizes, which count shared pages once."""
    open_files: int
    """The most that any one process held."""
    output: str

    @property
    def result(self) -> dict[str, Any]:
        return json.loads(self.output)


def cdnet(*arguments: object, environment: Mapping[str, str] | None = None) -> Cost:
    return python("-m", "cdnet", *arguments, environment=environment)


def python(
    *arguments: object,
    environment: Mapping[str, str] | None = None,
    interpreter: str = sys.executable,
    watch: Callable[[psutil.Process], None] = lambda command: None,
) -> Cost:
    """`watch` is called with the running command, a few times a second."""
    memory = files = 0
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as log:
        start, used = time.perf_counter(), _cpu_seconds()
        command = psutil.Popen([interpreter, *map(str, arguments)], stdout=output, stderr=log, env=environment)
        while not _ends_soon(command):
            with suppress(psutil.Error):  # a process ended while it was being looked at
                watch(command)
                family = [command, *command.children(recursive=True)]
                memory = max(memory, sum(process.memory_full_info().pss for process in family))
                files = max(files, *(process.num_fds() for process in family))
        seconds = time.perf_counter() - start
        output.seek(0)
        log.seek(0)
        if command.returncode:
            sys.exit(f"{' '.join(map(str, arguments))} failed:\n{log.read()}")
        return Cost(seconds, _cpu_seconds() - used, memory / 1e6, files, output.read())


def _ends_soon(command: psutil.Popen) -> bool:
    with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
        command.wait(_SAMPLE_SECONDS)
    return command.returncode is not None


def _cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
