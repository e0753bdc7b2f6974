"""Settings for the slide classifier."""

from typing import Any, Literal

from pydantic import Field, model_validator

from cdnet.config.section import Section

Classifier = Literal["dsmil", "gated_attention", "mean_pooling"]

TITLES: dict[Classifier, str] = {
    "dsmil": "DSMIL",
    "gated_attention": "Gated attention",
    "mean_pooling": "Mean pooling with logistic regression",
}


class MilSettings(Section):
    classifier: Classifier = "dsmil"
    """The model to train: dsmil, gated_attention or mean_pooling. Mean pooling is always scored too, as a baseline."""
    epochs: int = Field(40, ge=1)
    """Passes over the training slides. The best epoch is kept, and gated attention stops five epochs after it."""
    lr: float = Field(2e-4, gt=0)
    """Adam's initial learning rate, with cosine decay to a fortieth of it. The default for gated attention is 1e-4."""
    weight_decay: float = Field(0.05, ge=0)
    """The L2 penalty, added to the gradient. The default for gated attention is 1e-5."""
    decay_attention: bool = False
    """Apply weight decay to the attention layers too, as the paper does. At its rate, attention becomes uniform."""
    folds: int = Field(5, ge=2, le=100)
    """Validation folds within the training patients; fewer if a class has fewer patients."""
    seeds: int = Field(1, ge=1, le=100)
    """Classifiers trained on each validation fold. The model is the ensemble of folds × seeds."""
    seed: int = Field(0, ge=0)
    """The seed for the validation folds, the initial weights and the order of slides."""
    site_folds: int = Field(5, ge=0, le=100)
    """How many groups of sites (at least 2) to hold out in turn for the site-held-out score. 0 skips that score."""
    outputs: Literal["per_class", "one"] = "per_class"
    """per_class has an output for each class, for subtypes. one has a single output, for detecting a finding."""
    balance_classes: bool = True
    """If one class is over twice as common as another, give all classes equal weight in training and in decisions."""
    positive_class: str | None = None
    """Which of two classes is positive. Default: the other class, if one is called normal, negative, WT or similar."""

    @model_validator(mode="before")
    @classmethod
    def _gated_attention_defaults(cls, values: Any) -> Any:
        if isinstance(values, dict) and str(values.get("classifier")).lower() == "gated_attention":
            return {"lr": 1e-4, "weight_decay": 1e-5} | values
        return values
