"""How unevenly a trait of the slides, such as their file format, is spread over the classes."""

from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

_MAX_GAP = 0.5
_MIN_SLIDES = 5
_MAX_TRAITS = 10


class ClassShare(NamedTuple):
    """How many of one class's slides have the trait."""

    label: str
    having: int
    slides: int

    @property
    def fraction(self) -> float:
        return self.having / self.slides

    def __str__(self) -> str:
        return f"{self.having:,} of the {self.slides:,} {self.label} slides"


class Imbalance(NamedTuple):
    most: ClassShare
    least: ClassShare

    @property
    def gap(self) -> float:
        return self.most.fraction - self.least.fraction

    def __str__(self) -> str:
        return f"{self.most} and {self.least}"


def imbalance(labels: Sequence[str], has_trait: Sequence[bool]) -> Imbalance:
    """Returns the classes in which the trait is most and least common."""
    having = Counter(compress(labels, has_trait))
    shares = [ClassShare(label, having[label], slides) for label, slides in sorted(Counter(labels).items())]
    shares.sort(key=lambda share: share.fraction)
    return Imbalance(shares[-1], shares[0])


def confounded(labels: Sequence[str], traits: Sequence[str | None]) -> str | None:
    """Returns a warning if one of the traits tells two classes apart. Each slide has one trait, or none."""
    for trait, _ in Counter(filter(None, traits)).most_common(_MAX_TRAITS):
        found = imbalance(labels, [each == trait for each in traits])
        if found.gap > _MAX_GAP and found.most.having >= _MIN_SLIDES:
            return (
                f"The classes differ in how their slides were made: {trait} is found in {found}. "
                "The classifier may learn that instead of the disease."
            )
    return None
