"""Warnings about files that lie among the slides and are not read, but might be slides too."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import PurePath

from cdnet.slides.discover import SlideFile
from cdnet.slides.sources import PICTURE_EXTENSIONS
from cdnet.wording import count, examples

_TABLES = (".csv", ".tsv", ".xls", ".xlsx", ".parquet", ".h5", ".pt", ".npy")
_ANNOTATIONS = (".json", ".geojson", ".xml", ".ndpa", ".qpdata", ".qpproj")
_DOCUMENTS = (".txt", ".md", ".pdf", ".html", ".log", ".yaml", ".yml", ".ini", ".md5", ".parcel", ".py", ".sh")
_NEVER_SLIDES = (*_TABLES, *_ANNOTATIONS, *_DOCUMENTS, "thumbs.db")
"""Scanners' formats are too many to list, so any other file might be a slide."""
_MOST_KINDS = 20


def unread_files(seen: Iterable[str], slides: Iterable[SlideFile]) -> Iterator[str]:
    """Yields one message for each extension, so that many thumbnails do not hide one slide of another format."""
    read = {file for slide in slides for file in slide.files}
    unread = {file for file in seen if file not in read and not file.lower().endswith(_NEVER_SLIDES)}
    if unread:
        # A slide that is reached by two links is listed under one of them.
        real = set(map(os.path.realpath, read))
        unread = {file for file in unread if os.path.realpath(file) not in real}

    by_extension = defaultdict(list)
    for file in sorted(unread):
        name = os.fsencode(file).decode(errors="backslashreplace")
        by_extension[PurePath(name).suffix.lower()].append(name)
    kinds = list(by_extension.values())
    if len(kinds) > _MOST_KINDS:  # Files that are named by a UID each have an extension of their own.
        singles = [names[0] for names in kinds if len(names) == 1]
        kinds = [names for names in kinds if len(names) > 1] + [singles]
    for names in filter(None, kinds):
        files = count(len(names), "file")
        if all(name.lower().endswith(PICTURE_EXTENSIONS) for name in names):
            yield (
                f"Skipped {files} of plain pictures, which beside other slides may be thumbnails: {examples(names)}. "
                "To use one as a slide, write its file name with the extension in the sheet, and give its mpp."
            )
        else:
            yield (
                f"Skipped {files} of no known slide format: {examples(names)}. "
                "Convert any that is a slide to a tiled TIFF, or give it its format's extension."
            )
