"""A run's plan: all that is decided before the first stage starts."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple, Self

from pydantic import BaseModel, Field

from cdnet.cohort.splits import Case, Scheme
from cdnet.config.pretrain import TRAINED, PretrainSettings
from cdnet.config.settings import Settings
from cdnet.config.variants import Variant
from cdnet.exchange.origin import Origin
from cdnet.graph.order import COMMANDS, Command, Phase, runs_for_each_target, runs_in_children, stage_names
from cdnet.slides.strokes import Stroke
from cdnet.store.keys import digest
from cdnet.store.records import Record


class RunRecord(Record):
    """A document in a run's folder."""

    REMEDY = (
        "\nRestore it from a backup, or remove its run's folder. Later runs and `cdnet gc` then no longer keep that "
        "run's encoder and features."
    )


class PlannedSlide(BaseModel):
    slide_id: str
    content: str
    """A digest of the slide's files, or of its features if only those were given."""
    path: str = ""
    stamps: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    """Each file's state when `content` was taken: its size, and then its times or its generation."""
    unreadable: str | None = None
    """Why its files cannot be read."""
    mpp: float | None = None
    regions: str | None = None
    regions_content: str | None = None
    mask: str | None = None
    mask_content: str | None = None
    mask_is_edited: bool = False
    """Whether it has a mask that is not simply what `cdnet outlines` found on the whole slide."""
    strokes: list[Stroke] = []
    """What was drawn on its mask in the viewer."""
    strokes_content: str | None = None
    """A digest of the strokes, or of those that its given features were made with."""
    excluded: str | None = None
    """Why it was excluded in the viewer. It keeps its `case`, but is neither learnt from nor tested."""
    patient: str | None = None
    tissue: str | None = None
    """What the sheet says the sample is, such as normal or frozen."""
    case: Case | None = None
    """Its label and split, if it has a label. With several targets, the labels are in `Plan.targets` instead."""
    clinical: dict[str, str | None] = {}
    """Its value in each column of `cohort.covariates` and `cohort.subgroups`, or None where that is missing."""
    wanted: bool = True
    """False for a slide that the sheet leaves out, or that is excluded. Such a slide is only tiled and listed."""
    pretrains: bool = False
    """Whether pre-training may use it."""

    @property
    def size(self) -> int:
        """The bytes in all its files."""
        return sum(stamp[0] for stamp in self.stamps.values())

    @property
    def annotations_content(self) -> str | None:
        """A digest of its regions, its mask and its strokes, if it has any."""
        files = digest(self.regions_content, self.mask_content) if self.mask else self.regions_content
        return digest(files, "strokes", self.strokes_content) if self.strokes_content else files

    @property
    def is_edited(self) -> bool:
        """Whether it was drawn on or excluded in the viewer."""
        return bool(self.strokes_content or self.excluded)

    def unedited(self) -> Self:
        """Returns the slide as it was before the viewer's edits."""
        wanted = self.wanted or bool(self.case)
        return self.model_copy(update={"strokes": [], "strokes_content": None, "excluded": None, "wanted": wanted})


class PlannedTarget(BaseModel):
    """One of a run's several targets."""

    name: str
    labels: dict[str, str] = {}
    """The label of each slide that has one, by the slide's id."""
    warnings: list[str] = []


class StudyRow(NamedTuple):
    name: str
    encoder: int | None
    """Its place in `StudyDesign.rows`. None in a study of given features."""
    variant: Variant | None


class StudyDesign(Record):
    """What a study compares: each of its encoders with each variant of the classifier's settings."""

    FORMAT = "study design"
    rows: list[list[str]]
    """Each encoder's name, or the two names of a fusion. A study of given features has none."""
    table: str | None
    """The table of the paper whose figures are shown beside ours."""
    variants: list[Variant] = []

    @property
    def names(self) -> list[str]:
        return ["+".join(parts) for parts in self.rows]

    @property
    def crossed(self) -> list[StudyRow]:
        """The rows of the study's table."""
        encoders: list[int | None] = [*range(len(self.rows))] or [None]
        variants: list[Variant | None] = [*self.variants] or [None]
        rows = []
        for encoder, variant in product(encoders, variants):
            words = [None if encoder is None else self.names[encoder], variant.name if variant else None]
            rows.append(StudyRow(" ".join(filter(None, words)) or "features", encoder, variant))
        return rows

    @property
    def trained(self) -> list[str]:
        return [part for part in self._parts if part in TRAINED]

    @property
    def given(self) -> list[str]:
        return [part for part in self._parts if part not in TRAINED]

    @property
    def _parts(self) -> list[str]:
        return list(dict.fromkeys(part for parts in self.rows for part in parts))


