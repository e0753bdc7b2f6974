"""Reference implementations of the classifiers and their training loop, for tests and as the benchmark's baseline."""

import copy

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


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


def reference_model(network, weights):
    """Returns the `nn.Module` that one row of stacked weights stands for."""
    model = {"dsmil": ReferenceDsmil, "gated_attention": ReferenceGated}[network.NAME](network.width, network.outputs)
    layers = network.layers(weights[None])
    state = {f"{name}.weight": layers[name][0].T for name in network.linears}
    model.load_state_dict(state | {f"{name}.bias": layers[f"{name}_bias"][0, 0] for name in network.linears})
    return model


def train_alone(model, bags, targets, trains, settings):
    """Returns the mean validation loss after each epoch, and keeps the weights of the lowest."""
    optimiser = torch.optim.Adam(model.parameters(), settings.lr, model.betas, weight_decay=settings.weight_decay)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, settings.epochs, settings.lr / 40)
    order, history = np.random.default_rng(settings.seed), []
    for _ in range(settings.epochs):
        for index in order.permutation(len(bags)):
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
