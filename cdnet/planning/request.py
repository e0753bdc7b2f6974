"""What the user asked for."""

import math
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from cdnet.artifacts import encoders
from cdnet.config.settings import Settings
from cdnet.config.variants import Variant
from cdnet.errors import Refusal
from cdnet.exchange.origin import Origin
from cdnet.graph.order import COMMANDS, Command
from cdnet.graph.plan import Plan, PlannedTarget, StudyDesign
from cdnet.planning.study import design_study
from cdnet.planning.targets import check_targets, require_one_target
from cdnet.store.uris import absolute


@dataclass(frozen=True)
class Request:
    goal: Command
    store: str
    settings: Settings
    slides: Sequence[str] = ()
    labels: str | Sequence[str] | None = None
    encoders: Sequence[str] = ()
    """For a study, these are the ones that it compares."""
    table: str | None = None
    """The table of the paper that a study fills."""
    variants: Sequence[Variant] = ()
    """The settings of the slide classifier that a study compares."""
    features: str | None = None
    features_encoder: str | None = None
    patch_um: float | None = None
    model: str | None = None
    """To predict with. With None, it is the model in use."""
    target: str | None = None
    project: str | None = None
    shards: int = 1
    gpus: int | None = None

    @property
    def sheets(self) -> Sequence[str]:
        return [self.labels] if isinstance(self.labels, str) else self.labels or []

    @property
    def declared(self) -> Origin:
        """What the user says of features whose files do not."""
        if self.patch_um is not None and not 0 < self.patch_um < math.inf:
            raise Refusal(f"--patch-um is a length in µm, not {self.patch_um}.")
        return Origin(encoder=self.features_encoder or None, patch_um=self.patch_um)


def new_plan(request: Request) -> Plan:
    if request.shards < 1:
        raise Refusal(f"A run needs at least one shard, not {request.shards}.")
    check_targets(request.settings)
    if request.goal != "predict":  # A model brings its own kind of task.
        refuse_survival_columns(request.settings)
    study = _study(request) if request.goal == "study" else None
    given = study.given if study else request.encoders
    plan = Plan(
        run_id=f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:6]}",
        goal=request.goal,
        store=absolute(request.store),
        settings=request.settings,
        slides=[],
        encoders=list(dict.fromkeys(map(encoders.check, given))),
        shards=request.shards,
        gpus=request.gpus,
        study=study,
    )
    names = request.settings.cohort.targets
    if len(names) == 1:
        plan.target = names[0] if "evaluation" in COMMANDS[request.goal] else None
    elif request.sheets and plan.trains:
        plan.targets = [PlannedTarget(name=name) for name in names]
    return plan


def refuse_survival_columns(settings: Settings) -> None:
    if settings.task.kind != "survival" and (settings.cohort.time_column or settings.cohort.event_column):
        raise Refusal("cohort.time_column and cohort.event_column are for survival, so set task.kind=survival.")


def _study(request: Request) -> StudyDesign:
    require_one_target(request.settings, "A study takes one target")
    if request.features and request.encoders:
        raise Refusal("--encoder and --table need --slides. A study of --features compares what --vary names.")
    names = request.encoders or ([] if request.features else [request.settings.pretrain.encoder])
    return design_study(names, request.table, request.variants)
