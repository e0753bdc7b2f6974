"""The grids of a run's encoders, which are known before those are trained or joined."""

from collections.abc import Sequence

from cdnet.artifacts import encoders
from cdnet.config.layout import PatchLayout, tile_spec
from cdnet.geometry import IMAGE_PX, TILE_MPP, TILE_UM
from cdnet.graph.run import Run
from cdnet.graph.tiled_slide import TiledSlide

_NOTICEABLY_COARSER = 1.3


def row_layouts(run: Run, parts: Sequence[str]) -> list[PatchLayout]:
    """Returns the layout of each network in one of `Plan.encoder_rows`.

    A published model that has not been fetched yet is taken to have its usual input size.
    """
    networks = []
    for part in parts:
        if settings := run.plan.pretrainings.get(part):
            networks.append(PatchLayout(TILE_UM / settings.grid / IMAGE_PX, settings.kind))
            continue
        for name in encoders.parts(part):
            stored = encoders.find(run, name)
            networks += encoders.layouts(stored.uri if stored else name)
    return networks


def enlarged_slides(run: Run, slides: Sequence[TiledSlide]) -> dict[str, str]:
    """Returns the slides that were scanned too coarsely for an encoder that is finer than 20×, each with its scale."""
    scales = [network.mpp for parts in run.plan.encoder_rows for network in row_layouts(run, parts)]
    finest = min(scales, default=TILE_MPP)
    if finest >= TILE_MPP:  # A scan that is coarser than 20× has a note of its own.
        return {}
    return {
        tiled.slide_id: f"scanned at {tiled.facts['mpp']:g} µm per pixel, and the encoder expects {finest:g}"
        for tiled in slides
        if tiled.facts["mpp"] > _NOTICEABLY_COARSER * finest
    }


def check_grids(run: Run) -> None:
    """Refuses an encoder that cannot have the grid which the settings ask for."""
    for parts in run.plan.encoder_rows:
        tile_spec(row_layouts(run, parts), run.settings.tiling)
