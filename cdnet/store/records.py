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
    """A JSON document that carries its format's name, its version and a checksum. A later version is refused."""

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1
    REMEDY: ClassVar[str] = ""
    """The sentence that tells a user what to do about a damaged record of this format."""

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
        """Reads a record that can be made again. Returns None if it is missing or damaged."""
        data = storage.read(name)
        if data:
            with suppress(Corrupt):
                return cls.parse(data, storage.uri(name))
        return None

    def keep(self, storage: Storage, name: str) -> None:
        """Stores the record. An existing one of that name stays, unless it is damaged."""
        data = self.dump()
        is_created = storage.create(name, data)
        if not is_created and self.recall(storage, name) is None:
            storage.delete([name])
            storage.create(name, data)


def is_sound(data: bytes) -> bool:
    """Returns whether these bytes are an undamaged record, of any format and version."""
    try:
        fields = json.loads(data)
    except ValueError:
        return False
    return isinstance(fields, dict) and _is_as_written(fields)


def _is_as_written(fields: dict[str, Any]) -> bool:
    """Takes the checksum out of the fields, and returns whether it matches the rest."""
    if "checksum" not in fields:  # 0.2.0 wrote none.
        return True
    stated = fields.pop("checksum")
    return stated == _checksum(fields)


def _checksum(fields: dict[str, Any]) -> int:
    """Returns a checksum of the values and not of the text, so a tool that reformats the file does no harm."""
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())
