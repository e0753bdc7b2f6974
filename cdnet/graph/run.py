"""A run: its plan, and the receipts through which its tasks, on any machine, tell each other what they did."""

import time
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from cdnet.compute import Compute
from cdnet.config.settings import Settings
from cdnet.errors import ReadOnly, Refusal
from cdnet.events import Event, Listener
from cdnet.graph.plan import Plan, PlannedSlide
from cdnet.graph.results import TaskResult, describe_work
from cdnet.store.outputs import Output, Store
from cdnet.store.scratch import scratch_folder
from cdnet.store.uris import is_file, local_path

if TYPE_CHECKING:
    from cdnet.artifacts.feature_set import Features

STEPS = (
    "cohort",
    "tile",
    "survey",
    "pack",
    "packed",
    "pretrain",
    "embed",
    "collect",
    "evaluate",
    "predict",
    "heatmap",
    "deliver",
    "report",
    "promote",
)
_SHARDED = ("tile", "pack", "embed")
_PROGRESS_SECONDS = 0.2


@dataclass
class Run:
    plan: Plan
    listener: Listener
    features: "Features | None" = None
    """Once opened. Opening Parquet files made elsewhere reads them whole."""
    first_store: str | None = None
    """Of a past run: where its store was then."""
    _told: float = field(default=0.0, init=False)
    _began: float = field(default_factory=time.monotonic, init=False)
    figures: dict[str, dict[str, float]] = field(default_factory=dict, init=False)
    """From the last progress of each step that is under way."""
    indices: dict[str, Output] = field(default_factory=dict, init=False)
    """The tile indices found so far, by key. Most steps ask for them, some several times."""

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
    def uri(self) -> str:
        return self.store.storage.uri(self._name("plan"))

    def save(self) -> None:
        try:
            self.store.storage.create(self._name("plan"), self.plan.dump())
        except ReadOnly:
            if self.plan.gpus is not None:  # tasks elsewhere could not see this machine's folder
                raise
            self.note("The store is read-only, so this run can use only what it holds, and is not recorded there.")
            self.plan.aside = str(scratch_folder() / self.plan.run_id)
            self.store = Store(self.plan.store, self.plan.aside)
            self.store.storage.create(self._name("plan"), self.plan.dump())
        self.record("cohort", TaskResult())

    def here(self, uri: str) -> str:
        """Where something that the run made is now."""
        moved = self.first_store and uri.startswith(f"{self.first_store}/")
        return self.plan.store + uri.removeprefix(str(self.first_store)) if moved else uri

    def still_here(self, uri: str) -> str:
        """As `here`, for a file that is about to be read."""
        if not is_file(uri := self.here(uri)):
            raise Refusal(f"{uri} is gone, perhaps freed by `cdnet gc`. Repeat run {self.plan.run_id} to make it.")
        return uri

    def shard(self, number: int, step: str = "") -> list[PlannedSlide]:
        """As they were dealt for the step, or else largest first, so that shards take about as long as each other."""
        if dealt := self.receipts(f"{step}-deal"):
            slides = {slide.slide_id: slide for slide in self.plan.slides}
            return [slides[name] for name in dealt[0].results["shards"][number]]
        by_size = sorted(self.plan.slides, key=lambda slide: -sum(size for size, *_ in slide.stamps.values()))
        return by_size[number :: self.plan.shards]

    def note(self, text: str) -> None:
        self.listener(Event("note", text))

    def warn(self, text: str) -> None:
        self.listener(Event("warning", text))

    def progress(self, stage: str, done: int, total: int, text: str = "", **figures: float) -> None:
        self.figures.setdefault(stage, {}).update(figures, done=done)
        if done in (0, total) or time.monotonic() - self._told >= _PROGRESS_SECONDS:
            self._told = time.monotonic()
            self.listener(Event("progress", text, stage, done, total))

    def record(self, step: str, receipt: TaskResult, shard: int = 0) -> None:
        began, self._began = self._began, time.monotonic()
        receipt.seconds, receipt.figures = round(self._began - began, 3), self.figures.pop(step, {})
        self.store.storage.create(self._name(f"{step}-{shard}"), receipt.dump())
        if receipt.work:
            self.listener(Event("finished", describe_work(receipt.work) or "nothing to do", step))

    def finish(self) -> None:
        self.record("end", TaskResult())

    @property
    def finished(self) -> bool:
        return bool(self.receipts("end"))

    def receipts(self, step: str, required: bool = False) -> list[TaskResult]:
        found = []
        for shard, name in enumerate(self._receipt_names(step)):
            if data := self.store.storage.read(name):
                found.append(TaskResult.parse(data, self.store.storage.uri(name)))
            elif required:
                raise Refusal(f"Shard {shard} of the {step} step did not finish. Run again to redo what is missing.")
        return found

    def all_receipts(self) -> dict[str, list[TaskResult]]:
        """Of the steps that have any, in order."""
        names = {name: step for step in STEPS for name in self._receipt_names(step)}
        listed = self.store.storage.listing(f"runs/{self.plan.run_id}")
        contents = self.store.storage.contents({name: listed[name] for name in names if name in listed})
        found: dict[str, list[TaskResult]] = {}
        for name in filter(contents.get, names):
            found.setdefault(names[name], []).append(TaskResult.parse(contents[name], self.store.storage.uri(name)))
        return found

    def failures(self, *steps: str) -> dict[str, str]:
        return {k: v for step in steps for receipt in self.receipts(step) for k, v in receipt.failures.items()}

    def seconds(self) -> dict[str, float]:
        """How long each finished step took, in order. Shards run side by side, so the slowest one counts."""
        times = {step: [r.seconds for r in own if r.seconds is not None] for step, own in self.all_receipts().items()}
        return {step: max(seconds) for step, seconds in times.items() if seconds}

    def result(self) -> dict[str, Any]:
        """What the steps so far have made, and the work that it took."""
        results: dict[str, Any] = {"run": self.plan.run_id}
        if self.plan.project:
            results["project"] = self.plan.project
        if self.plan.target or self.plan.model:
            results["target"] = self.plan.target
        work: dict[str, dict[str, int]] = {}
        compute: dict[str, dict[str, list[str]]] = {}
        for step, receipts in self.all_receipts().items():
            if used := Compute.union(receipt.compute for receipt in receipts):
                compute[step] = asdict(used)
            for receipt in receipts:
                results |= receipt.results
                for what, number in receipt.work.items():
                    work.setdefault(step, {})[what] = work.get(step, {}).get(what, 0) + number
        return results | {"work": work, "compute": compute}

    def _receipt_names(self, step: str) -> list[str]:
        return [self._name(f"{step}-{shard}") for shard in range(self.plan.shards if step in _SHARDED else 1)]

    def _name(self, document: str) -> str:
        return f"runs/{self.plan.run_id}/{document}.json"
