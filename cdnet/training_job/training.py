"""Training an encoder on a run's packs, in the same way on one machine and on a TrainJob's first node."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from cdnet import compute
from cdnet.artifacts import packs, tile_index
from cdnet.artifacts.lineage import Lineage
from cdnet.config.pretrain import PretrainSettings
from cdnet.errors import Refusal
from cdnet.graph.run import Run
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.pretrain.job import Progress, TrainingOutcome, UnreadablePack
from cdnet.pretrain.schedule import plan_schedule
from cdnet.store import integrity
from cdnet.store.outputs import Output
from cdnet.store.uris import unchecked_paths

OnProgress = Callable[[Progress], None]


class Train(Protocol):
    def __call__(
        self, packs: list[Path], settings: PretrainSettings, *, checkpoints: Path, out: Path, on_progress: OnProgress
    ) -> TrainingOutcome: ...


@dataclass
class Training:
    run: Run
    _announced_step: int = 0

    @cached_property
    def slides(self) -> list[TiledSlide]:
        return packs.training_slides(tile_index.usable(self.run, self.run.plan.slides))

    @cached_property
    def key(self) -> str:
        return packs.encoder_key(self.run.settings.pretrain, self.slides)

    @property
    def checkpoints(self) -> str:
        return f"checkpoints/{self.key}"

    @cached_property
    def packs(self) -> list[Output]:
        found = self.run.store.find_all("pack", [packs.key(self.run.settings.pretrain, tiled) for tiled in self.slides])
        if not all(found):
            raise Refusal("Packs were removed from the store during the run. Run again to make them anew.")
        return [output for output in found if output]

    @cached_property
    def local_packs(self) -> list[Path]:
        """The packs on this machine. Hashing them would keep the GPUs waiting, so each tile is checked when read."""
        return unchecked_paths([output.uri(packs.FILE) for output in self.packs])

    def train(self, train: Train, checkpoints: Path, out: Path, on_progress: OnProgress) -> TrainingOutcome:
        """A pack that training finds damaged is marked, so that the next run makes it again."""
        try:
            return train(
                self.local_packs, self.run.settings.pretrain, checkpoints=checkpoints, out=out, on_progress=on_progress
            )
        except UnreadablePack as error:
            output = self.packs[self.local_packs.index(error.path)]
            integrity.check([(output.uri(packs.FILE), error.path)])
            raise

    def encoder(self) -> Output | None:
        return self.run.store.find("encoder", self.key)

    def store_encoder(self, train: Train, on_progress: OnProgress) -> Output:
        settings = self.run.settings.pretrain
        store = self.run.store
        lineage = Lineage.of(tiled.slide for tiled in self.slides)
        lineage.complete = not settings.warm_start
        lineage.caveat = plan_schedule(sum(output.facts["n_tiles"] for output in self.packs), settings).warning
        with store.attempt("encoder", self.key) as attempt:
            with store.storage.synced(self.checkpoints) as folder, compute.recording() as used:
                outcome = self.train(train, folder, attempt.folder, on_progress)
            lineage.save(attempt.folder)
            return attempt.commit(
                steps=outcome.steps, resumed_from_step=outcome.resumed_from_step, compute=asdict(used)
            )

    def tell(self, progress: Progress) -> None:
        if progress.resumed_from_step != self._announced_step:
            self.run.note(f"Pre-training resumes from its checkpoint at step {progress.resumed_from_step:,}.")
            self._announced_step = progress.resumed_from_step
        if progress.loss is None:
            self.run.progress("pretrain", progress.step, progress.steps)
            return
        text = f"loss {progress.loss:.3f}, {progress.tiles_per_second:,.0f} tiles/s"
        figures: dict[str, Any] = {"loss": progress.loss, "tiles_per_second": progress.tiles_per_second}
        self.run.progress("pretrain", progress.step, progress.steps, text, **figures)
