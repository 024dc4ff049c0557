"""Spoil 5% of the labels, and find them by their leave-one-out loss.

python examples/flipped_labels.py embeddings.npz

The file has features `x` and classes `y` from 0, as embed_sentences.py writes them.
"""

import sys

import numpy as np

import torchlogit

with np.load(sys.argv[1]) as saved:
    x, y = saved["x"], saved["y"]
random, classes = np.random.default_rng(0), y.max() + 1
flipped = random.choice(len(y), len(y) // 20, replace=False)
y[flipped] = (y[flipped] + random.integers(1, classes, len(flipped))) % classes

model = torchlogit.fit(x, y, weight_decay="auto", folds="loo")
suspects = model.influence(x, y).top_k(len(flipped), by="loo_loss")["row"]
found = np.isin(suspects, flipped).mean()
print(f"share of the {len(flipped)} suspects that were flipped: {found:.3f}")
