"""The order of the stages. It is written here and nowhere else."""

from collections.abc import Collection
from typing import Literal

Command = Literal["tile", "pretrain", "embed", "run", "evaluate", "predict", "study"]
Phase = Literal[
    "encoder", "tiling", "pretraining", "fusion", "embedding", "evaluation", "promotion", "study", "prediction"
]

STAGES: dict[str, Phase] = {
    "resolve_encoder": "encoder",
    "tile": "tiling",
    "survey": "tiling",
    "pack": "pretraining",
    "pretrain": "pretraining",
    "fuse": "fusion",
    "embed": "embedding",
    "collect": "embedding",
    "evaluate": "evaluation",
    "report": "evaluation",
    "promote": "promotion",
    "compare": "study",
    "predict": "prediction",
    "heatmap": "prediction",
    "deliver": "prediction",
}
"""Each stage, by the name of its module in `cdnet.stages`, with the phase that it belongs to."""

COMMANDS: dict[Command, set[Phase]] = {
    "tile": {"tiling"},
    "pretrain": {"tiling", "pretraining"},
    "embed": {"encoder", "tiling", "embedding"},
    "evaluate": {"evaluation"},
    "run": {"encoder", "tiling", "pretraining", "embedding", "evaluation", "promotion"},
    "study": {"encoder", "tiling", "pretraining", "fusion", "embedding", "evaluation", "study"},
    "predict": {"encoder", "tiling", "embedding", "prediction"},
}
"""The phases that each command may need. A plan leaves out those whose result the user has given."""


def stage_names(phases: Collection[Phase]) -> list[str]:
    """Returns the stages of these phases, in order."""
    return [name for name, phase in STAGES.items() if phase in phases]


def position(stage: str) -> int:
    return list(STAGES).index(stage)


def runs_for_each_target(stage: str) -> bool:
    """Whether the stage is about one slide classifier, so that it is repeated for each target or row of a study."""
    return STAGES[stage] in ("evaluation", "promotion")


def runs_in_children(command: Command, stage: str) -> bool:
    """Whether every run of this command leaves the stage to child runs, as a study does."""
    return command == "study" and (stage == "pretrain" or runs_for_each_target(stage))
