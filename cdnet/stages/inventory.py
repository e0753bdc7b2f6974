"""What each slide's files contain, so that work is reused for the same bytes and redone for others."""

import filecmp
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cdnet.cohort.sheet import fold
from cdnet.errors import Refusal
from cdnet.events import some
from cdnet.slides.discover import SlideFile, find_slides
from cdnet.stages.run import Run, Slide, stamp
from cdnet.store.fingerprints import fingerprint
from cdnet.store.keys import digest, file_digest
from cdnet.store.uris import local_path

_READERS = 8


def find(sources: Sequence[str]) -> list[SlideFile]:
    """A name that is not UTF-8 fits in no table, so it is escaped and that slide is given no files."""
    files = find_slides([str(local_path(uri)) for uri in sources])
    for at, file in enumerate(files):
        slide_id, path = (os.fsencode(text).decode(errors="backslashreplace") for text in (file.slide_id, file.path))
        if any("\udc80" <= mark <= "\udcff" for mark in "".join(file.files)):
            files[at] = SlideFile(slide_id, path, ())
    return files


def take(files: Sequence[SlideFile], run: Run, remember: bool) -> list[Slide]:
    regions = _regions(files, run)

    def describe(file: SlideFile) -> Slide:
        slide = Slide(slide_id=file.slide_id, path=file.path, content=digest("unreadable", file.path))
        if not file.files:
            slide.unreadable = "unreadable: its path is not UTF-8 text. Rename it."
        try:
            slide.stamps = {name: stamp(Path(name)) for name in file.files}
            slide.content = digest([fingerprint(Path(name), run.store.objects, remember) for name in file.files])
            if not any(size for size, _ in slide.stamps.values()):
                slide.content = digest("empty", file.path)  # failed downloads are not copies of one slide
            if outline := regions.get(fold(file.slide_id)):
                slide.regions, slide.regions_content = str(outline), file_digest(outline)
        except OSError as error:
            slide.unreadable = f"unreadable: {error}"
        return slide

    slides = []
    with ThreadPoolExecutor(_READERS) as pool:
        for slide in pool.map(describe, files):
            slides.append(slide)
            run.progress("checksum", len(slides), len(files))
    return slides


def refuse_copies(slides: Sequence[Slide]) -> None:
    """The same slide under two patients could be trained on and tested; under two labels, one is wrong."""
    first: dict[str, Slide] = {}
    for slide in slides:
        other = first.setdefault(slide.content, slide)
        for what in ("patient", "label"):
            one, two = getattr(other.case, what), getattr(slide.case, what)
            files = zip(other.stamps, slide.stamps, strict=True)
            if one != two and all(filecmp.cmp(*pair, shallow=False) for pair in files):
                raise Refusal(
                    f"Slides {other.slide_id} and {slide.slide_id} are identical, "
                    f"but one has the {what} {one} and the other {two}. Remove the copy or correct the sheet."
                )


def _regions(files: Sequence[SlideFile], run: Run) -> dict[str, Path]:
    if not (uri := run.settings.cohort.regions):
        return {}
    found = {}
    for path in sorted(local_path(uri).glob("*")):
        if path.suffix.lower() in (".geojson", ".json") and not path.name.startswith("."):
            found[fold(path.stem)] = path
    regions, whole = {}, []
    for file in files:
        # QuPath names an export after the image, extension included.
        if outline := found.get(fold(file.slide_id)) or found.get(fold(Path(file.path).name)):
            regions[fold(file.slide_id)] = outline
        else:
            whole.append(file.slide_id)
    if not regions:
        raise Refusal(f"cohort.regions is {uri}, which holds no file named SLIDE_ID.geojson for any of the slides.")
    if whole:
        run.warn(f"No regions for these slides, which are tiled whole: {some(whole)}")
    return regions
