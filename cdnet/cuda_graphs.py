"""Replays a function as a CUDA graph, so that the host makes one launch in place of hundreds."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

Replay = Callable[[], Tensor]

_spare_streams: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class GraphRecorder:
    """Records graphs that share one memory pool, and that all live as long as the recorder.

    When PyTorch destroys a graph, it frees the cuBLAS workspace of the stream that recorded it, which that stream's
    other graphs still use. So a recorder keeps all of its graphs, and no two recorders have the same stream at once.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._stream: torch.cuda.Stream | None = None

    def record(self, function: Callable[[], Tensor]) -> Replay:
        """Records the function, and returns a function that replays it.

        Every replay returns the same tensor, which the next replay of any of this recorder's graphs may overwrite.
        """
        stream = self._stream or self._take_stream()
        pool = self._graphs[0].pool() if self._graphs else None
        with torch.cuda.device(self._device):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                for _ in range(2):  # Compiling and tuning cannot be recorded.
                    function()
            torch.cuda.current_stream().wait_stream(stream)
            graph = torch.cuda.CUDAGraph()
            # Slide readers use the GPU from other threads meanwhile.
            with _no_garbage_collection(), torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                output = function()
        self._graphs.append(graph)
        number = len(self._graphs) - 1

        def replay() -> Tensor:
            self._graphs[number].replay()
            return output

        return replay

    def _take_stream(self) -> torch.cuda.Stream:
        """Takes a finished recorder's stream if there is one, because PyTorch has only 32 and then repeats them."""
        spare = _spare_streams[self._device]
        self._stream = spare.pop() if spare else torch.cuda.Stream(self._device)
        weakref.finalize(self, spare.append, self._stream)
        return self._stream


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Pauses the garbage collector, because freeing an unused graph would abort the recording of another."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class FixedBatches:
    """Runs a function on any number of tiles, with graphs of a few batch sizes. It pads what is left over."""

    def __init__(self, function: Callable[[Tensor], Tensor], sizes: Sequence[int], device: torch.device) -> None:
        self._function = function
        self._sizes = sizes
        self._device = device
        self._recorder = GraphRecorder(device)
        self._recorded: dict[tuple[int, ...], tuple[Tensor, Replay]] = {}

    def __call__(self, tiles: Tensor) -> Iterator[Tensor]:
        while len(tiles):
            size = max((size for size in self._sizes if size <= len(tiles)), default=min(self._sizes))
            batch, tiles = tiles[:size], tiles[size:]
            shape = size, *batch.shape[1:]
            buffer, replay = self._recorded.get(shape) or self._record(shape, batch.dtype)
            buffer[: len(batch)].copy_(batch)
            yield replay()[: len(batch)].clone()

    def _record(self, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Replay]:
        buffer = torch.zeros(shape, dtype=dtype, device=self._device)
        self._recorded[shape] = buffer, self._recorder.record(lambda: self._function(buffer))
        return self._recorded[shape]
