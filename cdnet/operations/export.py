"""Writing features in another tool's layout."""

import filecmp
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from cdnet.artifacts.encoders import described
from cdnet.artifacts.feature_set import Features, open_features
from cdnet.artifacts.imported_features import is_from_another_tool
from cdnet.config.encoders import DESCRIPTION_FILE
from cdnet.errors import Refusal
from cdnet.events import Listener
from cdnet.exchange import layouts, parquet
from cdnet.exchange.origin import Origin
from cdnet.exchange.slide import UNNAMED, PatchGrid, SlideFeatures
from cdnet.graph.results import tally
from cdnet.graph.run import Run
from cdnet.mil.bags import BagInfo, Bags
from cdnet.planning import split
from cdnet.planning.request import Request, new_plan
from cdnet.planning.sheets import read_sheets, rows_of
from cdnet.planning.targets import require_one_target
from cdnet.report.sheets import write_csv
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
    origins = [origin.completed_by(declared) for origin in source.origins.values()]
    encoder = _encoder_name(source, origins[0].encoder if origins else None)
    by_file = defaultdict[str, dict[str, BagInfo]](dict)
    for name, bag in source.bags.items():
        by_file[bag.file][name] = bag
    width = None
    for file, wanted in by_file.items():
        bags = Bags(wanted, scratch)
        path = source.path_of(file)
        parquet_grids = None if is_from_another_tool(path) else parquet.patch_grids(path)
        for at, name in enumerate(wanted):
            width = width or bags.width
            if width != bags.width:
                raise Refusal(f"Slide {name} has {bags.width} features per row, but other slides have {width}.")
            mpp = source.members[name].mpp if source.members else scales.get(name)
            if parquet_grids is None:
                grid = layouts.patch_grid(path, mpp, fallback_mpp, declared.patch_um)
            else:
                grid = replace(parquet_grids.get(name, PatchGrid()), mpp=mpp or fallback_mpp)
            if not grid.size and declared.patch_um and grid.mpp:
                grid = replace(grid, size=round(declared.patch_um / grid.mpp))
            grid.check(wanted[name].rows, file)
            yield SlideFeatures(name, bags[at], grid, encoder, source.maker)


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
