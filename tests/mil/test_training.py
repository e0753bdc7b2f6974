"""Training: members that step together, batches and sub-bags, checkpoints, and the linear models."""

from contextlib import closing

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler

from cdnet.checkpoints import Checkpoints
from cdnet.config.evaluation import MilSettings
from cdnet.config.settings import load_settings
from cdnet.mil import batches, fitting, linear, stack, stepping, training_bags
from cdnet.mil.blending import add_to_covariates, blend
from cdnet.mil.networks import NETWORKS
from cdnet.mil.networks.base import Dropout
from cdnet.mil.recipes import recipes_for
from cdnet.tasks.classification import Classification
from cdnet.tasks.regression import Regression
from cdnet.tasks.survival import Survival
from tests.mil.reference import as_bags, fit_classes, members_of, reference_model, train_alone


def toy(slides=12, classes=2, most_patches=8):
    """Bags, their classes, and three members."""
    rng, labels = np.random.default_rng(0), np.arange(slides) // 3 % classes
    bags = [rng.normal(np.eye(6)[y], 1, (rng.integers(1, most_patches + 1), 6)).astype(np.float32) for y in labels]
    return bags, labels, members_of(np.arange(slides) % 3, 3)


def logits(fitted, bags):
    return np.stack([fitted.stack.score(bag, np.arange(len(fitted.stack.weights)))[0] for bag in bags], 1)


