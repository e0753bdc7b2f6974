"""Judges from its health record whether a finished pre-training learnt.

DINO's loss alone says little: it is low if the teacher uses few of its outputs, whether or not anything was learnt.
So each step's loss is compared with *chance*, the lowest loss that a network blind to its input could have had on
that batch. Pre-training has learnt if its *lead* over chance ends above zero, and above the lead that it began with.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from cdnet.config.known_encoders import LAPTOP_ENCODER
from cdnet.config.pretrain import PretrainSettings
from cdnet.wording import count

HealthRows = Sequence[Mapping[str, Any]]

_WINDOW = 10
"""The start of a run is this many rows. Its end is the last tenth of the rows, and no fewer than this."""
_LEAST_NATS = 0.05
"""A smaller difference in loss does not count. This much gives the right answer 5% more probability."""
_STANDARD_ERRORS = 3
"""Nor does a difference count that is within this many standard errors, as measured between the last batches."""
_LEAST_RANK = 1.5
"""Features of a lower effective rank lie close to one line."""

_USE_PUBLISHED = f"a published encoder, such as --encoder {LAPTOP_ENCODER}"


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["learnt", "collapsed", "no better", "too short", "unknown"]
    text: str

    @property
    def is_warning(self) -> bool:
        return self.outcome not in ("learnt", "unknown")


def uniform_loss(settings: PretrainSettings) -> float:
    """Returns the loss of an even guess among DINO's prototypes, or among the other views in SimCLR's batch."""
    return math.log(settings.prototypes if settings.objective == "dino" else 2 * settings.batch_size - 1)


def judge(rows: HealthRows, settings: PretrainSettings) -> Verdict:
    subject = f"Pre-training of {settings.encoder}"
    origin = f"those of {settings.warm_start}" if settings.warm_start else "an untrained network's"
    meaning = f"The features may be no more useful than {origin}."
    advice = f"Use {_USE_PUBLISHED}"
    if settings.size != "tiny":  # No number of steps makes that network useful.
        advice += ", or train for more steps (pretrain.epochs and pretrain.max_steps)"
    if len(rows) < 2 * _WINDOW:
        text = f"{subject} is not shown to have learnt, since it took only {count(len(rows), 'step')}."
        return Verdict("too short", f"{text} {meaning} {advice}.")

    start = rows[:_WINDOW]
    end = rows[-max(_WINDOW, len(rows) // 10) :]
    loss = _column(end, "loss").mean()
    if symptom := _collapse_symptom(end, settings):
        return Verdict(
            "collapsed",
            f"{subject} collapsed: its loss ended at {loss:.2f}, and {symptom}. The features may hardly tell tiles "
            f"apart, and may be less useful than {origin}. Use {_USE_PUBLISHED}, or train on more varied tiles, for "
            f"more steps or with a lower pretrain.{settings.rate_setting}.",
        )

    first, last = (_chance(part, settings) - _column(part, "loss") for part in (start, end))
    if np.isnan([*first, *last]).any():
        text = f"{subject} did not collapse, but an earlier release recorded too little to show whether it learnt."
        return Verdict("unknown", text)
    figures = (
        f"its error (loss) ended at {loss:.2f}, where guessing scores {loss + last.mean():.2f}. "
        f"It was {_against_guessing(first.mean())} at the start, and {_against_guessing(last.mean())} at the end."
    )
    if last.mean() <= _margin(last, len(last)):
        return Verdict("no better", f"{subject} ended no better than chance: {figures} {meaning} {advice}.")
    if last.mean() - first.mean() <= _margin(last, len(first), len(last)):
        return Verdict("no better", f"{subject} ended no better than it began: {figures} {meaning} {advice}.")
    return Verdict("learnt", f"{subject} learnt: {figures}")


def _against_guessing(lead: float) -> str:
    return f"{abs(lead):.2f} {'better' if lead > 0 else 'worse'} than guessing"


def _collapse_symptom(end: HealthRows, settings: PretrainSettings) -> str | None:
    losses = _column(end, "loss")
    uniform = uniform_loss(settings)
    if uniform - losses.mean() <= _margin(losses, len(losses)):
        return f"an even guess scores {uniform:.2f}"
    if (rank := _column(end, "feature_rank").mean()) < _LEAST_RANK:
        return f"the features' rank is {rank:.1f}"
    if settings.objective == "dino":
        information = (_column(end, "chance") - _column(end, "teacher_entropy")).mean()
        # Without `chance`, the sign is a student that matches the teacher, although the two see different views.
        if (_column(end, "kl").mean() if np.isnan(information) else information) < _LEAST_NATS:
            return "the teacher gives all tiles nearly the same output"
    return None


def _chance(rows: HealthRows, settings: PretrainSettings) -> np.ndarray | float:
    """SimCLR's chance is constant, so it is also known for a record of version 1."""
    return _column(rows, "chance") if settings.objective == "dino" else uniform_loss(settings)


def _margin(values: np.ndarray, *sizes: int) -> float:
    """Returns the least that counts in a mean, or in a difference of means, of that many values as noisy as these."""
    standard_error = values.std(ddof=1) * math.sqrt(sum(1 / size for size in sizes))
    return max(_LEAST_NATS, _STANDARD_ERRORS * standard_error)


def _column(rows: HealthRows, name: str) -> np.ndarray:
    """A value that was not recorded becomes NaN."""
    return np.array([row.get(name) for row in rows], float)
