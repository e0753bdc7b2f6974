"""What `cdnet doctor` tries before a long run. Each check says what it found, or raises why a run would fail."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from cdnet.errors import Refusal

Check = Callable[[], str]


@dataclass(frozen=True)
class Finding:
    name: str
    status: Literal["ok", "warning", "failed"]
    text: str


def examine(name: str, check: Check) -> Finding:
    """A warning is for a run that would work, but slowly."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            text, has_failed = check(), False
        except (Refusal, OSError) as error:
            text, has_failed = str(error), True
        except Exception as error:  # a broken driver or library may raise anything
            text, has_failed = f"{type(error).__name__}: {error}", True
    told = dict.fromkeys(str(warning.message) for warning in caught if warning.category is UserWarning)
    text = " ".join([text, *told]).strip()
    if has_failed:
        return Finding(name, "failed", text)
    return Finding(name, "warning" if told else "ok", text)
