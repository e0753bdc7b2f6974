"""The pipeline's parameters, which are all text and numbers, as a request."""

import shlex

from cdnet.config.settings import load_settings
from cdnet.errors import Refusal
from cdnet.stages.prepare import Request


def request_from(
    slides: str, labels: str, store: str, project: str, preset: str, settings: str, encoder: str, shards: int, gpus: int
) -> Request:
    """`slides` has one source a line; `settings` is `key=value` pairs, separated and quoted as in a shell.

    Negative `gpus` stands for unknown, since a compiled pipeline cannot pass None.
    """
    for name, value in (("slides", slides), ("labels", labels), ("store", store)):
        if not value.strip():
            raise Refusal(f"The pipeline's `{name}` parameter is empty.")
    try:
        pairs = shlex.split(settings)
    except ValueError as error:
        raise Refusal(f"The pipeline's `settings` parameter cannot be read: {error}.") from None
    return Request(
        goal="run",
        store=store.strip(),
        settings=load_settings(preset, pairs=pairs),
        slides=[line.strip() for line in slides.splitlines() if line.strip()],
        labels=labels.strip(),
        encoders=[encoder.strip()] if encoder.strip() else [],
        project=project.strip() or None,
        shards=shards,
        gpus=gpus if gpus >= 0 else None,
    )
