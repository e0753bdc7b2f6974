"""A model: one folder of safetensors and JSON that turns slides into predictions."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from cdnet.artifacts import encoders
from cdnet.artifacts.compatibility import check_origin
from cdnet.artifacts.lineage import Lineage
from cdnet.cohort.splits import Case
from cdnet.cohort.text import normalize_name
from cdnet.config.encoders import PatchLayout
from cdnet.config.evaluation import MilSettings
from cdnet.config.settings import Settings
from cdnet.config.tiling import TilingSettings
from cdnet.errors import Refusal
from cdnet.exchange.origin import Origin
from cdnet.mil.calibration import Calibration, clear_class, reported_class
from cdnet.store.keys import file_digest
from cdnet.store.records import Record
from cdnet.store.uris import is_file, join, local_path, local_paths

CARD, CLASSIFIER, REFERENCE = "model.json", "classifier.safetensors", "reference.safetensors"


class ModelCard(Record):
    FORMAT = "model"
    VERSION = 2
    target: str | None = None
    """The sheet's column that it learnt to predict. Version 1 does not record it."""
    origin: Origin = Origin()
    """Of the features that it learnt from."""
    classes: list[str]
    calibration: Calibration
    mil: MilSettings
    encoder: str | None
    """The digest of the encoder in the same folder; None if the features were made elsewhere."""
    tiling: TilingSettings | None
    within_regions: bool = False
    """Whether most of its training slides were tiled only within the regions of `cohort.regions`."""
    learnt_from: Lineage
    """By the classifier and by its encoder."""
    validation_loss: list[list[float]]
    """By epoch, of each classifier in the ensemble."""
    classifier: str | None = None
    """The digest of its file, if the model records it."""

    @classmethod
    def at(cls, uri: str) -> Self:
        return cls.load(local_path(join(uri, CARD)))

    @property
    def members(self) -> int:
        return len(self.validation_loss[0])

    @property
    def positive(self) -> int | None:
        if self.calibration.positive is not None:
            return self.calibration.positive
        return reported_class(self.classes, self.mil)

    @property
    def positive_class(self) -> str | None:
        return None if self.positive is None else self.classes[self.positive]

    @property
    def clear(self) -> int | None:
        """In a detection task, the class of a slide in which nothing is found."""
        return clear_class(self.classes, self.mil)

    @property
    def patient_rule(self) -> str:
        return "the mean of their slides" if self.clear is None else "their most suspicious slide"

    def check_folder(self, uri: str) -> None:
        """Refuses a model that cannot read slides, or whose parts do not belong together."""
        if not self.encoder:
            raise Refusal(f"The model {uri} was trained on features made elsewhere, so it has no encoder for slides.")
        if encoders.StoredEncoder.at(uri).content != self.encoder:
            raise Refusal(f"The encoder in {uri} is damaged, or not the one that its classifier was trained on.")
        if not is_file(join(uri, CLASSIFIER)):
            raise Refusal(f"The model {uri} has no {CLASSIFIER}.")
        self.check_classifier(uri)

    def check_classifier(self, uri: str) -> None:
        """A store's manifest guards both files. The card's own digest goes wherever the folder is copied."""
        classifier, _ = local_paths([join(uri, CLASSIFIER), join(uri, REFERENCE)])
        if self.classifier and classifier.is_file() and file_digest(classifier) != self.classifier:
            raise Refusal(f"The classifier in {uri} is damaged, or another model's. Copy the model again.")

    def check_features(self, origin: Origin, tiling: TilingSettings | None, warn: Callable[[str], None]) -> None:
        """Refuses stored features that were not made as the model's own were."""
        check_origin(Origin(maker=self.encoder) if self.encoder else self.origin, origin, warn)
        if tiling:
            self._check_tiling(tiling, set(TilingSettings.model_fields))

    def encoder_parts(self, uri: str) -> list[dict[str, Any]]:
        """The description of each network in the encoder; none if the features were made elsewhere."""
        return encoders.described(uri) if self.encoder else []

    def rows_per_tile(self, uri: str) -> int:
        return max((PatchLayout.of(part).rows for part in self.encoder_parts(uri)), default=1)

    def spell(self, case: Case) -> Case:
        """The case with its label as the model spells it."""
        for name in self.classes:
            if normalize_name(name) == normalize_name(case.label):
                return replace(case, label=name)
        raise Refusal(f"Slide {case.slide_id} has the label {case.label}; the model knows {', '.join(self.classes)}.")

    def save(self, folder: Path, encoder: encoders.StoredEncoder | None) -> None:
        (folder / CARD).write_bytes(self.dump())
        if encoder:
            for name in encoders.FILES:
                shutil.copyfile(local_path(join(encoder.uri, name)), folder / name)

    def settings_for_new_slides(self, settings: Settings) -> Settings:
        """New slides are tiled as the model's were, except that a scale override belongs to its own slides."""
        assert self.tiling
        self._check_tiling(settings.tiling, settings.tiling.model_fields_set)
        return settings.model_copy(update={"tiling": self.tiling.model_copy(update={"mpp": settings.tiling.mpp})})

    def _check_tiling(self, tiling: TilingSettings, names: set[str]) -> None:
        for name in sorted(names - {"mpp"}) if self.tiling else ():
            if (asked := getattr(tiling, name)) != (own := getattr(self.tiling, name)):
                raise Refusal(f"The model was trained with tiling.{name}={own}; it cannot predict with {asked}.")
