"""This process's place among those that train together. One process alone needs no process group."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from cdnet.errors import Refusal
from cdnet.hardware import count_gpus


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1
    on_this_node: int = 1

    def share(self, n: int) -> range:
        """Returns this rank's part of `n` items. The ranks' parts differ in size by one at most."""
        return range(n * self.rank // self.count, n * (self.rank + 1) // self.count)

    def sum_(self, tensor: Tensor) -> Tensor:
        """Sums the tensor over all ranks, in place."""
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def any(self, flag: bool) -> bool:
        """Returns whether the flag is set on any rank. The exchange is between hosts, so it does not wait for GPUs."""
        return bool(self.sum_(torch.tensor([int(flag)])))

    def broadcast(self, data: bytes) -> bytes:
        """Returns rank 0's bytes on every rank."""
        if self.count == 1:
            return data
        size = int(self.sum_(torch.tensor([len(data) if self.rank == 0 else 0])))
        buffer = bytearray(data if self.rank == 0 else size)
        if size:
            dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0)
        return bytes(buffer)


def local_device(local_rank: int, on_this_node: int) -> torch.device:
    """Returns this process's own GPU, or the CPU on a machine that has none."""
    gpus = count_gpus()
    if 0 < gpus < on_this_node:
        raise Refusal(f"{on_this_node} training processes cannot share {gpus} GPU(s). Set pretrain.processes={gpus}.")
    return torch.device("cuda", local_rank) if gpus else torch.device("cpu")
