"""Fault injection inside a command's process: at a chosen write, or at a chosen time."""

import os
import re
import shutil
import signal
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

COMMITS = ("os.link", "os.rename")
WRITES = (*COMMITS, "os.mkdir", "open", "os.remove", "os.rmdir")
_VARYING = re.compile(r"\d{8}T\d{6}Z-\w+|[0-9a-f]{12,}|(?<=draft-)\w+|S\d")


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_in(seconds):
    threading.Timer(seconds, kill).start()


@dataclass
class Fill:
    folder: Path

    def __call__(self):
        with self.file.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(self.folder).free)

    @property
    def file(self):
        return self.folder / "filler"


@dataclass
class AtNextWrite:
    """Injects its fault just before the first kind of write under `folder` that has not had one yet."""

    folder: Path
    events: tuple
    inject: object
    log: Path
    ending: str = ""
    """Of the names that count."""

    def __call__(self):
        injected, once = self.injected(), threading.Lock()

        def hook(event, arguments):
            if (point := self._point(event, arguments)) and point not in injected and once.acquire(blocking=False):
                with self.log.open("a") as log:
                    print(point, file=log)
                self.inject()

        sys.addaudithook(hook)

    def injected(self):
        return self.log.read_text().splitlines() if self.log.exists() else []

    def _point(self, event, arguments):
        if event not in self.events or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return None
        path = str(arguments[1 if event in COMMITS else 0])
        if path.startswith(f"{self.folder}/") and path.endswith(self.ending):
            return f"{event} {_VARYING.sub('*', path.removeprefix(f'{self.folder}/'))}"
        return None


@dataclass
class During:
    """Kills the process at a moment within a stage's function, or at its end if that comes first."""

    function: str
    seconds: float

    def __call__(self):
        module, _, name = self.function.rpartition(".")

        def watch(frame, event, _):
            if frame.f_code.co_name == name and frame.f_globals["__name__"] == module:
                kill_in(self.seconds)
                frame.f_trace_lines = False
                return lambda _, event, __: event == "return" and kill()
            return None

        sys.settrace(watch)
