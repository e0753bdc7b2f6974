"""One DSMIL classifier and its usual training loop, written plainly: the oracle, and the benchmark's baseline."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class PlainDsmil(nn.Module):
    def __init__(self, width, outputs):
        super().__init__()
        self.instance = nn.Linear(width, outputs)
        self.query = nn.Sequential(nn.Linear(width, 128), nn.ReLU(), nn.Linear(128, 128), nn.Tanh())
        self.bag = nn.Linear(outputs * width, outputs)

    @classmethod
    def like(cls, network, weights):
        """The classifier that one row of stacked weights stands for."""
        plain, c = cls(network.width, network.outputs), network.outputs
        w = {name: layer[0] for name, layer in network.layers(weights[None]).items()}
        values = [w["first"][:c], w["first_bias"][:c], w["first"][c:], w["first_bias"][c:]]
        values += [w["query"], w["query_bias"], w["bag"], w["bag_bias"]]
        nn.utils.vector_to_parameters(torch.cat([value.flatten() for value in values]), plain.parameters())
        return plain

    def forward(self, x):
        critical, at = self.instance(x).max(0)
        queries = self.query(x)
        attention = (queries @ queries[at].T / 128**0.5).softmax(0).T
        return self.bag((attention @ x).flatten()), critical, attention

    def loss(self, x, target):
        return sum(F.binary_cross_entropy_with_logits(logits, target) for logits in self(x)[:2]) / 2


def train_alone(plain, bags, targets, trains, settings):
    optimiser = torch.optim.Adam(plain.parameters(), settings.lr, (0.5, 0.9), weight_decay=settings.weight_decay)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, settings.epochs, settings.lr / 40)
    order, history = np.random.default_rng(settings.seed), []
    for _ in range(settings.epochs):
        for index in order.permutation(len(bags)):
            if trains[index]:
                optimiser.zero_grad()
                plain.loss(bags[index], targets[index]).backward()
                optimiser.step()
        schedule.step()
        with torch.no_grad():
            history.append(sum(plain.loss(bags[index], targets[index]) for index in np.flatnonzero(~trains)))
    return history
