"""How a run is seen from outside: signs of life and failures in the store, and metrics in Prometheus."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from typing import TYPE_CHECKING

from cdnet.cluster.pushgateway import Pushgateway
from cdnet.cohort.text import normalize_column
from cdnet.config.settings import Settings
from cdnet.errors import Refusal
from cdnet.events import Event, Listener
from cdnet.graph import metrics
from cdnet.graph.history import is_of_a_study, leave_sign, leave_summary
from cdnet.graph.plan import DEFAULT_TARGET, TRAINING_GOALS
from cdnet.graph.run import Run
from cdnet.store.copies import with_uris
from cdnet.store.uris import absolute

if TYPE_CHECKING:
    from cdnet.planning.request import Request

_SIGN_SECONDS, _PUSH_SECONDS = 3600, 10
_PATIENCE_SECONDS, _LATER_PATIENCE_SECONDS = 2.0, 0.2


@contextmanager
def watched(run: Run) -> Iterator[None]:
    """Around all that one process does for a run."""
    watcher = _Watcher(run)
    leave_sign(run)
    run.listener = watcher
    try:
        yield
    except BaseException as error:
        with suppress(OSError, Refusal):  # a store that fails must not hide the first error
            watcher.push_time("last_failure_timestamp_seconds")
            leave_sign(run, with_uris(_reason(error)))
            watcher.push_receipts()
        raise
    else:
        watcher.push_receipts()
        if run.finished:
            with suppress(OSError, Refusal):  # it only saves time
                leave_summary(run)
            if not is_of_a_study(run.plan.run_id):
                watcher.push_time("last_success_timestamp_seconds")
    finally:
        run.listener = watcher.listener
        watcher.close()


def watched_from_the_start(prepare: Callable[["Request", Listener, bool], Run]) -> Callable[..., Run]:
    """A scheduled run that refuses its sheet has no plan yet, and must still raise the alarm."""

    @wraps(prepare)
    def wrapper(request: "Request", listener: Listener, dry: bool = False) -> Run:
        try:
            run = prepare(request, listener, dry)
        except Exception:
            if not dry and (gateway := _gateway(request.settings, request.store, request.project, request.goal)):
                gateway.push([metrics.gauge("last_failure_timestamp_seconds", time.time())])
                gateway.close(_PATIENCE_SECONDS)
            raise
        if not dry:
            watcher = _Watcher(run)
            watcher.push_time("last_start_timestamp_seconds")
            watcher.push_receipts()
            watcher.close()
        return run

    return wrapper


def clear_refusal(run: Run) -> None:
    """Ends the alert about a model that the gate refused and a person has since put in use."""
    if gateway := _gateway_of(run):
        gateway.push([metrics.gauge("promotion_refused", 0)])
        if problem := gateway.close(_PATIENCE_SECONDS):
            run.warn(
                f"The Pushgateway at {run.settings.monitoring.pushgateway} was not told: {problem}. "
                "CdnetPromotionRefused fires until the next run."
            )


class _Watcher:
    def __init__(self, run: Run) -> None:
        self._run, self.listener = run, run.listener
        self._gateway = _gateway_of(run)
        self._signed = time.monotonic()
        self._pushed: dict[str, tuple[float, int]] = {}

    def __call__(self, event: Event) -> None:
        self.listener(event)
        if time.monotonic() - self._signed > _SIGN_SECONDS:
            self._signed = time.monotonic()
            leave_sign(self._run)
        if event.kind == "finished":
            self.push_receipts()
        elif event.kind == "progress" and event.stage in self._run.figures:  # else it is a study's run that reports
            self._push_progress(event)

    def push_time(self, name: str) -> None:
        if self._gateway:
            self._gateway.push([metrics.gauge(name, time.time())])

    def push_receipts(self) -> None:
        if self._gateway:
            self._gateway.push(metrics.of_receipts(self._run))

    def close(self) -> None:
        """A gateway that has let one task down is hardly waited for by the others, and is warned of once."""
        if not self._gateway:
            return
        storage, mark = self._run.store.storage, f"runs/{self._run.plan.run_id}/unheard"
        with suppress(OSError, Refusal):
            problem = self._gateway.close(_PATIENCE_SECONDS if storage.size(mark) is None else _LATER_PATIENCE_SECONDS)
            if problem and storage.create(mark, b""):
                address = self._run.settings.monitoring.pushgateway
                self._run.warn(f"Metrics are not reaching the Pushgateway at {address}: {problem}. The run goes on.")

    def _push_progress(self, event: Event) -> None:
        now = time.monotonic()
        then, done = self._pushed.setdefault(event.stage, (now, event.done))
        if self._gateway and event.total and now - then >= _PUSH_SECONDS:
            self._pushed[event.stage] = now, event.done
            rate, figures = max(0, event.done - done) / (now - then), self._run.figures.get(event.stage, {})
            self._gateway.push(metrics.of_progress(event.stage, event.done / event.total, rate, figures))


def _gateway_of(run: Run) -> Pushgateway | None:
    """A study's runs report as the study, which would otherwise seem to have stalled while they work."""
    command = "study" if is_of_a_study(run.plan.run_id) else run.plan.goal
    return _gateway(run.settings, run.first_store or run.plan.store, run.plan.project, command)


def _gateway(settings: Settings, store: str, project: str | None, goal: str) -> Pushgateway | None:
    if not settings.monitoring.pushgateway:
        return None
    # Groups never expire, so there is one for each kind of run, not for each run.
    group = {"store": absolute(store), "project": project or "", "command": goal}
    column = settings.cohort.label_column
    if goal in TRAINING_GOALS and normalize_column(column) != DEFAULT_TARGET:
        group["target"] = normalize_column(column)  # Or one target's success would end another's alert.
    return Pushgateway(settings.monitoring.pushgateway, group)


def _reason(error: BaseException) -> str:
    if not isinstance(error, Exception):
        return "Interrupted."
    return str(error) if isinstance(error, Refusal | OSError) else f"{type(error).__name__}: {error}"
