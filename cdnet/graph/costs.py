"""The rough cost of a stage's work, and the facts that a stage has for estimating it."""

import statistics
import time
import timeit
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from cdnet.config.workload import Network, Workload
from cdnet.graph.plan import Plan
from cdnet.graph.results import Work
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.hardware import count_gpus
from cdnet.parallel import worker_cores

START_SECONDS = 4.0
"""The time that a stage takes to load its libraries."""
ASSUMED_GPU = "H100"
_GPU_MULTIPLY_ADDS = 150e12
"""What that GPU is assumed to do in a second, in half precision."""
_ACTIVATION_COST = 80
"""Writing an activation, normalising it and reading it again takes as long as this many multiply-adds."""
_EFFICIENCY = 0.8
"""A network's speed, as a share of the speed of small matrix products."""


@dataclass(frozen=True)
class Cost:
    work: Work = field(default_factory=dict)
    seconds: float = 0
    disk_bytes: float = 0
    """What the stage adds to the store."""
    scratch_bytes: float = 0
    """The most that one of its tasks holds under $TMPDIR at a time."""
    reads: Sequence[TiledSlide] = ()
    """The slides whose pixels the stage reads, and so may have to download."""


def total(costs: Sequence[Cost]) -> Cost:
    """Returns the cost of several tasks that read no slides, and that each have their own scratch space."""
    work = sum((Counter(cost.work) for cost in costs), Counter[str]())
    return Cost(
        work={kind: work[kind] for cost in costs for kind in cost.work},
        seconds=sum(cost.seconds for cost in costs),
        disk_bytes=sum(cost.disk_bytes for cost in costs),
        scratch_bytes=max((cost.scratch_bytes for cost in costs), default=0),
    )


@dataclass
class Forecast:
    plan: Plan
    slides: Sequence[TiledSlide]
    """The slides that are wanted and have tiles."""
    costs: dict[str, Cost] = field(default_factory=dict)
    """The costs of the earlier stages."""
    networks: dict[str, list[Network]] = field(default_factory=dict)
    """The networks that have been counted so far, by their encoder's name."""

    @cached_property
    def cores(self) -> int:
        slurm = self.plan.settings.slurm
        return slurm.cores if slurm.partition else worker_cores()

    @cached_property
    def gpus(self) -> int:
        if self.plan.gpus is not None:
            return self.plan.gpus
        has_driver = Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()
        return count_gpus() if has_driver else 0  # Counting them imports torch.

    def network_seconds(self, work: Workload) -> float:
        """Returns the time that one task takes to run a network on one image."""
        speed = _GPU_MULTIPLY_ADDS if self.gpus else _EFFICIENCY * _core_multiply_adds() * self.cores
        return (work.multiply_adds + _ACTIVATION_COST * work.activations) / speed


@cache
def _core_multiply_adds() -> float:
    """Measures how many a core of this machine does in a second. That takes about a twentieth of a second."""
    count, side = 16, 64  # BLAS multiplies matrices this small on one thread, and all of them fit in the core's cache.
    matrices = np.ones((count, side, side), np.float32)
    products = matrices.copy()

    def multiply() -> None:
        np.matmul(matrices, matrices, out=products)

    repeats = 10
    seconds = statistics.median(timeit.repeat(multiply, timer=time.thread_time, repeat=31, number=repeats))
    return repeats * count * side**3 / seconds
