"""Runs detail blocks through the Triton kernels, with gradients for the blocks' ordinary parameters."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from cdnet.models import detail_kernels as kernels
from cdnet.models import gpu
from cdnet.models.layers import Block

CELLS_AT_ONCE = 4
WARPS = 4


class Kernel(NamedTuple):
    """A Triton kernel, and how many copies of it (programs) run at once."""

    function: Any
    programs_per_multiprocessor: int

    def max_programs(self, device: torch.device) -> int:
        multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
        return self.programs_per_multiprocessor * multiprocessors

    def programs(self, x: Tensor) -> int:
        return min(self.max_programs(x.device), triton.cdiv(len(x), CELLS_AT_ONCE))

    def launch(self, x: Tensor, *tensors: Tensor) -> None:
        grid = (self.programs(x),)
        with torch.cuda.device_of(x):
            self.function[grid](x, *tensors, 16 * len(x), G=CELLS_AT_ONCE, num_warps=WARPS, num_stages=1)


# Each pair is the forward and the backward kernel. The numbers of programs are the best found on an H100.
ATTENTION = Kernel(kernels.attention_forward, 8), Kernel(kernels.attention_backward, 4)
MLP = Kernel(kernels.mlp_forward, 16), Kernel(kernels.mlp_backward, 4)


class _HalfBlock(torch.autograd.Function):
    """A block's attention or its MLP. Matrix products run in the type of `x`, and everything else in float32.

    Only the input is saved: the backward kernel computes the rest again.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrices: Tensor, bias: Tensor, pair: tuple[Kernel, Kernel]) -> Tensor:
        forward_kernel, ctx.kernel = pair
        matrices = matrices.to(x.dtype).contiguous()
        y = torch.empty_like(x)
        forward_kernel.launch(x, matrices, bias.contiguous(), y)
        ctx.save_for_backward(x, matrices)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, matrices = ctx.saved_tensors
        dy = dy.contiguous()
        dx = torch.empty_like(x)
        partial_sums = x.new_empty((ctx.kernel.programs(x), *matrices.shape), dtype=torch.float32)
        ctx.kernel.launch(x, matrices, dy, dx, partial_sums)
        dbias = dy.flatten(1).sum(0, dtype=torch.float32).view(16, 24).sum(0)
        return dx, partial_sums.sum(0), F.pad(dbias, (0, 8)), None


def pack(blocks: Sequence[Block]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Folds LayerNorm's scale and shift, the input biases and the attention scale into padded matrices.

    Returns, for all L blocks at once: q, k, v and the projection (L, 4, 32, 32), the projection's bias (L, 32),
    three slices each of fc1 and fc2 (L, 6, 32, 32), and fc2's bias (L, 32).
    """

    def stacked(name: str) -> Tensor:
        return torch.stack([block.get_parameter(name) for block in blocks]).float()

    def after_norm(norm: str, linear: str) -> Tensor:
        """Returns (L, 32, out). Rows 0 to 23 multiply the normalised token, and row 24 the constant 1."""
        weight = stacked(f"{linear}.weight").mT
        bias = (weight * stacked(f"{norm}.bias")[..., None]).sum(1) + stacked(f"{linear}.bias")
        scaled = weight * stacked(f"{norm}.weight")[..., None]
        return F.pad(torch.cat([scaled, bias[:, None]], 1), (0, 0, 0, 7))

    qkv = after_norm("norm1", "qkv").unflatten(2, (3, 4, 6))  # Each of the 4 heads is padded from 6 columns to 8.
    qkv = F.pad(qkv, (0, 2)).flatten(3).transpose(1, 2)
    out = stacked("proj.weight").mT.unflatten(1, (4, 6))
    out = F.pad(out, (0, 8, 0, 2)).reshape(-1, 1, 32, 32)
    up = after_norm("norm2", "fc1").unflatten(2, (3, 32)).transpose(1, 2)
    down = F.pad(stacked("fc2.weight").mT, (0, 8)).unflatten(1, (3, 32))
    return (
        torch.cat([qkv[:, :1] * 6**-0.5, qkv[:, 1:], out], 1),
        F.pad(stacked("proj.bias"), (0, 8)),
        torch.cat([up, down], 1),
        F.pad(stacked("fc2.bias"), (0, 8)),
    )


def fused_stream(tokens: Tensor, blocks: Sequence[Block]) -> Iterator[Tensor]:
    """Yields the tokens (cells, 16, 24) after each block in turn, in the type that they came in."""
    tokens = tokens.contiguous()
    for attention, attention_bias, mlp, mlp_bias in zip(*pack(blocks), strict=True):
        tokens = _HalfBlock.apply(tokens, attention, attention_bias, ATTENTION)
        tokens = _HalfBlock.apply(tokens, mlp, mlp_bias, MLP)
        yield tokens


def check_kernels(device: torch.device) -> None:
    """Raises an error unless the kernels' output and gradients are close to those of PyTorch's block."""
    # Every program's loop repeats, as in real work, and the last pass is partial. That is 21,123 cells on an H100.
    programs = max(kernel.max_programs(device) for kernel in (*ATTENTION, *MLP))
    cells = 5 * programs // 2 * CELLS_AT_ONCE + 3
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            block = Block(24, 4).to(device)
            x, dy = torch.randn(2, cells, 16, 24).to(device)
        x = x.clone().requires_grad_()

        def results(y: Tensor) -> list[Tensor]:
            """Gives each cell a row of its own, so that one wrong cell is not lost among thousands of right ones."""
            dx, *weight_gradients = torch.autograd.grad(y, [x, *block.parameters()], dy)
            rows = [gradient.reshape(1, -1) for gradient in weight_gradients]
            return [(y - x).flatten(1), dx.flatten(1), *rows]

        (fused,) = fused_stream(x.to(gpu.FAST_DTYPE), [block])
        for got, wanted in zip(results(fused.float()), results(block(x)), strict=True):
            error = ((got - wanted).norm(dim=1) / wanted.norm(dim=1)).max().item()
            if not error < 0.1:
                raise ArithmeticError(f"their relative error is {error:.2g}")
