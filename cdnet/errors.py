"""The errors that users are meant to read."""

from typing import Any, Self


class Refusal(Exception):
    """The input or the settings cannot give a sound result. The message names the cause and, if known, the fix."""


class TooManyFailures(Refusal):
    """So many slides failed that the run does too. What was computed is stored."""

    result: dict[str, Any] | None = None
    """What the run made before it stopped, as `--json` prints it."""


class Corrupt(Refusal):
    """A stored file is no longer what was written."""


class Unwritable(Refusal):
    """A disk or a store takes no more. That is never the fault of the slide at hand."""


class ReadOnly(Unwritable):
    """The store can be read, and not written."""

    @classmethod
    def store(cls, uri: str, name: str) -> Self:
        return cls(
            f"The store {uri} is read-only, and this has to change its {name.partition('/')[0]} folder. Give a --store "
            "that can be written: --model, --encoder and --features may still name what is in this one."
        )


def check_version(source: object, found: int, newest: int) -> None:
    """Refuses a stored file that a later release wrote."""
    if found > newest:
        raise Refusal(f"{source} has format version {found}, and this cdnet reads up to {newest}. Upgrade cdnet.")
