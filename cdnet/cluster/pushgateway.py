"""Sends gauges to a Prometheus Pushgateway from a thread that nothing has to wait for."""

import threading
from collections.abc import Iterable, Mapping
from http.client import HTTPException
from queue import SimpleQueue

from prometheus_client import CollectorRegistry, Metric, pushadd_to_gateway
from prometheus_client.registry import Collector

JOB = "cdnet"
_TIMEOUT_SECONDS = 10


class _FixedCollector(Collector):
    def __init__(self, metrics: Iterable[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


class Pushgateway:
    """A push replaces the group's metrics of the same names and keeps its others, such as the last success."""

    def __init__(self, address: str, group: Mapping[str, str]) -> None:
        self._address = address
        self._group = dict(group)
        self._queue = SimpleQueue[list[Metric] | None]()
        self._problem: str | None = None
        # A daemon thread cannot hold up the exit. That matters because no timeout covers a DNS lookup or a slow reply.
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def push(self, metrics: Iterable[Metric]) -> None:
        self._queue.put(list(metrics))

    def close(self, timeout: float) -> str | None:
        """Waits up to `timeout` seconds for the metrics to be sent. Returns the reason if some were not."""
        self._queue.put(None)
        self._thread.join(timeout)
        return "it does not answer" if self._thread.is_alive() else self._problem

    def _serve(self) -> None:
        """Sends the newest value of each metric until `close` is called. A failed push is retried with the next."""
        unsent: dict[str, Metric] = {}
        while True:
            metrics = self._queue.get()
            unsent |= {metric.name: metric for metric in metrics or ()}
            if unsent and self._queue.empty():
                self._problem = self._send(unsent.values())
                if not self._problem:
                    unsent = {}
            if metrics is None:
                return

    def _send(self, metrics: Iterable[Metric]) -> str | None:
        registry = CollectorRegistry()
        registry.register(_FixedCollector(metrics))
        try:
            pushadd_to_gateway(self._address, JOB, registry, self._group, _TIMEOUT_SECONDS)
        except (OSError, HTTPException, ValueError) as error:  # the run goes on, whatever answers at that address
            return str(error) or repr(error)
        return None
