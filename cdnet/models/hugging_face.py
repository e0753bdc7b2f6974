"""Vision models in the format of the `transformers` library, such as Phikon and DINOv2. That library is optional."""

import json
from typing import Any

from PIL import Image
from torch import Tensor, nn

from cdnet.config.known_encoders import Pooling
from cdnet.errors import Refusal
from cdnet.geometry import IMAGE_PX
from cdnet.models.network import UNIT_MEAN, UNIT_STD, Colour
from cdnet.models.wrapped import class_and_mean
from cdnet.wording import examples


def _library() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise Refusal("This encoder is in the format of the transformers library: pip install transformers") from error
    return transformers


class VisionModel(nn.Module):
    """Wraps a model so that it pools its tokens as `pooling` says. One with no class token gives its pooled output."""

    def __init__(self, model: Any, pooling: Pooling) -> None:
        super().__init__()
        self.model = model
        self.pooling = pooling
        self.has_class_token = hasattr(getattr(model, "embeddings", None), "cls_token")
        if self.has_class_token and hasattr(model, "pooler"):
            model.pooler = None  # unused, and often published without weights

    def forward(self, image: Tensor) -> Tensor:
        output = self.model(pixel_values=image, return_dict=True)
        if not self.has_class_token:
            return output.pooler_output.flatten(1)
        tokens = output.last_hidden_state
        if self.pooling == "class":
            return tokens[:, 0]
        return class_and_mean(tokens, 1 + getattr(self.model.config, "num_register_tokens", 0))

    def config(self) -> dict[str, Any]:
        return json.loads(self.model.config.to_json_string(use_diff=False))


def build(config: dict[str, Any], pooling: Pooling) -> VisionModel:
    """Builds the architecture with random weights."""
    library = _library()
    architecture = library.AutoConfig.for_model(**config)
    return VisionModel(library.AutoModel.from_config(architecture, trust_remote_code=False), pooling)


def stated_precision(config: dict[str, Any]) -> str | None:
    """Returns the precision in a repository's config.json. Version 5 of `transformers` renamed the field."""
    return config.get("dtype") or config.get("torch_dtype")


def download(place: str, revision: str | None, pooling: Pooling) -> VisionModel:
    """Returns a published model. A repository's code is never run, and a pickle is read as weights only."""
    published, report = _library().AutoModel.from_pretrained(
        place, revision=revision, trust_remote_code=False, weights_only=True, dtype="float32", output_loading_info=True
    )
    model = VisionModel(published, pooling).eval()
    missing = sorted(published.state_dict().keys() & report["missing_keys"])
    if missing:
        raise ValueError(f"it lacks weights that its network needs: {examples(missing)}")
    return model


def own_input(place: str, revision: str | None, config: dict[str, Any]) -> tuple[int, Colour, Colour]:
    """Returns the side of the image that the model's processor makes, and its mean and standard deviation."""
    processor = _library().AutoImageProcessor.from_pretrained(place, revision=revision, trust_remote_code=False)
    # Processors state their size in several ways, so one is asked to process an image.
    side = config.get("image_size", IMAGE_PX)
    image = Image.new("RGB", (side, side) if isinstance(side, int) else tuple(side))
    input_px = min(processor(image, return_tensors="pt")["pixel_values"].shape[-2:])
    if processor.do_normalize:
        return input_px, processor.image_mean, processor.image_std
    return input_px, UNIT_MEAN, UNIT_STD
