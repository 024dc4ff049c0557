"""What each process runs in test_processes.py.

Rank 0 prints what differs from one process, and then rank 1 dies in the middle of a fit.
"""

import json
import os
import warnings

import lightning
import numpy as np
import polars as pl
import torch
from scipy import sparse
from support import choices, mixed_table, problem, trainer
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torchlogit
from torchlogit.data.labels.loading import load_scoring
from torchlogit.fitting.training.launch import assemble
from torchlogit.options.groups import Options

warnings.simplefilter("ignore")
DDP = {"devices": 3, "strategy": "ddp", "accelerator": "cpu"}


def cases():
    x, y = problem(201, 4, 3)
    x, y = x[y.argsort()], np.sort(y)  # so that shards lack classes
    yield "sorted", (x, y), {}
    yield "empty shard", (x[[0, -1]], y[[0, -1]]), {}
    yield "sparse l1", (sparse.csr_matrix(x), y), {"l1": 0.01, "sample_weight": np.arange(201) % 3}
    yield "unpenalised", (x, y), {"weight_decay": 0, "cluster": np.arange(201) % 9}
    table = mixed_table(301).with_columns(pl.col("city").replace({"Lima": None})).sort("city")
    yield "table", (table,), {"target": "bought", "weight_decay": "auto", "threshold": "f1"}
    yield "general", (x, y / 2), {"offset": x[:, 0], "weight_decay": 0}
    yield "early stopping", (x, y), {"early_stopping": 2, "validation": 0.3}
    yield "ordinal", (x, y), {"multiclass": "ordinal", "weight_decay": 0}
    x, y, sets = choices(201, 4)
    yield "choice", (x, y), {"choice": sets, "weight_decay": 0}
    x, y = problem(200_001, 20)
    yield "large float32", (x.astype(np.float32), y), {}


def outcome(fitted):
    errors = [each.nan_to_num().flatten() for each in fitted.standard_errors.values()]
    return torch.cat(
        [fitted.weight.flatten(), fitted.bias, torch.tensor([fitted.threshold or 0]), *errors]
    )


def padded_metrics():
    """Five rows on three ranks, where a padded sampler would count one of them twice."""
    x, y = (
        torch.tensor([[0.25], [0.75], [0.125], [0.875], [0.375]]).double().logit(),
        [1, 1, 0, 1, 0],
    )
    fitted = torchlogit.fit(x, y)
    fitted.weight, fitted.bias = torch.ones(1, 1).double(), torch.zeros(1).double()
    data = load_scoring(
        x, y, Options(), fitted.encoder, [0, 1], ranks=assemble(Options(trainer=DDP))
    )
    return [fitted.evaluate(data)[name] for name in ("rows", "accuracy", "auroc", "log_loss")]


class Host(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.unused = torch.nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x

    def training_step(self, batch):
        return self.unused.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def probe_in_host():
    x, y = map(torch.from_numpy, problem(101))
    data = TensorDataset(x, y)
    shared = DataLoader(data, 16, sampler=DistributedSampler(data))
    probe = torchlogit.LinearProbe(shared, shared, weight_decay=0.1)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(
        max_epochs=1, callbacks=[probe], enable_model_summary=False, **quiet, **DDP
    ).fit(Host(), shared)
    gap = (probe.classifier.weight - torchlogit.fit(x, y, weight_decay=0.1).weight).abs().max()
    return [probe.classifier.metrics["rows"], gap.item()]


def module_metrics():
    """Lightning's own sampler pads 101 rows to 102."""
    x, y = map(torch.from_numpy, problem(101))
    module = torchlogit.LogisticModule(5, metrics=["auroc"]).double()
    module.model.assign(torch.ones(1, 5), torch.zeros(1))
    (found,) = trainer(**DDP).validate(module, DataLoader(TensorDataset(x, y), 16), verbose=False)
    expected = module.to_classifier().evaluate(x, y)
    return [found["val_loss"] - expected["log_loss"], found["val_auroc"] - expected["auroc"]]


class Dies(lightning.Callback):
    def on_train_epoch_end(self, trainer, module):
        if trainer.global_rank == 1:
            os._exit(9)


gaps = {}
for name, data, options in cases():
    together, alone = (outcome(torchlogit.fit(*data, **options, trainer=t)) for t in (DDP, None))
    gaps[name] = (together - alone).abs().max().item()
x, y = problem(601)
x, y = x[y.argsort()], np.sort(y)
adam = torchlogit.fit(
    x, y, solver="adam", batch_size=50, max_epochs=20, early_stopping=0, trainer=DDP
)
ranks = assemble(Options(trainer=DDP)).gather(adam.weight.tolist())
excess = adam.history[-1]["train_loss"] / torchlogit.fit(x, y).history[-1]["train_loss"] - 1
few = (x[[0, -1]], y[[0, -1]])  # so that one rank has no batch, to train or to validate on
uneven = torchlogit.fit(*few, solver="sgd", max_epochs=2, validation=few, trainer=DDP)
found = {
    "gaps": gaps,
    "ranks": ranks,
    "excess": excess,
    "metrics": padded_metrics(),
    "probe": probe_in_host(),
    "module": module_metrics(),
    "uneven": uneven.weight.isfinite().all().item(),
}
if torch.distributed.get_rank() == 0:
    print(json.dumps(found), flush=True)
torchlogit.fit(*problem(), trainer={**DDP, "callbacks": [Dies()]})
