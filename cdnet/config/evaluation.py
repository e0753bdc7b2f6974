"""Settings for the slide classifier."""

from typing import Any, Literal

from pydantic import Field, model_validator

from cdnet.config.section import Section

Classifier = Literal["auto", "dsmil", "gated_attention", "light_attention", "transformer", "mean_pooling"]

TITLES: dict[Classifier, str] = {
    "auto": "Blend of light attention and mean pooling",
    "dsmil": "DSMIL",
    "gated_attention": "Gated attention",
    "light_attention": "Light attention",
    "transformer": "Transformer",
    "mean_pooling": "Mean pooling with a linear model",
}
ONE_BAG_PER_STEP = ("dsmil", "gated_attention")
"""The networks that their papers train on one whole slide at a time."""

RECIPE = ("epochs", "lr", "weight_decay")
"""The settings for which each classifier has its own default."""

_SHORT_TRAINING = {"epochs": 15, "lr": 2e-3, "weight_decay": 0}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "auto": _SHORT_TRAINING,
    "gated_attention": {"lr": 1e-4, "weight_decay": 1e-5},
    "light_attention": _SHORT_TRAINING,
    "transformer": _SHORT_TRAINING | {"lr": 1e-3},
}
"""Where a classifier's defaults differ from DSMIL's."""


class MilSettings(Section):
    classifier: Classifier = "dsmil"
    """The model: auto (recommended), dsmil, gated_attention, light_attention, transformer or mean_pooling."""
    bag: Literal["slide", "patient"] = "slide"
    """With patient, all of a patient's slides form one bag, and get one prediction."""
    epochs: int = Field(40, ge=1)
    """Passes over the training slides. For this and the next two, null is the classifier's own default."""
    lr: float = Field(2e-4, gt=0)
    """Adam's initial learning rate, with cosine decay to a fortieth of it."""
    weight_decay: float = Field(0.05, ge=0)
    """The L2 penalty, added to the gradient."""
    keep_best_epoch: bool | None = None
    """Keep the epoch with the lowest validation loss, not the last. Default: yes, unless light attention classifies."""
    batch_size: int | None = Field(None, ge=1, le=4096)
    """Bags per step. Default: up to 48, but 1 for dsmil and gated_attention unless the task is survival."""
    sub_bag: int | None = Field(None, ge=0)
    """The most patches of a bag in one step; 0 is all. Default: all at one bag per step, else half the median bag."""
    whiten: bool = False
    """Damp the 32 directions in which the features vary most."""
    train_fraction: float = Field(1, gt=0, le=1)
    """Learn from only this fraction of the training patients, to see how the score grows with the cohort."""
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
    def _defaults_of_the_classifier(cls, values: Any) -> Any:
        if isinstance(values, dict):
            given = {name: value for name, value in values.items() if value is not None or name not in RECIPE}
            return _DEFAULTS.get(str(values.get("classifier")).lower(), {}) | given
        return values

    def has_default_of(self, classifier: Classifier, name: str) -> bool:
        """Returns whether one of the `RECIPE` settings has that classifier's default."""
        return getattr(self, name) == getattr(MilSettings(classifier=classifier), name)
