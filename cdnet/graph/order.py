"""The order of the stages. It is written here and nowhere else."""

from collections.abc import Collection
from typing import Literal

Command = Literal["tile", "pretrain", "embed", "run", "evaluate", "predict", "study"]
Phase = Literal["encoder", "tiling", "pretraining", "embedding", "evaluation", "promotion", "study", "prediction"]

STAGES: dict[str, Phase] = {
    "resolve_encoder": "encoder",
    "tile": "tiling",
    "survey": "tiling",
    "pack": "pretraining",
    "pretrain": "pretraining",
    "fuse": "study",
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
    "study": {"encoder", "tiling", "pretraining", "embedding", "evaluation", "study"},
    "predict": {"encoder", "tiling", "embedding", "prediction"},
}
"""The phases that each command may need. A plan leaves out those whose result the user has given."""


def stage_names(phases: Collection[Phase]) -> list[str]:
    """Returns the stages of these phases, in order."""
    return [name for name, phase in STAGES.items() if phase in phases]


def position(stage: str) -> int:
    return list(STAGES).index(stage)


def runs_for_each_row(stage: str) -> bool:
    """Whether a study runs the stage in a child run for each encoder, and not once for all of them."""
    return stage == "pretrain" or STAGES[stage] == "evaluation"


def runs_in_children(command: Command, stage: str) -> bool:
    """Whether a run of this command leaves the stage to its child runs."""
    return command == "study" and runs_for_each_row(stage)
