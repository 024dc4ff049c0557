"""`LogisticModule`, under `fit`'s Trainer and under a user's own."""

import csv
import sys
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import yaml
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from pytest import approx
from scipy import sparse
from sklearn import metrics as sk
from support import ROOT, mixed_table, problem, trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import torchlogit
from torchlogit import ConfigError, LogisticModule, LogisticRegression

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

X, Y = (torch.from_numpy(each) for each in problem(640, 4, signal=2))
X = X.float()
Y3 = torch.from_numpy(problem(640, 4, 3)[1])


def loader(*tensors, size=100):
    return DataLoader(TensorDataset(*(tensors or (X, Y))), size)


def adam(x=X, **arguments):
    options = {"solver": "adam", "batch_size": 64, "max_epochs": 2, "early_stopping": 0}
    return torchlogit.fit(x, Y, **options, trainer=arguments)


def with_weights(module, seed=0):
    linear = module.model.linear
    values = torch.randn(
        linear.out_features, 1 + linear.in_features, generator=torch.Generator().manual_seed(seed)
    )
    module.model.assign(values[:, 1:], values[:, 0])
    return module


# Under fit


class Watcher(lightning.Callback):
    def __init__(self):
        self.rows, self.forwards, self.gradients, self.validations = [], 0, [], 0

    def on_fit_start(self, trainer, module):
        self.module = module
        module.model.linear.register_forward_hook(self.count)

    def count(self, *_):
        self.forwards += 1

    def on_train_batch_start(self, trainer, module, batch, index):
        self.rows.append(batch)

    def on_after_backward(self, trainer, module):
        (x, y, *_), linear = self.rows[-1], module.model.linear
        weight = linear.weight.detach().requires_grad_()
        loss = F.binary_cross_entropy_with_logits((x @ weight.T + linear.bias)[:, 0], y.double())
        (expected,) = torch.autograd.grad(loss + 0.05 * weight.square().sum(), weight)
        self.gradients.append(torch.allclose(linear.weight.grad, expected))

    def on_validation_epoch_end(self, trainer, module):
        self.validations += 1


def test_minibatches_are_the_users_rows_through_the_real_layer():
    x = 10 * X + 5
    given = {"weight_decay": 0.1, "standardize": False, "validation": (x, Y)}
    steps = {"solver": "adam", "batch_size": 64, "max_epochs": 2, "early_stopping": 0}
    fitted = torchlogit.fit(x, Y, **given, **steps, trainer={"callbacks": [seen := Watcher()]})
    assert type(seen.module) is LogisticModule and seen.module.automatic_optimization
    assert (seen.forwards, seen.validations, seen.gradients) == (22, 2, [True] * 20)
    epoch = torch.cat([batch[0] for batch in seen.rows[:10]])
    assert torch.equal(epoch.sort(0).values, x.double().sort(0).values)
    assert torch.equal(seen.module.model.linear.weight, fitted.weight)


def test_the_full_batch_solver_takes_the_same_steps_with_and_without_a_trainer():
    table = mixed_table()
    plain, run = (
        torchlogit.fit(table, target="bought", validation=0.2, trainer=given)
        for given in (None, {})
    )
    assert torch.equal(plain.weight, run.weight)
    assert [approx(epoch) for epoch in plain.history] == run.history


