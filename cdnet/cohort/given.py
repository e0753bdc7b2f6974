"""A split that the sheet gives."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from cdnet.cohort.sheet import Row
from cdnet.cohort.text import parse_split
from cdnet.errors import Refusal
from cdnet.wording import count, examples


@dataclass(frozen=True)
class GivenSplit:
    splits: dict[str, str]
    """`train`, `val` or `test`, for each labelled slide."""
    crossing: dict[str, list[str]]
    """The slides of each patient who is in more than one split."""

    def describe_crossing(self) -> str:
        tested = {slide_id for slide_id, split in self.splits.items() if split == "test"}
        affected = sum(len(tested.intersection(slides)) for slides in self.crossing.values())
        return (
            f"The sheet puts {count(len(self.crossing), 'patient')} in more than one split "
            f"({examples(self.crossing)}). This affects {affected:,} of the {count(len(tested), 'test slide')}."
        )

    def refuse_crossing(self) -> None:
        for patient, slides in self.crossing.items():
            one_per_split = {self.splits[name]: f"slide {name} in {self.splits[name]}" for name in slides}
            raise Refusal(
                f"{self.describe_crossing()}\n"
                f"For example, patient {patient} has {' and '.join(one_per_split.values())}. "
                "Correct the sheet, or ignore its split with --set split.by=patient. To reproduce published figures, "
                "which will be optimistic, use --set split.allow_patient_overlap=true. "
                "With that setting, `cdnet cohort --json` lists all these patients."
            )


def given_split(rows: Mapping[str, Row]) -> GivenSplit:
    splits = {}
    slides_of = defaultdict(list)
    for slide_id, row in rows.items():
        if not row.label:
            continue
        split = parse_split(row.split or "")
        if not split:
            raise Refusal(
                f"The sheet gives slide {slide_id} the split {row.split or ''!r} ({row.location}). "
                "Write train, val or test, or ignore the sheet's split with --set split.by=patient."
            )
        splits[slide_id] = split
        slides_of[row.patient or slide_id].append(slide_id)
    crossing = {patient: slides for patient, slides in slides_of.items() if len(set(map(splits.get, slides))) > 1}
    return GivenSplit(splits, dict(sorted(crossing.items())))
