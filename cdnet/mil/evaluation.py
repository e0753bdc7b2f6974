"""The evaluation protocol: train, blend and calibrate without the test slides, then score the test slides once."""

from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cdnet import compute
from cdnet.checkpoints import Checkpoints
from cdnet.cohort.splits import Case, Scheme
from cdnet.mil.batches import Batches
from cdnet.mil.blending import add_to_covariates, blend
from cdnet.mil.ensemble import BASELINES, COLOUR, COVARIATES, MEAN_POOLING, MODEL, Ensemble, Inputs
from cdnet.mil.fitting import Fit, fit
from cdnet.mil.folds import OuterFold, in_any_development, in_any_test, outer_folds
from cdnet.mil.linear import Linear, fit_linear
from cdnet.mil.members import Members
from cdnet.mil.recipes import Recipe, recipes_for
from cdnet.mil.reference import attended_patches
from cdnet.mil.sites import SitePlan, hold_out_sites, site_alone
from cdnet.mil.training_bags import LARGE_BAG, TrainingBags
from cdnet.tasks.base import Task
from cdnet.tasks.predictions import Calibration, Predictions


@dataclass(frozen=True)
class Method:
    """The predictions of the model, or of one of its baselines."""

    calibration: Calibration
    """The calibration of the whole ensemble, for use on new slides."""
    validation: Predictions
    """Each bag is scored by the members that validated on it, if any did."""
    test: Predictions
    """Each test bag is scored by members, shares and a calibration that never saw its patient."""
    everything: Predictions
    """A bag's test prediction, or else its validation prediction, or else that of the whole ensemble."""
    by_fold: list[Calibration]
    """The calibration of each outer fold's test predictions."""


@dataclass(frozen=True)
class ScoredEnsemble:
    """The trained members of all outer folds, and their predictions for the cohort."""

    ensemble: Ensemble
    fold_of: np.ndarray
    """(K,): the outer fold that each member was trained for."""
    validation_loss: np.ndarray
    """(epochs, K) of the first network, or a single row if the model is mean pooling."""
    methods: dict[str, Method]
    """`MODEL`, those of the `BASELINES` whose inputs are known, and with covariates also `features_alone`."""
    attention_spread: np.ndarray
    attended: dict[int, np.ndarray]
    """For each large bag, the `attended_patches` of the members that scored it."""

    def attended_in(self, bags: TrainingBags, index: int) -> np.ndarray:
        """Returns a bag's `attended_patches`. A large bag is not scored again, which would take as long as the rest."""
        if index in self.attended:
            return self.attended[index]
        # One outer fold's members attend much as all of them do, at a fraction of the cost.
        return attended_patches(self.ensemble.score(bags[index], self.fold_of == 0).attention)


@dataclass(frozen=True)
class Evaluation:
    model: ScoredEnsemble
    site_plan: SitePlan
    by_site: dict[str, Predictions]
    """The test predictions of `site_alone` and, if they exist, of `site_held_out` and `site_held_out_floor`."""


def evaluate(
    bags: TrainingBags,
    cases: Sequence[Case],
    scheme: Scheme,
    task: Task,
    covariates: np.ndarray | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
    checkpoints: Path | None = None,
    colours: np.ndarray | None = None,
) -> Evaluation:
    """Trains and scores the model and its baselines. `progress` is called with the epochs done and their total.

    `covariates` and `colours` have a row for each bag. The colours serve only their baseline, and never the model.
    """
    inputs = {name: rows for name, rows in ((COVARIATES, covariates), (COLOUR, colours)) if rows is not None}
    folds = outer_folds(cases, scheme, task)
    site_plan = hold_out_sites(cases, folds, task)
    trainer = _Trainer(bags, cases, task, inputs, folds, checkpoints)
    total = task.mil.epochs * max(1, len(trainer.recipes)) * (2 if site_plan.folds else 1)
    progress(0, total)
    model = trainer.train_and_score(folds, lambda done: progress(done, total), every_bag=True)
    by_site = {"site_alone": site_alone(cases, folds, task)}
    if site_plan.folds or site_plan.already_held_out:
        held_out = model
        if site_plan.folds:
            held_out = trainer.train_and_score(site_plan.folds, lambda done: progress(done, total))
        by_site["site_held_out"] = held_out.methods[MODEL].test
        by_site["site_held_out_floor"] = held_out.methods["floor"].test
    progress(total, total)
    return Evaluation(model, site_plan, by_site)