@pytest.mark.parametrize("solver", ["auto", "sgd"])
def test_validation_under_a_trainer_scores_unseen_levels_as_the_classifier_does(solver):
    table = mixed_table(400).with_columns(shop=np.arange(400) % 150 // 2, city="city")
    options = {"solver": solver, "max_epochs": 30, "early_stopping": 2, "categorical": ["shop"]}
    with pytest.warns(torchlogit.UnseenValueWarning):
        fitted = torchlogit.fit(table[:140], target="bought", validation=table[140:], **options)
        expected = fitted.evaluate(table[140:])["log_loss"]
    assert fitted.history[fitted.best_epoch]["val_loss"] == approx(expected)


def test_clipping_accumulation_and_limits_apply_to_minibatches():
    assert adam(gradient_clip_val=1e-12).weight.abs().max() < 1e-3 < adam().weight.abs().max()
    for arguments, steps in (
        ({"accumulate_grad_batches": 5}, 4),
        ({"limit_train_batches": 3}, 6),
        ({"max_steps": 13}, 13),
    ):
        fitted = adam(callbacks=[seen := Watcher()], **arguments)
        assert (seen.module.trainer.global_step, len(fitted.history)) == (steps, 2)


def test_the_rate_and_the_settings_reach_a_logger():
    adam(callbacks=[monitor := LearningRateMonitor("epoch")], logger=CSVLogger(".", "logs", "run"))
    first, second = monitor.lrs["lr-Adam"]
    assert second == approx(first / 2)  # halfway down the cosine
    settings = yaml.safe_load(Path("logs/run/hparams.yaml").read_text())
    assert (settings["lr"], settings["weight_decay"], settings["solver"]) == (
        first,
        1 / 640,
        "adam",
    )
    with Path("logs/run/metrics.csv").open() as file:
        assert sum(bool(row["train_loss"]) for row in csv.DictReader(file)) == 2


@pytest.mark.parametrize("options", [{}, {"solver": "adam", "max_epochs": 2, "early_stopping": 0}])
@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
def test_a_checkpoint_of_a_fit_is_the_fitted_model(options, store):
    x, saver = X.double() * 50 + 1e6, ModelCheckpoint("saved")
    fitted = torchlogit.fit(
        store(x.numpy()), Y, weight_decay=0.5, trainer={"callbacks": [saver]}, **options
    )
    loaded = LogisticModule.load_from_checkpoint(saver.best_model_path)
    assert loaded.weight_decay == 0.5
    torch.testing.assert_close(loaded(x), fitted.logits(x))
    assert fitted.evaluate(x, Y)["auroc"] > 0.8


@pytest.mark.parametrize(
    ("solver", "name", "value"),
    [
        ("auto", "gradient_clip_val", 1.0),
        ("auto", "accumulate_grad_batches", 2),
        ("auto", "limit_train_batches", 1),
        ("auto", "precision", "bf16-mixed"),
        ("auto", "min_epochs", 50),
        ("auto", "check_val_every_n_epoch", 2),
        ("adam", "limit_train_batches", 0),
        ("adam", "limit_val_batches", 0),
        ("adam", "limit_test_batches", 3),
        ("adam", "overfit_batches", 2),
        ("adam", "precision", "16-mixed"),
    ],
)
def test_a_trainer_argument_that_cannot_apply_is_refused_by_name(solver, name, value):
    with pytest.raises(ConfigError, match=f"trainer.{name}"):
        torchlogit.fit(X, Y, solver=solver, trainer={name: value})


def test_process_wide_settings_do_not_outlive_the_fit():
    adam(deterministic=True)
    adam(benchmark=True)
    assert not torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark


# Under a user's Trainer


def test_metrics_are_logged_by_name_for_each_loader():
    module = with_weights(LogisticModule(4, metrics=["accuracy", "auroc", "log_loss"]))
    parts = [(X[:250], Y[:250]), (X[250:], Y[250:])]
    results = trainer().validate(module, [loader(*part) for part in parts], verbose=False)
    for index, (x, y) in enumerate(parts):
        p = module(x).sigmoid().detach().double()
        expected = {"accuracy": sk.accuracy_score(y, p > 0.5), "auroc": sk.roc_auc_score(y, p)}
        expected |= dict.fromkeys(["loss", "log_loss"], sk.log_loss(y, p))
        named = {f"val_{name}/dataloader_idx_{index}": value for name, value in expected.items()}
        assert results[index] == approx(named, abs=1e-5)


def test_the_test_and_predict_loops():
    module = with_weights(LogisticModule(4, 3, metrics=["f1"]))
    logits = module(X).detach()
    (results,) = trainer().test(module, loader(X, Y3), verbose=False)
    assert results == approx(
        {
            "test_loss": F.cross_entropy(logits, Y3).item(),
            "test_f1": sk.f1_score(Y3, logits.argmax(1), average="macro"),
        }
    )
    for batches in (loader(X, Y3), DataLoader(X, 100)):
        torch.testing.assert_close(torch.cat(trainer().predict(module, batches)), logits.softmax(1))


def bce(z, y, **keywords):
    return F.binary_cross_entropy_with_logits(z, y.view_as(z).float(), **keywords)


SHARES, LABELS = X[:, :3].softmax(1), X[:, :3] > 0
LOSSES = {
    "pos_weight": ({"pos_weight": 3}, Y, lambda z, y: bce(z, y, pos_weight=torch.tensor(3))),
    "pos_weights": (
        {"num_classes": 3, "multiclass": "multilabel", "pos_weight": torch.tensor([1.0, 2, 5])},
        LABELS,
        lambda z, y: 3 * bce(z, y, pos_weight=torch.tensor([1, 2, 5])),
    ),
    "soft": ({}, SHARES[:, :1], bce),
    "smoothed binary": ({"label_smoothing": 0.2}, Y, lambda z, y: bce(z, 0.1 + 0.8 * y)),
    "smoothed softmax": (
        {"num_classes": 3, "label_smoothing": 0.2},
        Y3,
        lambda z, y: F.cross_entropy(z, y, label_smoothing=0.2),
    ),
    "soft softmax": ({"num_classes": 3}, SHARES, F.cross_entropy),
    "no label": ({"num_classes": 3}, Y3.where(X[:, 0] > 0, -100), F.cross_entropy),
    "missing cells": (
        {"num_classes": 3, "multiclass": "multilabel"},
        LABELS.long().index_fill(1, torch.tensor(2), -100),
        lambda z, y: 2 * bce(z[:, :2], y[:, :2]),
    ),
}


@pytest.mark.parametrize("case", LOSSES)
def test_the_loss_equals_torchs_own(case):
    arguments, y, loss = LOSSES[case]
    module = with_weights(LogisticModule(4, metrics=["auroc"], **arguments))
    expected = loss(module(X), y).item()
    assert module.training_step((X, y)).item() == approx(expected)
    (results,) = trainer().validate(module, loader(X, y), verbose=False)
    assert results["val_loss"] == approx(expected) and 0 < results["val_auroc"] < 1


def test_a_frozen_backbone_stays_as_it_was_and_its_head_becomes_a_classifier():
    backbone = nn.Sequential(nn.Flatten(), nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Dropout())
    before = {name: value.clone() for name, value in backbone.state_dict().items()}
    module, images = LogisticModule(16, backbone=backbone, lr=0.1), X.view(-1, 2, 2)
    host = trainer(max_epochs=3)
    host.fit(module.train(), loader(images, Y), loader(images, Y))
    torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)
    assert not backbone.training

    fitted = module.to_classifier(["no", "yes"])
    results = fitted.evaluate(backbone(images), np.array(["no", "yes"])[Y])
    assert results["log_loss"] == approx(module.history[-1]["val_loss"]) and results["auroc"] > 0.8
    host.save_checkpoint("last.ckpt")
    loaded = LogisticModule.load_from_checkpoint("last.ckpt", backbone=backbone)
    assert torch.equal(loaded(images), module(images))
    with pytest.raises(ConfigError, match="backbone="):
        LogisticModule.load_from_checkpoint("last.ckpt")


