"""Exporting patches as pictures: choosing the grid, the slides and their patches."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from cdnet.artifacts import encoders, tile_index
from cdnet.artifacts.feature_set import Features, open_features
from cdnet.artifacts.maps import preview_uri, slide_rows
from cdnet.config.encoders import DESCRIPTION_FILE, parse_scale
from cdnet.config.layout import PatchLayout, tile_spec
from cdnet.errors import Refusal
from cdnet.events import Listener
from cdnet.executors.local import execute
from cdnet.geometry import IMAGE_PX, TileSpec
from cdnet.graph.failures import refuse_too_many, warn_of_slides
from cdnet.graph.run import Run
from cdnet.graph.tiled_slide import MASK
from cdnet.operations.commands import output_folder, require_slides
from cdnet.operations.picture_folder import PictureFolder, SlidePatches
from cdnet.planning.prepare import prepare
from cdnet.planning.request import Request, new_plan
from cdnet.slide_io import inventory
from cdnet.slides.mask import SlideMask
from cdnet.slides.placement import Placement, placement_of
from cdnet.store import tables
from cdnet.store.uris import is_file, join, local_path, parent


class _Selection(NamedTuple):
    run: Run
    spec: TileSpec
    slides: list[SlidePatches]
    failures: dict[str, str]
    """Why other slides have no pictures, where tiling has not said so already."""


def export_patches(
    request: Request, listener: Listener, out: str, format_: str, encoder: str | None, scale: str | None
) -> dict[str, Any]:
    """Writes the patches that a feature set has, that an encoder would get, or that lie on a grid at a scale."""
    if sum(bool(choice) for choice in (request.features, encoder, scale)) != 1:
        raise Refusal(
            "Say which grid the patches lie on, with exactly one of --scale (such as 20x), --encoder and --features."
        )
    folder = PictureFolder(output_folder(out), format_)
    if request.features:
        run, spec, slides, failures = _from_features(request, listener)
    else:
        run, spec, slides, failures = _from_slides(request, listener, encoder, scale)
    exported = folder.export(run, spec, slides)
    failures |= exported.failures
    warn_of_slides(run, failures, "failed", table=None)
    failures |= run.failures()
    refuse_too_many(run, failures)
    result = {"work": {}} if request.features else run.result()
    result["work"]["patches"] = exported.work
    return {**result, **exported.results, "failures": failures}


def _from_slides(request: Request, listener: Listener, encoder: str | None, scale: str | None) -> _Selection:
    require_slides(request)
    tiling = request.settings.tiling
    if encoder:
        stored = encoders.obtain(Run(new_plan(request), listener), encoders.check(encoder))
        networks = encoders.layouts(stored.uri)
    else:
        mpp = parse_scale(str(scale).lower(), "--scale")
        networks = [PatchLayout(mpp, input_px=tiling.patch_px or IMAGE_PX, direct=True)]
    spec = tile_spec(networks, tiling)
    run = prepare(request, listener)
    execute(run)
    slides = [
        SlidePatches(
            tiled.slide,
            tiled.facts["mpp"],
            partial(tiled.placement, spec, tiling),
            tiled.facts["bounds"][:2],
            tiled.mask,
            tiled.apply_icc,
            tiling.min_focus,
        )
        for tiled in tile_index.usable(run, run.plan.slides)
    ]
    return _Selection(run, spec, slides, {})


def _from_features(request: Request, listener: Listener) -> _Selection:
    """Nothing is tiled again: a picture is made for each row of features."""
    features = open_features(str(request.features))
    if not (features.encoder and features.tiling):
        raise Refusal(
            f"{request.features} is not a feature set from `cdnet embed` or `cdnet run`, so its grid is not known. "
            "Give --slides with --scale or --encoder instead."
        )
    rows = slide_rows(features)
    has_bounds = all(rows.get(name, {}).get("bounds") for name in features.members)
    if not (has_bounds and is_file(join(features.encoder.uri, DESCRIPTION_FILE))):
        raise Refusal(f"The encoder or the slides table of {request.features} is gone or too old. Embed again.")
    spec = tile_spec(encoders.layouts(features.encoder.uri), features.tiling)

    run = Run(new_plan(request), listener)
    _take_slides(run, request, {name: rows[name]["path"] for name in features.members})
    slides = []
    failures = {}
    for slide in run.plan.slides:
        member = features.members[slide.slide_id]
        if slide.content == member.slide:
            row = rows[slide.slide_id]
            place = partial(_embedded_patches, features, slide.slide_id, spec, row["bounds"])
            mask = partial(_mask, features, row)
            slides.append(SlidePatches(slide, member.mpp, place, row["bounds"][:2], mask, features.tiling.apply_icc))
        else:
            failures[slide.slide_id] = slide.unreadable or f"{slide.path} is not the file that was embedded."
    return _Selection(run, spec, slides, failures)


def _take_slides(run: Run, request: Request, paths: Mapping[str, str]) -> None:
    """Gives the plan the set's slides. `paths` says where they were, unless the request names some of them."""
    try:
        found = inventory.find(request.slides or list(paths.values()), run.settings.storage, named=paths.values())
    except Refusal as refusal:
        if request.slides:
            raise
        raise Refusal(f"{refusal} If the embedded slides have moved, name them with --slides.") from None
    found = [slide for slide in found if slide.slide_id in paths]
    if not found:
        raise Refusal(f"None of these slides is in {request.features}.")
    run.plan.slides = inventory.take(found, run, remember=False)


def _mask(features: Features, row: dict[str, Any]) -> SlideMask | None:
    """Returns the mask that is stored beside a slide's preview, if it is still there."""
    preview = preview_uri(features, row)
    uri = preview and join(parent(preview), MASK)
    return SlideMask.load(local_path(uri)) if uri and is_file(uri) else None


def _embedded_patches(features: Features, slide_id: str, spec: TileSpec, bounds: list[int]) -> Placement:
    table = tables.read_table(local_path(features.bags[slide_id].file))
    corners = np.stack([table["x"].to_numpy(), table["y"].to_numpy()], axis=1)
    return placement_of(corners, spec, features.members[slide_id].mpp, (bounds[0], bounds[1]))
