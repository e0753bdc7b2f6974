"""CUDA streams for decoders and uploads, so that they overlap each other and the model."""

import ctypes
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, TypeVar

import torch

T = TypeVar("T")


class CudaStream:
    """A CUDA stream with a thread of its own. On a CPU device there is nothing to wait for."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # torch has a small pool of streams for each priority. Models capture their graphs on another pool's streams.
        self._cuda = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self.pointer = ctypes.c_void_p(self._cuda.cuda_stream if self._cuda else None)

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Waits on exit for the work queued inside, even after an error, because the libraries reuse their buffers."""
        if self._cuda is None:
            yield
            return
        torch.cuda.set_device(self.device)  # The libraries use this thread's current device.
        with torch.cuda.stream(self._cuda):
            try:
                yield
            finally:
                self._cuda.synchronize()

    def submit(self, function: Callable[[], T]) -> Future[T]:
        """Runs a function in the stream's thread. Unlike an executor's, that thread can be abandoned if it hangs."""
        future = Future[T]()
        self._tasks.put((function, future))
        return future

    @cached_property
    def _tasks(self) -> queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]:
        tasks = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]()

        def serve() -> None:
            while True:
                _settle(*tasks.get())

        threading.Thread(target=serve, name="cdnet-gpu-stream", daemon=True).start()
        return tasks


def _settle(function: Callable[[], T], future: Future[T]) -> None:
    try:
        future.set_result(function())
    except Exception as error:  # It is raised again in the thread that waits for the result.
        future.set_exception(error)


@cache
def stream_for(device: torch.device, purpose: str) -> CudaStream:
    """Returns the same stream and thread for the life of the process.

    PyTorch caches memory for each stream, and a cuBLAS workspace for each pair of a stream and a thread. New ones
    would fill the GPU.
    """
    return CudaStream(device)
