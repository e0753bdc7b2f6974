"""What a stage tells whoever runs it: a terminal, or the log of a Kubeflow task."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Literal

MARK = "cdnet-event "


@dataclass(frozen=True)
class Event:
    kind: Literal["note", "warning", "progress", "finished", "refusal"]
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
