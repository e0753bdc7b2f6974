"""The rows of a study, as the user names them."""

from collections.abc import Sequence

from cdnet.artifacts import encoders
from cdnet.config.pretrain import TRAINED
from cdnet.config.study import MAX_ROWS
from cdnet.config.variants import Variant
from cdnet.errors import Refusal
from cdnet.graph.plan import StudyDesign
from cdnet.store.uris import absolute, is_folder


def design_study(names: Sequence[str], table: str | None, variants: Sequence[Variant]) -> StudyDesign:
    if len(names) > MAX_ROWS:
        raise Refusal(f"A study of {len(names):,} encoders is above the limit of {MAX_ROWS}.")
    rows = dict.fromkeys(map(_parts, names))
    if len(rows) * len(variants) > MAX_ROWS:
        raise Refusal(
            f"{len(rows)} encoders with {len(variants)} combinations from --vary make "
            f"{len(rows) * len(variants):,} rows, above a study's limit of {MAX_ROWS}."
        )
    return StudyDesign(rows=[list(parts) for parts in rows], table=table, variants=list(variants))


def _parts(name: str) -> tuple[str, ...]:
    first, _, second = (text.strip() for text in name.partition("+"))
    parts = [first, second] if first.lower() in TRAINED and second else encoders.parts(name.strip())
    return tuple(part.lower() if part.lower() in TRAINED else _given(part) for part in parts)


def _given(part: str) -> str:
    if len(encoders.parts(part)) > 1 and not is_folder(absolute(part)):
        raise Refusal(f"A fusion joins two encoders, so its second cannot be {part}.")
    return encoders.check(part)
