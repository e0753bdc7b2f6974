"""The pipeline's parameters, which are all text and numbers, as a request."""

import os
import shlex
from collections.abc import Sequence

from cdnet.components import SETTINGS_VARIABLE
from cdnet.config.settings import load_settings
from cdnet.config.variants import variants_of
from cdnet.errors import Refusal
from cdnet.graph.order import Command
from cdnet.planning.request import Request


def request_from(
    slides: str,
    labels: str,
    store: str,
    project: str,
    preset: str,
    settings: str,
    encoder: str,
    shards: int,
    gpus: int,
    goal: Command = "run",
    features: str = "",
    vary: Sequence[str] = (),
) -> Request:
    """`slides` and `labels` have one source a line; `settings` is `key=value` pairs, quoted as in a shell.

    Negative `gpus` stands for unknown, since a compiled pipeline cannot pass None.
    """
    for name, value in (("slides", slides or features), ("labels", labels), ("store", store)):
        if not value.strip() and (name, goal) != ("labels", "predict"):
            raise Refusal(f"The pipeline's `{name}` parameter is empty.")
    if features and slides.strip() and goal != "predict":
        raise Refusal("Give either the pipeline's `slides` or its `features`, and not both.")
    try:
        pairs = shlex.split(os.environ.get(SETTINGS_VARIABLE, "")) + shlex.split(settings)
    except ValueError as error:
        raise Refusal(f"The pipeline's `settings` parameter cannot be read: {error}.") from None
    return Request(
        goal=goal,
        store=store.strip(),
        settings=load_settings(preset, pairs=pairs),
        slides=lines(slides),
        labels=lines(labels),
        features=features or None,
        variants=variants_of(vary, lambda more: load_settings(preset, pairs=[*pairs, *more])),
        encoders=[encoder.strip()] if encoder.strip() else [],
        project=project.strip() or None,
        shards=shards,
        gpus=gpus if gpus >= 0 else None,
    )


def lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]
