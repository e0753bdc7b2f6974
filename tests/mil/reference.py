"""Reference implementations of the classifiers and their training loop, for tests and as the benchmark's baseline."""

import copy
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from cdnet.config.evaluation import MilSettings
from cdnet.mil.bags import BagInfo
from cdnet.mil.batches import Batches
from cdnet.mil.fitting import fit
from cdnet.mil.members import Members
from cdnet.mil.recipes import recipes_for
from cdnet.mil.training_bags import TrainingBags
from cdnet.tasks.classification import Classification


class ReferenceDsmil(nn.Module):
    betas = (0.5, 0.9)

    def __init__(self, width, outputs):
        super().__init__()
        self.instance, self.bag = nn.Linear(width, outputs), nn.Linear(outputs * width, outputs)
        self.hidden, self.query = nn.Linear(width, 128), nn.Linear(128, 128)

    def forward(self, x):
        critical, at = self.instance(x).max(0)
        queries = self.query(self.hidden(x).relu()).tanh()
        attention = (queries @ queries[at].T / 128**0.5).softmax(0).T
        return self.bag((attention @ x).flatten()), attention, critical

    def loss(self, x, target):
        return sum(F.binary_cross_entropy_with_logits(logits, target) for logits in self(x)[::2]) / 2


class ReferenceGated(nn.Module):
    betas = (0.9, 0.999)

    def __init__(self, width, outputs):
        super().__init__()
        self.hidden, self.bag = nn.Linear(width, 512), nn.Linear(512, outputs)
        self.content, self.gate, self.attention = nn.Linear(512, 256), nn.Linear(512, 256), nn.Linear(256, 1)

    def forward(self, x):
        hidden = self.hidden(x).relu()
        attention = self.attention(self.content(hidden).tanh() * self.gate(hidden).sigmoid()).softmax(0).T
        return self.bag(attention @ hidden)[0], attention.expand(self.bag.out_features, -1)

    def loss(self, x, target):
        return (F.cross_entropy if len(target) > 1 else F.binary_cross_entropy_with_logits)(self(x)[0], target)


def reference_model(stack, member):
    """Returns one member of a stack as a module of its own, which takes a single standardised bag."""
    network = stack.network
    model = {"dsmil": ReferenceDsmil, "gated_attention": ReferenceGated}[network.NAME](network.width, network.outputs)
    model.load_state_dict({name: layer[member] for name, layer in stack.layers(stack.weights).items()})
    return model


def as_bags(arrays, **options):
    listed = {str(n): BagInfo(str(n), len(bag), "", lambda n: [(n, arrays[int(n)])]) for n, bag in enumerate(arrays)}
    return TrainingBags(listed, Path(tempfile.gettempdir()), **options)


def members_of(folds, count):
    """Member k validates on the bags of fold k, in turn, and trains on the others."""
    validates = folds == (np.arange(count) % (folds.max() + 1))[:, None]
    return Members(np.zeros(count, int), ~validates, validates, np.arange(count))


def fit_classes(bags, labels, members, checkpoints=None, on_epoch=lambda done: None, **settings):
    """Trains the first network of these `mil` settings, on class indices."""
    task = Classification(list(map(str, range(labels.max() + 1))), mil=MilSettings(**settings))
    bags = bags if isinstance(bags, TrainingBags) else as_bags(bags)
    return fit(Batches(bags), task, labels, members, recipes_for(task, bags.sizes)[0], on_epoch, checkpoints)


def train_alone(model, bags, targets, trains, settings):
    """Returns the mean validation loss after each epoch, and keeps the weights of the lowest."""
    optimiser = torch.optim.Adam(model.parameters(), settings.lr, model.betas, weight_decay=settings.weight_decay)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, settings.epochs, settings.lr / 40)
    history = []
    for epoch in range(settings.epochs):
        for index in np.random.default_rng([settings.seed, epoch]).permutation(len(bags)):
            if trains[index]:
                optimiser.zero_grad()
                model.loss(bags[index], targets[index]).backward()
                optimiser.step()
        schedule.step()
        with torch.no_grad():
            losses = [model.loss(bags[index], targets[index]) for index in np.flatnonzero(~trains)]
            history.append(float(sum(losses)) / len(losses))
        if history[-1] == min(history):
            best = copy.deepcopy(model.state_dict())
    model.load_state_dict(best)
    return history
