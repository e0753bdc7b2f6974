"""What the user asked for."""

import math
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from cdnet.artifacts import encoders
from cdnet.config.settings import Settings
from cdnet.errors import Refusal
from cdnet.exchange.origin import Origin
from cdnet.graph.order import COMMANDS, Command
from cdnet.graph.plan import Plan
from cdnet.planning.study import design_study
from cdnet.store.uris import absolute


@dataclass(frozen=True)
class Request:
    goal: Command
    store: str
    settings: Settings
    slides: Sequence[str] = ()
    labels: str | Sequence[str] | None = None
    encoders: Sequence[str] = ()
    """For a study, these are its rows."""
    table: str | None = None
    """The table of the paper that a study fills."""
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
    study = design_study(request.encoders, request.table) if request.goal == "study" else None
    given = study.given if study else request.encoders
    return Plan(
        run_id=f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:6]}",
        goal=request.goal,
        store=absolute(request.store),
        settings=request.settings,
        slides=[],
        encoders=list(dict.fromkeys(map(encoders.check, given))),
        target=request.settings.cohort.label_column if "evaluation" in COMMANDS[request.goal] else None,
        shards=request.shards,
        gpus=request.gpus,
        study=study,
    )
