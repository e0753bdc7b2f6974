import json
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from cdnet.config.evaluation import TITLES, Classifier, MilSettings
from cdnet.config.settings import load_settings
from cdnet.errors import Refusal
from cdnet.mil import fitting, stepping
from cdnet.mil.ensemble import Ensemble
from cdnet.mil.fitting import MemberSpec, fit
from cdnet.mil.networks import NETWORKS, base
from cdnet.mil.networks.dsmil import Dsmil
from cdnet.mil.networks.mean_pooling import PENALTIES
from tests.mil.reference import reference_model, train_alone

ATTENTIVE = ["dsmil", "gated_attention"]


def toy(slides=12, classes=2, most_patches=8):
    """Bags, their one-hot targets, and three members."""
    rng, labels = np.random.default_rng(0), np.arange(slides) // 3 % classes
    bags = [rng.normal(np.eye(6)[y], 1, (rng.integers(1, most_patches + 1), 6)).astype(np.float32) for y in labels]
    return (
        bags,
        np.eye(classes)[labels],
        [MemberSpec(np.arange(slides) % 3 != k, np.arange(slides) % 3 == k, k) for k in range(3)],
    )


def random_ensemble(kind, outputs):
    torch.manual_seed(0)
    own = NETWORKS[kind](12, outputs)
    return Ensemble(own, torch.randn(4, own.size) * 0.2, torch.randn(4, 12), torch.rand(4, 12) + 0.5)


def logits(ensemble, bags):
    return np.stack([ensemble.score(bag).by_member for bag in bags], 1)


def test_every_registered_network_is_a_setting_and_has_a_title():
    assert set(NETWORKS) == set(get_args(Classifier)) == set(TITLES)


def test_the_parameter_count_is_the_references():
    assert Dsmil(384, 2).size == 68_100


@pytest.mark.parametrize("kind", ATTENTIVE)
@pytest.mark.parametrize(("outputs", "patches"), [(1, 1), (2, 4), (3, 700)])
def test_stacked_classifiers_score_as_the_reference_implementation(kind, outputs, patches):
    ensemble, bag = random_ensemble(kind, outputs), torch.randn(patches, 12)
    found = ensemble.score(bag.numpy())
    with torch.no_grad():
        members = zip(ensemble.weights, ensemble.mean, ensemble.gain, strict=True)
        reference = [reference_model(ensemble.network, weights)((bag - mean) * gain) for weights, mean, gain in members]
    np.testing.assert_allclose(found.by_member, [each[0] for each in reference], atol=1e-3)
    np.testing.assert_allclose(found.attention, np.mean([each[1] for each in reference], 0), atol=1e-4)


@pytest.mark.parametrize("kind", NETWORKS)
def test_every_kind_is_stored_whole_and_scores_a_patch_as_a_bag_of_one(kind, tmp_path):
    ensemble, bag = random_ensemble(kind, 3), torch.randn(130, 12).numpy()
    ensemble.save(tmp_path / "c")
    loaded = Ensemble.load(tmp_path / "c")
    found = loaded.score(bag)
    np.testing.assert_array_equal(found.by_member, ensemble.score(bag).by_member)
    np.testing.assert_allclose(found.attention.sum(1), [1, 1, 1], atol=1e-5)
    np.testing.assert_allclose(loaded.patch_logits(bag), logits(ensemble, bag[:, None]).mean(0), atol=1e-4)


@pytest.mark.parametrize("kind", NETWORKS)
def test_features_far_from_zero_keep_their_precision_in_a_large_bag(kind):
    ensemble, bag = random_ensemble(kind, 2), (torch.randn(300, 12) * 64).round().numpy() / 64
    near = replace(ensemble, mean=(ensemble.mean * 64).round() / 64)
    far = replace(near, mean=near.mean + 4096)
    np.testing.assert_allclose(far.score(bag + 4096).by_member, near.score(bag).by_member, atol=1e-5)


