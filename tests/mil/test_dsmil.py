import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cdnet.config.evaluation import MilSettings
from cdnet.mil.dsmil import Dsmil
from cdnet.mil.ensemble import Ensemble
from cdnet.mil.fitting import fit
from tests.mil.plain import PlainDsmil, train_alone


class ListBags(list):
    @property
    def width(self):
        return self[0].shape[1]


def test_the_parameter_count_is_the_references():
    assert len(Dsmil(384, 2).initial(torch.Generator())) == 68_100


@pytest.mark.parametrize(("outputs", "instances"), [(1, 1), (2, 4), (3, 50)])
def test_stacked_classifiers_score_as_plain_ones(outputs, instances):
    torch.manual_seed(0)
    network = Dsmil(12, outputs)
    weights = torch.randn(4, len(network.initial(torch.Generator()))) * 0.2
    mean, gain, bag = torch.randn(4, 12), torch.rand(4, 12) + 0.5, torch.randn(instances, 12)
    scores = network(weights, mean, gain, bag)
    for k in range(4):
        plain = PlainDsmil.like(network, weights[k])((bag - mean[k]) * gain[k])
        for ours, theirs in zip(scores, plain, strict=True):
            torch.testing.assert_close(ours[k], theirs, atol=1e-4, rtol=1e-4)


def test_classifiers_stepped_together_end_as_they_would_alone():
    rng, settings = np.random.default_rng(0), MilSettings(epochs=3, lr=1e-3, decay_attention=True)
    labels = np.arange(12) % 2
    bags = ListBags(rng.normal(label, 1, (rng.integers(1, 9), 6)).astype(np.float32) for label in labels)
    validates = np.arange(12) % 3 == np.arange(3)[:, None]
    fitted = fit(bags, np.eye(2)[labels], ~validates, validates, settings, lambda _: None)
    ensemble, generator = fitted.ensemble, torch.Generator().manual_seed(0)
    assert (fitted.validation_loss.argmin(0) == 2).all()
    for k in range(3):
        plain = PlainDsmil.like(ensemble.network, ensemble.network.initial(generator))
        own = [(torch.from_numpy(bag) - ensemble.mean[k]) * ensemble.gain[k] for bag in bags]
        train_alone(plain, own, F.one_hot(torch.tensor(labels)).float(), ~validates[k], settings)
        ours = PlainDsmil.like(ensemble.network, ensemble.weights[k])
        flat = nn.utils.parameters_to_vector
        torch.testing.assert_close(flat(ours.parameters()), flat(plain.parameters()), atol=2e-4, rtol=0)


def test_attention_finds_the_few_tiles_that_decide_the_class(tmp_path):
    rng, labels = np.random.default_rng(0), np.arange(160) % 2
    bags = ListBags(rng.normal(size=(160, 60, 128)).astype(np.float32))
    for bag, label in zip(bags, labels, strict=True):
        bag[:3, :32] += 2 * label
        bag[:, -1] = 7  # a constant feature
    validates = (np.arange(160) // 2 % 4 == 0)[None]
    settings = MilSettings()
    ensemble = fit(bags, labels[:, None], ~validates, validates, settings, lambda _: None).ensemble
    ensemble.save(tmp_path / "c.safetensors")
    ensemble = Ensemble.load(tmp_path / "c.safetensors")
    held = [bags[index] for index in np.flatnonzero(validates[0] & (labels == 1))]
    scores = [ensemble.network(ensemble.weights, ensemble.mean, ensemble.gain, torch.from_numpy(bag)) for bag in held]
    assert np.mean([each.attention[0, 0, :3].sum() for each in scores]) > 0.5  # flat attention gives 0.05
    assert np.mean([ensemble.score(bag)[1] for bag in held]) < 0.5
