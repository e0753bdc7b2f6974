"""Published models in timm's format: from timm's own list, the Hugging Face Hub or a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any

import timm
from torch import nn

from cdnet.config.known_encoders import LAYER_SCALE
from cdnet.errors import Refusal
from cdnet.models.baselines import timm_arguments
from cdnet.wording import examples


def registered_config(name: str) -> dict[str, Any]:
    """Returns timm's configuration of the published weights that have this name."""
    if not timm.is_model(name):
        similar = timm.list_models(f"*{name.partition('.')[0]}*", pretrained=True)[:3]
        similar = similar or get_close_matches(name, timm.list_pretrained(), cutoff=0.5)
        hint = f" Similar names: {', '.join(similar)}." if similar else ""
        raise Refusal(f"timm has no model named '{name}'. A Hugging Face id is written OWNER/NAME.{hint}")
    architecture, _, tag = name.partition(".")
    tagged = timm.list_pretrained(f"{architecture}.*") if tag else []
    if tagged and name not in tagged and not timm.models.get_arch_pretrained_cfgs(architecture).get(name):
        raise Refusal(f"timm has no weights named '{tag}' for {architecture}. It has {examples(tagged)}.")
    known = timm.models.get_pretrained_cfg(name, allow_unregistered=False)
    if known is None or not known.has_weights:
        raise Refusal(f"timm has no published weights for '{name}'. Choose another encoder.")
    return known.to_dict()


def own_input_px(config: dict[str, Any], arguments: dict[str, Any]) -> int:
    """Returns the side of the image that the model was published for. Patches are square, so it is the shorter one."""
    size = arguments.get("img_size") or config.get("input_size", (3, 224, 224))[1:]
    return size if isinstance(size, int) else min(size)


def build(architecture: str, arguments: dict[str, Any]) -> nn.Module:
    """Builds the architecture with random weights."""
    # `create_model` would also fetch or unpickle files if the arguments told it to.
    loads_files = ":" in architecture or arguments.keys() & {"checkpoint_path", "pretrained"}
    if loads_files or not timm.is_model(architecture):
        raise Refusal(
            f"timm {timm.__version__} cannot build the architecture '{architecture}' as it is described. "
            "It must be a model that this timm knows, with no argument that loads weights. Try upgrading timm."
        )
    return timm.create_model(architecture, **timm_arguments(arguments))


def load(source: str, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the model with its weights, and the constructor arguments that it took.

    Layer scales are added if the weights have them. A configuration such as UNI's does not mention them.
    """
    model = None
    with _unmatched_weights() as (missing, unused):
        try:
            model = timm.create_model(source, pretrained=True, **timm_arguments(arguments)).eval()
        except RuntimeError:
            if not (missing or unused):
                raise
    if "blocks.0.ls1.gamma" in unused and not arguments.get("init_values"):
        return load(source, arguments | LAYER_SCALE)

    # When timm drops a classifier, it lets any other mismatch pass too. Only parts for training may be left over.
    if missing:
        raise ValueError(f"it lacks weights that its network needs: {examples(sorted(missing))}")
    if model is None or any(name.startswith(("blocks.", "reg_token")) for name in unused):
        raise ValueError(f"its network has no place for the weights {examples(sorted(unused))}")
    return model, arguments


@contextmanager
def _unmatched_weights() -> Iterator[tuple[set[str], set[str]]]:
    """Collects the names of the missing and the unused weights of any model that is built and loaded in the context."""
    missing: set[str] = set()
    unused: set[str] = set()

    def collect(module: nn.Module, names: Any) -> None:
        missing.update(names.missing_keys)
        unused.update(names.unexpected_keys)

    def watch(parent: nn.Module, name: str, child: nn.Module) -> None:
        hooks.append(parent.register_load_state_dict_post_hook(collect))

    hooks = [nn.modules.module.register_module_module_registration_hook(watch)]
    try:
        yield missing, unused
    finally:
        for hook in hooks:
            hook.remove()
