"""A run: its plan, its store, the results that its tasks have recorded, and its messages to the user."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Self

from cdnet.compute import Compute
from cdnet.config.settings import Settings
from cdnet.errors import ReadOnly, Refusal
from cdnet.events import Event, Listener
from cdnet.graph.order import STAGES
from cdnet.graph.plan import Plan
from cdnet.graph.results import TaskResult, describe_work
from cdnet.store.outputs import Output, Store
from cdnet.store.scratch import scratch_folder
from cdnet.store.uris import is_file, local_path

PLANNING, STOPPED = "cohort", "stopped"
"""Two steps that are not stages: making the plan, and stopping because too many slides failed."""

_RESULT_FILE = re.compile(r"runs/.*/(?P<step>\w+)-\d+\.json")
_PROGRESS_SECONDS = 0.2
_FILE_LISTS = ("tiles", "features")
"""The outputs that name a file for each slide. They are too long to repeat for each target."""


@dataclass
class Run:
    plan: Plan
    listener: Listener
    first_store: str | None = None
    """Where a past run's store was at the time."""
    features: Any = field(default=None, init=False)
    """Kept by `features_of`, since opening imported Parquet files reads them whole."""
    indices: dict[str, Output] = field(default_factory=dict, init=False)
    """The tile indices that were found so far, by key. Most stages ask for them."""
    figures: dict[str, dict[str, float]] = field(default_factory=dict, init=False)
    """The figures of the last progress event of each stage that is under way."""
    _results: dict[str, TaskResult] = field(default_factory=dict, init=False)
    _last_progress: float = field(default=0.0, init=False)
    _last_result: float = field(default_factory=time.monotonic, init=False)

    @classmethod
    def open(cls, uri: str, listener: Listener) -> Self:
        return cls(Plan.load(local_path(uri)), listener)

    @cached_property
    def store(self) -> Store:
        return Store(self.plan.store, self.plan.aside)

    @property
    def settings(self) -> Settings:
        return self.plan.settings

    @property
    def folder(self) -> str:
        return f"runs/{self.plan.run_id}"

    @property
    def uri(self) -> str:
        return self.store.storage.uri(f"{self.folder}/plan.json")

    def save(self) -> None:
        """Stores the plan."""
        name = f"{self.folder}/plan.json"
        try:
            self.store.storage.create(name, self.plan.dump())
        except ReadOnly:
            if self.plan.gpus is not None:  # A cluster's tasks could not see this machine's folder.
                raise
            self.note("The store is read-only, so this run can use only what it holds, and is not recorded there.")
            self.plan.aside = str(scratch_folder() / self.plan.run_id)
            self.store = Store(self.plan.store, self.plan.aside)
            self.store.storage.create(name, self.plan.dump())
        self.record(PLANNING, TaskResult())

    def quiet(self) -> "Run":
        """Returns a view of the run that says nothing, for looking ahead at work that will speak for itself."""
        view = Run(self.plan, lambda _: None, self.first_store)
        view.store, view.features = self.store, self.features
        return view

    def relocate(self, uri: str) -> str:
        """Returns where one of the run's outputs is now, if the store has been moved since."""
        if self.first_store and uri.startswith(f"{self.first_store}/"):
            return self.plan.store + uri.removeprefix(self.first_store)
        return uri

    def require_file(self, uri: str) -> str:
        """Relocates a file that is about to be read, and refuses if it is gone."""
        uri = self.relocate(uri)
        if not is_file(uri):
            raise Refusal(f"{uri} is gone, perhaps freed by `cdnet gc`. Repeat run {self.plan.run_id} to make it.")
        return uri

    def note(self, text: str) -> None:
        self.listener(Event("note", text))

    def warn(self, text: str) -> None:
        self.listener(Event("warning", text))

    def progress(self, stage: str, done: int, total: int, text: str = "", **figures: float) -> None:
        self.figures.setdefault(stage, {}).update(figures, done=done)
        now = time.monotonic()
        if done in (0, total) or now - self._last_progress >= _PROGRESS_SECONDS:
            self._last_progress = now
            self.listener(Event("progress", text, stage, done, total))

    def record(self, step: str, result: TaskResult, shard: int = 0) -> None:
        """Stores a task's result. If the task is retried, the first result stands."""
        now = time.monotonic()
        result.seconds = round(now - self._last_result, 3)
        result.figures = self.figures.pop(step, {})
        self._last_result = now
        self.store.storage.create(f"{self.folder}/{step}-{shard}.json", result.dump())
        if result.work:
            self.listener(Event("finished", describe_work(result.work) or "nothing to do", step))

    def restart_clock(self) -> None:
        """Leaves the time so far out of the next result, since a child run has recorded it."""
        self._last_result = time.monotonic()

    def recorded(self, step: str, shard: int = 0) -> TaskResult | None:
        """Returns a task's result, or None if the task has not finished."""
        name = f"{self.folder}/{step}-{shard}.json"
        if name not in self._results and (data := self.store.storage.read(name)):
            self._results[name] = TaskResult.parse(data, self.store.storage.uri(name))
        return self._results.get(name)

    def output(self, step: str) -> Mapping[str, Any]:
        """Returns the output of a step that must have finished."""
        result = self.recorded(step)
        if not result:
            raise Refusal(f"The {step} stage of run {self.plan.run_id} has no result. Run the command again.")
        return result.results

    def finish(self) -> None:
        self.record("end", TaskResult())

    @property
    def finished(self) -> bool:
        return self.recorded("end") is not None

    def task_results(self) -> dict[str, list[TaskResult]]:
        """Returns the results of the finished tasks, by step and in the graph's order."""
        return self._results_in(self.folder)

    def failures(self) -> dict[str, str]:
        """Returns why each slide has failed so far. A child run has its parent's failures."""
        failures: dict[str, str] = {}
        for results in self._results_in(f"runs/{self.plan.parent or self.plan.run_id}").values():
            for result in results:
                failures |= result.failures
        return failures

    def seconds(self) -> dict[str, float]:
        """Returns how long each finished step took. Shards run side by side, so the slowest one counts."""
        seconds = {}
        for step, results in self.task_results().items():
            if times := [result.seconds for result in results if result.seconds is not None]:
                seconds[step] = max(times)
        return seconds

    def result(self, *children: "Run") -> dict[str, Any]:
        """Returns what `--json` prints: the outputs so far, and the work of this run and of any `children`."""
        outputs: dict[str, Any] = {"run": self.plan.run_id}
        if self.plan.project:
            outputs["project"] = self.plan.project
        if self.plan.target or self.plan.model:
            outputs["target"] = self.plan.target
        work = defaultdict[str, Counter[str]](Counter)
        compute = defaultdict[str, Compute](Compute)
        for run in (self, *children):
            for step, results in run.task_results().items():
                for result in results:
                    work[step].update(result.work)
                    compute[step] = Compute.union([compute[step], result.compute])
                    if run is self:
                        outputs |= result.results
        if self.plan.targets:
            shared = {key: value for key, value in outputs.items() if key not in _FILE_LISTS}
            started = {child.plan.target: child for child in children}
            names = [target.name for target in self.plan.targets if target.name in started]
            outputs["targets"] = {name: shared | started[name].result() for name in names}
        outputs["work"] = {step: dict(work[step]) for step in STAGES if work[step]}
        outputs["compute"] = {step: asdict(compute[step]) for step in STAGES if compute[step]}
        return outputs

    def _results_in(self, folder: str) -> dict[str, list[TaskResult]]:
        storage = self.store.storage
        listed = storage.listing(folder)
        names: dict[str, list[str]] = {step: [] for step in (PLANNING, *STAGES, STOPPED)}
        for name in sorted(listed):
            match = _RESULT_FILE.fullmatch(name)
            if match and match["step"] in names and name.rpartition("/")[0] == folder:
                names[match["step"]].append(name)
        unread = {name: listed[name] for group in names.values() for name in group if name not in self._results}
        for name, data in storage.contents(unread).items():
            self._results[name] = TaskResult.parse(data, storage.uri(name))
        return {step: [self._results[name] for name in group] for step, group in names.items() if group}
