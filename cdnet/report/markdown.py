"""Users' text in Markdown."""

import re


def literal(text: str) -> str:
    """It stays text: it makes no tag, link, emphasis or table cell."""
    return re.sub(r"[\\`*\[\]<>|&#~$]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))
