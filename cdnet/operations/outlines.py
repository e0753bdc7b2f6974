"""Writing the outlines of slides' tissue into a folder, for a user to check and correct."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from cdnet.artifacts import tile_index
from cdnet.events import Listener
from cdnet.executors.local import execute
from cdnet.graph.results import tally
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.operations.commands import output_folder, require_slides
from cdnet.parallel import thread_pool, usable_cores
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request
from cdnet.slide_io.annotation_files import files_by_slide
from cdnet.slides.outlines import as_geojson, is_unedited
from cdnet.store.scratch import draft_folder
from cdnet.wording import examples


def export_outlines(request: Request, listener: Listener, out: str) -> dict[str, Any]:
    """Tiles the slides, and writes each one's stored mask as SLIDE_ID.geojson. An edited file is never replaced.

    The viewer's edits are left out. A run draws them on top of these files, so they can still be undone and counted.
    """
    require_slides(request)
    folder = output_folder(out)
    cohort = request.settings.cohort.model_copy(update={"edits": False})
    run = prepare(replace(request, settings=request.settings.model_copy(update={"cohort": cohort})), listener)
    execute(run)
    slides = tile_index.stored(run, run.plan.slides)
    folder.mkdir(parents=True, exist_ok=True)
    existing = files_by_slide(folder, run.plan.slides)

    outcomes = {}
    with draft_folder(folder) as draft, thread_pool(run.settings.reading.workers or usable_cores()) as pool:
        results = pool.map(lambda tiled: _write(tiled, existing[tiled.slide_id], draft), slides)
        for tiled, outcome in zip(slides, results, strict=True):
            outcomes[tiled.slide_id] = outcome
            run.progress("outlines", len(outcomes), len(slides))

    edited = [slide_id for slide_id, outcome in outcomes.items() if outcome == "edited"]
    if edited:
        run.note(f"These slides already have an edited file in {folder}, which is kept: {examples(edited)}")
    written = Counter(outcomes.values())["written"]
    result = run.result()
    result["work"]["outlines"] = tally(written, len(slides) - written)
    return result | {"out": str(folder), "n_slides": len(slides), "edited": edited}


def _write(tiled: TiledSlide, existing: Sequence[Path], draft: Path) -> str:
    """Moves a slide's outlines into the draft's parent. Returns `written`, or why not: `current` or `edited`."""
    mask = tiled.mask()
    is_detected = not (tiled.slide.regions or tiled.slide.mask_is_edited)
    data = as_geojson(mask.tissue, mask.ink, mask.step, is_detected)
    contents = [file.read_bytes() for file in existing]
    if data in contents:
        return "current"
    if not all(map(is_unedited, contents)):
        return "edited"
    name = existing[0].name if existing else f"{tiled.slide_id}.geojson"
    (draft / name).write_bytes(data)
    (draft / name).replace(draft.parent / name)
    return "written"
