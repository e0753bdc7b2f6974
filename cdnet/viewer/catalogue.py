"""Finds what an address names: a run, or one of its slides. The few that were used last stay open."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Generic, TypeVar

from cdnet.errors import Refusal
from cdnet.graph import history
from cdnet.graph.run import Run
from cdnet.store.outputs import open_storage
from cdnet.viewer.cohort import Cohort, Entry
from cdnet.viewer.open_slide import OpenSlide

T = TypeVar("T")

_OPEN_RUNS = 2
_OPEN_SLIDES = 3


class NotFound(Refusal):
    """The address names nothing in the store."""


class _Recent(Generic[T]):
    """The values that were used last. Many requests arrive together, and only the first of them makes a value."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._values:
                self._values[key] = make()
            self._values.move_to_end(key)
            if len(self._values) > self._most:
                self._values.popitem(last=False)
            return self._values[key]

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._values.pop(key, None)


class Catalogue:
    def __init__(self, store: str) -> None:
        self.storage = open_storage(store)
        self._cohorts = _Recent[Cohort](_OPEN_RUNS)
        self._slides = _Recent[OpenSlide](_OPEN_SLIDES)

    def first_page(self, name: str | None) -> str:
        """Returns the address of the named run or, without a name, of the newest run that finished."""
        if name is not None:
            run_id = history.find_run(self.storage, name).plan.run_id
            self.cohort(run_id)  # If the run cannot be shown, the terminal says why.
            return f"runs/{run_id}"
        ids = history.run_ids(self.storage)
        if not ids:
            raise Refusal(f"There are no runs in {self.storage.uri()}. Name another --store, or try `cdnet demo`.")
        for summary in history.summaries(self.storage, warn=lambda _: None):
            is_child = any(history.is_child(summary["run"], other) for other in ids)
            if summary["state"] == "finished" and not is_child:
                return f"runs/{summary['run']}"
        return "runs"

    def run(self, run_id: str) -> Run:
        run = next(history.runs(self.storage, [run_id]), None) if run_id in history.run_ids(self.storage) else None
        if not run:
            raise NotFound(f"The store has no run {run_id}.")
        return run

    def cohort(self, run_id: str) -> Cohort:
        return self._cohorts.get(run_id, lambda: Cohort(self.run(run_id)))

    def current_cohort(self, run_id: str) -> Cohort:
        """Reads a run again if it was still under way."""
        if not self.cohort(run_id).is_finished:
            self._cohorts.forget(run_id)
        return self.cohort(run_id)

    def entry(self, run_id: str, number: str) -> tuple[Cohort, Entry]:
        cohort = self.cohort(run_id)
        if int(number) >= len(cohort.entries):
            raise NotFound(f"Run {run_id} has no such slide.")
        return cohort, cohort.entries[int(number)]

    def slide(self, run_id: str, number: str) -> OpenSlide:
        cohort, entry = self.entry(run_id, number)
        key = run_id, entry.number, cohort.is_finished
        open_slide = partial(OpenSlide, cohort, entry)
        if self._slides.get(key, open_slide).picture.has_failed:
            self._slides.forget(key)
        return self._slides.get(key, open_slide)
