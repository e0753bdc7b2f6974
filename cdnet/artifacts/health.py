"""The health record in an encoder's folder, and the verdict on its pre-training."""

import json
from typing import Any

from cdnet.config.encoders import DESCRIPTION_FILE
from cdnet.config.pretrain import PretrainSettings
from cdnet.errors import Refusal
from cdnet.pretrain.job import HEALTH_FILE
from cdnet.pretrain.verdict import Verdict, judge
from cdnet.store import tables
from cdnet.store.uris import is_file, join, local_path


def health_rows(encoder: str) -> list[dict[str, Any]]:
    """Returns no rows for a published encoder, a fusion or a model, since their folders hold no record."""
    uri = join(encoder, HEALTH_FILE)
    return tables.read_table(local_path(uri)).to_pylist() if is_file(uri) else []


def verdict_on(encoder: str) -> Verdict | None:
    rows = health_rows(encoder)
    description = join(encoder, DESCRIPTION_FILE)
    if not (rows and is_file(description)):
        return None
    try:
        recipe = json.loads(local_path(description).read_bytes())["parts"][0]["recipe"]
        known = {name: value for name, value in recipe.items() if name in PretrainSettings.model_fields}
        settings = PretrainSettings(**known)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise Refusal(f"The {DESCRIPTION_FILE} of the encoder {encoder} is damaged: {error!r}") from None
    return judge(rows, settings)
