"""A project: the append-only record of a split, and of the runs made on it."""

import re
import warnings
from collections.abc import Iterator

from cdnet.errors import Corrupt, Refusal
from cdnet.store.records import Record, is_sound
from cdnet.store.storage import Storage

_ENTRY = re.compile(r".*/(\d{6})(?:\.copy)?\.json")


class Journal:
    """Numbered records. Appending fails if someone else took the number, so no update is ever lost.

    Each is written twice: nothing can make it again, and without a copy the loss of the last one would go unseen.
    """

    def __init__(self, storage: Storage, project: str, name: str) -> None:
        if not re.fullmatch(r"\w[\w.-]{0,99}", project):
            raise Refusal(f"A project's name is up to 100 letters, digits, dots and dashes, not {project!r}.")
        self._objects, self._prefix = storage, f"projects/{project}/{name}"
        self._read = 0

    def unread(self) -> Iterator[tuple[bytes, str]]:
        """Each record that this journal has not yet given, with its URI."""
        listed = self._objects.listing(self._prefix)
        numbers = {name: int(found[1]) for name in listed if (found := _ENTRY.fullmatch(name))}
        records = self._objects.contents({name: listed[name] for name in numbers if numbers[name] >= self._read})
        for _ in range(self._read, max(numbers.values(), default=-1) + 1):
            name, copy = self._next_names()
            # A listing may have passed a name just before it was taken.
            if not is_sound(data := records.get(name) or self._objects.read(name) or b""):
                data = self._copy_of(name, records.get(copy, b""))
            self._read += 1
            yield data, self._objects.uri(name)

    def append(self, record: Record) -> bool:
        """False if there is a record that `unread` has not given."""
        name, copy = self._next_names()
        if appended := self._objects.create(name, data := record.dump()):
            self._objects.create(copy, data)
        return appended

    def _copy_of(self, name: str, copy: bytes) -> bytes:
        fault = f"The project's record {self._objects.uri(name)} is missing or damaged"
        if not is_sound(copy):
            raise Corrupt(f"{fault}, and so is its copy. Restore it from a backup, or start anew with --project.")
        warnings.warn(f"{fault}, so the copy beside it is read. Put that in its place.", stacklevel=1)
        return copy

    def _next_names(self) -> tuple[str, str]:
        return f"{self._prefix}/{self._read:06}.json", f"{self._prefix}/{self._read:06}.copy.json"
