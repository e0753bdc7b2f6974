"""Opening what `--features` names: a feature set, or files made by another tool."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from cdnet.artifacts.encoders import StoredEncoder
from cdnet.artifacts.imported_features import open_imported, parquet_reader
from cdnet.artifacts.lineage import Lineage
from cdnet.artifacts.own_origin import own_origin
from cdnet.config.encoders import DESCRIPTION_FILE
from cdnet.config.tiling import StoredTiling, TilingSettings
from cdnet.errors import Corrupt, Refusal
from cdnet.exchange.origin import Origin, common_origin
from cdnet.graph.run import Run
from cdnet.mil.bags import BagInfo
from cdnet.store import copies, integrity
from cdnet.store.records import Record
from cdnet.store.storage import Storage
from cdnet.store.uris import absolute, is_file, join, local_path, parent, unchecked_paths
from cdnet.wording import count, examples

FILE = "feature_set.json"


class SlideEntry(BaseModel):
    slide_id: str
    slide: str
    """The digest of the slide's files."""
    mpp: float
    file: str
    rows: int
    content: str
    in_regions: bool | None = None
    """Whether only the regions of `cohort.regions` were tiled. None in a set that does not say."""
    mask_is_edited: bool = False
    """Whether the tissue came from a file in `cohort.masks` that a user drew or corrected."""
    colour: list[float] | None = None
    """The means of red, green and blue in its patches, and then their standard deviations. None in an older set."""


class EditedEntry(BaseModel):
    """A slide that was drawn on or excluded in the viewer. It is also a member, unless it was left with no features."""

    slide_id: str
    slide: str
    strokes: str | None
    """A digest of the strokes."""
    excluded: str | None
    unedited: SlideEntry | None
    """Its features as they were before the edits, if it had any."""


class FeatureSet(Record):
    """The list of a cohort's feature files. Paths in its own store are relative, so that the store can be moved."""

    FORMAT = "feature set"
    VERSION = 2
    encoder: StoredEncoder
    tiling: StoredTiling
    slides: str
    members: list[SlideEntry]
    edited: list[EditedEntry] = []


@dataclass(frozen=True)
class Features:
    bags: dict[str, BagInfo]
    encoder: StoredEncoder | None = None
    tiling: TilingSettings | None = None
    slides_table: str | None = None
    members: dict[str, SlideEntry] = field(default_factory=dict)
    maker: str | None = None
    """The digest of the encoder, which cdnet's files carry even outside a set."""
    path_of: Callable[[str], Path] = local_path
    """Returns the local path of a bag's file."""
    origins: dict[str, Origin] = field(default_factory=dict)
    """The origin that each slide's file states. Empty for a feature set."""
    empty: list[str] = field(default_factory=list)
    """The slides whose file has no rows."""
    edited: dict[str, EditedEntry] = field(default_factory=dict)
    unedited_bags: dict[str, BagInfo] = field(default_factory=dict)
    """The bags of the `edited` slides, as they were before."""

    @property
    def slide_ids(self) -> list[str]:
        """The slides that have features, or would have without the edits. The split counts them all."""
        return [*self.bags, *(name for name in self.edited if name not in self.bags)]

    @cached_property
    def without_edits(self) -> Self:
        """These features with the `bags` that they had before the viewer's edits."""
        untouched = {name: bag for name, bag in self.bags.items() if name not in self.edited}
        return replace(self, bags=untouched | self.unedited_bags)

    @cached_property
    def set_origin(self) -> Origin:
        """The origin of a feature set. Only the digest is known if its encoder's folder has been removed."""
        if self.encoder and self.tiling and is_file(join(self.encoder.uri, DESCRIPTION_FILE)):
            return own_origin(self.encoder, self.tiling)
        return Origin(maker=self.maker)

    def origin(self, declared: Origin, mpp_of: Callable[[str], float | None]) -> Origin:
        """Returns the slides' common origin. `declared` comes from the user, and `mpp_of` gives a slide's scale."""
        if self.encoder:
            return self.set_origin
        return common_origin(
            {name: stated.on_slide_of(mpp_of(name)).completed_by(declared) for name, stated in self.origins.items()}
        )

    def warn_of_empty(self, warn: Callable[[str], None]) -> None:
        if self.empty:
            warn(f"{count(len(self.empty), 'slide')} with an empty feature file, left out: {examples(self.empty)}")

    def slide_content(self, slide_id: str) -> str:
        if slide_id in self.edited:
            return self.edited[slide_id].slide
        return self.members[slide_id].slide if self.members else self.bags[slide_id].content

    def in_regions(self, slide_id: str) -> bool | None:
        entry = self._entry(slide_id)
        return entry.in_regions if entry else None

    def mask_is_edited(self, slide_id: str) -> bool:
        entry = self._entry(slide_id)
        return bool(entry and entry.mask_is_edited)

    def _entry(self, slide_id: str) -> SlideEntry | None:
        edited = self.edited.get(slide_id)
        return self.members.get(slide_id) or (edited.unedited if edited else None)

    @cached_property
    def colours(self) -> dict[str, list[float]]:
        """Each slide's colour. It is empty unless every slide has one, as in imported features and in an older set."""
        measured = {name: member.colour for name, member in self.members.items() if member.colour}
        return measured if len(measured) == len(self.members) else {}

    def lineage(self, run: Run) -> Lineage:
        return Lineage.of_encoder(run, self.encoder.uri if self.encoder else None, self.maker)

    def refuse_other_scale(self, sheet_mpp: Mapping[str, float | None]) -> None:
        for slide_id, member in self.members.items():
            mpp = sheet_mpp.get(slide_id)
            if mpp and not math.isclose(mpp, member.mpp, rel_tol=0.01):
                raise Refusal(
                    f"The features of slide {slide_id} were made at {member.mpp:g} µm per pixel, but the sheet "
                    f"says {mpp:g}. Embed again with the same --labels and settings."
                )


