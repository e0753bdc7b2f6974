"""A folder of patches as pictures, with a subfolder for each slide and a table of them all."""

import codecs
import hashlib
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np
import pyarrow as pa
import simplejpeg

from cdnet.errors import Refusal
from cdnet.geometry import TileSpec
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.results import TaskResult, tally
from cdnet.graph.run import Run
from cdnet.parallel import thread_pool, usable_cores
from cdnet.report.sheets import write_csv
from cdnet.slide_io.reading import SlideFault, why_unread
from cdnet.slide_io.slide_cache import CHANGED, SlideCache, with_slide_uri
from cdnet.slides.cutting import cut
from cdnet.slides.focus import focus_of_patches
from cdnet.slides.jobs import ReadJob, SlideEnd
from cdnet.slides.levels import level_rule
from cdnet.slides.mask import SlideMask
from cdnet.slides.placement import Placement, TooManyPatches
from cdnet.slides.stream import TileStreamer
from cdnet.store.keys import digest
from cdnet.store.scratch import draft_folder

_TABLE = "patches.csv"
_COLUMNS = ("slide_id", "x", "y", "size", "px", "mpp", "file")
_HEADER = ",".join(f'"{name}"' for name in _COLUMNS).encode() + b"\r\n"
_KEY, _ROWS = ".cdnet-key", ".cdnet-rows"
"""Two files in each slide's folder: a digest of all that decided its pictures, and its part of the table."""


class _Format(NamedTuple):
    suffix: str
    encode: Callable[[np.ndarray], bytes | bytearray]


_JPEG = _Format("jpg", partial(simplejpeg.encode_jpeg, quality=95, colorsubsampling="444"))
_FORMATS = {"png": _Format("png", partial(imagecodecs.png_encode, level=1)), "jpeg": _JPEG, "jpg": _JPEG}


class SlidePatches(NamedTuple):
    slide: PlannedSlide
    mpp: float
    place: Callable[[], Placement]
    """Finds the patches. They are held for only one slide at a time."""
    origin: Sequence[int]
    """The corner of the scanned area."""
    mask: Callable[[], SlideMask | None]
    apply_icc: bool = False
    min_focus: float = 0.0


class PictureFolder:
    """A slide's folder appears only once it is complete, so an export that was interrupted can be resumed."""

    def __init__(self, path: Path, format_: str) -> None:
        if format_.lower() not in _FORMATS:
            raise Refusal(f"There is no picture format {format_!r}. Choose png or jpeg.")
        self._path = path
        self._format = _FORMATS[format_.lower()]
        self._table = path / _TABLE
        if self._table.exists() and not _is_our_table(self._table):
            raise Refusal(f"{self._table} would be replaced, and is not cdnet's own. Move it, or name another --out.")

    def export(self, run: Run, spec: TileSpec, slides: Sequence[SlidePatches]) -> TaskResult:
        missing = [patches for patches in slides if not self._holds(patches, spec)]
        self._path.mkdir(parents=True, exist_ok=True)
        cores = run.settings.reading.workers or usable_cores()
        failures = {}
        with (
            draft_folder(self._path) as draft,
            SlideCache(run.settings.storage) as cache,
            closing(TileStreamer(run.settings.reading, batch_size=2 * cores)) as streamer,
            thread_pool(cores) as pool,
        ):
            writer = _SlideWriter(run, spec, self._format, cache, streamer, pool)
            for done, patches in enumerate(missing):
                run.progress("patches", done, len(missing))
                folder = draft / patches.slide.slide_id
                try:
                    writer.write(patches, folder)
                    (folder / _KEY).write_text(self._key(patches, spec))
                    folder.rename(self._path / folder.name)
                except (SlideFault, TooManyPatches) as error:
                    failures[patches.slide.slide_id] = str(error)
                    shutil.rmtree(folder, ignore_errors=True)
            run.progress("patches", len(missing), len(missing))
            n_patches = self._write_table(draft / f".{_TABLE}")
        work = tally(len(missing) - len(failures), len(slides) - len(missing), failed=len(failures))
        results = {"out": str(self._path), "table": str(self._table), "n_patches": n_patches}
        return TaskResult(work=work, failures=failures, results=results)

    def _holds(self, patches: SlidePatches, spec: TileSpec) -> bool:
        """Returns whether a slide's pictures are already here. Refuses if anything else is in their place."""
        folder = self._path / patches.slide.slide_id
        if not folder.exists():
            return False
        if (folder / _KEY).is_file() and (folder / _KEY).read_text() == self._key(patches, spec):
            return True
        raise Refusal(
            f"{folder} exists, and does not hold this slide's patches on this grid and in this format. "
            "No picture was written. Remove it, or name another --out."
        )

    def _key(self, patches: SlidePatches, spec: TileSpec) -> str:
        placement = patches.place()
        corners = hashlib.sha256(placement.patch_corners(placement.xy, placement.kept).tobytes()).hexdigest()
        settings = patches.mpp, patches.apply_icc, patches.min_focus
        return digest(patches.slide.content, settings, spec, corners, self._format.suffix)

    def _write_table(self, draft: Path) -> int:
        """Joins the rows of every slide in the folder, also those of earlier exports. Returns their number."""
        parts = sorted(self._path.glob(f"*/{_ROWS}"))
        n_rows = 0
        with draft.open("wb") as table:
            if not all(part.parent.name.isascii() for part in parts):
                table.write(codecs.BOM_UTF8)  # Excel needs it.
            table.write(_HEADER)
            for part in parts:
                _, _, rows = part.read_bytes().partition(b"\r\n")
                table.write(rows)
                n_rows += rows.count(b"\r\n")
        draft.replace(self._table)
        return n_rows