def test_a_version_1_classifier_scores_as_it_did(tmp_path):
    def numbers(shape, phase):
        return np.sin(np.arange(np.prod(shape)) ** 2 % 1009 + phase).reshape(shape).astype(np.float32)

    shapes = {"first": (130, 5), "query": (128, 128), "bag": (2, 10)}
    shapes |= {"first_bias": (130, 1), "query_bias": (128, 1), "bag_bias": (2, 1), "mean": (5,), "gain": (5,)}
    tensors = {name: numbers((3, *shape), at) for at, (name, shape) in enumerate(shapes.items())}
    save_file(tensors, tmp_path / "c")
    scores, spread, *_ = Ensemble.load(tmp_path / "c").score(numbers((7, 5), 9))
    assert [*scores, spread] == pytest.approx(
        [-0.0674676, -0.4606092, 0.4892962], abs=1e-5
    )  # by the code that wrote version 1

    save_file(tensors, tmp_path / "c", {"cdnet": json.dumps({"version": 99, "classifier": "new"})})
    with pytest.raises(Refusal, match="version"):
        Ensemble.load(tmp_path / "c")


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "outputs"), [("dsmil", 2), ("gated_attention", 2), ("gated_attention", 1)])
def test_classifiers_stepped_together_follow_the_reference_loop(kind, outputs):
    bags, targets, members = toy(most_patches=250)  # small and large bags are standardised differently
    targets, settings = targets[:, :outputs], MilSettings(classifier=kind, epochs=3, decay_attention=True)
    fitted = fit(bags, targets, members, settings)
    ensemble = fitted.ensemble
    for k, member in enumerate(members):
        reference = reference_model(ensemble.network, ensemble.network.initial_weights(member.seed))
        own = [(torch.from_numpy(bag) - ensemble.mean[k].cpu()) * ensemble.gain[k].cpu() for bag in bags]
        losses = train_alone(reference, own, torch.from_numpy(targets).float(), member.trains, settings)
        np.testing.assert_allclose(fitted.validation_loss[:, k], losses, atol=1e-4)
        np.testing.assert_allclose(logits(ensemble, bags)[k], [reference(bag)[0].detach() for bag in own], atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", NETWORKS)
def test_a_classifier_in_a_batch_equals_the_same_one_alone(kind, monkeypatch):
    bags, targets, members = toy(18, 3)
    settings = MilSettings(classifier=kind, epochs=2)
    alone = np.concatenate([logits(fit(bags, targets, [member], settings).ensemble, bags) for member in members])
    np.testing.assert_allclose(logits(fit(bags, targets, members, settings).ensemble, bags), alone, atol=1e-4)
    monkeypatch.setattr(base, "_MAX_CPU_ACTIVATIONS", 1)  # as with bags too large for all to read at once
    np.testing.assert_allclose(logits(fit(bags, targets, members, settings).ensemble, bags), alone, atol=1e-4)


@pytest.mark.parametrize("kind", ATTENTIVE)
def test_padded_steps_for_cuda_graphs_train_as_the_others(kind, monkeypatch):
    def warm_up_only(recorder, function):
        function()
        return function

    bags, targets, members = toy(most_patches=150)
    settings = MilSettings(classifier=kind, epochs=2)
    expected = fit(bags, targets, members, settings)
    monkeypatch.setattr(stepping.GraphRecorder, "record", warm_up_only)
    monkeypatch.setattr(stepping, "_MAX_RECORDED_PATCHES", 130)
    monkeypatch.setattr(fitting, "Stepper", stepping.RecordedStepper)
    found = fit(bags, targets, members, settings)
    np.testing.assert_allclose(found.validation_loss, expected.validation_loss, atol=1e-4)
    np.testing.assert_allclose(logits(found.ensemble, bags), logits(expected.ensemble, bags), atol=1e-3)


@pytest.mark.parametrize(("classes", "outputs"), [(2, 1), (2, 2), (3, 3)])
def test_mean_pooling_is_scikit_learns_regression_on_standardised_means(classes, outputs):
    bags, targets, (member, *_) = toy(60, classes)
    fitted = fit(bags, targets[:, -outputs:], [member], MilSettings(classifier="mean_pooling"))
    means = np.stack([bag.mean(0) for bag in bags])
    means = StandardScaler().fit(means[member.trains]).transform(means)
    regression = LogisticRegression(C=1 / PENALTIES[fitted.validation_loss.argmin()], tol=1e-8)
    expected = regression.fit(means[member.trains], targets.argmax(1)[member.trains]).predict_proba(means)
    found = torch.from_numpy(logits(fitted.ensemble, bags)[0])
    np.testing.assert_allclose(found.sigmoid() if outputs == 1 else found.softmax(1), expected[:, -outputs:], atol=5e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "epochs"), [("dsmil", 40), ("gated_attention", 6)])
def test_attention_finds_the_twentieth_of_patches_that_decides_the_class(kind, epochs):
    rng, labels = np.random.default_rng(0), np.arange(160) % 2
    bags = rng.normal(size=(160, 60, 128)).astype(np.float32)
    bags[labels == 1, :3, :32] += 2
    bags[..., -1] = 7  # a constant feature
    validates = np.arange(160) // 2 % 4 == 0
    settings = MilSettings(classifier=kind, epochs=epochs)
    ensemble = fit(bags, labels[:, None], [MemberSpec(~validates, validates, 0)], settings).ensemble
    held = bags[validates & (labels == 1)]
    assert np.mean([ensemble.score(bag).attention[0, :3].sum() for bag in held]) > 0.5  # flat attention gives 0.05
    assert np.mean([ensemble.score(bag)[1] for bag in held]) < 0.5


def test_gated_attention_stops_five_epochs_after_its_best_whatever_the_others_do():
    bags, targets, members = toy()
    settings = MilSettings(classifier="gated_attention", lr=3e-3)
    together = fit(bags, targets[np.random.default_rng(0).permutation(12)], members, settings).validation_loss
    best = together.argmin(0)
    assert len(set(best)) > 1 and len(together) == best.max() + 6 < settings.epochs
    assert [len(set(losses)) for losses in together.T] == (best + 6).tolist()


def test_gated_attention_has_its_own_recipe_unless_one_is_given():
    mil = load_settings(pairs=["mil.classifier=Gated_Attention", "mil.lr=0.01"]).mil
    assert (mil.lr, mil.weight_decay) == (0.01, 1e-5)