class Scheduled(LogisticModule):
    def __init__(self, gamma=0.5, **keywords):
        super().__init__(LogisticRegression(4, 3, bias=False), **keywords)
        self.save_hyperparameters()


def test_a_subclass_keeps_its_own_hyperparameters_and_ours():
    host = trainer(max_epochs=1, logger=CSVLogger(".", "logs", "run"))
    host.fit(Scheduled(gamma=0.9, label_smoothing=0.1), loader(X, Y3))
    host.save_checkpoint("last.ckpt")
    expected = {"gamma": 0.9, "label_smoothing": 0.1, "in_features": 4, "bias": False, "lr": 0.01}
    logged = yaml.safe_load(Path("logs/run/hparams.yaml").read_text())
    for found in (logged, Scheduled.load_from_checkpoint("last.ckpt").hparams):
        assert {name: found[name] for name in expected} == expected


class Halving(LogisticModule):
    def __init__(self, width, **keywords):
        super().__init__(width, lr=0.05, **keywords)

    def forward(self, x):
        return super().forward(x / 2)


def test_a_subclasss_own_forward_and_fixed_arguments_are_used():
    plain, halving = LogisticModule(4, lr=0.05, l1=0.1), Halving(4, l1=0.1)
    for module, x in ((plain, X / 2), (halving, X)):
        host = trainer(max_epochs=1)
        host.fit(module, loader(x, Y), loader(x, Y))
    host.save_checkpoint("last.ckpt")
    loaded = Halving.load_from_checkpoint("last.ckpt")
    assert torch.equal(loaded(X), plain(X / 2)) and loaded.history == plain.history
    assert (loaded.lr, loaded.l1) == (0.05, 0.1)


