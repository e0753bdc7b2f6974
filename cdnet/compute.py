"""Records what did a stage's work: the devices, decoders and precisions, and each fallback from a fast path.

The code that makes such a choice calls `note` or `fall_back`. A stage collects those facts with `recording`, from all
of its threads. Worker processes pass theirs on to their parent.
"""

import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self, get_args

Kind = Literal["devices", "decoders", "precisions", "fallbacks"]


class Fact(NamedTuple):
    kind: Kind
    text: str


@dataclass
class Compute:
    """The facts that were recorded. Each list is sorted, and holds no text twice."""

    devices: list[str] = field(default_factory=list)
    decoders: list[str] = field(default_factory=list)
    precisions: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    """One sentence for each slower path that was taken, with its cause."""

    def __bool__(self) -> bool:
        return any(self.facts())

    def facts(self) -> Iterator[Fact]:
        for kind in get_args(Kind):
            for text in getattr(self, kind):
                yield Fact(kind, text)

    def add(self, fact: Fact) -> bool:
        """Adds the fact, and returns whether it is new."""
        known: list[str] = getattr(self, fact.kind)
        if fact.text in known:
            return False
        known.append(fact.text)
        known.sort()
        return True

    @classmethod
    def union(cls, records: Iterable["Compute"]) -> Self:
        united = cls()
        for record in records:
            for fact in record.facts():
                united.add(fact)
        return united


_recordings: dict[int, tuple[Compute, Callable[[Fact], None]]] = {}
_lock = threading.Lock()


def _warn_of_fallback(fact: Fact) -> None:
    if fact.kind == "fallbacks":
        warnings.warn(fact.text, stacklevel=1)


@contextmanager
def recording(on_new: Callable[[Fact], None] = _warn_of_fallback) -> Iterator[Compute]:
    """Collects the facts that this process notes inside the block. `on_new` is called once with each."""
    record = Compute()
    with _lock:
        _recordings[id(record)] = record, on_new
    try:
        yield record
    finally:
        with _lock:
            del _recordings[id(record)]


def note(kind: Kind, text: str) -> None:
    """Adds a fact to every open recording. It is cheap enough to call for each batch."""
    fact = Fact(kind, text)
    listeners: set[Callable[[Fact], None]] = set()
    with _lock:
        if not _recordings:
            listeners.add(_warn_of_fallback)
        for record, on_new in _recordings.values():
            is_new = record.add(fact)
            if is_new:
                listeners.add(on_new)
    for listener in listeners:
        listener(fact)


def fall_back(text: str) -> None:
    """Warns that a slower path is used in place of a fast one, and puts that in the run's result."""
    note("fallbacks", text)
