"""Vision models in the format of the `transformers` library, such as Phikon and DINOv2. That library is optional."""

import json
from typing import Any

from torch import Tensor, nn

from cdnet.errors import Refusal
from cdnet.models.network import UNIT_MEAN, UNIT_STD, Colour
from cdnet.wording import examples


def _library() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise Refusal("This encoder is in the format of the transformers library: pip install transformers") from error
    return transformers


class VisionModel(nn.Module):
    """Wraps a model so that it returns its class token, or its pooled output if it has no class token."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.has_class_token = hasattr(getattr(model, "embeddings", None), "cls_token")
        if self.has_class_token and hasattr(model, "pooler"):
            model.pooler = None  # unused, and often published without weights

    def forward(self, image: Tensor) -> Tensor:
        output = self.model(pixel_values=image, return_dict=True)
        if self.has_class_token:
            return output.last_hidden_state[:, 0]
        return output.pooler_output.flatten(1)

    def config(self) -> dict[str, Any]:
        return json.loads(self.model.config.to_json_string(use_diff=False))


def build(config: dict[str, Any]) -> VisionModel:
    """Builds the architecture with random weights."""
    library = _library()
    architecture = library.AutoConfig.for_model(**config)
    return VisionModel(library.AutoModel.from_config(architecture, trust_remote_code=False))


def stated_precision(config: dict[str, Any]) -> str | None:
    """Returns the precision in a repository's config.json. Version 5 of `transformers` renamed the field."""
    return config.get("dtype") or config.get("torch_dtype")


def download(place: str, revision: str | None) -> tuple[VisionModel, Colour, Colour]:
    """Returns a published model, and its input's mean and standard deviation. A repository's code is never run."""
    library = _library()
    options = {"revision": revision, "trust_remote_code": False}
    published, report = library.AutoModel.from_pretrained(place, dtype="float32", output_loading_info=True, **options)
    model = VisionModel(published).eval()
    missing = sorted(published.state_dict().keys() & report["missing_keys"])
    if missing:
        raise Refusal(f"'{place}' lacks weights that its network needs: {examples(missing)}. Choose another encoder.")
    processor = library.AutoImageProcessor.from_pretrained(place, **options)
    if processor.do_normalize:
        return model, processor.image_mean, processor.image_std
    return model, UNIT_MEAN, UNIT_STD
