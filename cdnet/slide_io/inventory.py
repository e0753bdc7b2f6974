"""Finding a run's slides and identifying their content, so that work is reused for the same bytes only."""

import errno
import filecmp
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress

from cdnet.config.storage import StorageSettings
from cdnet.errors import Refusal
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.run import Run
from cdnet.parallel import map_concurrently, thread_pool
from cdnet.slide_io.annotation_files import AnnotationFiles
from cdnet.slide_io.sources import FoundSlide, slides_in
from cdnet.slides.discover import EXTENSIONS, gather
from cdnet.slides.unread import unread_files
from cdnet.store import uris
from cdnet.store.backends import storage_at
from cdnet.store.backends.failures import ObjectGone
from cdnet.store.fingerprints import Fingerprints
from cdnet.store.keys import digest
from cdnet.store.storage import ObjectInfo

_CHECKSUM_THREADS = 8


def find(
    places: Sequence[str],
    settings: StorageSettings,
    warn: Callable[[str], None] | None = None,
    named: Collection[str] = (),
) -> list[FoundSlide]:
    """Returns the slides in these files, folders and manifests. `warn` is told of unread files that might be slides.

    Beside other slides, a plain picture is a slide only if its file is among `named`.
    """
    sources = [uris.absolute(place) for place in places]
    # A remote cohort may be named slide by slide. Each takes a request, so they are looked up concurrently.
    single = list(filter(_is_one_remote_slide, sources))
    looked_up = dict(zip(single, map_concurrently(lambda uri: slides_in(uri, settings), single), strict=True))
    seen: list[str] = []
    slides = gather(sources, lambda uri: looked_up.get(uri) or slides_in(uri, settings, seen), named)
    if warn:
        for message in unread_files(seen, slides):
            warn(message)
    return [_fail_unless_text(slide) for slide in slides]


def take(found: Sequence[FoundSlide], run: Run, remember: bool, only_same_size: bool = False) -> list[PlannedSlide]:
    """Returns the slides with digests of their content. No file is read whose checksum its bucket states.

    With `only_same_size`, only files of equal size are read. The digests then tell these slides apart, which is enough
    for a first dry run, but match nothing that is stored.
    """
    annotations = AnnotationFiles(found, run)
    fingerprints = Fingerprints(run.store.storage, _existing_objects(found), remember, only_same_size)

    def describe(source: FoundSlide) -> PlannedSlide:
        slide = PlannedSlide(slide_id=source.slide_id, path=source.path, content=digest("unreadable", source.path))
        if source.problem:
            slide.unreadable = f"unreadable: {source.problem}"
        try:
            objects = _objects_of(source)
            slide.stamps = {file: info.stamp for file, info in zip(source.files, objects, strict=True)}
            slide.content = digest([fingerprints.of(info) for info in objects])
            if not slide.size:
                slide.content = digest("empty", source.path)  # Failed downloads are not copies of one slide.
            annotations.attach_to(slide)
        except (OSError, ObjectGone) as error:
            slide.unreadable = f"unreadable: {error}"
        return slide

    slides = []
    with thread_pool(_CHECKSUM_THREADS) as pool:
        for slide in pool.map(describe, found):
            slides.append(slide)
            run.progress("checksum", len(slides), len(found))
    return slides


def refuse_copies(slides: Sequence[PlannedSlide]) -> None:
    """Refuses one slide under two patients, which could be both trained on and tested, or under two labels."""
    first_by_content: dict[str, PlannedSlide] = {}
    for slide in slides:
        first = first_by_content.setdefault(slide.content, slide)
        for what in ("patient", "label"):
            one = getattr(first.case, what)
            other = getattr(slide.case, what)
            if one != other and all(map(_are_identical, first.stamps, slide.stamps)):
                raise Refusal(
                    f"Slides {first.slide_id} and {slide.slide_id} are identical, "
                    f"but one has the {what} {one} and the other {other}. Remove the copy or correct the sheet."
                )


def _is_one_remote_slide(uri: str) -> bool:
    # A DICOM file stands for a series, which takes a listing of its folder.
    return uris.is_bucket(uri) and uri.lower().endswith(EXTENSIONS) and not uri.endswith(".dcm")


def _fail_unless_text(slide: FoundSlide) -> FoundSlide:
    """Marks a slide as unreadable if its path is not UTF-8, which no table can hold."""
    if uris.is_text("".join(slide.files)):
        return slide
    problem = "its path is not UTF-8 text. Rename it."
    return FoundSlide(uris.escaped(slide.slide_id), uris.escaped(slide.path), (), problem=problem)


def _objects_of(slide: FoundSlide) -> Sequence[ObjectInfo]:
    """Describes a slide's files: remote ones as the search saw them, and local ones as they are now."""
    if slide.objects:
        return slide.objects
    objects = []
    for file in slide.files:
        info = storage_at(file).stat()
        if info is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), file)
        objects.append(info)
    return objects


def _existing_objects(slides: Sequence[FoundSlide]) -> Iterator[ObjectInfo]:
    for slide in slides:
        with suppress(OSError):  # The slide fails by name when it is described.
            yield from _objects_of(slide)


def _are_identical(one: str, other: str) -> bool:
    """Compares two files of equal size and checksum. A remote file is not fetched for this, and counts as equal."""
    return uris.is_bucket(one) or uris.is_bucket(other) or filecmp.cmp(one, other, shallow=False)
