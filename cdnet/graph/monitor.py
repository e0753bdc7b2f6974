"""How a run is seen from outside: heartbeats and failures in the store, and metrics in Prometheus."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from cdnet.cluster.pushgateway import Pushgateway
from cdnet.cohort.text import normalize_column
from cdnet.config.cohort import DEFAULT_TARGET
from cdnet.config.settings import Settings
from cdnet.errors import Refusal
from cdnet.events import Event
from cdnet.graph import history, metrics
from cdnet.graph.order import COMMANDS, Command
from cdnet.graph.run import Run
from cdnet.store.copies import with_uris
from cdnet.store.uris import absolute

_HEARTBEAT_SECONDS = 3600
_PUSH_SECONDS = 10
_TIMEOUT_SECONDS = 2.0
_LATER_TIMEOUT_SECONDS = 0.2
"""How long a task waits for a Pushgateway that an earlier task could not reach."""


@contextmanager
def monitored(run: Run) -> Iterator[None]:
    """Wraps all that one process does for a run."""
    monitor = _Monitor(run)
    history.write_heartbeat(run)
    run.listener = monitor
    try:
        yield
    except BaseException as error:
        with suppress(OSError, Refusal):  # A store that fails must not hide the first error.
            monitor.push_time("last_failure_timestamp_seconds")
            history.write_heartbeat(run, failure=with_uris(_reason(error)))
            monitor.push_results()
        raise
    else:
        monitor.push_results()
        if run.finished:
            with suppress(OSError, Refusal):  # The summary only saves time.
                history.write_summary(run)
            if not run.plan.is_part_of_study:
                monitor.push_success()
    finally:
        run.listener = monitor.listener
        monitor.close()


def announce_start(run: Run) -> None:
    monitor = _Monitor(run)
    monitor.push_time("last_start_timestamp_seconds")
    monitor.push_results()
    monitor.close()


def announce_failed_planning(settings: Settings, store: str, project: str | None, command: Command) -> None:
    """Raises the alarm for a run that has no plan, such as a scheduled one that refuses its sheet."""
    if gateway := _gateway(settings, store, project, command, settings.cohort.targets):
        gateway.push([metrics.gauge("last_failure_timestamp_seconds", time.time())])
        gateway.close(_TIMEOUT_SECONDS)


def clear_refusal(run: Run) -> None:
    """Ends the alert about a model that the gate refused, and that a person has since put in use."""
    if gateway := _gateway_of(run):
        gateway.push([metrics.gauge("promotion_refused", 0)])
        if problem := gateway.close(_TIMEOUT_SECONDS):
            run.warn(
                f"The Pushgateway at {run.settings.monitoring.pushgateway} was not told: {problem}. "
                "CdnetPromotionRefused fires until the next run."
            )


class _Monitor:
    """Listens to a run's events, and passes them on."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.listener = run.listener
        # The run of one of several targets keeps its parent from seeming stalled, and has its own results.
        self._gateway = _gateway_of(run, run.plan.parent_targets)
        self._results_gateway = _gateway_of(run) if run.plan.parent_targets else self._gateway
        self._last_heartbeat = time.monotonic()
        self._last_push: dict[str, tuple[float, int]] = {}

    def __call__(self, event: Event) -> None:
        self.listener(event)
        if time.monotonic() - self._last_heartbeat > _HEARTBEAT_SECONDS:
            self._last_heartbeat = time.monotonic()
            history.write_heartbeat(self._run)
        if event.kind == "finished":
            self.push_results()
        elif event.kind == "progress" and event.stage in self._run.figures:  # A child run pushes its own progress.
            self._push_progress(event)

    def push_time(self, name: str) -> None:
        if self._gateway:
            self._gateway.push([metrics.gauge(name, time.time())])

    def push_success(self) -> None:
        if self._results_gateway:
            self._results_gateway.push([metrics.gauge("last_success_timestamp_seconds", time.time())])

    def push_results(self) -> None:
        if self._results_gateway:
            self._results_gateway.push(metrics.result_gauges(self._run))

    def close(self) -> None:
        """Waits for the pushes. Of a run's tasks, only the first that cannot reach the Pushgateway warns."""
        for gateway in filter(None, {self._gateway, self._results_gateway}):
            self._close(gateway)

    def _close(self, gateway: Pushgateway) -> None:
        storage = self._run.store.storage
        marker = f"runs/{self._run.plan.parent or self._run.plan.run_id}/unheard"
        with suppress(OSError, Refusal):
            has_failed_before = storage.size(marker) is not None
            problem = gateway.close(_LATER_TIMEOUT_SECONDS if has_failed_before else _TIMEOUT_SECONDS)
            if problem and storage.create(marker, b""):
                address = self._run.settings.monitoring.pushgateway
                self._run.warn(f"Metrics are not reaching the Pushgateway at {address}: {problem}. The run goes on.")

    def _push_progress(self, event: Event) -> None:
        now = time.monotonic()
        then, done_then = self._last_push.setdefault(event.stage, (now, event.done))
        if self._gateway and event.total and now - then >= _PUSH_SECONDS:
            self._last_push[event.stage] = now, event.done
            rate = max(0, event.done - done_then) / (now - then)
            figures = self._run.figures[event.stage]
            self._gateway.push(metrics.progress_gauges(event.stage, event.done / event.total, rate, figures))


def _gateway_of(run: Run, targets: Sequence[str] = ()) -> Pushgateway | None:
    """A study's child reports as its study, which would otherwise seem to have stalled."""
    command = "study" if run.plan.is_part_of_study else run.plan.goal
    store = run.first_store or run.plan.store
    return _gateway(run.settings, store, run.plan.project, command, targets or run.settings.cohort.targets)


def _gateway(
    settings: Settings, store: str, project: str | None, command: Command, targets: Sequence[str]
) -> Pushgateway | None:
    if not settings.monitoring.pushgateway:
        return None
    # A Pushgateway's groups never expire, so there is one for each kind of run, and not for each run.
    group = {"store": absolute(store), "project": project or "", "command": command}
    target = ",".join(sorted(map(normalize_column, targets)))
    if "evaluation" in COMMANDS[command] and target != DEFAULT_TARGET:
        group["target"] = target  # Otherwise one target's success would end another's alert.
    return Pushgateway(settings.monitoring.pushgateway, group)


def _reason(error: BaseException) -> str:
    if not isinstance(error, Exception):
        return "Interrupted."
    return str(error) if isinstance(error, Refusal | OSError) else f"{type(error).__name__}: {error}"
