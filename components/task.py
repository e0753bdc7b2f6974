"""What every component's body does around its one call: open the plan, and report through the task's log."""

import os
import select
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from urllib.parse import quote, unquote

from cdnet.errors import Refusal, TooManyFailures
from cdnet.events import Event
from cdnet.graph.monitor import watched
from cdnet.graph.run import Run
from cdnet.startup import collect_garbage_seldom
from cdnet.store.copies import with_uris


def encode(uri: str) -> str:
    """A plan's URI as a parameter. `kfp.local` rewrites any `python3` in one, and Kubeflow expands braces."""
    return quote(uri).replace("python3", "python%33")


def tell(event: Event) -> None:
    with suppress(BrokenPipeError):  # the reader is gone, and `_stop_with_reader` is ending this task
        os.write(sys.stdout.fileno(), f"{event.as_line()}\n".encode())


@contextmanager
def reporting() -> Iterator[None]:
    """A refusal fails the task with its message and no traceback."""
    collect_garbage_seldom()
    threading.Thread(target=_stop_with_reader, daemon=True).start()
    warnings.showwarning = _tell_warning
    try:
        yield
    except (Refusal, OSError) as error:
        tell(Event("failures" if isinstance(error, TooManyFailures) else "refusal", with_uris(str(error))))
        raise SystemExit(1) from None


@contextmanager
def running(plan: str) -> Iterator[Run]:
    with reporting(), watched(run := Run.open(unquote(plan), tell)):
        yield run


def item(run_uri: str, number: int) -> str:
    """What a loop hands to `run_shard`. Under `kfp.local`, a loop's task can be given nothing but its item."""
    return f"{encode(run_uri)}#{number}"


def busy_shards(run: Run, step: str) -> list[str]:
    from cdnet.graph.shards import busy

    return [item(run.uri, number) for number in busy(run, step)]


def run_shard(step: Callable[[Run, int], None], shard: str) -> None:
    plan, _, number = shard.rpartition("#")
    with running(plan) as run:
        step(run, int(number))


def _tell_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    """`cdnet run` shows only events, and a user must hear of a fast path that gave way."""
    if category is UserWarning:
        tell(Event("warning", str(message)))


def _stop_with_reader() -> None:
    """`kfp.local` leaves its task running when it is killed. The task sees that as its log's pipe closing."""
    log = select.poll()
    log.register(sys.stdout.fileno(), 0)
    log.poll()
    os.kill(os.getpid(), signal.SIGTERM)