def _is_our_table(path: Path) -> bool:
    with path.open("rb") as file:
        return file.readline().removeprefix(codecs.BOM_UTF8) == _HEADER


class _SlideWriter(NamedTuple):
    """Processes decode a slide's tiles, as they do for embedding, while threads compress its patches."""

    run: Run
    spec: TileSpec
    format: _Format
    cache: SlideCache
    streamer: TileStreamer
    pool: Executor

    def write(self, patches: SlidePatches, folder: Path) -> None:
        """Writes a slide's pictures and its rows into a new folder. Raises `SlideFault` if the slide fails."""
        slide_id = patches.slide.slide_id
        placement = patches.place()
        folder.mkdir()

        def name(x: int, y: int) -> str:
            return f"{slide_id}_x{x}_y{y}.{self.format.suffix}"

        def save(corner: list[int], pixels: np.ndarray) -> None:
            (folder / name(*corner)).write_bytes(self.format.encode(np.ascontiguousarray(pixels)))

        corners: list[list[int]] = []
        for xy, pictures in self._read(patches, placement):
            list(self.pool.map(save, xy, pictures))  # This waits, since the next batch reuses the memory.
            corners += xy

        if not corners:
            self.run.warn(f"{slide_id} has no pictures: no patch of this grid is tissue and in focus.")
        corners.sort(key=lambda corner: corner[::-1])
        sizes = placement.patch_size, self.spec.patch_px, round(self.spec.mpp, 6)
        rows = [(slide_id, x, y, *sizes, f"{slide_id}/{name(x, y)}") for x, y in corners]
        columns = {column: [row[number] for row in rows] for number, column in enumerate(_COLUMNS)}
        write_csv(pa.table(columns), folder / _ROWS)

    def _read(self, patches: SlidePatches, placement: Placement) -> Iterator[tuple[list[list[int]], np.ndarray]]:
        """Yields batches of patches, as their corners and their pixels, (M, px, px, 3)."""
        slide = patches.slide
        if not len(placement.xy):
            return
        with self.cache.whole(slide) as path:
            if not path:
                raise SlideFault(CHANGED)
            n_blurred = 0
            levels = level_rule(self.spec, patches.mask(), patches.mpp, patches.origin)
            job = ReadJob(path, placement.xy, placement.size, levels, patches.apply_icc)
            for item in self.streamer.stream([job], self.spec.px):
                if isinstance(item, SlideEnd):
                    end = item
                    continue
                is_blurred = focus_of_patches(item.pixels, self.spec, patches.mpp).numpy() < patches.min_focus
                kept = placement.kept[item.rows] & ~is_blurred
                n_blurred += int(np.sum(placement.kept[item.rows] & is_blurred))
                pictures = cut(item.pixels, self.spec, np.argwhere(kept)).permute(0, 2, 3, 1).numpy()
                yield placement.patch_corners(placement.xy[item.rows], kept).tolist(), pictures
        if problem := why_unread(slide, end, len(placement.xy)):
            raise SlideFault(with_slide_uri(problem, path, slide))
        if n_blurred:
            self.run.note(
                f"{slide.slide_id}: {n_blurred:,} of its {placement.kept.sum():,} patches left out as blurred."
            )
        if end.damaged:
            self.run.warn(f"{slide.slide_id} lost to damage: {end.damaged:,} of its tiles")
