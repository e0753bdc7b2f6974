"""How a task on another machine reports: it writes its events to its log, where whoever started it reads them."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from cdnet.errors import Refusal
from cdnet.events import Event
from cdnet.startup import collect_garbage_seldom, let_waiting_threads_sleep
from cdnet.store.copies import with_uris


def log_event(event: Event) -> None:
    os.write(sys.stdout.fileno(), f"{event.as_line()}\n".encode())


@contextmanager
def reporting() -> Iterator[None]:
    """Logs warnings as events, and makes a refusal fail the task with its message and no traceback."""
    collect_garbage_seldom()
    let_waiting_threads_sleep()
    warnings.showwarning = _log_warning
    try:
        yield
    except (Refusal, OSError) as error:
        log_event(Event("refusal", with_uris(str(error))))
        raise SystemExit(1) from None


def _log_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    if category is UserWarning:
        log_event(Event("warning", str(message)))
