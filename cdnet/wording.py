"""Numbers and lists as messages spell them."""

from collections.abc import Collection
from itertools import islice


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(2, seconds):.0f} seconds"


def examples(names: Collection[str], most: int = 5) -> str:
    """Lists the first few names, and says how many more there are."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(islice(names, most)) + rest


def printable(text: str) -> str:
    """Escapes control characters. Names come from users' files, and must not be able to steer the terminal."""
    return "".join(mark if mark.isprintable() or mark == "\n" else repr(mark)[1:-1] for mark in text)


def flag(name: str) -> str:
    """Returns the command-line spelling of a parameter, such as `--max-hours` for `max_hours`."""
    return f"--{name.replace('_', '-')}"


def format_probability(probability: float) -> str:
    """Formats a probability without rounding it to 0 or 1."""
    if probability > 0.99:
        return "p > 0.99"
    if probability < 0.01:
        return "p < 0.01"
    return f"p = {probability:.2f}"
