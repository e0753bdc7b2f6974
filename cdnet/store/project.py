"""A project: the append-only record of a split, and of the runs made on it."""

import re
from collections.abc import Iterator

from cdnet.errors import Refusal
from cdnet.store.objects import Objects
from cdnet.store.records import Record


class Journal:
    """Numbered records. Appending fails if someone else took the number, so no update is ever lost."""

    def __init__(self, objects: Objects, project: str, name: str) -> None:
        if not re.fullmatch(r"\w[\w.-]{0,99}", project):
            raise Refusal(f"A project's name is up to 100 letters, digits, dots and dashes, not {project!r}.")
        self._objects, self._prefix = objects, f"projects/{project}/{name}"
        self._read = 0

    def unread(self) -> Iterator[tuple[bytes, str]]:
        """Each record that this journal has not yet given, with its URI."""
        listed = self._objects.listing(self._prefix)
        records = self._objects.contents({name: listed[name] for name in listed if name >= self._next_name()})
        while (data := records.get(name := self._next_name())) is not None:
            self._read += 1
            yield data, self._objects.uri(name)

    def append(self, record: Record) -> bool:
        """False if there is a record that `unread` has not given."""
        return self._objects.create(self._next_name(), record.dump())

    def _next_name(self) -> str:
        return f"{self._prefix}/{self._read:06}.json"
