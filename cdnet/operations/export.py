"""Writing features in another tool's layout."""

import filecmp
import math
import re
import statistics
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from cdnet.artifacts.encoders import described
from cdnet.artifacts.feature_set import Features, open_features
from cdnet.artifacts.placed_features import PlacedFeatures
from cdnet.config.encoders import DESCRIPTION_FILE
from cdnet.errors import Refusal
from cdnet.events import Listener
from cdnet.exchange import layouts
from cdnet.exchange.origin import Origin
from cdnet.exchange.slide import UNNAMED, PatchGrid, SlideFeatures
from cdnet.graph.results import tally
from cdnet.graph.run import Run
from cdnet.planning import split
from cdnet.planning.request import Request, new_plan
from cdnet.planning.sheets import read_sheets, rows_of
from cdnet.planning.targets import require_one_target
from cdnet.report.sheets import write_csv
from cdnet.slides.spacing import measured_overlap
from cdnet.store.scratch import draft_folder
from cdnet.store.uris import is_bucket, is_file, join, local_path
from cdnet.wording import count, examples

_LONGEST_ID_BYTES = 255 - len("_patches.h5")


def export(request: Request, format_: str, out: str, overwrite: bool, listener: Listener) -> dict[str, Any]:
    """Exports to a draft folder first, so that a refusal or an interruption leaves `out` as it was."""
    layout = layouts.LAYOUTS.get(format_.lower())
    if not layout:
        raise Refusal(f"There is no format {format_!r}. Choose one of: {', '.join(sorted(layouts.LAYOUTS))}.")
    if not out or is_bucket(out) or local_path(out).is_file():
        raise Refusal(f"--out must be a folder on this machine, not {out!r}.")
    if request.sheets:
        require_one_target(request.settings, "An export's label table holds one target")
    run = Run(new_plan(request), listener)
    source = open_features(str(request.features))
    _refuse_unsafe_ids(source.bags)
    source.warn_of_empty(run.warn)
    sheets = read_sheets(request.sheets, run.settings, need_labels=False) if request.sheets else None
    rows = rows_of(run, source.bags, sheets, splits=False)
    scales = {name: row.mpp for name, row in rows.items()}
    source.refuse_other_scale(scales)
    cases = [case for name, row in rows.items() if (case := split.case_of(name, row))]
    if sheets and not cases:
        column = run.settings.cohort.target
        run.warn(f"No label table is written, since no slide has a label in a column {column!r} (cohort.label_column).")
    tables = layout.tables(sorted(cases, key=lambda case: case.patient)) if cases else {}

    folder = local_path(out)
    folder.mkdir(parents=True, exist_ok=True)
    with draft_folder(folder) as draft:
        slides = slides_of(source, scales, draft, run.settings.tiling.mpp, request.declared)
        for done, slide in enumerate(slides, 1):
            layout.write(draft, slide)
            run.progress("export", done, len(source.bags))
        for name, columns in tables.items():
            write_csv(pa.table(columns), draft / name)
        written, kept = _move(draft, folder, overwrite)
    work = {"export": tally(written, kept)}
    return {"out": str(folder), "format": format_.lower(), "n_slides": len(source.bags), "work": work}


def slides_of(
    source: Features,
    scales: Mapping[str, float | None],
    scratch: Path,
    fallback_mpp: float | None = None,
    declared: Origin | None = None,
) -> Iterator[SlideFeatures]:
    """Yields each slide's features with their patch grid, one slide in memory at a time.

    `scales` are the sheet's. `fallback_mpp` is used only for a slide whose scale nothing else states.
    """
    declared = declared or Origin()
    placed = PlacedFeatures(source, declared.patch_um)

    def grid_of(name: str) -> PatchGrid:
        return placed.grid(name, scales.get(name), fallback_mpp)

    usual_um, usual_overlap = _usual_grid(map(grid_of, placed.slide_ids))
    width = encoder = None
    for name in placed.slide_ids:
        bag = placed.bag(name, scratch)
        width = width or bag.shape[1]
        if width != bag.shape[1]:
            raise Refusal(f"Slide {name} has {bag.shape[1]} features per row, but other slides have {width}.")
        grid = grid_of(name)
        if grid.overlap is None:
            grid = replace(grid, overlap=usual_overlap)
        origin = (source.origins.get(name) or source.set_origin).on_slide_of(grid.mpp).completed_by(declared)
        if not origin.patch_um and grid.size and grid.mpp and usual_um:
            own_um = grid.size * grid.mpp
            origin = replace(origin, patch_um=usual_um if math.isclose(own_um, usual_um, rel_tol=0.01) else own_um)
        encoder = encoder or _encoder_name(source, origin.encoder)
        yield SlideFeatures(name, bag, grid, encoder, origin)


def _usual_grid(grids: Iterable[PatchGrid]) -> tuple[float | None, float | None]:
    """Measures the patches' median side in µm and median overlap, for files that state neither.

    Each slide's own values are rounded to its pixels, and would scatter a cohort over several of TRIDENT's folders.
    """
    sides = []
    overlaps = []
    for grid in grids:
        if grid.size and grid.mpp:
            sides.append(grid.size * grid.mpp)
        if grid.size and grid.xy is not None and (overlap := measured_overlap(grid.xy, grid.size)) is not None:
            overlaps.append(overlap)
    return statistics.median(sides) if sides else None, statistics.median_low(overlaps) if overlaps else None


def _encoder_name(source: Features, stated: str | None) -> str:
    name = stated or UNNAMED
    if source.encoder and is_file(join(source.encoder.uri, DESCRIPTION_FILE)):
        name = "+".join(part["name"] for part in described(source.encoder.uri))
    return re.sub(r"[^\w-]+", "_", name, flags=re.ASCII).strip("_")[-100:] or UNNAMED


def _refuse_unsafe_ids(slide_ids: Iterable[str]) -> None:
    for name in slide_ids:
        if not re.fullmatch(r"[^./\\\0][^/\\\0]*", name) or len(name.encode(errors="replace")) > _LONGEST_ID_BYTES:
            raise Refusal(
                f"The slide id {name!r} cannot be a file's name: it must have no slash, not start with a dot, "
                f"and fit in {_LONGEST_ID_BYTES} bytes. Rename it in the features."
            )


def _move(draft: Path, folder: Path, overwrite: bool) -> tuple[int, int]:
    """Moves the draft into the folder. Returns how many files were written, and how many were there already."""
    moves = {file: folder / file.relative_to(draft) for file in sorted(draft.rglob("*")) if file.is_file()}
    new = {file: to for file, to in moves.items() if not (to.is_file() and filecmp.cmp(file, to, shallow=False))}
    taken = [str(to) for to in new.values() if to.exists() or to.is_symlink()]
    if taken and not overwrite:
        raise Refusal(
            f"The export would replace {count(len(taken), 'file')} whose contents differ: {examples(taken, 3)}. "
            "Nothing was written. Name another --out, or add --overwrite."
        )
    for file, to in new.items():
        to.parent.mkdir(parents=True, exist_ok=True)
        file.replace(to)
    return len(new), len(moves) - len(new)
