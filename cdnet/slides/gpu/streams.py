"""A CUDA stream of one decoder's own, so that decoders overlap each other and the model."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Stream:
    """On a CPU device there is nothing to wait for."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # torch deals streams from a small pool per priority. This one is not the pool on which models capture graphs.
        self._cuda = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self.pointer = ctypes.c_void_p(self._cuda.cuda_stream if self._cuda else None)

    @contextmanager
    def finishing(self) -> Iterator[None]:
        """Work queued inside is complete on leaving, even after an error: the libraries reuse their buffers."""
        if self._cuda is None:
            yield
            return
        torch.cuda.set_device(self.device)  # For this thread; the libraries use the current device.
        with torch.cuda.stream(self._cuda):
            try:
                yield
            finally:
                self._cuda.synchronize()
