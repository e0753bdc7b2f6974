"""Progress and messages on standard error: live bars on a terminal, occasional lines in a log."""

import sys
import time
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn
from rich.text import Text

from cdnet.events import Event
from cdnet.wording import duration, printable

_LOG_SECONDS = 10


class Terminal:
    def __init__(self) -> None:
        self._console = Console(file=sys.stderr, soft_wrap=True, highlight=False)
        self._bars = Progress(
            TextColumn("{task.description:<9}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[text]}", markup=False),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not self._console.is_terminal,
        )
        self._tasks: dict[str, TaskID] = {}
        self._logged = time.monotonic()

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def __call__(self, event: Event) -> None:
        if event.kind == "progress":
            self._progress(event)
        elif event.kind == "finished":
            self._drop_bar(event.stage)
            self.say(f"{event.stage:<9} {event.text}", "green")
        else:
            self.say(event.text, "yellow" if event.kind == "warning" else "")

    def say(self, text: str, style: str = "") -> None:
        self._logged = time.monotonic()
        self._console.print(Text(printable(text), style))

    def _progress(self, event: Event) -> None:
        if event.done == event.total:
            self._drop_bar(event.stage)
            return
        if event.stage not in self._tasks:
            self._tasks[event.stage] = self._bars.add_task(event.stage, completed=event.done, text="")
        self._bars.update(self._tasks[event.stage], completed=event.done, total=event.total, text=event.text)
        if self._bars.disable and time.monotonic() - self._logged > _LOG_SECONDS:
            left = next(task.time_remaining for task in self._bars.tasks if task.id == self._tasks[event.stage])
            parts = (f"{event.done:,} of {event.total:,}", event.text, left and f"{duration(left)} left")
            self.say(f"{event.stage:<9} {', '.join(str(part) for part in parts if part)}")

    def _drop_bar(self, stage: str) -> None:
        if stage in self._tasks:
            self._bars.remove_task(self._tasks.pop(stage))