class Plan(RunRecord):
    FORMAT = "plan"
    VERSION = 2
    run_id: str
    goal: Command
    store: str
    settings: Settings
    slides: list[PlannedSlide]
    encoders: list[str] = []
    """The encoders that the user gave."""
    keeps_encoder: bool = False
    """Whether `encoders` holds the project's earlier encoder, which `retrain.encoder` kept."""
    features: str | None = None
    origin: Origin | None = None
    """What made the `features`."""
    slide_paths: dict[str, str] = {}
    """The slides that were given beside the `features` to draw heat maps on, by the id that their features have."""
    model: str | None = None
    target: str | None = None
    """The label column that the run's model predicts."""
    targets: list[PlannedTarget] = []
    """Empty unless the run has several targets. Each of them then gets a child run."""
    project: str | None = None
    scheme: Scheme | None = None
    absent_patients: dict[str, str] = {}
    """The patient of each slide that the sheet lists and that was not found."""
    warnings: list[str] = []
    grave_warnings: list[str] = []
    """Those warnings, of any target, which say that the results may be too good."""
    shards: int = 1
    gpus: int | None = None
    """The GPUs that pre-training gets on a cluster. None if the run uses this machine."""
    aside: str | None = None
    """The folder that holds the run's own records, if its store is read-only."""
    study: StudyDesign | None = None
    parent: str | None = None
    """The id of the study, or of the run with several targets, that this run is a child of."""
    parent_targets: list[str] = []
    """The names of all the parent's targets, if this run is for one of several."""

    @property
    def phases(self) -> set[Phase]:
        """The command's phases, without those whose result was given."""
        skipped: set[Phase] = set()
        if self.features:
            skipped |= {"tiling", "fusion", "embedding"}
        if not self.encoders:
            skipped.add("encoder")
        if not self.pretrainings:
            skipped.add("pretraining")
        return COMMANDS[self.goal] - skipped

    @property
    def stages(self) -> list[str]:
        """The names of the run's stages, in order. A child run leaves the shared stages to its parent."""
        names = stage_names(self.phases)
        if not self.parent:
            return names
        return ["pretrain"] if self.goal == "pretrain" else list(filter(runs_for_each_target, names))

    @property
    def is_part_of_study(self) -> bool:
        return bool(self.parent) and not self.parent_targets

    @property
    def pretrainings(self) -> dict[str, PretrainSettings]:
        """The settings of each encoder that is to be pre-trained, by its name."""
        settings = self.settings.pretrain
        if self.study:
            return {name: settings.model_copy(update={"encoder": name}) for name in self.study.trained}
        if self.encoders or "pretraining" not in COMMANDS[self.goal]:
            return {}
        return {settings.encoder: settings}

    @property
    def encoder_rows(self) -> list[list[str]]:
        """The encoders to embed with, each as a list of one name or of the two names that a study joins."""
        if self.study:
            return self.study.rows
        return [[name] for name in self.encoders or self.pretrainings]

    @property
    def trains(self) -> bool:
        """Whether the run trains an encoder or a classifier."""
        return not self.phases.isdisjoint({"pretraining", "evaluation"})

    def leaves_to_children(self, stage: str) -> bool:
        return runs_in_children(self.goal, stage) or (bool(self.targets) and runs_for_each_target(stage))

    def for_target(self, target: PlannedTarget) -> Self:
        """Returns the plan that the run would have if this were its only target. It shares the target's `warnings`."""
        slides = []
        for slide in self.slides:
            label = target.labels.get(slide.slide_id)
            case = replace(slide.case, label=label) if slide.case and label else None
            slides.append(slide.model_copy(update={"case": case, "wanted": bool(case) and not slide.excluded}))
        fields = {
            "settings": self.settings.for_target(target.name),
            "slides": slides,
            "target": target.name,
            "targets": [],
            "warnings": target.warnings,
        }
        return self.model_copy(update=fields)

    def for_variant(self, variant: Variant | None) -> Self:
        """Returns the plan with the classifier's settings of a study's row."""
        settings = self.settings.model_copy(update={"mil": variant.mil}) if variant else self.settings
        return self.model_copy(update={"settings": settings})