@pytest.fixture
def no_dropout(monkeypatch):
    monkeypatch.setattr(Dropout, "forward", lambda self, x: x)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "outputs"), [("dsmil", "per_class"), ("gated_attention", "per_class"), ("gated_attention", "one")]
)
def test_members_stepped_together_follow_the_reference_loop(kind, outputs):
    bags, labels, members = toy(most_patches=60)
    settings = {"classifier": kind, "outputs": outputs, "epochs": 3, "decay_attention": True}
    fitted = fit_classes(bags, labels, members, **settings)
    untrained = fit_classes(bags, labels, members, **settings | {"epochs": 1, "lr": 1e-30}).stack
    targets = torch.eye(2)[labels, -untrained.network.outputs :]
    mean, gain, *_ = (part.cpu() for part in untrained.standardisation)
    for k, found in enumerate(logits(fitted, bags)):
        reference = reference_model(untrained, k)
        own = [(torch.from_numpy(bag) - mean[k]) * gain[k] for bag in bags]
        losses = train_alone(reference, own, targets, members.trains[k], MilSettings(**settings))
        np.testing.assert_allclose(fitted.validation_loss[:, k], losses, atol=1e-4)
        np.testing.assert_allclose(found, [reference(bag)[0].detach() for bag in own], atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", NETWORKS)
def test_a_member_learns_the_same_with_others_as_alone(kind, monkeypatch, no_dropout):
    bags, labels, members = toy(18, 3)
    settings = {"classifier": kind, "epochs": 2, "batch_size": 4, "sub_bag": 5}
    alone = logits(fit_classes(bags, labels, members[1:2], **settings), bags)[0]
    np.testing.assert_allclose(logits(fit_classes(bags, labels, members, **settings), bags)[1], alone, atol=1e-3)
    monkeypatch.setattr(stack, "_MAX_CPU_ACTIVATIONS", 1)  # as with bags too large for all to read at once
    np.testing.assert_allclose(logits(fit_classes(bags, labels, members, **settings), bags)[1], alone, atol=1e-3)


def test_a_validation_bag_in_a_shared_batch_teaches_its_member_nothing():
    bags, labels, members = toy(18)
    swapped = np.where(members.validates[0], 1 - labels, labels)
    first, second = (fit_classes(bags, each, members, classifier="auto", epochs=2).stack for each in (labels, swapped))
    assert first.weights[0].equal(second.weights[0]) and not first.weights[1].equal(second.weights[1])


@pytest.mark.parametrize("kind", ["dsmil", "light_attention"])
def test_padded_steps_for_cuda_graphs_train_as_the_others(kind, monkeypatch, no_dropout):
    def warm_up_only(recorder, function):
        function()
        return function

    bags, labels, members = toy(most_patches=150)
    expected = fit_classes(bags, labels, members, classifier=kind, epochs=2, sub_bag=0 if kind == "dsmil" else 19)
    monkeypatch.setattr(stepping.GraphRecorder, "record", warm_up_only)
    monkeypatch.setattr(stepping, "_MAX_RECORDED_PATCHES", 130)
    monkeypatch.setattr(fitting, "Stepper", stepping.RecordedStepper)
    found = fit_classes(bags, labels, members, classifier=kind, epochs=2, sub_bag=0 if kind == "dsmil" else 19)
    np.testing.assert_allclose(found.validation_loss, expected.validation_loss, atol=1e-4)
    np.testing.assert_allclose(logits(found, bags), logits(expected, bags), atol=1e-3)


def test_an_interrupted_training_resumes_to_the_same_weights(tmp_path, monkeypatch):
    def stop_after_two(done):
        if done == 2:
            raise KeyboardInterrupt

    bags, labels, members = toy()
    settings = {"classifier": "transformer", "epochs": 4, "sub_bag": 3}
    whole = fit_classes(bags, labels, members, **settings)
    monkeypatch.setattr(fitting, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    with closing(Checkpoints(tmp_path, "a")) as checkpoints, pytest.raises(KeyboardInterrupt):
        fit_classes(bags, labels, members, checkpoints, stop_after_two, **settings)
    epochs = []
    with closing(Checkpoints(tmp_path, "a")) as checkpoints:
        resumed = fit_classes(bags, labels, members, checkpoints, epochs.append, **settings)
    assert epochs == [3, 4]
    assert resumed.stack.weights.equal(whole.stack.weights)
    np.testing.assert_array_equal(logits(resumed, bags), logits(whole, bags))
    with closing(Checkpoints(tmp_path, "a")) as checkpoints:  # A finished training needs no more epochs.
        np.testing.assert_array_equal(
            logits(fit_classes(bags, labels, members, checkpoints, **settings), bags), logits(whole, bags)
        )


def test_a_sub_bag_spans_its_bag_and_is_the_same_from_disk_as_from_memory(monkeypatch):
    bags = as_bags([1000 * n + np.arange(size, dtype=np.float32)[:, None] for n, size in enumerate([100, 3, 10])])
    taken = batches.Batches(bags).take(np.array([2, 0, 1]), 10, np.random.default_rng(0))
    rows = taken.features[..., 0].cpu()
    assert taken.mask.sum(1).tolist() == [10, 10, 3]
    assert (rows[0] - 2000).tolist() == (rows[1] // 10).tolist() == list(range(10))
    monkeypatch.setattr(batches, "_MAX_BYTES_IN_MEMORY", 0)
    assert batches.Batches(bags).take(np.array([2, 0, 1]), 10, np.random.default_rng(0)).features.equal(taken.features)


@pytest.mark.parametrize(
    ("scale", "offset", "dtype"), [(1, 0, "float16"), (1e6, 0, "float32"), (1, 4096, "float32"), (1e-8, 0, "float32")]
)
def test_a_large_cohort_is_stored_in_half_precision_unless_that_distorts_it(monkeypatch, scale, offset, dtype):
    monkeypatch.setattr(training_bags, "_MAX_NUMBERS_IN_SINGLE_PRECISION", 100)
    arrays = np.random.default_rng(0).normal(size=(3, 80, 4)).astype(np.float32)
    arrays[2] = scale * arrays[2] + offset
    bags = as_bags(arrays)
    assert bags.n_bytes == arrays.astype(np.float32).size * np.dtype(dtype).itemsize
    np.testing.assert_array_equal([bags[n] for n in range(3)], arrays.astype(dtype))


@pytest.mark.parametrize(("classes", "outputs"), [(2, "one"), (3, "per_class")])
def test_mean_pooling_is_scikit_learns_logistic_regression(classes, outputs, monkeypatch):
    monkeypatch.setattr(linear, "PENALTIES", [3.0])
    bags, labels, members = toy(60, classes)
    means, trains = np.stack([bag.mean(0) for bag in bags]), members.trains[0]
    task = Classification(list("012")[:classes], mil=MilSettings(outputs=outputs))
    found = torch.from_numpy(linear.fit_linear(means, task, labels, members)[0].logits(means, [0])[0])
    means = StandardScaler().fit(means[trains]).transform(means)
    expected = LogisticRegression(C=1 / 3, tol=1e-8).fit(means[trains], labels[trains]).predict_proba(means)
    np.testing.assert_allclose(
        found.sigmoid() if classes == 2 else found.softmax(1), expected[:, -task.outputs :], atol=5e-3
    )


def test_mean_pooling_of_a_number_is_ridge_regression_and_a_missing_value_is_the_mean(monkeypatch):
    monkeypatch.setattr(linear, "PENALTIES", [10.0])
    rng, members = np.random.default_rng(0), members_of(np.arange(30) % 3, 1)
    rows, truth, trains = rng.normal(5, 2, (30, 40)), rng.normal(size=30), members.trains[0]
    model, _ = linear.fit_linear(rows, Regression(), truth, members)
    scaled = StandardScaler().fit(rows[trains]).transform(rows)
    expected = Ridge(10).fit(scaled[trains], ((truth - truth.mean()) / truth.std())[trains]).predict(scaled)
    np.testing.assert_allclose(model.logits(rows, [0])[0, :, 0], expected, atol=5e-3)
    assert model.logits(np.full((1, 40), np.nan), [0]) == pytest.approx(model.logits(model.mean, [0]))


def test_a_blend_prefers_the_part_that_predicts():
    rng = np.random.default_rng(0)
    signal, noise = rng.normal(size=(2, 2000, 1))
    shares = blend(Regression(), np.array([signal, noise]), signal[:, 0] + rng.normal(size=2000))
    assert shares[0] == pytest.approx(0.5**0.5, abs=0.05) and 0 < shares[1] < 0.05


def test_features_must_earn_their_share_beside_the_covariates():
    features, covariates = logits = np.random.default_rng(0).normal(0, 0.5, (2, 2000, 1))
    assert add_to_covariates(Regression(), logits[:, :5], features[:5, 0])[1] > 0.8
    shares = add_to_covariates(Regression(), logits, (features + covariates)[:, 0])
    assert shares[0] == pytest.approx(shares[1], rel=0.05)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "epochs"), [("dsmil", 20), ("gated_attention", 3), ("light_attention", 40)])
def test_attention_finds_the_twentieth_of_patches_that_decides_the_class(kind, epochs):
    rng, labels = np.random.default_rng(0), np.arange(160) % 2
    bags = rng.normal(size=(160, 60, 128)).astype(np.float32)
    bags[labels == 1, :3, :32] += 2
    bags[..., -1] = 7  # a constant feature
    members = members_of(np.arange(160) // 2 % 4, 1)
    fitted = fit_classes(bags, labels, members, classifier=kind, epochs=epochs, outputs="one", batch_size=8, lr=2e-3)
    held = bags[members.validates[0] & (labels == 1)]
    assert np.mean([fitted.stack.score(bag, np.arange(1))[1][0, :3].sum() for bag in held]) > 0.5  # Flat gives 0.05.


def test_gated_attention_stops_five_epochs_after_its_best_whatever_the_others_do():
    bags, labels, members = toy()
    shuffled = labels[np.random.default_rng(0).permutation(12)]
    together = fit_classes(bags, shuffled, members, classifier="gated_attention", lr=3e-3).validation_loss
    best = together.argmin(0)
    assert len(set(best)) > 1 and len(together) == best.max() + 6 < 40
    assert [len(set(losses)) for losses in together.T] == (best + 6).tolist()


def test_each_classifier_has_its_own_recipe_unless_one_is_given():
    mil = load_settings(pairs=["mil.classifier=Gated_Attention", "mil.lr=0.01"]).mil
    assert (mil.lr, mil.weight_decay) == (0.01, 1e-5)
    real = np.full(800, 15_000)
    [paper], [survival] = recipes_for(Classification("ab"), real), recipes_for(Survival(), real)
    assert (paper.network, paper.batch_size, paper.sub_bag) == ("dsmil", 1, None)
    assert (survival.batch_size, survival.sub_bag) == (48, 256)
    auto = Classification("ab", mil=MilSettings(classifier="auto"))
    assert [recipes_for(auto, np.full(800, patches))[0].batch_size for patches in (40, 15_000)] == [48, 12]
