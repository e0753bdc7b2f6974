"""The process of one part: `python -m benchmarks.gpu.worker MODULE:FUNCTION FOLDER SIZE SECONDS`."""

import faulthandler
import os
import pkgutil
import sys
import traceback
from pathlib import Path
from typing import Any

from benchmarks.gpu.results import Row, write_json
from benchmarks.gpu.workloads import FULL, QUICK
from cdnet.startup import collect_garbage_seldom

FINDINGS = "findings.json"


class Context:
    """What a part is given: the size of its work, a scratch folder, and a way to save what it finds at once."""

    def __init__(self, folder: Path, quick: bool) -> None:
        self.folder, self.quick = folder, quick
        self.workload = QUICK if quick else FULL
        self._rows: dict[str, Row] = {}
        self._findings: dict[str, Any] = {}

    def save(self, **findings: Any) -> None:
        self._findings |= findings
        write_json(self.folder / FINDINGS, self._findings)

    def save_row(self, row: Row) -> None:
        """Save a row after each of its rates, so that a failure of one side does not lose the other."""
        self._rows[row.name] = row
        self.save(rows=[row.as_json() for row in self._rows.values()])

    def target(self, ratio: float) -> float | None:
        """Targets hold only at full size on a GPU."""
        return None if self.quick else ratio


def main(function: str, folder: str, size: str, seconds: str) -> None:
    # The log then shows where a crash happened, or where the part stood just before it ran out of time.
    faulthandler.enable()
    faulthandler.dump_traceback_later(max(1.0, float(seconds) - 1))
    collect_garbage_seldom()
    try:
        pkgutil.resolve_name(function)(Context(Path(folder), quick=size == "quick"))
    except Exception:
        traceback.print_exc()
        os._exit(1)  # An ordinary exit would wait for threads that may never end.


if __name__ == "__main__":
    main(*sys.argv[1:])
