"""What a stage tells whoever runs it: a terminal, or the log of a Kubeflow task."""

import json
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from itertools import islice
from typing import Literal

MARK = "cdnet-event "


@dataclass(frozen=True)
class Event:
    kind: Literal["note", "warning", "progress", "finished", "refusal", "failures"]
    text: str = ""
    stage: str = ""
    done: int = 0
    total: int = 0

    def as_line(self) -> str:
        return MARK + json.dumps(asdict(self))

    @classmethod
    def from_line(cls, line: str) -> "Event | None":
        """The event on a line of a task's log, if there is one."""
        _, mark, body = line.partition(MARK)
        return cls(**json.JSONDecoder().raw_decode(body)[0]) if mark else None


Listener = Callable[[Event], None]


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"


def some(names: Collection[str], most: int = 20) -> str:
    """The names, or the first of them and how many more there are."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(islice(names, most)) + rest
