"""Timings of things other than one fit to the optimum."""

import subprocess
import sys
import tempfile
from pathlib import Path

import lightning
import numpy as np
import pandas as pd
import polars as pl
import torch
from sklearn.compose import ColumnTransformer, make_column_selector
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional.classification import binary_auroc

import torchlogit
from benchmarks.race import fit
from benchmarks.timing import best_time, peer_time
from benchmarks.workloads import dense
from torchlogit.data.labels.encoding import rows_of
from torchlogit.data.labels.loading import load_training
from torchlogit.fitting.training.containment import quiet
from torchlogit.options.groups import Options


def versus(ours: float, peer: str, theirs: float) -> str:
    return f"ours {ours:.4f} s; {peer} {theirs:.4f} s; ratio {theirs / ours:.2f}"


def path() -> str:
    whole = dense(40_000, 256, 10, 0)
    train, test = whole.rows(slice(20_000)), whole.rows(slice(20_000, None))
    fit(train, weight_decay=0.01)
    ours, fitted = best_time(lambda: fit(train, weight_decay="auto"))
    peer = LogisticRegressionCV(Cs=10, cv=5, scoring="neg_log_loss")
    theirs = peer_time(lambda: peer.fit(train.x, train.y))
    losses = (
        test.log_loss(fitted.weight.numpy(), fitted.bias.numpy()),
        test.log_loss(peer.coef_, peer.intercept_),
    )
    return versus(
        ours, "LogisticRegressionCV", theirs
    ) + "; test log loss {:.5f} and {:.5f}".format(*losses)


class HandWritten(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(100, 1)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return F.binary_cross_entropy_with_logits(self.linear(batch[0])[:, 0], batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def minibatch() -> str:
    workload = dense(500_000, 100, 2, 1e-6)
    options = {"solver": "adam", "batch_size": 1024, "max_epochs": 1, "early_stopping": 0}
    ours, _ = best_time(lambda: fit(workload, **options))
    data = TensorDataset(torch.from_numpy(workload.x), torch.from_numpy(workload.y).float())

    def epoch() -> None:
        off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        with quiet():
            trainer = lightning.Trainer(
                accelerator="cpu", max_epochs=1, **dict.fromkeys(off, False)
            )
            trainer.fit(HandWritten(), DataLoader(data, 1024, shuffle=True))

    return versus(ours, "Lightning with a DataLoader", best_time(epoch)[0])


def small() -> str:
    workload = dense(500, 30, 2, 0)
    ours, _ = best_time(lambda: torchlogit.fit(workload.x, workload.y, device="cpu"), repeats=50)
    theirs = peer_time(lambda: LogisticRegression().fit(workload.x, workload.y), repeats=50)
    return versus(ours, "scikit-learn's default", theirs)


def auroc() -> str:
    generator = torch.Generator().manual_seed(0)
    scores = torch.rand(10_000_000, generator=generator)
    labels = (torch.rand(len(scores), generator=generator) < scores).long()
    ours, area = best_time(lambda: torchlogit.metrics.auroc(scores, labels))
    theirs, other = best_time(lambda: binary_auroc(scores, labels))
    return versus(ours, "torchmetrics", theirs) + f"; difference {abs(area - float(other)):.0e}"


def mixed_table(rows: int) -> pl.DataFrame:
    """Shaped like a census: six numbers, some missing, and eight categories."""
    random = np.random.default_rng(0)
    columns = {f"n{at}": random.lognormal(at, 1, rows).round(2) for at in range(6)}
    columns["n0"][random.random(rows) < 0.05] = np.nan
    for at, levels in enumerate((2, 5, 7, 9, 15, 16, 42, 200)):
        columns[f"c{at}"] = pl.Series([f"level-{n}" for n in range(levels)])[
            random.integers(levels, size=rows)
        ]
    label = np.log(columns["n1"]) + random.logistic(size=rows) > 2
    return pl.DataFrame({**columns, "label": np.where(label, "yes", "no")}).fill_nan(None)


def read_and_encode(file: Path) -> int:
    options = Options(target="label")
    data = load_training(file, None, options)
    return rows_of(data, data.learn_encoder(options), torch.device("cpu")).count


def reading() -> str:
    numbers = make_pipeline(SimpleImputer(add_indicator=True), StandardScaler())
    peer = ColumnTransformer(
        [
            ("n", numbers, make_column_selector("^n")),
            ("c", OneHotEncoder(), make_column_selector("^c")),
        ]
    )
    with tempfile.TemporaryDirectory() as folder:
        mixed_table(1_000_000).write_csv(file := Path(folder, "rows.csv"))
        ours, _ = best_time(lambda: read_and_encode(file))
        theirs, _ = best_time(lambda: peer.fit_transform(pd.read_csv(file)))
    return versus(ours, "pandas with a ColumnTransformer", theirs)


def startup() -> str:
    def timed(*words: str | Path) -> float:
        command = [sys.executable, *words]
        return best_time(lambda: subprocess.run(command, check=True, capture_output=True), 8, 15)[0]

    with tempfile.TemporaryDirectory() as folder:
        rows, model = Path(folder, "rows.csv"), Path(folder, "model.safetensors")
        mixed_table(1000).write_csv(rows)
        torchlogit.fit(rows, target="label").save(model)
        base = timed("-c", "import torch")
        commands = {"--help": ["--help"], "predict": ["predict", model, rows]}
        shares = {
            name: timed("-m", "torchlogit", *words) / base for name, words in commands.items()
        }
    return f"import torch {base:.2f} s; " + "; ".join(
        f"{name} {share:.2f} of that" for name, share in shares.items()
    )


ALL = {each.__name__: each for each in (path, minibatch, small, auroc, reading, startup)}
