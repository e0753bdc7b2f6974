import json

import safetensors.torch
import timm
import torch
import torch.nn.functional as F

from cdnet.config.pretrain import PRESETS, PretrainSettings
from cdnet.models.description import describe_trained
from cdnet.models.encoder import Encoder


def tiny(**changes):
    return PretrainSettings(**PRESETS["tiny"] | changes)


def roughen(module, seed=0):
    """Move every parameter, so that no zero bias or unit scale can hide a mistake."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.05 * torch.randn(parameter.shape, generator=generator)
    return module


def untrained(name, **changes):
    torch.manual_seed(0)
    part = describe_trained(tiny(encoder=name, **changes))
    return Encoder([part], [part.build()])


def textured(n, px=896, seed=0):
    """uint8 tiles (n, 3, px, px) with structure at several scales and a tint of their own."""
    generator = torch.Generator().manual_seed(seed)
    layers = [torch.rand(n, 3, side, side, generator=generator) for side in (1, 5, px // 16, px // 3)]
    tiles = torch.empty(n, 3, px, px, dtype=torch.uint8)
    for at in range(n):  # All at once would take hundreds of megabytes.
        tiles[at] = sum(F.interpolate(layer[at, None], px, mode="bilinear")[0] for layer in layers) * 63
    return tiles


def publish(folder, architecture, mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4), *, stored=None, **arguments):
    """Write a model as timm's hub repositories hold one, and return it."""
    torch.manual_seed(0)
    model = timm.create_model(architecture, num_classes=0, **arguments).eval()
    config = {key: model.pretrained_cfg[key] for key in ("input_size", "fixed_input_size", "classifier", "first_conv")}
    about = {
        "architecture": architecture,
        "num_classes": 0,
        "model_args": arguments if stored is None else stored,
        "pretrained_cfg": config | {"mean": mean, "std": std},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(about))
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    return model


def relative_error(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()
