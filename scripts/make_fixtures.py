"""Save a model of each kind under tests/fixtures, once for each new format version."""

import json
from pathlib import Path

import numpy as np
import polars as pl
from scipy import sparse

import torchlogit
from torchlogit.results.classifier.model_file import FORMAT_VERSION

random = np.random.default_rng(0)
x = random.standard_normal((120, 3)).round(2)
y = (x + random.gumbel(size=x.shape)).argmax(1)
table = pl.DataFrame(
    {
        "size": np.where(np.arange(120) % 9 == 1, np.nan, x[:, 0]),
        "colour": random.choice(["red", "green", ""], 120),
        "day": [f"{day}/03/2024" for day in random.integers(1, 29, 120)],
        "note": [" ".join(random.choice(["good", "bad", "late"], 2)) for _ in range(120)],
        "kind": np.array(["a", "b", "c"])[y],
        "first": np.where(y == 0, "yes", "no"),
        "large": x[:, 1] > 0,
    }
).fill_nan(None)
common = {"features": ["size", "colour", "day"], "text": ["note"]}
KINDS = {
    "binary": (
        table,
        None,
        {"target": "first", "threshold": "f1", "weight_decay": "auto", **common},
    ),
    "unpenalised": (
        table,
        None,
        {"target": "first", "features": ["size", "colour"], "weight_decay": 0},
    ),
    "multilabel": (table, None, {"target": ["first", "large"], "threshold": [0.3, 0.6], **common}),
    "nested": (table, None, {"target": "kind", "multiclass": [["a", "c"], "b"], **common}),
    "softmax": (x, y, {"weight_decay": 0, "cluster": np.arange(120) % 30, "class_weight": {1: 3}}),
    "ovr": (x.astype(np.float32), y, {"multiclass": "ovr", "solver": "adam"}),
    "general": (
        table.with_columns(trials=5, prior=x[:, 2], wins=pl.Series(y + 1)),
        None,
        {"target": "wins", "trials": "trials", "offset": "prior", "intercept": False}
        | {"features": ["size", "colour"], "weight_decay": 0},
    ),
    "lists": (
        table.with_columns(
            place=pl.Series(x).cast(pl.List(pl.Float64)),
            words=pl.col("note").str.split(" "),
            weight=1.5 + x[:, 2] ** 2,
        ),
        None,
        {"target": "first", "features": ["place", "words", "colour"], "sample_weight": "weight"}
        | {"text": {"note": {"words": [1, 2], "chars": [2, 3]}}, "reference": {"colour": "red"}},
    ),
    "formula": (
        table.with_columns(dose=np.exp(x[:, 2])),
        None,
        {"formula": "first ~ spline(size, 3) * large + bins(dose, 3) + poly(log(dose), 2):colour"},
    ),
    "aliased": (
        table.with_columns(twice=2 * pl.col("size"), pair=np.arange(120) // 2),
        None,
        {"formula": "first ~ size + twice", "weight_decay": 0, "groups": "pair"},
    ),
    "labels": (table, None, {"target": ["first", "large"], "weight_decay": "auto", **common}),
    "survey": (x, y == 1, {"weight_decay": 0, "sample_weight": 1.5 + x[:, 2] ** 2}),
    "soft": (x, np.exp(x) / np.exp(x).sum(1)[:, None], {"soft": True, "classes": ["c", "b", "a"]}),
    "ordinal": (x, y, {"multiclass": "ordinal", "weight_decay": 0}),
    "choice": (
        table.with_columns(race=np.arange(120) // 3, won=np.arange(120) % 3 == y.repeat(3)[:120]),
        None,
        {"target": "won", "choice": "race", "features": ["size", "colour"], "l1": "auto"},
    ),
    "prior": (x, y, {"classes": [0, 1, 2, 3], "prior": {0: 0.9}, "max_features": 2}),
    "posterior": (x, y, {"posterior": True}),
    "profile": (x, y == 1, {"firth": True}),
    "sparse": (sparse.csr_matrix(x), y == 1, {"l1": 0.05}),
}

folder = Path(__file__).parents[1] / f"tests/fixtures/format-{FORMAT_VERSION}"
folder.mkdir(parents=True)  # fails if it exists: a released version's files never change
for name, (data, labels, options) in KINDS.items():
    fitted = torchlogit.fit(data, labels, **options)
    if options.get("posterior"):
        fitted.choose_coverage(0.9, x[60:], y[60:])
    fitted.save(folder / f"{name}.safetensors")
    is_table = isinstance(data, pl.DataFrame)
    rows = data[:6] if is_table else x[:6]
    expected = {
        "data": rows.to_dict(as_series=False) if is_table else rows.tolist(),
        "probabilities": fitted.predict_proba(rows).flatten().tolist(),
        "predictions": fitted.predict(rows).tolist(),
        "se": fitted.summary()["se"].to_list(),
        "features": fitted.feature_names,
        "threshold": fitted.threshold,
    }
    (folder / f"{name}.json").write_text(json.dumps(expected) + "\n")
