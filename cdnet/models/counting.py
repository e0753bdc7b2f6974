"""Counts a network's work by running it on PyTorch's meta device, where tensors have shapes and no values."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from cdnet.config.workload import Workload
from cdnet.models.wrapped import pooled_output


def count_work(build: Callable[[], nn.Module], input_px: int) -> Workload:
    """`build` returns a model from images to vectors. No memory is taken for its weights."""
    activations = 0

    def count_output(layer: nn.Module, inputs: object, output: Tensor) -> None:
        nonlocal activations
        activations += output.numel()

    with torch.device("meta"), torch.no_grad():
        model = build().eval()
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                layer.register_forward_hook(count_output)
        with FlopCounterMode(display=False) as counter:
            vectors = pooled_output(model, torch.zeros(1, 3, input_px, input_px))
    weights = sum(weight.numel() for weight in model.parameters())
    return Workload(counter.get_total_flops() / 2, activations, weights, vectors.shape[1], input_px)
