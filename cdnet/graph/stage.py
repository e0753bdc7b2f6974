"""What a stage declares, so that executors, the dry run, `gc` and the metrics need not know any stage by name."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, TypeVar, cast

from cdnet import compute
from cdnet.graph import shards
from cdnet.graph.costs import Cost, Forecast
from cdnet.graph.plan import Plan, PlannedSlide
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.graph.unedited import unedited_run

StageOutput = TypeVar("StageOutput", bound=Mapping[str, Any])

Resources = Literal["small", "cpu", "gpu", "launcher"]
"""What a task asks of a cluster: one core, many cores, many cores and a GPU, or the right to launch a TrainJob."""


@dataclass(frozen=True)
class Folder:
    """One of the store's top-level folders, as `cdnet gc` treats it."""

    description: str
    keep: Literal["always", "recent", "needed"] = "recent"
    """An output that nothing needs is kept for ever, for `gc --days`, or not at all."""
    has_keys_ahead: bool = False
    """Whether `Stage.keys` names all that a run will look for here. If not, a live run protects the whole folder."""


class Stage(ABC, Generic[StageOutput]):
    """A stage with one task. Its module in `cdnet.stages` gives it its name, and holds it as `STAGE`.

    The type argument is a `TypedDict` of its output. A later stage reads that with `STAGE.output(run)`.
    """

    resources: ClassVar[Resources] = "small"
    on_demand: ClassVar[bool] = False
    """Whether a cluster asks `tasks_for_workers` first, and leaves the other tasks to a small machine."""
    folders: ClassVar[Mapping[str, Folder]] = {}
    """The store's folders that it writes to."""
    unit: ClassVar[str] = "items"
    """What its progress events count."""

    @property
    def name(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    @abstractmethod
    def run(self, run: Run) -> TaskResult:
        """Finds the stage's outputs in the store, or computes them."""

    def output(self, run: Run) -> StageOutput:
        return cast(StageOutput, run.output(self.name))

    def prepare(self, run: Run) -> None:
        """Is called before the run's first stage, if all the stages run in one process."""

    def estimate(self, run: Run, forecast: Forecast) -> Cost | None:
        """Returns the rough cost of the work that is left. It stores nothing, and may refuse a run that will fail."""
        return None

    def keys(self, run: Run, encoders: Collection[str]) -> set[str]:
        """Returns, as FOLDER/KEY, the outputs that an unfinished run may look for, so that `gc` keeps them.

        `encoders` has the digest of every encoder in the store.
        """
        return set()

    def needs_worker(self, run: Run) -> bool:
        """Whether there is work left that needs the stage's `resources`."""
        return True

    def task_count(self, plan: Plan) -> int:
        return 1

    def tasks_for_workers(self, run: Run) -> list[int]:
        """Returns the numbers of the tasks that need the stage's `resources`. It runs none of them."""
        return [0] if self.needs_worker(run) else []

    def run_task(self, run: Run, number: int) -> TaskResult:
        return self.run(run)


class ShardedStage(Stage[Mapping[str, Any]]):
    """A stage that treats each slide on its own, so that several tasks can share the slides."""

    on_demand = True
    few_slides: ClassVar[int] = 0
    """This many slides are done in less time than a GPU node takes to start."""
    also_unedited: ClassVar[bool] = False
    """Whether it also processes each edited slide as it was before. That work is not tallied, and may fail."""

    @abstractmethod
    def work_left(self, run: Run) -> dict[str, int]:
        """Returns the amount of work, in any unit, by the id of each slide that has some left."""

    @abstractmethod
    def process(self, run: Run, slides: Sequence[PlannedSlide]) -> TaskResult:
        """Computes what the store lacks for these slides. A slide that fails must not stop the others."""

    def run(self, run: Run) -> TaskResult:
        return self._process_with_unedited(run, run.plan.slides)

    def task_count(self, plan: Plan) -> int:
        return plan.shards

    def tasks_for_workers(self, run: Run) -> list[int]:
        left = self.work_left(run)
        if view := self._unedited(run):
            left = self.work_left(view) | left
        assigned = shards.assign(run, self.name, left)
        if run.plan.gpus and len(left) <= self.few_slides:
            return []
        return [number for number, slide_ids in enumerate(assigned) if not left.keys().isdisjoint(slide_ids)]

    def run_task(self, run: Run, number: int) -> TaskResult:
        with compute.recording() as used:
            result = self._process_with_unedited(run, shards.slides_of(run, self.name, number))
        result.compute = used
        return result

    def _unedited(self, run: Run) -> Run | None:
        return unedited_run(run) if self.also_unedited and any(slide.is_edited for slide in run.plan.slides) else None

    def _process_with_unedited(self, run: Run, slides: Sequence[PlannedSlide]) -> TaskResult:
        result = self.process(run, slides)
        if view := self._unedited(run):
            ids = {slide.slide_id for slide in slides} - result.failures.keys()
            self.process(view, [slide for slide in view.plan.slides if slide.slide_id in ids])
        return result


def load_stage(name: str) -> Stage[Any]:
    return importlib.import_module(f"cdnet.stages.{name}").STAGE


def load_stages(names: Iterable[str]) -> list[Stage[Any]]:
    return [load_stage(name) for name in names]
