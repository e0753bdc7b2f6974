"""Turns users' names for slides, targets and rows into names for files."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|]|^[.\s]|[.\s]\Z')
"""What some system forbids in a name, or takes for a path or a hidden file."""
_MOST_BYTES = 150


def file_names(names: Iterable[str]) -> dict[str, str]:
    """Returns a file name for each name. They differ even on a disk that ignores case, as those of most Macs do."""
    safe = {name: _UNSAFE.sub("_", name).encode()[:_MOST_BYTES].decode(errors="ignore") for name in names}
    uses = Counter(map(_folded, safe.values()))
    return {
        name: file if file and uses[_folded(file)] == 1 else f"{file}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        for name, file in safe.items()
    }


def _folded(name: str) -> str:
    return unicodedata.normalize("NFD", name).casefold()
