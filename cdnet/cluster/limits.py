"""The limits on what Kubeflow can store and pass to a task.

The server starts a run or a schedule before it records it. If a text is then too long for the database, what was
started goes on, and no list shows it. So the lengths are checked before anything is sent.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from cdnet.errors import Refusal

TEXT_BYTES = 255
"""The width of a column of the database, unless it is named below."""
EXPERIMENT_BYTES = 128
VERSION_BYTES = 127
NAMESPACE_BYTES = 63
IMAGE_BYTES = 500
"""Kubeflow Trainer's limit on the name of a TrainJob's image."""
PARAMETER_BYTES = 100_000
"""A task gets its parameters in one argument, which Linux limits to 128 KiB. Kubeflow needs some of that itself."""
POD_ENTRIES = 100
"""The most variables, labels and tolerations that a user may give. Trainer takes 128 variables, and cdnet sets some."""
POD_BYTES = 3000
"""The most text in those entries. A schedule sends them in a URL, and the UI's server takes 16 kB of headers."""

_SHOWN_CHARACTERS = 40


def check_length(what: str, text: str | None, limit: int = TEXT_BYTES, remedy: str = "Shorten it.") -> None:
    if not text:
        return
    size = len(text.encode())
    if size > limit:
        start = text[:_SHOWN_CHARACTERS]
        raise Refusal(f"{what} ({start}...) has {size:,} bytes, and Kubeflow takes at most {limit}. {remedy}")


def check_pod_entries(entries: Sequence[str]) -> None:
    size = len(json.dumps(entries))
    if len(entries) > POD_ENTRIES or size > POD_BYTES:
        raise Refusal(
            f"There are {len(entries)} variables, secrets, node selectors and tolerations, with {size:,} bytes. "
            f"The most is {POD_ENTRIES}, with {POD_BYTES:,} bytes. Give fewer, and put a long value in a --secret."
        )


def check_parameters(parameters: Mapping[str, Any]) -> None:
    size = len(json.dumps(parameters))
    if size > PARAMETER_BYTES:
        longest = max(parameters, key=lambda name: len(str(parameters[name])))
        raise Refusal(
            f"The run's parameters have {size:,} bytes, and Kubeflow takes at most {PARAMETER_BYTES:,}. "
            f"The longest is `{longest}`. Name a folder, a bucket's prefix or a GDC manifest in place of many files."
        )
