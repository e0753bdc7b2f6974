"""Starts the product's worker processes by forking, since a new interpreter spends a second or more on imports."""

import multiprocessing
import os
import subprocess
import threading
from multiprocessing.connection import Connection, wait
from types import SimpleNamespace

from cdnet.slides import workers
from tests import forked


class _ForkedWorker:
    """As much of `subprocess.Popen` as `Workers` uses."""

    def __init__(self, command, env, pass_fds, **options):
        # A connection is the way to hand a descriptor to the new process, whatever it is open on.
        handles = [Connection(os.dup(descriptor)) for descriptor in (*pass_fds, 2)]
        self._process = forked.FORKS.Process(target=_serve, args=(env, *handles), daemon=True)
        forked.start(self._process)
        for handle in handles:
            handle.close()
        self.returncode = None

    def kill(self):
        with forked.polling:
            self._process.kill()

    def wait(self, timeout):
        wait([self._process.sentinel], timeout)
        with forked.polling:
            self.returncode = self._process.exitcode


def _serve(environment, pipe, memory, stderr):
    forked.adopt(environment)
    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(stderr.fileno(), 2)
    multiprocessing.current_process().daemon = False  # A device's worker has workers of its own.
    threading.Thread(target=_exit_with_caller, daemon=True).start()
    mapped = workers._mapped
    workers._mapped = lambda _: mapped(memory.fileno())  # The descriptor has another number here.
    workers.serve(os.dup(pipe.fileno()), os.getppid())


def _exit_with_caller():
    multiprocessing.parent_process().join()
    os._exit(1)


def fork_workers(is_wanted):
    stand_in = SimpleNamespace(**vars(subprocess) | {"Popen": _ForkedWorker})
    workers.subprocess = stand_in if is_wanted else subprocess