class _Trainer:
    """Trains the model on any outer folds of one cohort."""

    def __init__(
        self,
        bags: TrainingBags,
        cases: Sequence[Case],
        task: Task,
        inputs: Inputs,
        folds: Sequence[OuterFold],
        checkpoints: Path | None,
    ) -> None:
        self.recipes = recipes_for(task, bags.sizes[in_any_development(folds)])
        self._bags = bags
        self._batches = Batches(bags)
        self._task = task
        self._truth = task.truth([case.label for case in cases])
        self._inputs = inputs
        self._checkpoints = checkpoints
        self._networks_done = 0
        if not self.recipes:  # A network records its own device.
            compute.note("devices", "cpu")

    def train_and_score(
        self, folds: Sequence[OuterFold], on_epoch: Callable[[int], None], every_bag: bool = False
    ) -> ScoredEnsemble:
        """Without `every_bag`, only the validation and test predictions are made."""
        task = self._task
        repeats = task.mil.seeds if self.recipes else 1
        members = Members.of(folds, repeats, task.mil.seed)
        fits = [self._fit_network(recipe, members, on_epoch) for recipe in self.recipes]
        linear = {}
        linear[MEAN_POOLING], pooling_loss = self._fit_linear(self._bags.means, members, repeats)
        for name, rows in self._inputs.items():
            linear[name], _ = self._fit_linear(rows, members, repeats)

        ones = np.ones((len(fits) + len(linear), len(members)))
        ensemble = Ensemble([each.stack for each in fits], linear, {MODEL: ones})
        scorers = members.validates | np.array([folds[number].test for number in members.fold_of])
        if every_bag:  # A slide that the sheet gives for training is validated by no member.
            scorers |= ~scorers.any(0)
        logits, spreads, attended = self._score(ensemble, scorers)
        shares = self._shares(logits, members, ensemble)
        methods = {
            name: _method(task, self._truth, folds, members, np.einsum("gkbc,gk->kbc", logits, own))
            for name, own in shares.items()
        }
        history = fits[0].validation_loss if fits else pooling_loss[None]
        return ScoredEnsemble(replace(ensemble, shares=shares), members.fold_of, history, methods, spreads, attended)

    def _fit_network(self, recipe: Recipe, members: Members, on_epoch: Callable[[int], None]) -> Fit:
        number = self._networks_done
        self._networks_done += 1

        def report(done: int) -> None:
            on_epoch(number * recipe.epochs + done)

        with closing(Checkpoints(self._checkpoints, f"{number:016x}")) if self._checkpoints else nullcontext() as kept:
            return fit(self._batches, self._task, self._truth, members, recipe, report, kept)

    def _fit_linear(self, rows: np.ndarray, members: Members, repeats: int) -> tuple[Linear, np.ndarray]:
        """A linear model has no seed, so the members of one validation fold get copies of one."""
        linear, losses = fit_linear(rows, self._task, self._truth, members[::repeats])
        return Linear(*(part.repeat(repeats, 0) for part in vars(linear).values())), losses

    def _score(self, ensemble: Ensemble, scorers: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict[int, np.ndarray]]:
        """Returns logits, (G, K, B, C), where `scorers`, (K, B), is true, and `attention_spread` and `attended`."""
        logits = np.zeros((*ensemble.shares[MODEL].shape, len(self._bags), self._task.outputs))
        spreads = np.zeros(len(self._bags))
        attended = {}
        for index in np.flatnonzero(scorers.any(0)).tolist():
            inputs = {name: rows[index] for name, rows in self._inputs.items()}
            score = ensemble.score(self._bags[index], scorers[:, index], inputs)
            logits[:, scorers[:, index], index] = score.by_part
            spreads[index] = score.attention_spread
            if self._bags.sizes[index] > LARGE_BAG:
                attended[index] = attended_patches(score.attention)
        return logits, spreads, attended

    def _shares(self, logits: np.ndarray, members: Members, ensemble: Ensemble) -> dict[str, np.ndarray]:
        """Returns each method's shares, (G, K). Each outer fold sets its own, on its own validation bags."""
        networks = len(ensemble.networks)
        only = np.eye(len(logits))
        baselines = {BASELINES[name]: share for name, share in zip(ensemble.linear, only[networks:], strict=True)}
        # Mean pooling follows the networks. It is part of the recommended recipe, and otherwise only the baseline.
        of_features = only[: networks + (self._task.mil.classifier in ("auto", MEAN_POOLING))]
        by_member = []
        for number in np.unique(members.fold_of):
            own = members.fold_of == number
            validated = members[own].validates.any(0)
            parts = members[own].out_of_fold(logits[:, own])[:, validated]

            truth = self._truth[validated]
            features = blend(self._task, np.tensordot(of_features, parts, 1), truth) @ of_features
            shares = {MODEL: features} | baselines
            if COVARIATES in ensemble.linear:
                shares["features_alone"] = features
                both = np.array([features, baselines[BASELINES[COVARIATES]]])
                shares[MODEL] = add_to_covariates(self._task, np.tensordot(both, parts, 1), truth) @ both
            by_member += [shares] * own.sum()
        return {name: np.stack([shares[name] for shares in by_member], 1) for name in by_member[0]}


def _method(task: Task, truth: np.ndarray, folds: Sequence[OuterFold], members: Members, logits: np.ndarray) -> Method:
    """Calibrates one method's `logits`, (K, B, C), and turns them into predictions."""

    def calibrate(chosen: np.ndarray | slice) -> Calibration:
        own = members[chosen]
        validated = own.validates.any(0)
        return task.calibrate(own.out_of_fold(logits[chosen])[validated], truth[validated], truth[own.known])

    overall = calibrate(slice(None))
    everything = task.predict(overall, logits.mean(0))
    validation, test = everything.blank(len(truth)), everything.blank(len(truth))
    validated = members.validates.any(0)
    everything[validated] = validation[validated] = task.predict(overall, members.out_of_fold(logits)[validated])
    by_fold = [calibrate(members.fold_of == number) for number in range(len(folds))]
    for number, fold in enumerate(folds):
        own = members.fold_of == number
        test[fold.test] = task.predict(by_fold[number], logits[own][:, fold.test].mean(0))
    everything[in_any_test(folds)] = test[in_any_test(folds)]
    return Method(overall, validation, test, everything, by_fold)
