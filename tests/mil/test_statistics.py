import numpy as np
import pytest

from cdnet.config.evaluation import MilSettings
from cdnet.errors import Refusal
from cdnet.mil.calibration import Calibration, positive_class, reported_class


def test_calibration_recovers_the_temperature():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (4000, 1))
    labels = (rng.random(4000) < 1 / (1 + np.exp(-logits[:, 0]))).astype(int)
    assert Calibration.fit(np.hstack([0 * logits, 4 * logits]), labels, None).scale == pytest.approx(0.25, rel=0.1)


@pytest.mark.parametrize("positive", [0, 1])
def test_one_output_gets_a_threshold_and_probabilities_that_agree_with_it(positive):
    logits, labels = np.array([[-9.0], [-8], [-7], [-4], [-3]]), np.array([1 - positive] * 3 + [positive] * 2)
    calibration = Calibration.fit(logits, labels, positive)
    assert calibration.probabilities(logits).argmax(1).tolist() == labels.tolist()
    assert calibration.probabilities(logits).argmax(1).tolist() == labels.tolist()


def test_the_class_to_find_is_never_guessed():
    one = MilSettings(outputs="one")
    assert positive_class(["Metastasis", "Normal"], one) == 0
    with pytest.raises(Refusal, match="positive_class"):
        positive_class(["LUAD", "LUSC"], one)
    with pytest.raises(Refusal, match="is LUDA, but the sheet has LUAD and LUSC"):
        positive_class(["LUAD", "LUSC"], MilSettings(positive_class="LUDA"))


def test_sensitivity_is_that_of_the_class_to_find():
    assert reported_class(["Metastasis", "Normal"], MilSettings()) == 0
    assert reported_class(["LUAD", "LUSC"], MilSettings(positive_class="luad")) == 0
    assert reported_class(["LUAD", "LUSC"], MilSettings()) is None
