"""Summarises the tiling: how every slide ended, whether the run can go on, and how long the rest will take."""

from collections.abc import Mapping, Sequence

from cdnet.artifacts import tile_index
from cdnet.artifacts.grids import enlarged_slides
from cdnet.artifacts.slide_table import SlideTable, write_slide_table
from cdnet.graph.estimates import estimate
from cdnet.graph.failures import stop_before_training, warn_of_slides
from cdnet.graph.results import TaskResult
from cdnet.graph.run import Run
from cdnet.graph.stage import Folder, Stage
from cdnet.graph.tiled_slide import TiledSlide
from cdnet.wording import count, examples


class SurveyStage(Stage[SlideTable]):
    folders = {"slides": Folder("slide tables")}

    def run(self, run: Run) -> TaskResult:
        table = write_slide_table(run)
        describe_tiling(run, tile_index.stored(run, run.plan.slides), run.failures(), "slides")
        stop_before_training(run, table)
        usable = tile_index.usable(run, run.plan.slides)
        warn_of_slides(run, enlarged_slides(run, usable), "is enlarged", table=None)
        estimate(run, usable)
        return TaskResult(results=table)


STAGE = SurveyStage()


def describe_tiling(run: Run, slides: Sequence[TiledSlide], failures: Mapping[str, str], table: str | None) -> None:
    empty = {tiled.slide_id: tiled.facts["reason"] for tiled in slides if not tiled.n_tiles}
    warn_of_slides(run, failures, "failed", table)
    warn_of_slides(run, empty, "is empty", table)
    if plain := [tiled.slide_id for tiled in slides if tiled.apply_icc and not tiled.facts["has_icc_profile"]]:
        run.warn(
            f"tiling.apply_icc leaves {count(len(plain), 'slide')} with no ICC profile unchanged: {examples(plain)}"
        )
    tiles = count(sum(tiled.n_tiles for tiled in slides), "tile")
    run.note(f"{tiles} on {count(len(slides) - len(empty), 'slide')}; {len(empty):,} empty, {len(failures):,} failed.")
