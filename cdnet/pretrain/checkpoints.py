"""What a checkpoint of pre-training holds."""

import json
from dataclasses import asdict

import safetensors.torch
import torch
from torch import Tensor

from cdnet.pretrain.health import History
from cdnet.pretrain.objective import Objective


def restore(objective: Objective, data: bytes) -> tuple[int, History]:
    """Loads a checkpoint into `objective`. Returns the number of steps done, and their health record."""
    tensors = safetensors.torch.load(data)
    about = json.loads(tensors.pop("about").numpy().tobytes())
    moments: dict[int, dict[str, Tensor]] = {}
    for name in list(tensors):
        if name.startswith("optimiser."):
            _, index, key = name.split(".")
            moments.setdefault(int(index), {})[key] = tensors.pop(name).clone()
    objective.load_state_dict(tensors)
    objective.optimiser.load_state_dict(objective.optimiser.state_dict() | {"state": moments})
    return about["step"], History(**about["history"])


def snapshot(objective: Objective, step: int, history: History) -> dict[str, Tensor]:
    """Copies the training state on its device, so that the next step cannot change what is being written."""
    tensors = objective.state_dict()
    for index, moments in objective.optimiser.state_dict()["state"].items():
        tensors |= {f"optimiser.{index}.{key}": value for key, value in moments.items()}
    about = json.dumps({"step": step, "history": asdict(history)}).encode()
    tensors["about"] = torch.frombuffer(bytearray(about), dtype=torch.uint8)
    return {name: value.clone(memory_format=torch.contiguous_format) for name, value in tensors.items()}
