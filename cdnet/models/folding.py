"""Speeds up a convolutional network on the CPU, by running a convolution, its batch norm and activation as one."""

from typing import Any

from torch import Tensor, fx, nn
from torch.nn.utils import fuse_conv_bn_eval

from cdnet.models.packed import PackedConvolution
from cdnet.models.rewriting import try_rewrite

_ACTIVATIONS: dict[type, str] = {nn.ReLU: "relu", nn.Hardswish: "hardswish", nn.SiLU: "swish"}


def fold_batch_norms(model: nn.Module, side: int) -> nn.Module:
    """Returns a faster copy of the model for inference, or the model itself if the copy gives other numbers."""
    if not any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()):
        return model
    folded = try_rewrite(_fold, model, side, "its batch norms cannot be folded")
    return model if folded is None else folded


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
        convolution.pack()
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

    def pack(self) -> None:
        """Call this after the last `absorb`."""
        layer: Any = self._layer
        geometry = layer.padding, layer.stride, layer.dilation, layer.groups
        self._convolution = PackedConvolution(layer.weight, layer.bias, geometry, self._activation)

    def forward(self, x: Tensor) -> Tensor:
        return self._convolution(x)