def feature_set_file(uri: str) -> str | None:
    """Returns the file of the feature set that `uri` names, or None if it names imported features."""
    if uri.lower().endswith(".json"):
        return uri
    return join(uri, FILE) if is_file(join(uri, FILE)) else None


def open_features(uri: str, store: Storage | None = None, remember: bool = False) -> Features:
    """Imported features are read whole, unless `store` has their index. With `remember`, it is then stored there."""
    uri = absolute(uri)
    if file := feature_set_file(uri):
        return _open_set(file)
    found = open_imported(uri, store, remember)
    origins = {slide_id: found.origins[bag.file] for slide_id, bag in found.bags.items()}
    maker = next(iter(origins.values())).maker
    return Features(found.bags, maker=maker, path_of=found.path_of, origins=origins, empty=found.empty)


def _open_set(uri: str) -> Features:
    listed = FeatureSet.load(local_path(uri))
    resolve = partial(join, parent(uri))
    unedited = [entry.unedited for entry in listed.edited if entry.unedited]

    @cache
    def fetched() -> dict[str, integrity.Expected]:
        """Fetches all the files in parallel, when the first one is read."""
        entries = {resolve(entry.file): entry for entry in (*listed.members, *unedited)}
        found = zip(entries, unchecked_paths([*entries]), entries.values(), strict=True)
        return {file: integrity.Expected(file, path, member.content) for file, path, member in found}

    def path_of(file: str) -> Path:
        expected = fetched()[file]
        copies.restore(file)
        try:
            integrity.require([expected])
        except Corrupt:
            # This finds all the damaged files now, instead of one per run. A released file was found intact.
            integrity.require([each for each in fetched().values() if not copies.is_released(each.uri)])
            raise
        return expected.path

    read = parquet_reader(path_of)

    def bags_of(entries: list[SlideEntry]) -> dict[str, BagInfo]:
        return {entry.slide_id: BagInfo(resolve(entry.file), entry.rows, entry.content, read) for entry in entries}

    return Features(
        bags=bags_of(listed.members),
        edited={entry.slide_id: entry for entry in listed.edited},
        unedited_bags=bags_of(unedited),
        encoder=StoredEncoder(resolve(listed.encoder.uri), listed.encoder.content),
        tiling=listed.tiling,
        slides_table=resolve(listed.slides),
        members={member.slide_id: member for member in listed.members},
        maker=listed.encoder.content,
        path_of=path_of,
    )
