"""Versioned JSON documents."""

import json
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ValidationError

from cdnet.errors import Refusal, check_version


class Record(BaseModel):
    """Written with its format's name and version, and read only if this release knows that version."""

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 1

    def dump(self) -> bytes:
        return json.dumps({"format": self.FORMAT, "version": self.VERSION, **self.model_dump(mode="json")}).encode()

    @classmethod
    def parse(cls, data: bytes, source: str) -> Self:
        try:
            fields = json.loads(data)
            if not isinstance(fields, dict) or fields.pop("format", None) != cls.FORMAT:
                raise Refusal(f"{source} is not a cdnet {cls.FORMAT}.")
            check_version(source, int(fields.pop("version", 0)), cls.VERSION)
            return cls.model_validate(fields)
        except (ValueError, ValidationError) as error:
            raise Refusal(f"The {cls.FORMAT} {source} is damaged: {error}") from None

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.parse(path.read_bytes(), str(path))
        except OSError as error:
            raise Refusal(f"Cannot read the {cls.FORMAT} {path}: {error.strerror}.") from None
