"""Turning covariates, such as age and stage, into numbers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from cdnet.cohort.text import normalize_value
from cdnet.config.selection import is_number
from cdnet.errors import Refusal
from cdnet.wording import examples

_MAX_CATEGORIES = 100
_MAX_RANGES_AWAY = 5

Clinical = Mapping[str, str | None]
"""A slide's values, by column. None is a missing value."""


@dataclass(frozen=True)
class Covariate:
    """A number is used as it is. Text gets an indicator for each category. A missing value is NaN in either case."""

    name: str
    categories: tuple[str, ...] = ()
    """Empty for a number."""
    limits: tuple[float, float] | None = None
    """The lowest and highest number that the model learnt from."""

    def doubt(self, value: str | None) -> str | None:
        """Returns why a prediction from this value should be flagged, if it should."""
        if value is None:
            return f"no value for {self.name}, so the training average was used"
        if self.limits and not self.limits[0] <= float(value) <= self.limits[1]:
            return "{} is {}, outside the training range of {:g} to {:g}".format(self.name, value, *self.limits)
        return None

    def check_unit(self, value: str | None, slide_id: str) -> None:
        """Refuses a number that lies so far from those of training that it must be in another unit."""
        if not (value and self.limits):
            return
        low, high = self.limits
        if abs(float(value) - (low + high) / 2) > _MAX_RANGES_AWAY * (high - low) > 0:
            raise Refusal(
                f"Slide {slide_id} has the {self.name} {value}, but the model learnt from {low:g} to {high:g}. "
                "Give it in the same unit as in training, or leave it empty."
            )

    def learnt_from(self, slides: Sequence[Clinical]) -> Self:
        """Returns the covariate with the limits of these slides."""
        numbers = [float(value) for slide in slides if not self.categories and (value := slide.get(self.name))]
        return replace(self, limits=(min(numbers), max(numbers))) if numbers else self

    def encode(self, value: str | None, slide_id: str) -> list[float]:
        if value is None:
            return [np.nan] * max(1, len(self.categories))
        if not self.categories and is_number(value):
            return [float(value)]
        indicators = [float(normalize_value(value) == normalize_value(name)) for name in self.categories]
        if not any(indicators):
            known = examples(self.categories, 20) if self.categories else "numbers"
            raise Refusal(
                f"Slide {slide_id} has the {self.name} {value!r}, but the model learnt from {known}. "
                "Correct the value, or leave it empty."
            )
        return indicators


def covariates_of(names: Sequence[str], slides: Sequence[Clinical]) -> list[Covariate]:
    covariates = []
    for name in names:
        values = sorted({value for slide in slides if (value := slide.get(name)) is not None})
        if len(values) < 2:
            raise Refusal(
                f"The covariate {name} does not vary among the labelled slides: it is {examples(values) or 'empty'}. "
                "Take it out of cohort.covariates."
            )
        categories = () if all(map(is_number, values)) else tuple(values)
        if len(categories) > _MAX_CATEGORIES:
            raise Refusal(
                f"The covariate {name} has {len(categories):,} different texts ({examples(categories)}); "
                f"the limit is {_MAX_CATEGORIES}. Give it numbers, or fewer categories."
            )
        covariates.append(Covariate(name, categories))
    return covariates


def encode(covariates: Sequence[Covariate], values: Clinical, slide_id: str) -> np.ndarray:
    """Returns one slide's covariates as a vector, (D,)."""
    return np.array([number for each in covariates for number in each.encode(values.get(each.name), slide_id)])
