"""The rough cost of a stage's work, and the facts that a stage has for estimating it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from cdnet.graph.plan import Plan
from cdnet.graph.results import Work
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.hardware import count_gpus
from cdnet.parallel import worker_cores

START_SECONDS = 4.0
"""The time that a stage takes to load its libraries."""
READ_CORE_SECONDS = 0.04
"""The time that a recent x86 core takes to decode a tile, in a cohort that mixes JPEG and JPEG 2000."""


@dataclass(frozen=True)
class Cost:
    work: Work = field(default_factory=dict)
    seconds: float = 0
    disk_bytes: float = 0
    reads: Sequence[TiledSlide] = ()
    """The slides whose pixels the stage reads, and so may have to download."""


@dataclass
class Forecast:
    plan: Plan
    slides: Sequence[TiledSlide]
    """The slides that are wanted and have tiles."""
    costs: dict[str, Cost] = field(default_factory=dict)
    """The costs of the earlier stages."""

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
