"""The rough time and disk that training and testing the slide classifiers takes."""

from typing import NamedTuple

from cdnet.config.evaluation import ONE_BAG_PER_STEP, MilSettings

_WIDTH = 1536
_PATCH_SECONDS = {
    "auto": 14e-6,
    "light_attention": 14e-6,
    "dsmil": 20e-6,
    "gated_attention": 70e-6,
    "transformer": 25e-6,
}
"""A core's time for one patch of `_WIDTH` features, forward only."""
_LOADING_SECONDS = 50e-6
_STEP_SECONDS = 3e-4
_START_SECONDS = 20
_SUB_BAG = 256
"""That of a large cohort. A small one has up to twice as many patches in each, and takes little time anyway."""


class CohortSize(NamedTuple):
    slides: int
    patches: int
    """In all the slides."""
    width: int


def core_seconds(size: CohortSize, mil: MilSettings, outer_folds: int, has_sites: bool, on_gpu: bool) -> float:
    """With a GPU, the arithmetic is taken to be free."""
    members = mil.folds * mil.seeds * outer_folds
    holds_out_sites = has_sites and mil.site_folds > 0
    # These count how often each slide is trained on in one epoch, and how often it is scored whole.
    trained = members * (1.7 if holds_out_sites else 0.64)
    scored = members * (0.7 if holds_out_sites else 0.36)
    networks = {"auto": 2, "mean_pooling": 0}.get(mil.classifier, 1)

    bag = size.patches / max(1, size.slides)
    in_a_step = bag if mil.classifier in ONE_BAG_PER_STEP else min(max(bag / 2, 16), _SUB_BAG)
    per_patch = 0 if on_gpu else _PATCH_SECONDS.get(mil.classifier, 0) * size.width / _WIDTH
    loading = bag * _LOADING_SECONDS * size.width / _WIDTH
    training = mil.epochs * trained * (2.6 * in_a_step * per_patch + _STEP_SECONDS)
    return _START_SECONDS + size.slides * (loading + networks * (training + scored * bag * per_patch))


def scratch_bytes(size: CohortSize) -> int:
    """The size of the trainer's copy of the features, which is in half precision for a large cohort."""
    numbers = size.patches * size.width
    return numbers * (2 if numbers > 2**28 else 4)
