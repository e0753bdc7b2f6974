"""How every slide ended, and whether so many failed that the run does too."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from cdnet.errors import TooManyFailures
from cdnet.graph.run import Run
from cdnet.stages import tile
from cdnet.store import tables
from cdnet.store.keys import digest
from cdnet.wording import count

FILE = "slides.parquet"
_PER_SLIDE = ("tile", "pack", "embed")
_MOST_LISTED = 50


def write_slide_table(run: Run, damaged: Mapping[str, int] | None = None) -> dict[str, Any]:
    """The results `slides`, `slide_counts` and `tiles`, as they stand after the steps so far."""
    failures = run.failures(*_PER_SLIDE)
    tiled = {found.slide.slide_id: found for found in tile.stored(run, run.plan.slides)}
    rows, indices = list[dict[str, Any]](), []
    for slide in run.plan.slides:
        row = {"slide_id": slide.slide_id, "path": slide.path, "n_damaged": (damaged or {}).get(slide.slide_id)}
        if (found := tiled.get(slide.slide_id)) and found.output:
            has_preview = tile.PREVIEW in found.output.manifest.sizes
            row |= found.facts | {"preview": found.output.uri(tile.PREVIEW) if has_preview else None}
            if slide.slide_id not in failures:
                indices.append(found.output.uri(tile.INDEX))
        if slide.slide_id in failures or not found:
            reason = failures.get(slide.slide_id, "its index was removed from the store during the run")
            row |= {"status": "failed", "reason": reason, "n_tiles": 0}
        rows.append(row)

    def write(folder: Path) -> None:
        pq.write_table(pa.Table.from_pylist(rows, tables.SLIDES), folder / FILE)

    output, _ = run.store.ensure("slides", digest(tables.VERSIONS["slides"], rows), write)
    counts = dict.fromkeys(("ok", "empty", "failed"), 0) | Counter(row["status"] for row in rows)
    counts["tiles"] = sum(row["n_tiles"] for row in rows)
    return {"slides": output.uri(FILE), "slide_counts": counts, "tiles": indices}


def list_problems(run: Run, problems: Mapping[str, str], word: str = "failed", table: str | None = "slides") -> None:
    for slide_id in sorted(problems)[:_MOST_LISTED]:
        run.warn(f"{slide_id} {word}: {problems[slide_id]}")
    if (rest := len(problems) - _MOST_LISTED) > 0:
        run.warn(f"The {table} table gives the reasons for {rest:,} more." if table else f"There are {rest:,} more.")


def refuse_if_too_many_failed(run: Run, failures: Mapping[str, str] | None = None) -> None:
    wanted = {slide.slide_id for slide in run.plan.slides if slide.wanted}
    failed, limit = (
        len(wanted & (failures or run.failures(*_PER_SLIDE)).keys()),
        run.settings.cohort.max_failed_fraction,
    )
    if failed == len(wanted):
        raise TooManyFailures(f"No slide could be read: {failed:,} of {failed:,} failed.")
    if failed > max(limit * len(wanted), limit > 0):
        raise TooManyFailures(
            f"{failed:,} of {count(len(wanted), 'slide')} failed, more than {limit:.0%}. Mend or remove them, or "
            "raise cohort.max_failed_fraction."
        )
