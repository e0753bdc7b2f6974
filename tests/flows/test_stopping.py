"""kfp goes on with a loop's other tasks after a failure or an interrupt. A local pipeline must not."""

import signal
import threading

import pytest
from kfp import dsl

from cdnet.components.steps import component
from cdnet.errors import Refusal
from cdnet.pipelines.local import run_pipeline


@component
def listing(folder: str, fate: str) -> list[str]:
    return [f"{folder}/{number}-{fate}" for number in range(3)]


@component
def work(item: str) -> None:
    import os
    import signal
    import time
    from pathlib import Path

    from cdnet.components.task import reporting, tell
    from cdnet.events import Event

    Path(item).touch()
    with reporting():
        for _ in range(600):
            tell(Event("note", "at work"))
            if item.endswith("killed"):
                print("its last words", flush=True)
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.05)
    Path(f"{item}-finished").touch()


@dsl.pipeline
def loop(folder: str, fate: str):
    with dsl.ParallelFor(listing(folder=folder, fate=fate).output, parallelism=1) as item:
        work(item=item)


def test_an_interrupt_ends_the_task_at_work_and_starts_no_other(tmp_path):
    usual, sent = signal.signal(signal.SIGINT, signal.default_int_handler), []

    def interrupt_once(_):
        if not sent:
            sent.append(signal.pthread_kill(threading.main_thread().ident, signal.SIGINT))

    with pytest.raises(KeyboardInterrupt):
        run_pipeline(lambda: loop(folder=str(tmp_path), fate="calm"), interrupt_once)
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler
    assert [file.name for file in tmp_path.iterdir()] == ["0-calm"]


def test_a_killed_task_is_named_with_its_own_log_and_no_other_starts(tmp_path):
    with pytest.raises(Refusal, match=r"The task work\S* crashed or was killed.*ends:\n\s*its last words"):
        run_pipeline(lambda: loop(folder=str(tmp_path), fate="killed"), lambda _: None)
    assert [file.name for file in tmp_path.iterdir()] == ["0-killed"]
