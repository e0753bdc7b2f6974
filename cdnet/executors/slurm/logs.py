"""Reading a job's log while it grows."""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from cdnet.events import Event

_LAST_LINES = 12


@dataclass
class Log:
    path: Path
    last_lines: deque[str] = field(default_factory=lambda: deque(maxlen=_LAST_LINES))
    """The last lines that were not events, such as a traceback or Slurm's own words."""
    _bytes_read: int = 0

    def new_events(self) -> list[Event]:
        """Reads the whole lines that are new. The file is opened each time, which makes NFS look for changes."""
        try:
            with self.path.open("rb") as file:
                file.seek(self._bytes_read)
                whole_lines, newline, _ = file.read().rpartition(b"\n")
        except FileNotFoundError:
            return []
        self._bytes_read += len(whole_lines + newline)
        events = []
        for line in whole_lines.decode(errors="replace").splitlines():
            if event := _event_on(line):
                events.append(event)
            elif line.strip() and not line.startswith("submitit INFO"):
                self.last_lines.append(line)
        return events


def _event_on(line: str) -> Event | None:
    with suppress(ValueError, TypeError):  # A kill may cut a line short.
        return Event.from_line(line)
    return None
