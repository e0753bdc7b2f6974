"""A split that the sheet gives."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from cdnet.cohort.sheet import Row
from cdnet.cohort.text import side_named
from cdnet.errors import Refusal
from cdnet.wording import count, examples

_MOST_NAMED = 1000


@dataclass(frozen=True)
class GivenSplit:
    sides: dict[str, str]
    """`train`, `val` or `test`, for each labelled slide."""
    crossing: dict[str, list[str]]
    """The slides of each patient who is on two sides."""

    def describe_crossing(self) -> str:
        tested = sum(self.sides[name] == "test" for slides in self.crossing.values() for name in slides)
        return (
            f"The sheet puts {count(len(self.crossing), 'patient')} on two sides of the split, with {tested:,} of the "
            f"{count(list(self.sides.values()).count('test'), 'test slide')}: {examples(self.crossing, _MOST_NAMED)}."
        )

    def refuse_crossing(self) -> None:
        for patient, slides in self.crossing.items():
            where = " and ".join({self.sides[n]: f"slide {n} in {self.sides[n]}" for n in slides}.values())
            raise Refusal(
                f"{self.describe_crossing()}\nFor example, it puts patient {patient} on two sides: {where}. "
                "Correct the sheet, or ignore its split with --set split.by=patient. To reproduce published figures, "
                "which will be too good, use --set split.allow_patient_overlap=true."
            )


def given_split(rows: Mapping[str, Row]) -> GivenSplit:
    sides, slides_of = {}, defaultdict(list)
    for slide_id, row in rows.items():
        if not row.label:
            continue
        if not (side := side_named(row.split or "")):
            raise Refusal(
                f"The sheet gives slide {slide_id} the split {row.split or ''!r} ({row.place}). "
                "Write train, val or test, or ignore the split with --set split.by=patient."
            )
        sides[slide_id] = side
        slides_of[row.patient or slide_id].append(slide_id)
    crossing = {patient: slides for patient, slides in slides_of.items() if len({sides[name] for name in slides}) > 1}
    return GivenSplit(sides, dict(sorted(crossing.items())))
