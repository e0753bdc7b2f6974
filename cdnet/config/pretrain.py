"""Settings of packing and self-supervised pre-training. The defaults are the paper's."""

from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import Field, model_validator

from cdnet.config.section import Section

TrainedName = Literal["cdnet", "cdnet-regions", "vit@5x", "vit@20x", "tnt@5x", "simclr@5x", "simclr@20x"]
TRAINED: tuple[str, ...] = get_args(TrainedName)
"""The encoders that are pre-trained on the user's tiles."""

Size = Literal["tiny", "small", "medium"]

TRANSFORMER_SIZES: dict[Size, dict[str, int]] = {
    "tiny": {"width": 96, "heads": 3, "depth": 2},
    "small": {"width": 384, "heads": 6, "depth": 12},
    "medium": {"width": 512, "heads": 8, "depth": 12},
}

PAPER_EPOCHS = 100

REGIONS = {"cdnet-regions": 4}
"""The kinds of network that divide their image into regions, with the number of regions along its side."""


class PretrainSettings(Section):
    """How tiles are packed and an encoder is trained on them."""

    OPERATIONAL: ClassVar[frozenset[str]] = frozenset({"checkpoint_seconds", "micro_batch_size", "processes"})
    """The fields that change how the work is done, but change its result only by rounding."""

    encoder: TrainedName = "cdnet"
    """The paper's CD-Net, CD-Net with 16 regions a tile, a ViT or TNT under DINO, or ResNet-18 under SimCLR."""

    warm_start: str | None = Field(None, min_length=1)
    """A published timm ViT of this size, such as vit_small_patch16_224.dino, that the context stream starts from."""

    warm_start_rate: float = Field(0.02, ge=0, le=1)
    """The share of the learning rate that a warm-started context stream gets, so that it keeps what it knows."""

    size: Size = "small"
    """The network's size: `small` is the paper's for TCGA lung, `medium` for Camelyon16, `tiny` for a smoke test."""

    tiles_per_slide: int | None = Field(None, ge=1)
    """At most this many tiles of a slide are packed for pre-training; unset packs them all."""

    pack_quality: int = Field(90, ge=50, le=100)
    """JPEG quality of packed tiles."""

    epochs: int = Field(PAPER_EPOCHS, ge=1)
    """Passes over the packed tiles."""

    max_steps: int | None = Field(None, ge=1)
    """A cap on optimiser steps, whatever the epochs. Every schedule is laid out over the capped length."""

    batch_size: int = Field(768, ge=2)
    """Tiles in one optimiser step, over all GPUs."""

    seed: int = Field(0, ge=0, lt=2**63)
    """Decides the first weights, the order of tiles, the views and drop path."""

    views: Literal["authors", "dino"] = "authors"
    """The CD-Net authors' two views, or DINO's two large and eight local views with a fixed last-layer gain."""

    input_scaling: Literal["unit", "imagenet", "he"] | None = None
    """RGB in [0, 1], or standardised for ImageNet or H&E. Unset: `imagenet` for DINO's views, else `unit`."""

    colour_strength: float = Field(1.0, ge=0, le=1)
    """Scales the views' colour jitter and their chance of turning grey."""

    view_px: int = Field(224, ge=48, le=224, multiple_of=16)
    """Side of a large view in context pixels. Below 224, a tile's views are cut from a random square of that side."""

    learning_rate: float = Field(5e-4, gt=0)
    """DINO's peak learning rate for a batch of 256; it is scaled in proportion to the batch."""

    final_learning_rate: float = Field(1e-6, ge=0)
    """Where the cosine decay of the learning rate ends."""

    warmup_fraction: float = Field(0.1, ge=0, le=0.5)
    """Share of the steps before the learning rate starts to decay: 10 of the paper's 100 epochs."""

    weight_decay: float = Field(0.04, ge=0)
    """DINO's weight decay at the first step."""

    final_weight_decay: float = Field(0.4, ge=0)
    """DINO's weight decay at the end."""

    teacher_momentum: float = Field(0.996, ge=0, lt=1)
    """The teacher's momentum at the first step; it rises to 1."""

    teacher_temperature: float = Field(0.04, gt=0)
    """The teacher's temperature. A value above 0.04 is reached from 0.04 over the first 30% of the epochs."""

    student_temperature: float = Field(0.1, gt=0)
    """The student's temperature."""

    centre_momentum: float = Field(0.9, ge=0, lt=1)
    """Momentum of the running mean that is subtracted from the teacher's logits."""

    clip_norm: float = Field(3.0, gt=0)
    """Under DINO, each tensor's gradient is clipped to this norm."""

    drop_path: float = Field(0.1, ge=0, lt=1)
    """Chance that the student skips a residual branch in its last block; earlier blocks skip less."""

    prototypes: int = Field(65536, ge=2)
    """Outputs of the DINO head (K)."""

    head_width: int = Field(2048, ge=8)
    """Hidden width of the DINO head."""

    bottleneck_width: int = Field(256, ge=2)
    """Width of the normalised vector that the DINO head compares with its prototypes."""

    simclr_learning_rate: float = Field(1e-5, gt=0)
    """SimCLR's learning rate, whatever the batch."""

    simclr_weight_decay: float = Field(1e-5, ge=0)
    """SimCLR's L2 penalty."""

    simclr_temperature: float = Field(0.5, gt=0)
    """Temperature of SimCLR's loss."""

    checkpoint_seconds: float = Field(600, ge=0)
    """Time between checkpoints; 0 writes one after every step."""

    micro_batch_size: int | None = Field(None, ge=1)
    """Tiles that one process holds at once while it accumulates gradients; unset picks a number that fits."""

    processes: int | None = Field(None, ge=1)
    """Training processes on this machine; unset means one a GPU, or one where there is no GPU."""

    @model_validator(mode="after")
    def _only_a_vit_starts_warm(self) -> Self:
        if self.warm_start and self.architecture not in ("cdnet", "vit"):
            raise ValueError(f"warm_start works only with CD-Net and the ViTs, not {self.encoder}")
        return self

    @property
    def architecture(self) -> str:
        """The network that is trained: `cdnet` (for both of its read-outs), `vit`, `tnt` or `resnet`."""
        return self.encoder.partition("@")[0].removesuffix("-regions").replace("simclr", "resnet")

    @property
    def objective(self) -> str:
        return "simclr" if self.encoder.startswith("simclr") else "dino"

    @property
    def rate_setting(self) -> str:
        """The name of the setting that holds this objective's learning rate."""
        return "simclr_learning_rate" if self.objective == "simclr" else "learning_rate"

    @property
    def grid(self) -> int:
        """The number of images that the network sees along a tile's side."""
        return 4 if self.encoder.endswith("@20x") else 1

    @property
    def kind(self) -> str:
        """The network's `kind` in encoder.json."""
        return self.encoder if self.architecture == "cdnet" else self.architecture

    @property
    def shape(self) -> dict[str, int]:
        """The network's width and depth, and a transformer's heads."""
        if self.architecture == "resnet":
            return {"width": 128, "depth": 1} if self.size == "tiny" else {"width": 512, "depth": 2}
        return TRANSFORMER_SIZES[self.size]

    def recipe(self) -> dict[str, Any]:
        """Returns the fields that decide the result, which go into the encoder's cache key."""
        unused = set() if self.warm_start else {"warm_start", "warm_start_rate"}
        return self.model_dump(mode="json", exclude=unused | self.OPERATIONAL)


PRESETS: dict[str, dict[str, Any]] = {
    "tcga-lung": {},
    "camelyon16": {"size": "medium"},
    # A smoke test of the pipeline, which does not give a useful encoder.
    # With the paper's values DINO needs thousands of steps before it starts to learn. Centred input, milder colour
    # changes, sharper targets and a quicker centre let it start within two hundred.
    "tiny": {
        "encoder": "cdnet-regions",
        "size": "tiny",
        "tiles_per_slide": 64,
        "epochs": 200,
        "max_steps": 200,
        "batch_size": 16,
        "input_scaling": "he",
        "colour_strength": 0.25,
        "view_px": 64,
        "learning_rate": 8e-3,
        "final_weight_decay": 0.04,
        "teacher_momentum": 0.97,
        "teacher_temperature": 0.004,
        "student_temperature": 0.08,
        "centre_momentum": 0.2,
        "drop_path": 0.0,
        "prototypes": 256,
        "head_width": 256,
        "bottleneck_width": 64,
        "simclr_learning_rate": 1e-3,
    },
}
