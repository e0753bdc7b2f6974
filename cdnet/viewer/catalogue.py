"""Finds what an address names: a run, or one of its slides. The few that were used last stay open."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Generic, TypeVar

from cdnet.errors import Refusal
from cdnet.graph import history
from cdnet.graph.children import evaluation_names, study_of_row
from cdnet.graph.run import Run
from cdnet.store.outputs import open_storage
from cdnet.viewer.cohort import Cohort, Entry
from cdnet.viewer.once import once
from cdnet.viewer.open_slide import OpenSlide

T = TypeVar("T")

_OPEN_RUNS = 2
_OPEN_SLIDES = 3


class NotFound(Refusal):
    """The address names nothing in the store."""


class _Slot(Generic[T]):
    """Many requests for one value arrive together, and only the first of them makes it."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make

    @once
    def value(self) -> T:
        return self._make()


class _Recent(Generic[T]):
    """The values that were used last. Making one, which may take a whole download, does not hold up the others."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._slots: OrderedDict[Hashable, _Slot[T]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            slot = self._slots.setdefault(key, _Slot(make))
            self._slots.move_to_end(key)
        try:
            value = slot.value
        except Exception:
            self.forget(key)
            raise
        with self._lock:
            while len(self._slots) > self._most:
                self._slots.popitem(last=False)
        return value

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self._slots.pop(key, None)


class Catalogue:
    def __init__(self, store: str) -> None:
        self.storage = open_storage(store)
        self._cohorts = _Recent[Cohort](_OPEN_RUNS)
        self._slides = _Recent[OpenSlide](_OPEN_SLIDES)

    def first_page(self, name: str | None) -> str:
        """Returns the address of the named run or, without a name, of the newest run that finished."""
        run_id = self._newest_finished() if name is None else history.find_run(self.storage, name).plan.run_id
        if not run_id:
            return "runs"
        if self.cohort(run_id).model:  # If the run cannot be shown, the terminal says why.
            import_module("cdnet.mil.classifier_file")  # Loading PyTorch later would hold up the first slide.
        return f"runs/{run_id}"

    def _newest_finished(self) -> str | None:
        ids = history.run_ids(self.storage)
        if not ids:
            raise Refusal(f"There are no runs in {self.storage.uri()}. Name another --store, or try `cdnet demo`.")
        for summary in history.summaries(self.storage, warn=lambda _: None):
            is_child = any(history.is_child(summary["run"], other) for other in ids)
            if summary["state"] == "finished" and not is_child:
                return summary["run"]
        return None

    def run(self, run_id: str) -> Run:
        run = next(history.runs(self.storage, [run_id]), None) if run_id in history.run_ids(self.storage) else None
        if not run:
            raise NotFound(f"The store has no run {run_id}.")
        return run

    def row_names(self, run_ids: Iterable[str]) -> dict[str, str]:
        """Returns the name of each row, by its run's id, in the studies that these runs are rows of."""
        names: dict[str, str] = {}
        for study_id in set(filter(None, map(study_of_row, run_ids))):
            with suppress(Refusal):  # Its record may be damaged or removed, and the rows are still worth showing.
                names |= evaluation_names(self.run(study_id).plan)
        return names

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
