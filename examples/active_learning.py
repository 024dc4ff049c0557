"""Label the rows that the model is least sure of, and compare that with labelling rows at random.

python examples/active_learning.py embeddings.npz

The file has features `x` and classes `y`, as embed_sentences.py writes them.
"""

import sys

import numpy as np

import torchlogit

STARTS, FIRST_LABELS, ROUNDS, LABELS_A_ROUND = 3, 20, 8, 5
with np.load(sys.argv[1]) as saved:
    x, y = saved["x"], saved["y"]


def accuracy(seed, by):
    """Return the accuracy on one half of the rows, with labels bought from the other half."""
    pool, test = np.array_split(np.random.default_rng(seed).permutation(len(y)), 2)
    known, pool = np.split(pool, [FIRST_LABELS])
    for _ in range(ROUNDS + 1):
        model = torchlogit.fit(x[known], y[known], classes=np.unique(y), posterior=by != "chance")
        if by != "chance":
            pool = pool[np.argsort(-model.uncertainty(x[pool])[by].to_numpy(), kind="stable")]
        known, pool = np.append(known, pool[:LABELS_A_ROUND]), pool[LABELS_A_ROUND:]
    return (model.predict(x[test]) == y[test]).mean()


for by in ("chance", "entropy", "information"):
    mean = np.mean([accuracy(seed, by) for seed in range(STARTS)])
    print(f"accuracy with {FIRST_LABELS + ROUNDS * LABELS_A_ROUND} labels by {by}: {mean:.3f}")
