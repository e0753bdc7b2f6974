"""Replays a function of a batch as CUDA graphs, so that the host launches one thing in place of hundreds."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

Replay = Callable[[], Tensor]


def capture(function: Callable[[], Tensor], device: torch.device) -> Replay:
    """Record `function`. The replay returns the same tensor every time, overwritten."""
    with torch.cuda.device(device):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(2):  # compiling and tuning cannot be recorded
                function()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        # Slide readers use the GPU from other threads meanwhile.
        with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
            output = function()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


class FixedBatches:
    """Serves any number of tiles from a few recorded batch sizes; a remainder is padded to the smallest."""

    def __init__(self, function: Callable[[Tensor], Tensor], sizes: Sequence[int], device: torch.device) -> None:
        self._function, self._sizes, self._device = function, sorted(sizes, reverse=True), device
        self._recorded: dict[int, tuple[Tensor, Replay]] = {}

    def __call__(self, tiles: Tensor) -> Iterator[Tensor]:
        while len(tiles):
            size = next((size for size in self._sizes if size <= len(tiles)), self._sizes[-1])
            batch, tiles = tiles[:size], tiles[size:]
            buffer, replay = self._recorded.get(size) or self._record(size, batch)
            buffer[: len(batch)].copy_(batch)
            yield replay()[: len(batch)].clone()

    def _record(self, size: int, example: Tensor) -> tuple[Tensor, Replay]:
        buffer = torch.zeros((size, *example.shape[1:]), dtype=example.dtype, device=self._device)
        self._recorded[size] = buffer, capture(lambda: self._function(buffer), self._device)
        return self._recorded[size]
