"""The networks, their ensembles and their stored files."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from torch.nn.utils import parameters_to_vector

from cdnet.config.evaluation import TITLES, Classifier
from cdnet.errors import Refusal
from cdnet.mil import classifier_file
from cdnet.mil.ensemble import Ensemble
from cdnet.mil.linear import Linear
from cdnet.mil.networks import NETWORKS, transformer
from cdnet.mil.networks.dsmil import Dsmil
from cdnet.mil.stack import Stack
from cdnet.mil.standardisation import whitened, without_whitening
from tests.mil.reference import reference_model


def random_stack(kind, outputs):
    torch.manual_seed(0)
    network = NETWORKS[kind](12, outputs).eval()
    weights = 0.2 * torch.randn(4, len(parameters_to_vector(network.parameters())))
    return Stack(network, weights, without_whitening(torch.randn(4, 12), torch.rand(4, 12) + 0.5))


def random_ensemble(kind):
    """It has a whitened network, mean pooling and covariates."""
    stack = random_stack(kind, 3)
    stack = replace(
        stack, standardisation=whitened(stack.standardisation, torch.randn(9, 5, 12), np.ones((4, 9), bool))
    )
    rng = np.random.default_rng(0)
    linear = {
        name: Linear(*(rng.normal(size=shape) for shape in ((4, width), (4, width), (4, width, 3), (4, 3))))
        for name, width in (("mean_pooling", 12), ("covariates", 2))
    }
    return Ensemble([stack], linear, {"model": rng.random((3, 4)), "floor": np.tile([[0.0], [1], [0]], 4)})


def test_every_registered_network_is_a_setting_and_has_a_title():
    assert {*NETWORKS, "auto", "mean_pooling"} == set(get_args(Classifier)) == set(TITLES)


def test_the_parameter_count_is_the_references():
    assert len(parameters_to_vector(Dsmil(384, 2).parameters())) == 68_100


@pytest.mark.parametrize("kind", ["dsmil", "gated_attention"])
@pytest.mark.parametrize(("outputs", "patches"), [(1, 1), (2, 4), (3, 700)])
def test_stacked_classifiers_score_as_the_reference_implementation(kind, outputs, patches):
    stack, bag = random_stack(kind, outputs), torch.randn(patches, 12)
    logits, attention = stack.score(bag.numpy(), np.arange(4))
    mean, gain, *_ = stack.standardisation
    with torch.no_grad():
        reference = [reference_model(stack, k)((bag - mean[k]) * gain[k]) for k in range(4)]
    np.testing.assert_allclose(logits, [each[0] for each in reference], atol=1e-3)
    np.testing.assert_allclose(attention, np.mean([each[1] for each in reference], 0), atol=1e-4)


@pytest.mark.parametrize("kind", NETWORKS)
def test_padding_and_the_other_bags_of_a_batch_change_nothing(kind):
    stack, features = random_stack(kind, 2), torch.randn(3, 9, 12)
    sizes, members = [9, 1, 4], torch.arange(4)
    scores = stack.run(stack.layers(stack.weights), members, features, torch.arange(9) < torch.tensor(sizes)[:, None])
    for index, size in enumerate(sizes):
        alone, _ = stack.score(features[index, :size].numpy(), members.numpy())
        np.testing.assert_allclose(scores.logits[:, index], alone, atol=1e-4)
        assert not scores.attention[:, index, :, size:].any()


def test_the_transformer_gives_each_patch_of_a_long_bag_its_own_attention(monkeypatch):
    monkeypatch.setattr(transformer, "MAX_GROUP", 4)
    stack, bag = random_stack("transformer", 1), torch.randn(11, 12).numpy()
    _, attention = stack.score(bag, np.arange(4))
    swapped = [3, 1, 2, 0, *range(4, 11)]  # With three groups, patches 0 and 3 are in the same one.
    np.testing.assert_allclose(stack.score(bag[swapped], np.arange(4))[1], attention[:, swapped], atol=1e-6)
    assert attention.sum() == pytest.approx(1) and attention[0, 0] != pytest.approx(attention[0, 3])


@pytest.mark.parametrize("kind", NETWORKS)
def test_every_kind_is_stored_whole_and_scores_a_patch_as_a_bag_of_one(kind, tmp_path):
    ensemble, bag, covariates = random_ensemble(kind), torch.randn(7, 12).numpy(), np.array([1, np.nan])
    classifier_file.save(ensemble, tmp_path / "c")
    loaded = classifier_file.load(tmp_path / "c")
    found = loaded.score(bag, inputs={"covariates": covariates})
    np.testing.assert_equal(found.by_member, ensemble.score(bag, inputs={"covariates": covariates}).by_member)
    np.testing.assert_allclose(found.attention.sum(1), [1, 1, 1], atol=1e-5)
    np.testing.assert_allclose(loaded.patch_logits(bag), [ensemble.score(row[None]).logits for row in bag], atol=1e-4)


@pytest.mark.parametrize("kind", NETWORKS)
def test_features_far_from_zero_keep_their_precision(kind):
    stack, bag = random_stack(kind, 2), (torch.randn(300, 12) * 64).round().numpy() / 64
    mean = (stack.standardisation.mean * 64).round() / 64
    near, far = (replace(stack, standardisation=stack.standardisation._replace(mean=mean + by)) for by in (0, 4096))
    np.testing.assert_allclose(far.score(bag + 4096, np.arange(4))[0], near.score(bag, np.arange(4))[0], atol=1e-5)


def test_whitening_damps_the_largest_direction_and_keeps_the_total_variance():
    torch.manual_seed(0)
    sample = torch.randn(500, 4, 40) + 2 * torch.randn(500, 4, 1)
    plain = without_whitening(torch.zeros(1, 40), torch.full((1, 40), 5**-0.5))
    own = type(plain)(*(part[0] for part in whitened(plain, sample, np.ones((1, 500), bool))))
    variances = torch.linalg.eigvalsh(own.apply(sample).flatten(0, 1).T.cov())
    assert variances.sum() == pytest.approx(40, rel=0.05)
    assert variances.max() < 6  # It was 32.


def test_a_version_1_classifier_scores_as_it_did(tmp_path):
    def numbers(shape, phase):
        return np.sin(np.arange(np.prod(shape)) ** 2 % 1009 + phase).reshape(shape).astype(np.float32)

    shapes = {"first": (130, 5), "query": (128, 128), "bag": (2, 10)}
    shapes |= {"first_bias": (130, 1), "query_bias": (128, 1), "bag_bias": (2, 1), "mean": (5,), "gain": (5,)}
    tensors = {name: numbers((3, *shape), at) for at, (name, shape) in enumerate(shapes.items())}
    save_file(tensors, tmp_path / "c")
    score = classifier_file.load(tmp_path / "c").score(numbers((7, 5), 9))
    # The code that wrote version 1 gave these figures.
    assert [*score.logits, score.attention_spread] == pytest.approx([-0.0674676, -0.4606092, 0.4892962], abs=1e-5)

    save_file(tensors, tmp_path / "c", {"cdnet": json.dumps({"version": 99, "classifier": "new"})})
    with pytest.raises(Refusal, match="version"):
        classifier_file.load(tmp_path / "c")


def test_threads_may_score_with_one_ensemble_as_heat_maps_do(monkeypatch):
    def slowly(*arguments, forward=Dsmil.forward):
        time.sleep(0.003)
        return forward(*arguments)

    monkeypatch.setattr(Dsmil, "forward", slowly)
    ensemble, bags = random_ensemble("dsmil"), torch.randn(20, 9, 12).numpy()
    with ThreadPoolExecutor(4) as pool:
        together = [score.logits for score in pool.map(ensemble.score, bags)]
    np.testing.assert_array_equal(together, [ensemble.score(bag).logits for bag in bags])
