"""A model: one folder of safetensors and JSON that turns slides into predictions."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from cdnet.artifacts import encoders
from cdnet.artifacts.compatibility import check_origin
from cdnet.artifacts.lineage import Lineage
from cdnet.artifacts.own_origin import own_origin
from cdnet.config.cohort import CohortSettings
from cdnet.config.evaluation import MilSettings
from cdnet.config.settings import Settings
from cdnet.config.task import TaskSettings
from cdnet.config.tiling import StoredTiling, TilingSettings
from cdnet.errors import Refusal
from cdnet.exchange.origin import Origin
from cdnet.geometry import TILE_UM
from cdnet.mil.covariates import Covariate
from cdnet.store.keys import file_digest
from cdnet.store.records import Record
from cdnet.store.uris import is_file, join, local_path, local_paths
from cdnet.tasks import TASKS
from cdnet.tasks.base import Task
from cdnet.tasks.predictions import Calibration

CARD = "model.json"
CLASSIFIER = "classifier.safetensors"
REFERENCE = "reference.safetensors"


class ModelCard(Record):
    """The content of a model's model.json."""

    FORMAT = "model"
    VERSION = 2
    target: str | None = None
    """The label column that the model predicts. Version 1 does not record it."""
    origin: Origin = Origin()
    """The encoder and scale of the training features."""
    task_settings: TaskSettings = TaskSettings()
    classes: list[str]
    """Empty for regression and survival."""
    sheet_settings: dict[str, Any] = {}
    """The `cohort` settings that say how its labels were read, and that also apply to the sheet of new slides."""
    covariates: list[Covariate] = []
    calibration: Calibration
    baselines: dict[str, Calibration] = {}
    """The calibration of each other method that the classifier's file can score."""
    mil: MilSettings
    encoder: str | None
    """The digest of the encoder in the same folder; None if the features were made elsewhere."""
    tiling: StoredTiling | None
    within_regions: bool = False
    """Whether most of its training slides were tiled only within the regions of `cohort.regions`."""
    learnt_from: Lineage
    """The slides and patients that the classifier or its encoder learnt from."""
    validation_loss: list[list[float]]
    """For each epoch, the loss of each classifier in the ensemble."""
    classifier: str | None = None
    """The digest of the classifier's file. Older models do not record it."""

    @classmethod
    def at(cls, uri: str) -> Self:
        return cls.load(local_path(join(uri, CARD)))

    @property
    def members(self) -> int:
        return len(self.validation_loss[0])

    @property
    def task(self) -> Task:
        mil = self.mil
        if self.calibration.positive is not None:  # Its output stands for that class, whatever the names suggest today.
            mil = mil.model_copy(update={"positive_class": self.classes[self.calibration.positive]})
        return TASKS[self.task_settings.kind](self.classes, self.task_settings, mil)

    @property
    def threshold(self) -> float | None:
        """The probability of the positive class from which that class is predicted."""
        positive = self.task.positive_class
        if positive is None:
            return None
        return (self.calibration.cutoffs or (0.5, 0.5))[self.classes.index(positive)]

    def check_folder(self, uri: str) -> None:
        """Refuses a model that cannot read slides, or whose parts do not belong together."""
        if not self.encoder:
            raise Refusal(
                f"The model {uri} was trained on features made elsewhere, so it has no encoder for slides. "
                "Give it --features instead."
            )
        if encoders.StoredEncoder.at(uri).content != self.encoder:
            raise Refusal(
                f"The encoder in {uri} is damaged, or not the one that its classifier was trained on. "
                "Copy the model again."
            )
        if not is_file(join(uri, CLASSIFIER)):
            raise Refusal(f"The model {uri} has no {CLASSIFIER}. Copy its whole folder again.")
        self.check_classifier(uri)

    def check_classifier(self, uri: str) -> None:
        """Refuses a classifier whose digest is not the card's. This also works on a copy outside any store."""
        # Fetching from a store also verifies both files against its manifest.
        classifier, _ = local_paths([join(uri, CLASSIFIER), join(uri, REFERENCE)])
        if self.classifier and classifier.is_file() and file_digest(classifier) != self.classifier:
            raise Refusal(f"The classifier in {uri} is damaged, or another model's. Copy the model again.")

    def check_features(
        self, uri: str, origin: Origin, tiling: TilingSettings | None, warn: Callable[[str], None]
    ) -> None:
        """Refuses stored features that were made differently from the model's training features."""
        if tiling:  # The origins settle `patch_px`, whose default is the same as stating the encoder's own size.
            remedy = "These features were made with that value. Give the slides, or embed them with the model's."
            self._check_tiling(tiling, set(TilingSettings.model_fields) - {"patch_px", "min_focus"}, remedy)
        if self.encoder and origin.maker == self.encoder and not origin.patch_um:
            # cdnet's files state no size only if they are older than the setting.
            origin = own_origin(encoders.StoredEncoder(uri, self.encoder), tiling or TilingSettings())
        own_name = "+".join(part["name"] for part in self.encoder_parts(uri))
        if not origin.maker and origin.encoder == own_name:  # The user has said that the model's encoder made them.
            origin = replace(origin, maker=self.encoder)
        check_origin(self.trained_on(uri), origin, warn)
        if tiling and self.tiling and tiling.min_focus < self.tiling.min_focus:
            warn(
                f"The model was trained with tiling.min_focus={self.tiling.min_focus:g}, and these features were made "
                f"with {tiling.min_focus:g}, so they may include blurred patches. To leave those out, give the slides."
            )

    def trained_on(self, uri: str) -> Origin:
        """Returns the origin of the training features. Older models record it only in their encoder and tiling."""
        if not self.encoder:
            return self.origin
        return own_origin(encoders.StoredEncoder(uri, self.encoder), self.tiling or TilingSettings())

    def encoder_parts(self, uri: str) -> list[dict[str, Any]]:
        """Returns the description of each network in the encoder, or none if the features were imported."""
        return encoders.described(uri) if self.encoder else []

    def rows_per_tile(self, uri: str) -> float:
        """Returns how many rows of features an area the size of a standard tile gives.

        For imported features, each row counts as a tile.
        """
        if not (self.encoder and self.tiling):
            return 1
        patch_um = self.trained_on(uri).patch_um or TILE_UM
        return (TILE_UM / (patch_um * (1 - self.tiling.overlap))) ** 2

    def describe_patches(self, uri: str) -> str:
        origin = self.trained_on(uri)
        if not (self.tiling and origin.patch_um and origin.mpp):
            return origin.scale
        overlap = f"{self.tiling.overlap:.0%} overlap" if self.tiling.overlap else "no overlap"
        return f"{origin.scale} ({round(origin.patch_um / origin.mpp)} px), with {overlap}"

    def save(self, folder: Path, encoder: encoders.StoredEncoder | None) -> None:
        (folder / CARD).write_bytes(self.dump())
        if encoder:
            for name in encoders.FILES:
                shutil.copyfile(local_path(join(encoder.uri, name)), folder / name)

    def settings_for_sheets(self, settings: Settings) -> Settings:
        """Returns the settings with the model's task and covariates. The user may rename its other columns."""
        cohort = settings.cohort
        inherited = {name: value for name, value in self.sheet_settings.items() if not getattr(cohort, name)}
        if cohort.event_column not in (None, self.sheet_settings.get("event_column")):
            inherited.pop("event_values", None)  # Another column may be coded in another way.
        own = cohort.model_dump(exclude_unset=True) | inherited
        cohort = CohortSettings(**own | {"covariates": [covariate.name for covariate in self.covariates]})
        # The kind is set explicitly, since the model has already settled what its labels are.
        task = TaskSettings(**self.task_settings.model_dump())
        return settings.model_copy(update={"task": task, "cohort": cohort})

    def settings_for_new_slides(self, settings: Settings) -> Settings:
        """Returns the settings with the model's tiling. `tiling.mpp` is kept, since it describes the new slides."""
        assert self.tiling
        self._check_tiling(settings.tiling, settings.tiling.model_fields_set, "Use the model's value.")
        tiling = self.tiling.model_copy(update={"mpp": settings.tiling.mpp})
        return settings.model_copy(update={"tiling": tiling})

    def _check_tiling(self, tiling: TilingSettings, names: set[str], remedy: str) -> None:
        if not self.tiling:
            return
        for name in sorted(names - {"mpp"}):
            trained = getattr(self.tiling, name)
            asked = getattr(tiling, name)
            if asked != trained:
                raise Refusal(
                    f"The model was trained with tiling.{name}={trained}; it cannot predict with {asked}. {remedy}"
                )
