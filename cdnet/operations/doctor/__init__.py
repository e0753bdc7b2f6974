"""The checks of `cdnet doctor`. Each returns what it found, or raises the reason why a run would fail."""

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
    """Runs one check. A check that only warns stands for a run that would work, but slowly."""
    has_failed = True
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            text = check()
            has_failed = False
        except (Refusal, OSError) as error:
            text = str(error)
        except Exception as error:  # A broken driver or library may raise anything, and the other checks still run.
            text = f"{type(error).__name__}: {error}"
    messages = dict.fromkeys(str(warning.message) for warning in caught if warning.category is UserWarning)
    text = " ".join([text, *messages]).strip()
    if has_failed:
        return Finding(name, "failed", text)
    return Finding(name, "warning" if messages else "ok", text)
