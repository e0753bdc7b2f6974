"""What `--features` may name: a feature set, or Parquet files made elsewhere."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from cdnet.config.tiling import TilingSettings
from cdnet.errors import Refusal
from cdnet.mil.bags import BagInfo, parquet_parts, survey_bags
from cdnet.stages.encoders import Stored
from cdnet.stages.lineage import Lineage
from cdnet.stages.run import Run
from cdnet.store import tables
from cdnet.store.records import Record
from cdnet.store.uris import absolute, is_file, join, local_path

FILE = "feature_set.json"


class Member(BaseModel):
    slide_id: str
    slide: str
    """The digest of the slide's files."""
    mpp: float
    file: str
    rows: int
    content: str


class FeatureSet(Record):
    """Places in the same store are relative to this file, so that the store can be moved."""

    FORMAT = "feature set"
    encoder: Stored
    tiling: TilingSettings
    slides: str
    members: list[Member]


@dataclass(frozen=True)
class Features:
    bags: dict[str, BagInfo]
    encoder: Stored | None = None
    tiling: TilingSettings | None = None
    slides_table: str | None = None
    members: dict[str, Member] = field(default_factory=dict)
    maker: str | None = None
    """The digest of the encoder, which our own Parquet files carry even outside a set."""

    def slide_content(self, slide_id: str) -> str:
        return self.members[slide_id].slide if self.members else self.bags[slide_id].content

    def lineage(self, run: Run) -> Lineage:
        return Lineage.of_encoder(run, self.encoder.uri if self.encoder else None, self.maker)

    def refuse_other_scale(self, asked: Mapping[str, float | None]) -> None:
        for slide_id, member in self.members.items():
            if (mpp := asked.get(slide_id)) and not math.isclose(mpp, member.mpp, rel_tol=0.01):
                raise Refusal(
                    f"The features of slide {slide_id} were made at {member.mpp:g} µm per pixel, but the sheet or "
                    f"tiling.mpp says {mpp:g}. Embed again with the same --labels and settings."
                )


def relative(uri: str, folder: Path, store: str) -> str:
    return os.path.relpath(uri, folder) if Path(uri).is_relative_to(store) else uri


def from_set(uri: str, store: str) -> str:
    """How a feature set, which lies at STORE/STAGE/KEY/ATTEMPT, names a place."""
    inside = store.rstrip("/") + "/"
    return "../../../" + uri.removeprefix(inside).rstrip("/") if uri.startswith(inside) else uri


def open_features(uri: str) -> Features:
    uri = absolute(uri)
    if uri.lower().endswith(".json"):
        return _open_set(uri)
    if is_file(join(uri, FILE)):
        return _open_set(join(uri, FILE))
    if not (path := local_path(uri)).exists():
        raise Refusal(f"There are no features at {uri}: no such file or folder.")
    found = (file for file in path.rglob("*") if file.suffix.lower() in (".parquet", ".pq") and file.is_file())
    files = [path] if path.is_file() else sorted(file for file in found if not file.name.startswith("."))
    makers = {tables.table_facts(file).get("encoder"): file for file in files}
    if len(makers) > 1:
        one, other, *_ = makers.values()
        raise Refusal(f"{one} and {other} come from different encoders, so their features cannot be compared.")
    if not (bags := survey_bags([str(file) for file in files], _parquet)):
        raise Refusal(f"{uri} holds no features. Give a feature set, a Parquet file or a folder of Parquet files.")
    return Features(bags, maker=next(iter(makers)))


def _open_set(uri: str) -> Features:
    def place(name: str) -> str:
        return join(uri, "..", name) if name.startswith("../") else name

    listed = FeatureSet.load(local_path(uri))
    return Features(
        bags={m.slide_id: BagInfo(place(m.file), m.rows, m.content, _parquet) for m in listed.members},
        encoder=Stored(place(listed.encoder.uri), listed.encoder.content),
        tiling=listed.tiling,
        slides_table=place(listed.slides),
        members={member.slide_id: member for member in listed.members},
        maker=listed.encoder.content,
    )


def _parquet(uri: str) -> Iterator[tuple[str, np.ndarray]]:
    tables.table_facts(path := local_path(uri))
    return parquet_parts(path)
