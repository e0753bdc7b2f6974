"""Which of a cohort's slides a page lists, and in what order."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple
from urllib.parse import urlencode

from cdnet.errors import Refusal
from cdnet.viewer.cohort import Entry

_CONFIDENT = 0.8
_MOST_LABELS = 30
"""More labels than this are numbers or times, which no menu can list."""


class Choice(NamedTuple):
    """One item of a menu, with the function that filters or sorts by it."""

    title: str
    function: Callable[[Entry], Any]


def _is_confident_error(entry: Entry) -> bool:
    return entry.is_wrong and entry.prediction.get(f"p_{entry.prediction['predicted']}", 0) >= _CONFIDENT


def _descending(value: float | None) -> tuple[bool, float]:
    return value is None, -(value or 0)


EDITED = "edited"
FILTERS = {
    "all": Choice("All slides", lambda entry: True),
    "errors": Choice("Wrong predictions", lambda entry: entry.is_wrong),
    "confident": Choice(f"Confident errors (p ≥ {_CONFIDENT})", _is_confident_error),
    "flagged": Choice("Flagged predictions", lambda entry: entry.prediction.get("flagged")),
    "blurred": Choice("With blurred patches", lambda entry: entry.tiling.get("n_blurred")),
    "inked": Choice("With ink", lambda entry: entry.tiling.get("n_inked")),
    "damaged": Choice("With damage", lambda entry: entry.tiling.get("n_damaged")),
    "unusable": Choice("Failed, empty or excluded", lambda entry: entry.status != "ok"),
}
ORDERS = {
    "id": Choice("Slide id", lambda entry: entry.slide_id),
    "worst": Choice("Worst prediction first", lambda entry: _descending(entry.error)),
    "blur": Choice("Most blurred first", lambda entry: _descending(entry.tiling.get("blurred_share"))),
    "ink": Choice("Most ink first", lambda entry: _descending(entry.tiling.get("n_inked"))),
    "least": Choice("Least tissue first", lambda entry: entry.tiling.get("n_tiles", 0)),
    "most": Choice("Most tissue first", lambda entry: _descending(entry.tiling.get("n_tiles"))),
}


@dataclass(frozen=True)
class Selection:
    """The state of the cohort page's form. A slide's page keeps it, to step through the same list."""

    show: str = "all"
    order: str = "id"
    split: str = ""
    label: str = ""
    search: str = ""

    def __post_init__(self) -> None:
        if self.show not in (*FILTERS, EDITED) or self.order not in ORDERS:
            raise Refusal("This address names a filter or an order that does not exist.")

    def apply(self, entries: Sequence[Entry], edited: Collection[str]) -> list[Entry]:
        """`edited` holds the ids of the slides that have edits."""
        search = self.search.strip().casefold()

        def is_shown(entry: Entry) -> bool:
            return (
                (entry.slide_id in edited if self.show == EDITED else FILTERS[self.show].function(entry))
                and self.split in ("", entry.split)
                and self.label in ("", entry.label)
                and (search in entry.slide_id.casefold() or search in entry.patient.casefold())
            )

        return sorted(filter(is_shown, entries), key=ORDERS[self.order].function)

    def neighbours(
        self, entry: Entry, entries: Sequence[Entry], edited: Callable[[], Collection[str]]
    ) -> tuple[Entry | None, Entry | None]:
        """Returns the slides before and after this one. `edited` is called only if the filter needs it."""
        listed = [None, *self.apply(entries, edited() if self.show == EDITED else ()), None]
        for place in range(1, len(listed) - 1):
            if listed[place] is entry:
                return listed[place - 1], listed[place + 1]
        return None, None

    def query(self, **more: int) -> str:
        """Returns the end of an address that selects the same slides."""
        defaults = asdict(Selection())
        chosen = {name: value for name, value in asdict(self).items() if value != defaults[name]} | more
        return f"?{urlencode(chosen)}" if chosen else ""


def menus(entries: Sequence[Entry]) -> dict[str, dict[str, str]]:
    """Returns the items of each field of a `Selection`, with their titles. Those that would do nothing are left out."""

    def changes_order(choice: Choice) -> bool:
        return len(set(map(choice.function, entries))) > 1

    counts = {name: sum(bool(choice.function(entry)) for entry in entries) for name, choice in FILTERS.items()}
    filters = {name: f"{FILTERS[name].title}: {number:,}" for name, number in counts.items() if number}
    splits = sorted({entry.split for entry in entries} - {""})
    labels = sorted({entry.label for entry in entries} - {""})
    return {
        "show": filters | {EDITED: "Edited or excluded"},
        "order": {name: choice.title for name, choice in ORDERS.items() if name == "id" or changes_order(choice)},
        "split": {"": "Any"} | {split: split for split in splits},
        "label": {"": "Any"} | {label: label for label in labels if len(labels) <= _MOST_LABELS},
    }
