"""The work of each network of a run's encoders, which is known before those are fetched, trained or joined."""

import json
from functools import cache
from typing import Any

from cdnet.artifacts import encoders
from cdnet.artifacts.grids import row_layouts
from cdnet.config.encoders import parse_frozen
from cdnet.config.layout import PatchLayout
from cdnet.config.pretrain import PretrainSettings
from cdnet.config.workload import Network, VitShape, Workload
from cdnet.errors import Refusal
from cdnet.graph.run import Run

_VIT_LARGE = VitShape(1024, 24)
_RESNET_18 = Workload(multiply_adds=1.8e9, activations=2.5e6, weights=11e6, width=512)
_DETAIL_ACTIVATIONS = 5e6
"""A block of CD-Net's or TNT's detail stream has little arithmetic, and takes as long as this many activations."""


def networks_of(run: Run, part: str) -> list[Network]:
    """Returns the networks of one name in `Plan.encoder_rows`. No weights are fetched or read."""
    named: list[tuple[str, Workload]] = []
    if settings := run.plan.pretrainings.get(part):
        named.append((part, _of_untrained(settings)))
    else:
        for name in encoders.parts(part):
            if stored := encoders.find(run, name):
                described = enumerate(encoders.described(stored.uri))
                named += [(f"{stored.content}/{number}", _of_described(run, one)) for number, one in described]
            else:
                named.append((name, _of_unfetched(run, name)))
    pairs = zip(named, row_layouts(run, [part]), strict=True)
    return [Network(name, layout._replace(input_px=work.input_px), work) for (name, work), layout in pairs]


def _of_untrained(settings: PretrainSettings) -> Workload:
    return _of_own(settings.kind, settings.shape["width"], settings.shape["depth"])


def _of_own(kind: str, width: int, depth: int) -> Workload:
    """These are counted without PyTorch, which takes longer to import than a dry run takes."""
    if kind == "resnet":
        wider, deeper = width / 512, depth / 2
        multiply_adds, activations, weights, *_ = _RESNET_18
        return Workload(multiply_adds * wider**2 * deeper, activations * wider * deeper, weights * wider**2, width)
    work = VitShape(width, depth).workload()
    if kind != "vit":
        work = work._replace(activations=work.activations + depth * _DETAIL_ACTIVATIONS)
    return work._replace(width=2 * width) if kind == "cdnet-regions" else work


def _of_described(run: Run, part: dict[str, Any]) -> Workload:
    architecture = part["architecture"]
    layout = PatchLayout.of(part)
    if not layout.is_published:
        return _of_own(architecture["kind"], architecture["width"], architecture["depth"])
    try:
        return _counted(json.dumps(part))
    except Exception:  # A model's code may need values where it gets only shapes, and that must not stop a run.
        run.note(f"The work of {part['name']} cannot be counted, so this estimate is for a ViT-L in its place.")
        return _VIT_LARGE.workload(layout.input_px)._replace(width=architecture["width"])


@cache
def _counted(part_as_json: str) -> Workload:
    from cdnet.models.counting import count_work
    from cdnet.models.description import EncoderPart

    part = EncoderPart.model_validate_json(part_as_json)
    return count_work(lambda: part.build().get_submodule("model"), part.preprocessing.input_px)


def _of_unfetched(run: Run, name: str) -> Workload:
    spec = parse_frozen(name)
    if known := spec.known:
        work = known.shape.workload(known.input_px)
        return work._replace(width=2 * work.width) if known.pooling == "class+mean" else work
    from cdnet.models import published

    try:
        return published.count(spec)
    except Refusal as refusal:
        run.warn(f"{refusal} This estimate is for a ViT-L in its place.")
        return _VIT_LARGE.workload()
