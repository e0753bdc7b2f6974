"""The rows of a study, as the user names them."""

from collections.abc import Sequence

from cdnet.artifacts import encoders
from cdnet.config.pretrain import TRAINED
from cdnet.errors import Refusal
from cdnet.graph.plan import StudyDesign
from cdnet.store.uris import absolute, is_folder

MAX_ROWS = 100


def design_study(names: Sequence[str], table: str | None) -> StudyDesign:
    if len(names) > MAX_ROWS:
        raise Refusal(f"A study of {len(names):,} encoders is above the limit of {MAX_ROWS}.")
    rows = dict.fromkeys(map(_parts, names))
    return StudyDesign(rows=[list(parts) for parts in rows], table=table)


def _parts(name: str) -> tuple[str, ...]:
    first, _, second = (text.strip() for text in name.partition("+"))
    parts = [first, second] if first.lower() in TRAINED and second else encoders.parts(name.strip())
    return tuple(part.lower() if part.lower() in TRAINED else _given(part) for part in parts)


def _given(part: str) -> str:
    if len(encoders.parts(part)) > 1 and not is_folder(absolute(part)):
        raise Refusal(f"A fusion joins two encoders, so its second cannot be {part}.")
    return encoders.check(part)
