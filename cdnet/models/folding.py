"""Speeds up a convolutional network on the CPU, by running a convolution, its batch norm and activation as one."""

import torch
from torch import Tensor, fx, nn
from torch.nn.utils import fuse_conv_bn_eval

from cdnet import compute
from cdnet.geometry import IMAGE_PX
from cdnet.models.wrapped import pooled_output

_ACTIVATIONS: dict[type, str] = {nn.ReLU: "relu", nn.Hardswish: "hardswish", nn.SiLU: "swish"}
_ROUNDING = 2e-5
"""The most by which float32 arithmetic in another order moves an output, relative to its length."""


@torch.no_grad()
def fold_batch_norms(model: nn.Module) -> nn.Module:
    """Returns a faster copy of the model for inference, or the model itself if the copy gives other numbers."""
    if not any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
        return model
    generator = torch.Generator().manual_seed(0)
    probe = torch.randn(1, IMAGE_PX, IMAGE_PX, 3, generator=generator).permute(0, 3, 1, 2)
    try:
        folded = _fold(model)
        expected = pooled_output(model, probe)
        if (pooled_output(folded, probe) - expected).norm() <= _ROUNDING * expected.norm():
            return folded
        reason = "that changes its features"
    except Exception as error:  # Tracing runs another library's code on proxies for tensors, so it may raise anything.
        reason = f"{type(error).__name__}: {error}"
    compute.fall_back(f"The encoder runs more slowly, because its batch norms cannot be folded ({reason}).")
    return model


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        """Traces into a module only if it contains a convolution."""
        return not any(type(layer) is nn.Conv2d for layer in m.modules() if layer is not m)


def _fold(model: nn.Module) -> nn.Module:
    folded = fx.GraphModule(model, _Tracer().trace(model))
    layers = dict(model.named_modules(remove_duplicate=False))

    def layer_of(node: fx.Node) -> nn.Module | None:
        return layers[str(node.target)] if node.op == "call_module" else None

    for node in list(folded.graph.nodes):
        layer = layer_of(node)
        if type(layer) is not nn.Conv2d or layer.padding_mode != "zeros" or isinstance(layer.padding, str):
            continue
        convolution = _FusedConvolution(layer)
        while len(node.users) == 1:
            (user,) = node.users
            absorbed = convolution.absorb(layer_of(user))
            if not absorbed:
                break
            user.replace_all_uses_with(node)
            folded.graph.erase_node(user)
        convolution.reorder_weight()
        node.target = f"folded_{node.name}"
        folded.add_module(node.target, convolution)
    folded.delete_all_unused_submodules()
    folded.recompile()
    return folded


class _FusedConvolution(nn.Module):
    """A convolution that oneDNN runs together with the batch norm and the activation that follow it."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self._layer = layer
        self._activation = "none"
        self._geometry = layer.padding, layer.stride, layer.dilation, layer.groups

    def absorb(self, following: nn.Module | None) -> bool:
        """Takes on the work of the layer that follows, if it can, and returns whether it did."""
        norm, activation = None, following
        if isinstance(following, nn.BatchNorm2d):  # timm's subclass holds the activation as well
            norm, activation = following, getattr(following, "act", nn.Identity())
        if type(activation) not in (nn.Identity, *_ACTIVATIONS) or self._activation != "none":
            return False
        if norm:
            self._layer = fuse_conv_bn_eval(self._layer, norm)
        self._activation = _ACTIVATIONS.get(type(activation), "none")
        return True

    def reorder_weight(self) -> None:
        """Puts the weight into oneDNN's layout. Call it after the last `absorb`."""
        self._weight = torch.ops.mkldnn._reorder_convolution_weight(self._layer.weight, *self._geometry)

    def forward(self, x: Tensor) -> Tensor:
        arguments = self._weight, self._layer.bias, *self._geometry, self._activation
        return torch.ops.mkldnn._convolution_pointwise(x, *arguments, [], "")
