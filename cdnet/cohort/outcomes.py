"""How numbers and survival outcomes are written as labels. Every label is text, whatever the task."""

_CENSORED = "+"


def number_label(value: float) -> str:
    return f"{value:.15g}"


def survival_label(time: float, event: bool) -> str:
    """Returns `412` for an event at time 412, and `412+` for a patient who was censored then."""
    return number_label(time) + ("" if event else _CENSORED)


def time_and_event(label: str) -> tuple[float, bool]:
    return float(label.removesuffix(_CENSORED)), not label.endswith(_CENSORED)
