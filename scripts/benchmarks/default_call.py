"""`fit(x, y)` with no keywords, which standardises the columns and has scikit-learn's C of 1."""

from collections.abc import Sequence

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import torchlogit
from benchmarks.race import Race, race_peers, shape_of
from benchmarks.timing import best_time, peer_time
from benchmarks.workloads import Workload

NAMES = ("fashion", "meanings", "adult", "tokens")


def row(name: str, raw: Workload, longest: float, entrants: Sequence[str]) -> str:
    """Race to the optimum, and say how long scikit-learn's default takes and where it stops.

    The peers are given the columns already standardised, and torchlogit is not.
    """
    scaler = StandardScaler().fit(raw.x)
    scaled = Workload(scaler.transform(raw.x), raw.y, 1 / len(raw.y))
    torchlogit.fit(raw.x[:3000], raw.y[:3000] % 2, device="cpu")  # warms the imports
    seconds, fitted = best_time(lambda: torchlogit.fit(raw.x, raw.y, device="cpu"))
    weight = fitted.weight.numpy()
    reached = scaled.objective(weight * scaler.scale_, fitted.bias.numpy() + weight @ scaler.mean_)
    race = Race(shape_of(raw), seconds, reached, [], {}, longest)
    race_peers(race, scaled, entrants)

    peer = LogisticRegression()
    default_seconds = peer_time(lambda: peer.fit(scaled.x, scaled.y))
    short = scaled.objective(peer.coef_, np.asarray(peer.intercept_)) / race.best - 1
    default = f"scikit-learn's default: {default_seconds:.3g} s, {short:.1e} short"
    return f"{race.result().row(name, None)} {default}"
