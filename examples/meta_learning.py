"""Train an encoder so that a classifier fitted to one example of each digit does well."""

import polars as pl
import torch
from torch import nn

import torchlogit
from torchlogit import examples

WAYS, QUERIES, EPISODES = 5, 5, 8

torch.manual_seed(0)
digits = pl.read_csv(examples.path("example:digits")).to_torch()
x, y = (digits[:, :-1] / 16).float(), digits[:, -1].long()
members = [(y[:1200] == digit).nonzero()[:, 0] for digit in range(10)]
encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32))
optimizer = torch.optim.Adam(encoder.parameters(), lr=1e-2)


def episode():
    """Row numbers, (1 + queries, ways). The first line is fitted, and the others are scored."""
    classes = (members[digit] for digit in torch.randperm(10)[:WAYS])
    return torch.stack([rows[torch.randperm(len(rows))[: 1 + QUERIES]] for rows in classes], 1)


def report(name, features):
    table = torchlogit.few_shot(features, y[1200:], shots=1, ways=WAYS, episodes=200)
    print(f"one-shot accuracy on new rows, {name}: {table['accuracy'][0]:.3f}")


report("from pixels", x[1200:])
labels = torch.arange(WAYS)
for _ in range(60):
    features = encoder(x[torch.stack([episode() for _ in range(EPISODES)])])
    weight, bias = torchlogit.differentiable_fit(features[:, 0], labels, weight_decay=0.1)
    logits = features[:, 1:].flatten(1, 2) @ weight.mT + bias[:, None]
    loss = nn.functional.cross_entropy(logits.flatten(0, 1), labels.repeat(EPISODES * QUERIES))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
report("from the encoder", encoder(x[1200:]))