def test_a_head_trained_with_offsets_asks_for_them():
    module, batches = LogisticModule(4), loader(X, Y, torch.ones(640), X[:, 0])
    trainer(max_epochs=1).fit(module, batches, batches)
    found = module.to_classifier().evaluate(X, Y, offset=X[:, 0])
    assert found["log_loss"] == approx(module.history[-1]["val_loss"])
    with pytest.raises(torchlogit.DataError, match="offset"):
        module.to_classifier().predict(X)


def test_a_compiled_model_trains_alike_and_its_checkpoint_needs_no_compiler():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    plain = LogisticModule(4)
    compiled = LogisticModule(torch.compile(LogisticRegression(4), backend=backend))
    for module in (plain, compiled):
        host = trainer(max_epochs=1)
        host.fit(module, loader(size=64))
    host.save_checkpoint("last.ckpt")
    assert graphs and torch.equal(LogisticModule.load_from_checkpoint("last.ckpt")(X), plain(X))


def test_a_users_trainer_resumes_to_the_same_weights():
    batches = loader(X, Y, 1 + X[:, 0].abs())
    whole, resumed = LogisticModule(4), LogisticModule(4)
    trainer(max_epochs=3).fit(whole, batches)
    host = trainer(max_epochs=1)
    host.fit(LogisticModule(4), batches)
    host.save_checkpoint("first.ckpt")
    trainer(max_epochs=3).fit(resumed, batches, ckpt_path="first.ckpt")
    assert torch.equal(resumed(X), whole(X)) and resumed.history == whole.history


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"metrics": ["acuracy"]}, 'Did you mean "accuracy"'),
        ({"num_classes": 3, "pos_weight": 2}, "two classes or multi-label"),
        ({"pos_weight": [1, 2]}, "has 2 values"),
        ({"model": nn.Linear(4, 1)}, "goes in backbone"),
        ({"lr": 0}, "above 0"),
    ],
)
def test_a_bad_argument_is_refused_at_once(arguments, message):
    with pytest.raises(ConfigError, match=message):
        LogisticModule(**{"model": 4} | arguments)


@pytest.mark.filterwarnings("ignore:LightningCLI's args")
def test_the_lightning_cli_config_trains_and_its_checkpoint_opens(monkeypatch):
    import runpy

    config = ROOT / "examples/lightning_cli.yaml"
    quiet = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]
    monkeypatch.setattr(
        sys, "argv", ["", "fit", f"--config={config}", "--trainer.max_epochs=4", *quiet]
    )
    monkeypatch.setattr("os.environ", {})  # where seed_everything leaves its seed
    with torch.random.fork_rng():
        cli = runpy.run_path(str(ROOT / "examples/lightning_cli.py"), run_name="__main__")["cli"]
    assert cli.trainer.callback_metrics["val_accuracy"] > 0.85
    loaded = LogisticModule.load_from_checkpoint(cli.trainer.checkpoint_callback.best_model_path)
    assert loaded.metrics == cli.model.metrics


def test_a_reused_early_stopping_starts_afresh():
    def best_weights(signal, stopper):
        rows = torch.randn(200, 4, generator=torch.Generator().manual_seed(0))
        batches = DataLoader([(rows, (rows @ signal > rows[:, 3]).long())], batch_size=None)
        head = LogisticModule(4, lr=0.1)
        torch.nn.init.zeros_(head.model.linear.weight)
        torch.nn.init.zeros_(head.model.linear.bias)
        trainer(max_epochs=3, callbacks=[stopper]).fit(head, batches, batches)
        return head.to_classifier().weight

    used, weak = torchlogit.EarlyStopping(2), torch.tensor([0.0, 0.3, 0, 1])
    best_weights(torch.tensor([9.0, 0, 0, 0]), used)
    assert best_weights(weak + 0.01, used).equal(
        best_weights(weak + 0.01, torchlogit.EarlyStopping(2))
    )


def test_row_numbers_are_not_taken_for_weights():
    rows, labels = torch.ones(4, 3), torch.tensor([0, 1, 0, 1])
    counted, indexed = LogisticModule(3), LogisticModule(3)
    with pytest.raises(torchlogit.DataError, match="as row numbers are"):
        for numbers in torch.arange(40).split(4):
            counted.training_step((rows, labels, numbers % 5))
            counted.training_step((rows, labels, numbers.float()))
            indexed.training_step((rows, labels, numbers))
    assert numbers[-1] == 11
    with pytest.raises(torchlogit.DataError, match="as row numbers are"):  # drawn with replacement
        LogisticModule(3).training_step(
            (rows.repeat(8, 1), labels.repeat(8), torch.arange(32) // 2)
        )
