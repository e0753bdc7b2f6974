"""Finding each slide's regions and mask, and identifying their content."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from cdnet.cohort.text import normalize_name
from cdnet.errors import Refusal
from cdnet.graph.plan import PlannedSlide
from cdnet.graph.run import Run
from cdnet.slide_io.sources import FoundSlide
from cdnet.slides.discover import OME
from cdnet.slides.outlines import is_unedited
from cdnet.store import uris
from cdnet.store.keys import file_digest
from cdnet.wording import count, examples

_EXTENSIONS = (".geojson", ".json", ".xml")


class AnnotationFiles:
    """The files in `cohort.regions` and `cohort.masks`."""

    def __init__(self, slides: Sequence[FoundSlide], run: Run) -> None:
        self._cohort = run.settings.cohort
        self._regions = _one_file_each("cohort.regions", self._cohort.regions, slides)
        self._masks = _one_file_each("cohort.masks", self._cohort.masks, slides)
        without = [slide.slide_id for slide in slides if slide.slide_id not in self._regions]
        if self._regions and without:
            folder = self._cohort.regions
            run.warn(f"{folder} has no regions for these slides, so they are tiled whole: {examples(without)}")
        if self._masks:
            run.note(f"{self._cohort.masks} has the masks of {len(self._masks):,} of {count(len(slides), 'slide')}.")

    def attach_to(self, slide: PlannedSlide) -> None:
        if file := self._regions.get(slide.slide_id):
            slide.regions, slide.regions_content = _identify(self._cohort.regions, file)
        if file := self._masks.get(slide.slide_id):
            slide.mask, slide.mask_content = _identify(self._cohort.masks, file)
            slide.mask_is_edited = not is_unedited(file.read_bytes())


def files_by_slide(folder: Path, slides: Sequence[FoundSlide | PlannedSlide]) -> dict[str, list[Path]]:
    """Returns the annotation files in a folder that are named after each slide, by its id."""
    by_name = defaultdict[str, set[Path]](set)
    for path in folder.glob("*"):
        if path.suffix.lower() in _EXTENSIONS and not path.name.startswith("."):
            by_name[normalize_name(path.stem)].add(path)
    found = {}
    for slide in slides:
        file_name = uris.name(slide.path)
        names = [slide.slide_id, file_name]  # QuPath may name an export with the image's extension.
        if (stem := Path(file_name).stem).lower().endswith(OME):
            names.append(stem)
        found[slide.slide_id] = sorted({file for name in names for file in by_name[normalize_name(name)]})
    return found


def _one_file_each(setting: str, uri: str | None, slides: Sequence[FoundSlide]) -> dict[str, Path]:
    if not uri:
        return {}
    found = {}
    for slide_id, files in files_by_slide(uris.local_path(uri), slides).items():
        if len(files) > 1:
            names = " and ".join(file.name for file in files)
            raise Refusal(f"{setting} is {uri}, which holds {names} for the slide {slide_id}. Keep only one there.")
        if files:
            found[slide_id] = files[0]
    if not found:
        raise Refusal(
            f"{setting} is {uri}, which holds no file named SLIDE_ID.geojson or SLIDE_ID.xml for any of the slides."
        )
    return found


def _identify(folder: str | None, file: Path) -> tuple[str, str]:
    """Returns the URI and the digest of a file, given its local copy."""
    return uris.join(uris.absolute(str(folder)), file.name), file_digest(file)
