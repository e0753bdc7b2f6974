"""Settings for the slide classifier."""

from typing import Literal

from pydantic import Field

from cdnet.config.section import Section


class MilSettings(Section):
    epochs: int = Field(40, ge=1)
    """Passes over the training slides; each classifier keeps its epoch of least validation loss."""
    lr: float = Field(2e-4, gt=0)
    """Adam's first learning rate, which falls along a cosine to a fortieth of itself."""
    weight_decay: float = Field(0.05, ge=0)
    """Coupled L2 penalty."""
    decay_attention: bool = False
    """Also penalise the query network, as the paper does. At its penalty, attention then decays to a plain mean."""
    folds: int = Field(5, ge=2, le=100)
    """Validation folds within the training patients; fewer if a class has fewer patients."""
    seeds: int = Field(1, ge=1, le=100)
    """Classifiers trained on each validation fold. The model is the ensemble of folds × seeds."""
    seed: int = Field(0, ge=0)
    """Seeds the validation folds, the first weights and the order of slides."""
    outputs: Literal["per_class", "one"] = "per_class"
    """One output a class, for subtypes; or one in all, for finding something that the other class lacks."""
    positive_class: str | None = None
    """With outputs=one, the class to find. Unset: the one that is not called normal, negative, benign or 0."""
