"""Versioned JSON documents."""

import json
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel

from cdnet.errors import Corrupt, Refusal, check_version
from cdnet.store.storage import Storage


class Record(BaseModel):
    """Written with its format's name, version and a checksum, and read only if this release knows that version."""

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1
    REMEDY: ClassVar[str] = ""
    """What to do about a damaged one."""

    def dump(self) -> bytes:
        fields = {"format": self.FORMAT, "version": self.VERSION, **self.model_dump(mode="json")}
        return json.dumps(fields | {"checksum": _checksum(fields)}).encode()

    @classmethod
    def parse(cls, data: bytes, source: str) -> Self:
        try:
            fields = json.loads(data)
            if not isinstance(fields, dict) or fields.get("format") != cls.FORMAT:
                raise Corrupt(f"{source} is not a cdnet {cls.FORMAT}.")
            check_version(source, int(fields.get("version", 0)), cls.VERSION)
            if not _is_as_written(fields):
                raise ValueError("it has changed since it was written.")
            return cls.model_validate(fields)
        except (ValueError, TypeError) as error:
            raise Corrupt(f"The {cls.FORMAT} {source} is damaged: {error}{cls.REMEDY}") from None

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.parse(path.read_bytes(), str(path))
        except OSError as error:
            raise Refusal(f"Cannot read the {cls.FORMAT} {path}: {error.strerror}.") from None

    @classmethod
    def recall(cls, storage: Storage, name: str) -> Self | None:
        """For a record that can be made again: one that is damaged counts as absent."""
        with suppress(Corrupt):
            if data := storage.read(name):
                return cls.parse(data, storage.uri(name))
        return None

    def keep(self, storage: Storage, name: str) -> None:
        """Stores it, unless a sound record has the name."""
        if not storage.create(name, self.dump()) and self.recall(storage, name) is None:
            storage.delete([name])
            storage.create(name, self.dump())


def is_sound(data: bytes) -> bool:
    """Whether these are a record's bytes as they were written, whatever its format and version."""
    try:
        return isinstance(fields := json.loads(data), dict) and _is_as_written(fields)
    except ValueError:
        return False


def _is_as_written(fields: dict[str, Any]) -> bool:
    return "checksum" not in fields or fields.pop("checksum") == _checksum(fields)  # 0.2.0 wrote none


def _checksum(fields: dict[str, Any]) -> int:
    """Of the values, so that a tool which lays the text out anew does no harm."""
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
