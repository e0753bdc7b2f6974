"""Worker processes that can crash or hang without harming each other or the caller.

`multiprocessing` will not do: `spawn` runs the caller's script again, `fork` is unsafe beside torch's threads, and its
pools can neither stop one task nor say which task killed a worker.
"""

import mmap
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from cdnet import compute
from cdnet.errors import Refusal

T = TypeVar("T")


class TaskFailed(Exception):
    """A task raised `Refusal`, crashed its process or ran out of time. The message is a reason for users to read."""


class WorkerBug(Exception):
    """A task raised any other exception, which is a bug and not bad input. The message holds the traceback."""


@dataclass(frozen=True)
class Slot:
    """A range of the memory that a pool shares with its workers."""

    descriptor: int
    offset: int
    length: int

    def array(self) -> np.ndarray:
        """Returns the slot's memory. Only a worker may call this."""
        return np.frombuffer(_mapped(self.descriptor), np.uint8, self.length, self.offset)


@cache
def _mapped(descriptor: int) -> mmap.mmap:
    return mmap.mmap(descriptor, 0)


class _Answer(NamedTuple):
    result: Any = None
    error: TaskFailed | WorkerBug | None = None


Listener = Callable[[Any], None]


class Workers:
    """A pool of processes that any thread can use. Each starts when first needed, and a lost one is replaced."""

    def __init__(self, count: int, timeout_seconds: float, shared_bytes: int = 1) -> None:
        self._timeout = timeout_seconds
        self._descriptor = _anonymous_file()
        os.ftruncate(self._descriptor, shared_bytes)
        self._memory = np.frombuffer(mmap.mmap(self._descriptor, 0), np.uint8)
        self._lock = threading.Lock()
        self.closed = False
        self._processes: dict[Connection, subprocess.Popen[bytes]] = {}
        # The queue has an entry for each idle worker: its pipe, or None if its process has yet to start.
        self._idle: queue.SimpleQueue[Connection | None] = queue.SimpleQueue()
        for _ in range(count):
            self._idle.put(None)

    def slot(self, offset: int, length: int) -> tuple[Slot, np.ndarray]:
        """Returns a range of the shared memory twice: as a `Slot` to pass to a worker, and as an array."""
        return Slot(self._descriptor, offset, length), self._memory[offset : offset + length]

    def call(self, function: Callable[..., T], *arguments: Any, on_message: Listener = lambda _: None) -> T:
        """Runs a module-level function in an idle worker and returns its result, or raises `TaskFailed` or `WorkerBug`.

        `on_message` receives what the function passes to `tell_caller`. Each message restarts the time limit.
        """
        return self._call(self._idle.get(), (function, arguments), on_message)

    def call_each(self, function: Callable[[], object]) -> None:
        """Runs a function in every started worker, and replaces any that fails. No other call may be in progress."""
        for _ in range(self._idle.qsize()):
            pipe = self._idle.get()
            if pipe:
                with suppress(TaskFailed):
                    self._call(pipe, (function, ()), lambda _: None)
            else:
                self._idle.put(None)

    def restart(self) -> None:
        """Ends the processes, so that later calls start new ones. No call may be in progress."""
        for _ in range(self._idle.qsize()):
            self._discard(self._idle.get())

    def close(self) -> None:
        """Ends the processes. Calls that are in progress fail at once."""
        with self._lock:
            if not self.closed:
                self.closed = True
                for process in self._processes.values():
                    _kill(process)
                os.close(self._descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, pipe: Connection | None, task: object, on_message: Listener) -> Any:
        """Runs a task in a worker that was taken from the idle queue, and puts the worker back."""
        try:
            pipe = pipe or self._start()
            answer = self._ask(pipe, task, on_message)
        except BaseException:
            self._discard(pipe)
            raise
        self._idle.put(pipe)
        if answer.error:
            raise answer.error
        return answer.result

    def _discard(self, pipe: Connection | None) -> None:
        """Ends a worker's process, and frees its place in the pool."""
        if pipe:
            _kill(self._processes[pipe])
            pipe.close()
        self._idle.put(None)

    def _ask(self, pipe: Connection, task: object, on_message: Listener) -> _Answer:
        """Sends a task, and passes on the worker's messages until it answers."""
        with suppress(OSError):  # The worker has died, which `_receive` reports.
            pipe.send(task)
        while True:
            message = self._receive(pipe)
            if isinstance(message, _Answer):
                return message
            if isinstance(message, compute.Fact):
                compute.note(*message)
            else:
                on_message(message)

    def _receive(self, pipe: Connection) -> object:
        try:
            if pipe.poll(self._timeout):
                return pipe.recv()
        except (EOFError, OSError):
            raise TaskFailed(f"the decoder crashed ({_cause_of_exit(self._processes[pipe])}).") from None
        raise TaskFailed(f"the decoder hung: no answer in {self._timeout:g} s (reading.timeout_seconds).")

    def _start(self) -> Connection:
        # There is a worker for each core, so each gets one thread.
        threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")
        import_path = os.pathsep.join(map(os.path.abspath, sys.path))
        ours, theirs = Pipe()
        program = f"from {__name__} import serve; serve({theirs.fileno()}, {os.getpid()})"
        with self._lock, theirs:
            if self.closed:
                raise TaskFailed("reading was stopped.")
            self._processes[ours] = subprocess.Popen(
                [sys.executable, "-P", "-c", program],
                env=os.environ | threads | {"PYTHONPATH": import_path},
                pass_fds=(theirs.fileno(), self._descriptor),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # What a library prints must not reach the caller's JSON.
                process_group=0,  # Ctrl-C is for the caller, which then stops its workers.
            )
        return ours


def _anonymous_file() -> int:
    """Opens a file with no name, so that the size of /dev/shm does not limit it and nothing is left behind."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create("cdnet-tiles")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def _kill(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with suppress(subprocess.TimeoutExpired):  # A process stuck on a dead network drive cannot die yet.
        process.wait(5)


def _cause_of_exit(process: subprocess.Popen[bytes]) -> str:
    _kill(process)
    code = process.returncode or 0
    if code >= 0:
        return f"exit status {code}"
    return signal.strsignal(-code) or f"signal {-code}"


_to_caller: Connection
"""The pipe to the parent process. It is set only in a worker."""
_sending = threading.Lock()


def tell_caller(message: object) -> None:
    """Sends a message from any thread of a worker to the `on_message` of the current call."""
    with _sending:
        _to_caller.send(message)


def serve(descriptor: int, parent: int) -> None:
    """Runs tasks until the parent closes the pipe. This is a worker's main function."""
    global _to_caller
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    with Connection(descriptor) as _to_caller, suppress(EOFError, ConnectionError):
        while True:
            _run_task(_to_caller.recv_bytes())


def _run_task(pickled: bytes) -> None:
    # Unpickling and sending are inside the `try`, so that a failed import or result is not mistaken for a crash.
    try:
        function, arguments = pickle.loads(pickled)
        with compute.recording(tell_caller):
            result = function(*arguments)
        tell_caller(_Answer(result))
    except Refusal as refusal:
        tell_caller(_Answer(error=TaskFailed(str(refusal))))
    except Exception:
        tell_caller(_Answer(error=WorkerBug(f"A worker process raised an exception.\n{traceback.format_exc()}")))


def _exit_with_parent(parent: int) -> None:
    """Ends this process when its parent ends, even in the middle of a task."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
