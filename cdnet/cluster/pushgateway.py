"""Sends gauges to a Prometheus Pushgateway from a thread that nothing has to wait for."""

import threading
from collections.abc import Iterable, Mapping
from queue import SimpleQueue

from prometheus_client import CollectorRegistry, Metric, pushadd_to_gateway
from prometheus_client.registry import Collector

JOB = "cdnet"
_TIMEOUT_SECONDS = 10


class _Fixed(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


class Pushgateway:
    """A push replaces the group's metrics of the same names and keeps its others, such as the last success."""

    def __init__(self, address: str, group: Mapping[str, str]) -> None:
        self._address, self._group = address, dict(group)
        self._queue = SimpleQueue[list[Metric] | None]()
        self._problem: str | None = None
        # A daemon, unlike an executor's thread, cannot hold up the exit: no timeout covers a name lookup or a trickle.
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def push(self, metrics: Iterable[Metric]) -> None:
        self._queue.put(list(metrics))

    def close(self, patience: float) -> str | None:
        """Why some metrics have not arrived within that many seconds, if they have not."""
        self._queue.put(None)
        self._thread.join(patience)
        return "it does not answer" if self._thread.is_alive() else self._problem

    def _serve(self) -> None:
        unsent, closed = dict[str, Metric](), False
        while not closed:
            for _ in range(max(1, self._queue.qsize())):
                metrics = self._queue.get()
                closed |= metrics is None
                unsent |= {metric.name: metric for metric in metrics or ()}
            if unsent:
                self._problem = self._send(unsent.values())
                unsent = unsent if self._problem else {}

    def _send(self, metrics: Iterable[Metric]) -> str | None:
        registry = CollectorRegistry()
        registry.register(_Fixed(metrics))
        try:
            pushadd_to_gateway(self._address, JOB, registry, self._group, _TIMEOUT_SECONDS)
        except Exception as error:  # whatever answers at that address, the run goes on
            return str(error) or repr(error)
        return None
