"""What each slide's files contain, so that work is reused for the same bytes and redone for others."""

import filecmp
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from cdnet.cohort.text import normalize_name
from cdnet.config.storage import StorageSettings
from cdnet.errors import Refusal
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.run import Run
from cdnet.parallel import map_concurrently, thread_pool
from cdnet.slide_io.slide_cache import size_of, stamp
from cdnet.slide_io.sources import Found, slides_in
from cdnet.slides.discover import EXTENSIONS, gather
from cdnet.slides.unread import unread_files
from cdnet.store import uris
from cdnet.store.fingerprints import Fingerprints
from cdnet.store.keys import digest, file_digest
from cdnet.wording import examples

_READERS = 8


def find(places: Sequence[str], storage: StorageSettings, warn: Callable[[str], None] | None = None) -> list[Found]:
    """`warn` is told of the files that might be slides and are not read."""
    sources = [uris.absolute(place) for place in places]
    # A cohort may be named slide by slide, and each is then a request.
    single = [uri for uri in sources if uris.is_bucket(uri) and uri.lower().endswith(EXTENSIONS) and uri[-4:] != ".dcm"]
    known = dict(zip(single, map_concurrently(lambda uri: list(slides_in(uri, storage)), single), strict=True))
    seen: list[str] = []
    slides = gather(sources, lambda uri: known.get(uri) or slides_in(uri, storage, seen))
    if warn:
        for message in unread_files(seen, slides):
            warn(message)
    return [_escaped(slide) for slide in slides]


def take(files: Sequence[Found], run: Run, remember: bool, only_twins: bool = False) -> list[PlannedSlide]:
    """A bucket states its objects' sizes and checksums, so none of them is read.

    With `only_twins`, the contents tell these slides apart, but match nothing that is stored.
    """
    regions = _regions(files, run)
    on_disk = [Path(name) for file in files if not file.blobs for name in file.files]
    fingerprints = Fingerprints(run.store.storage, on_disk, remember, only_twins)

    def describe(file: Found) -> PlannedSlide:
        slide = PlannedSlide(slide_id=file.slide_id, path=file.path, content=digest("unreadable", file.path))
        slide.unreadable = file.fault and f"unreadable: {file.fault}"
        try:
            if file.blobs:
                slide.stamps = {blob.uri: (blob.size, blob.generation) for blob in file.blobs}
                slide.content = digest([(blob.size, blob.crc32c) for blob in file.blobs])
            else:
                slide.stamps = {name: stamp(Path(name)) for name in file.files}
                slide.content = digest([fingerprints.of(Path(name)) for name in file.files])
            if not size_of(slide):
                slide.content = digest("empty", file.path)  # failed downloads are not copies of one slide
            if outline := regions.get(normalize_name(file.slide_id)):
                slide.regions = uris.join(uris.absolute(str(run.settings.cohort.regions)), outline.name)
                slide.regions_content = file_digest(outline)
        except OSError as error:
            slide.unreadable = f"unreadable: {error}"
        return slide

    slides = []
    with thread_pool(_READERS) as pool:
        for slide in pool.map(describe, files):
            slides.append(slide)
            run.progress("checksum", len(slides), len(files))
    return slides


def refuse_copies(slides: Sequence[PlannedSlide]) -> None:
    """The same slide under two patients could be trained on and tested; under two labels, one is wrong."""
    first: dict[str, PlannedSlide] = {}
    for slide in slides:
        other = first.setdefault(slide.content, slide)
        for what in ("patient", "label"):
            one, two = getattr(other.case, what), getattr(slide.case, what)
            files = zip(other.stamps, slide.stamps, strict=True)
            if one != two and all(_are_identical(*pair) for pair in files):
                raise Refusal(
                    f"Slides {other.slide_id} and {slide.slide_id} are identical, "
                    f"but one has the {what} {one} and the other {two}. Remove the copy or correct the sheet."
                )


def _escaped(slide: Found) -> Found:
    """A name that is not UTF-8 fits in no table."""
    if not any("\udc80" <= mark <= "\udcff" for mark in "".join(slide.files)):
        return slide
    slide_id, path = (os.fsencode(text).decode(errors="backslashreplace") for text in (slide.slide_id, slide.path))
    return Found(slide_id, path, (), fault="its path is not UTF-8 text. Rename it.")


def _are_identical(one: str, other: str) -> bool:
    """Of two files with one size and checksum. In a bucket, that has to do."""
    return uris.is_bucket(one) or uris.is_bucket(other) or filecmp.cmp(one, other, shallow=False)


def _regions(files: Sequence[Found], run: Run) -> dict[str, Path]:
    if not (uri := run.settings.cohort.regions):
        return {}
    found = {}
    for path in sorted(uris.local_path(uri).glob("*")):
        if path.suffix.lower() in (".geojson", ".json") and not path.name.startswith("."):
            found[normalize_name(path.stem)] = path
    regions, whole = {}, []
    for file in files:
        # QuPath names an export after the image, extension included.
        if outline := found.get(normalize_name(file.slide_id)) or found.get(normalize_name(Path(file.path).name)):
            regions[normalize_name(file.slide_id)] = outline
        else:
            whole.append(file.slide_id)
    if not regions:
        raise Refusal(f"cohort.regions is {uri}, which holds no file named SLIDE_ID.geojson for any of the slides.")
    if whole:
        run.warn(f"No regions for these slides, which are tiled whole: {examples(whole)}")
    return regions
