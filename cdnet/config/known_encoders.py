"""The pathology encoders that have a short name, and what cdnet must know to run each one as it was published."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from cdnet.config.workload import VitShape

LAPTOP_ENCODER = "vit_small_patch16_224.dino@5x"
"""What messages suggest to a user without a GPU. `docs/choosing.md` has the evidence."""

Pooling = Literal["class", "class+mean"]
"""The class token, or the class token followed by the mean of the image tokens. Register tokens are left out."""


@dataclass(frozen=True)
class KnownEncoder:
    """Facts that take the place of a repository's configuration, which often lacks them or has timm's defaults."""

    repository: str
    licence: str
    checked_against: str
    """Where the facts were read: the source of TRIDENT at 27f7247 or of slide2vec 7.1.4, or the maker's README."""
    colours: tuple[tuple[float, float, float], tuple[float, float, float]]
    """The mean and standard deviation of RGB values in [0, 1]."""
    shape: VitShape
    """For estimates, which must not need the gated repository."""
    input_px: int = 224
    mpp: float = 0.5
    pooling: Pooling = "class"
    precision: Literal["float16", "bfloat16"] = "float16"
    """The precision on a GPU. float16 is used only after a comparison with float32."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """For timm's constructor, as JSON."""


_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_BIOPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
_KAIKO = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
_LUNIT = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)

LAYER_SCALE = {"init_values": 1e-5}
"""Gives a timm ViT layer scales. The value has no effect, since the weights replace it."""
_SWIGLU = {"mlp_layer": "SwiGLUPacked"}
_UNI2_SHAPE = {
    "patch_size": 14,
    "depth": 24,
    "num_heads": 24,
    "embed_dim": 1536,
    "mlp_ratio": 2.66667 * 2,
    "no_embed_class": True,
    "reg_tokens": 8,
}

_SMALL_16, _SMALL_8 = VitShape(384, 12), VitShape(384, 12, 8)
_BASE_16, _BASE_14, _BASE_8 = VitShape(768, 12), VitShape(768, 12, 14), VitShape(768, 12, 8)
_LARGE_16, _LARGE_14 = VitShape(1024, 24), VitShape(1024, 24, 14)
_HUGE_14 = VitShape(1280, 32, 14)
_GIANT_16, _GIANT_14 = VitShape(1536, 40), VitShape(1536, 40, 14)

_NC_ND = "CC BY-NC-ND 4.0"
_APACHE = "Apache 2.0"
_OWKIN = "Owkin, non-commercial"
_BOTH = "TRIDENT, slide2vec"


def _kaiko(architecture: str, shape: VitShape) -> KnownEncoder:
    repository = f"1aurent/{architecture}.kaiko_ai_towards_large_pathology_fms"
    return KnownEncoder(repository, "Kaiko, non-commercial", "TRIDENT, Kaiko's README", _KAIKO, shape)


