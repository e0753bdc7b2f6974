"""The append-only records of a project, such as its split and its promotion decisions."""

import re
import warnings
from collections.abc import Iterator

from cdnet.errors import Corrupt, Refusal
from cdnet.store.records import Record, is_sound
from cdnet.store.storage import Storage

_RECORD_NAME = re.compile(r".*/(\d{6})(?:\.copy)?\.json")


class Journal:
    """A sequence of numbered records. Appending fails if someone else took the number, so no update is ever lost.

    Each record is written twice. Nothing can make it again, and without a copy the loss of the last would go unseen.
    """

    def __init__(self, storage: Storage, project: str, name: str) -> None:
        if not re.fullmatch(r"\w[\w.-]{0,99}", project):
            raise Refusal(f"A project's name is up to 100 letters, digits, dots and dashes, not {project!r}.")
        self._storage = storage
        self._prefix = f"projects/{project}/{name}"
        self._next_number = 0

    def unread(self) -> Iterator[tuple[bytes, str]]:
        """Yields each record that this journal has not yet yielded, with its URI."""
        last_number = -1
        new = {}
        for name, info in self._storage.listing(self._prefix).items():
            match = _RECORD_NAME.fullmatch(name)
            if match and int(match[1]) >= self._next_number:
                last_number = max(last_number, int(match[1]))
                new[name] = info
        records = self._storage.contents(new)
        while self._next_number <= last_number:
            name, copy_name = self._next_names()
            # The listing may have passed a name just before it was taken.
            data = records.get(name) or self._storage.read(name) or b""
            if not is_sound(data):
                data = self._fall_back_to_copy(name, records.get(copy_name, b""))
            self._next_number += 1
            yield data, self._storage.uri(name)

    def append(self, record: Record) -> bool:
        """Appends the record. Returns False instead if there is a record that `unread` has not yet yielded."""
        name, copy_name = self._next_names()
        data = record.dump()
        is_appended = self._storage.create(name, data)
        if is_appended:
            self._storage.create(copy_name, data)
        return is_appended

    def _fall_back_to_copy(self, name: str, copy: bytes) -> bytes:
        problem = f"The project's record {self._storage.uri(name)} is missing or damaged"
        if not is_sound(copy):
            raise Corrupt(f"{problem}, and so is its copy. Restore it from a backup, or start anew with --project.")
        warnings.warn(f"{problem}, so the .copy.json file beside it is read. Copy that over it.", stacklevel=1)
        return copy

    def _next_names(self) -> tuple[str, str]:
        stem = f"{self._prefix}/{self._next_number:06}"
        return f"{stem}.json", f"{stem}.copy.json"
