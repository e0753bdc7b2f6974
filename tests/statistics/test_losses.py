"""The losses of classes, grades and numbers, against scikit-learn. That of survival is in test_survival.py."""

import numpy as np
import pytest
import torch
from scipy.special import expit, softmax
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.preprocessing import StandardScaler
from sklearn.utils.class_weight import compute_sample_weight

from cdnet.config.evaluation import MilSettings
from cdnet.tasks.classification import Classification
from cdnet.tasks.ordinal import Ordinal
from cdnet.tasks.regression import Regression

LABELS = np.random.default_rng(0).choice(3, 60, p=[0.7, 0.2, 0.1])
LOGITS = np.random.default_rng(1).normal(0, 2, (60, 3))
KNOWN = np.arange(60) >= 10
"""The other rows get a weight of 0."""


def mean_loss(task, truth, **options):
    targets, weights = task.targets(truth, KNOWN)
    tensors = (
        torch.tensor(array, dtype=torch.float64) for array in (LOGITS[:, : task.outputs], targets, weights * KNOWN)
    )
    return task.loss(*tensors, **options).item() / KNOWN.sum()


@pytest.mark.parametrize("balanced", [False, True])
def test_the_loss_of_classes_is_cross_entropy(balanced):
    task = Classification(("a", "b", "c"), mil=MilSettings(balance_classes=balanced))
    labels, logits = LABELS[KNOWN], LOGITS[KNOWN]
    weights = compute_sample_weight("balanced" if balanced else None, labels)
    assert mean_loss(task, LABELS) == pytest.approx(log_loss(labels, softmax(logits, 1), sample_weight=weights))
    by_class = [log_loss(labels == c, expit(logits[:, c]), sample_weight=weights) for c in range(3)]
    assert mean_loss(task, LABELS, sigmoid=True) == pytest.approx(np.mean(by_class))


def test_the_loss_of_one_output_is_binary_cross_entropy_for_the_positive_class():
    task = Classification(("metastasis", "normal"), mil=MilSettings(outputs="one", balance_classes=False))
    labels = LABELS.clip(0, 1)
    assert mean_loss(task, labels) == pytest.approx(log_loss(labels[KNOWN] == 0, expit(LOGITS[KNOWN, 0])))


@pytest.mark.parametrize(
    ("task", "truth"), [(Regression(), 100 * LOGITS[:, 1] + 7), (Ordinal(("1", "2", "3")), LABELS)]
)
def test_the_loss_of_numbers_and_grades_is_half_the_squared_error_of_standardised_labels(task, truth):
    standardised = StandardScaler().fit_transform(truth[KNOWN, None])
    assert mean_loss(task, truth) == pytest.approx(mean_squared_error(standardised, LOGITS[KNOWN, 0]) / 2)