KNOWN: dict[str, KnownEncoder] = {
    "uni": KnownEncoder("MahmoodLab/UNI", _NC_ND, _BOTH, _IMAGENET, _LARGE_16, arguments=LAYER_SCALE),
    # Its makers' tool, TRIDENT, runs it in bfloat16. slide2vec uses float16.
    "uni2-h": KnownEncoder(
        "MahmoodLab/UNI2-h",
        _NC_ND,
        _BOTH,
        _IMAGENET,
        VitShape(1536, 24, 14),
        precision="bfloat16",
        arguments=_UNI2_SHAPE | LAYER_SCALE | _SWIGLU,
    ),
    "virchow": KnownEncoder(
        "paige-ai/Virchow", _APACHE, _BOTH, _IMAGENET, _HUGE_14, pooling="class+mean", arguments=_SWIGLU
    ),
    "virchow2": KnownEncoder(
        "paige-ai/Virchow2", _NC_ND, _BOTH, _IMAGENET, _HUGE_14, pooling="class+mean", arguments=_SWIGLU
    ),
    "h-optimus-0": KnownEncoder("bioptimus/H-optimus-0", _APACHE, _BOTH, _BIOPTIMUS, _GIANT_14, arguments=LAYER_SCALE),
    "h-optimus-1": KnownEncoder("bioptimus/H-optimus-1", _NC_ND, _BOTH, _BIOPTIMUS, _GIANT_14, arguments=LAYER_SCALE),
    # TRIDENT takes the class token. slide2vec appends the mean.
    "h0-mini": KnownEncoder("bioptimus/H0-mini", _NC_ND, _BOTH, _BIOPTIMUS, _BASE_14, arguments=_SWIGLU),
    "prov-gigapath": KnownEncoder("prov-gigapath/prov-gigapath", _APACHE, _BOTH, _IMAGENET, _GIANT_16),
    "phikon": KnownEncoder("owkin/phikon", _OWKIN, _BOTH, _IMAGENET, _BASE_16),
    "phikon-v2": KnownEncoder("owkin/phikon-v2", _OWKIN, _BOTH, _IMAGENET, _LARGE_16),
    # slide2vec appends the mean. TRIDENT lists that width too, but takes the class token by default.
    "midnight": KnownEncoder("kaiko-ai/midnight", "MIT", _BOTH, _KAIKO, _GIANT_14, pooling="class+mean"),
    # slide2vec uses Lunit's own colours. The repository has ImageNet's, and TRIDENT takes those.
    "lunit": KnownEncoder("1aurent/vit_small_patch8_224.lunit_dino", "Lunit, non-commercial", _BOTH, _LUNIT, _SMALL_8),
    "kaiko-vits16": _kaiko("vit_small_patch16_224", _SMALL_16),
    "kaiko-vits8": _kaiko("vit_small_patch8_224", _SMALL_8),
    "kaiko-vitb16": _kaiko("vit_base_patch16_224", _BASE_16),
    "kaiko-vitb8": _kaiko("vit_base_patch8_224", _BASE_8),
    "kaiko-vitl14": _kaiko("vit_large_patch14_reg4_dinov2", _LARGE_14),
}

_OWN_CODE = "its network is defined by code in its repository, which cdnet never runs"
UNSUPPORTED: dict[str, str] = {
    "conch": "its network is defined by its makers' `conch` package, and not by timm or transformers",
    "conch-v1.5": _OWN_CODE,
    "ctranspath": "its network needs a convolutional stem that timm's Swin transformer does not have",
    "hibou-b": _OWN_CODE,
    "hibou-l": _OWN_CODE,
    "musk": "its network is defined by its makers' `musk` package, and not by timm or transformers",
}
"""Well-known encoders that cdnet cannot build, with the reason."""

_UNSUPPORTED_REPOSITORIES = {
    "mahmoodlab/conch": "conch",
    "mahmoodlab/conchv1_5": "conch-v1.5",
    "histai/hibou-b": "hibou-b",
    "histai/hibou-l": "hibou-l",
    "xiangjx/musk": "musk",
}

# Other tools' spellings, without their punctuation.
_ALIASES = {
    "univ1": "uni",
    "uni2": "uni2-h",
    "univ2": "uni2-h",
    "gigapath": "prov-gigapath",
    "midnight12k": "midnight",
    "lunitvits8": "lunit",
    "conchv1": "conch",
    "hibou": "hibou-l",
}


def short_name(text: str) -> str | None:
    """Returns the key of `KNOWN` or `UNSUPPORTED` that the text spells, whatever its letter case and punctuation."""
    names = {_letters(name): name for name in (*KNOWN, *UNSUPPORTED)} | _ALIASES
    return names.get(_letters(text))


def _letters(text: str) -> str:
    return re.sub(r"(?<=\w)[-_.](?=\w)", "", text.strip().lower())


def name_of_repository(source: str) -> str | None:
    """Returns the key of `KNOWN` or `UNSUPPORTED` for `OWNER/NAME` or `hf-hub:OWNER/NAME@REVISION`."""
    repository = source.removeprefix("hf-hub:").partition("@")[0].lower()
    names = {known.repository.lower(): name for name, known in KNOWN.items()}
    return (names | _UNSUPPORTED_REPOSITORIES).get(repository)


def origin_of(folder: Path) -> str:
    """Returns the repository that Hugging Face's cache or git records for the folder, or "" if there is no record."""
    try:
        folder = folder.expanduser().resolve()
        if cached := re.search(r"/models--([^/]+)--([^/]+)/snapshots/[^/]+$", folder.as_posix()):
            return f"{cached[1]}/{cached[2]}"
        remotes = (folder / ".git/config").read_text(encoding="utf-8")
    except (OSError, RuntimeError, ValueError):
        return ""
    origin = re.search(r'\[remote "origin"\][^\[]*?[/@](?:huggingface|hf)\.co[/:](\S+?)(?:\.git)?/?\s', remotes)
    return origin[1] if origin else ""
