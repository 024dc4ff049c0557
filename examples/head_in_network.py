"""Fit a network's last layer exactly, then go on to train the whole network from there."""

import polars as pl
import torch
from torch import nn

import torchlogit
from torchlogit import examples

torch.manual_seed(0)
digits = pl.read_csv(examples.path("example:digits")).to_torch()
x, y = digits[:, :-1] / 16, digits[:, -1]
train, test = slice(1400), slice(1400, None)

body = nn.Sequential(nn.Linear(64, 16), nn.Tanh())
head = torchlogit.fit(body(x[train]), y[train]).module
network = nn.Sequential(body, head)


def accuracy():
    return torchlogit.metrics.accuracy(network(x[test]).argmax(1), y[test])


print(f"with the head fitted: {accuracy():.3f}")
optimiser = torch.optim.Adam(network.parameters(), lr=1e-3)
for _ in range(200):
    optimiser.zero_grad()
    nn.functional.cross_entropy(network(x[train]), y[train]).backward()
    optimiser.step()
print(f"after training it all: {accuracy():.3f}")
