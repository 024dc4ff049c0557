"""Inside someone else's PyTorch project."""

import copy
import random

import lightning
import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from pytest import approx
from support import coefficients, plain_fit, problem, trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import torchlogit

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

X, Y = (torch.from_numpy(each) for each in problem(300, 6, 3, signal=3))
X = X.float()


def loader(rows=slice(None), **options):
    return DataLoader(TensorDataset(X[rows], Y[rows]), **{"batch_size": 32, **options})


def test_the_module_reaches_the_same_optimum_under_a_users_trainer(g):
    module = torchlogit.LogisticModule(
        torchlogit.LogisticRegression(1), weight_decay=0.125, solver="sgd", lr=2
    )
    batches = DataLoader(TensorDataset(*map(torch.from_numpy, g)), batch_size=8)
    trainer(max_epochs=80).fit(module, batches)
    linear = module.model.linear
    assert [linear.bias.item(), linear.weight.item()] == approx(
        coefficients(plain_fit(*g, weight_decay=0.125)), abs=1e-4
    )


@pytest.mark.parametrize("size", [1, 2, 4])
def test_the_modules_weighted_loss_does_not_depend_on_the_batch_size(size):
    data = TensorDataset(
        torch.zeros(4, 1), torch.tensor([0, 0, 0, 1]), torch.tensor([1.0, 1, 1, 3])
    )
    module = torchlogit.LogisticModule(1, solver="sgd", lr=0.05)
    module.model.assign(torch.zeros(1, 1), torch.tensor([-np.log(3)]))
    (logged,) = trainer().validate(module, DataLoader(data, size), verbose=False)
    assert logged["val_loss"] == approx(0.8369882168)
    trainer(max_epochs=80 * size).fit(module, DataLoader(data, size))
    assert module.model.linear.bias.item() == approx(0, abs=0.06)


@pytest.mark.parametrize(
    "batch",
    [(X, F.one_hot(Y)), (X[:, :2], Y), (X, Y + 1), (X, Y, -torch.ones(300)), {"x": X, "y": Y}],
)
def test_the_module_refuses_a_malformed_batch(batch):
    with pytest.raises(torchlogit.DataError, match="must"):
        torchlogit.LogisticModule(6, 3).training_step(batch)


def test_early_stopping_and_checkpoints_work_under_a_users_trainer():
    module, stopper = torchlogit.LogisticModule(6, 3, lr=0.3), torchlogit.EarlyStopping(2)
    host = trainer(max_epochs=100, callbacks=[stopper])
    host.fit(module, loader(slice(30)), loader(slice(30, None)))
    losses = [epoch["val_loss"] for epoch in module.history]
    assert stopper.best_epoch == np.argmin(losses) == len(losses) - 3
    host.save_checkpoint("last.ckpt")
    loaded = torchlogit.LogisticModule.load_from_checkpoint("last.ckpt")
    assert F.cross_entropy(loaded(X[30:]), Y[30:]).item() == approx(min(losses))


def test_fit_runs_a_users_lightning_callbacks():
    saver = ModelCheckpoint("saved", monitor="val_loss")
    fitted = torchlogit.fit(X, Y, validation=0.2, trainer={"callbacks": [saver]})
    assert saver.best_model_score.item() == approx(
        min(epoch["val_loss"] for epoch in fitted.history)
    )


def test_weights_that_a_users_callback_restored_get_no_p_values():
    x, y = problem(400, 20)
    given = {
        "validation": (x[150:], y[150:]),
        "trainer": {"callbacks": [torchlogit.EarlyStopping(99)]},
    }
    with pytest.warns(torchlogit.TorchlogitWarning, match="before it reached the optimum"):
        assert not plain_fit(x[:150], y[:150], **given).standard_errors


class Host(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.BatchNorm1d(8), nn.ReLU(True)
        )
        self.head, self.modes = nn.Linear(8, 3), []
        self.body[3].eval()  # frozen on purpose

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch):
        self.modes.append([each.training for each in self.modules()])
        return F.cross_entropy(self(batch[0] + random.random() + np.random.rand()), batch[1])

    def validation_step(self, batch):
        self(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("own_generator", [False, True])
@pytest.mark.parametrize("validates", [False, True])
def test_a_host_trains_bit_for_bit_the_same_with_a_probe(own_generator, validates, monkeypatch):
    def train(probed):
        monkeypatch.setenv("PL_GLOBAL_SEED", "1")
        for seed in (torch.manual_seed, np.random.seed, random.seed):
            seed(0)
        host, generator = Host(), torch.Generator().manual_seed(0) if own_generator else None
        batches, held = (
            loader(slice(200), shuffle=True, generator=generator),
            loader(slice(200, None)),
        )
        saver = ModelCheckpoint("saved", monitor="probe/accuracy", mode="max")
        probe = torchlogit.LinearProbe(batches, held, layer="body")
        running = trainer(
            max_epochs=3, callbacks=[probe, saver] * probed, enable_checkpointing=probed
        )
        running.fit(host, batches, held if validates else None)
        assert (
            not probed
            or saver.best_model_score >= probe.classifier.metrics["accuracy"] - 1e-6 > 0.5
        )
        weights = [each.tolist() for each in host.state_dict().values()]
        return weights, host.modes, torch.rand(1), random.random(), np.random.rand()

    assert train(probed=True) == train(probed=False)


def test_the_probe_callback_runs_every_nth_epoch():
    calls = []
    probe = torchlogit.LinearProbe(
        [(X, Y)],
        [(X, Y)],
        every_n_epochs=2,
        features=lambda m, x: calls.append(m.current_epoch) or m.body(x),
    )
    trainer(max_epochs=5, callbacks=[probe]).fit(Host(), loader())
    assert calls == [1, 1, 3, 3]


def test_two_probes_log_under_a_name_each():
    probes = [torchlogit.LinearProbe([(X, Y)], [(X, Y)], layer=name) for name in ("body", "head")]
    host = trainer(max_epochs=1, callbacks=probes)
    host.fit(Host(), loader())
    for name, probe in zip(("body", "head"), probes, strict=True):
        logged = host.callback_metrics[f"probe/{name}/log_loss"]
        assert logged.item() == approx(probe.classifier.metrics["log_loss"])


@pytest.mark.parametrize(
    ("layers", "message"), [(["bdy"], "Did you mean"), (["body"] * 2, "prefix")]
)
def test_a_probe_that_cannot_work_fails_before_training(layers, message):
    probes, host = [torchlogit.LinearProbe([], [], layer=name) for name in layers], Host()
    with pytest.raises(torchlogit.ConfigError, match=message):
        trainer(max_epochs=1, callbacks=probes).fit(host, loader())
    assert not host.modes


def test_a_probe_is_a_fit_on_features_extracted_once():
    host, calls = Host(), []
    host.body[3].register_forward_hook(lambda *_: calls.append(1))
    fitted = torchlogit.probe(host, loader(slice(192)), loader(slice(192, 256)), layer="body.3")
    assert (
        len(calls) == 8 and fitted.metrics["optimistic"] and "test_loader" in fitted.metrics["note"]
    )
    features = host.eval().body[:4](X).detach()  # before the in-place ReLU
    direct = torchlogit.fit(
        features[:192], Y[:192], validation=(features[192:256], Y[192:256]), weight_decay="auto"
    )
    torch.testing.assert_close(fitted.weight, direct.weight, atol=1e-4, rtol=1e-4)
    clean = torchlogit.probe(
        host,
        loader(slice(192)),
        loader(slice(192, 256)),
        test_loader=loader(slice(256, None)),
        layer="body.3",
    )
    assert not clean.metrics["optimistic"] and clean.metrics["rows"] == 44
    assert clean.validation_metrics["rows"] == 64


def test_a_probe_takes_any_callable_any_batch_and_half_precision():
    batches = [{"image": X.view(-1, 2, 3), "label": np.array(list("abc"))[Y]}]
    with torch.inference_mode():
        fitted = torchlogit.probe(
            lambda x: x.half(),
            batches,
            batches,
            unpack=lambda b: (b["image"], b["label"]),
            weight_decay=0.1,
        )
    torch.testing.assert_close(
        fitted.weight, torchlogit.fit(X.half().double(), Y, weight_decay=0.1).weight
    )
    assert fitted.classes == ["a", "b", "c"] and not fitted.metrics["optimistic"]
    with pytest.raises(torchlogit.ConfigError, match='Did you mean "body"'):
        torchlogit.probe(Host(), loader(), loader(), layer="bdy")


@pytest.mark.parametrize("multiclass", ["softmax", "ovr", [[0, 1], 2]])
def test_the_module_is_an_ordinary_layer(multiclass):
    with torch.inference_mode():
        fitted = torchlogit.fit(X, Y, multiclass=multiclass)
        head = fitted.module
    expected = fitted.logits(X).float()
    fresh = torchlogit.LogisticRegression(6, 3, multiclass=multiclass)
    fresh.load_state_dict(head.state_dict())
    for each in (
        head,
        fresh,
        copy.deepcopy(head).to(torch.float64),
        torch.export.export(head, (X,)).module(),
    ):
        torch.testing.assert_close(each(X).float(), expected)
    torch.testing.assert_close(head.predict_proba(X), fitted.predict_proba(X).float())

    network = nn.Sequential(nn.Identity(), head)
    network(X).square().mean().backward()
    torch.optim.SGD(network.parameters(), 0.1).step()
    assert network(X).square().mean() < expected.square().mean()
    assert torch.equal(fitted.logits(X).float(), expected)


@pytest.mark.parametrize(
    "labels", [Y[:14] % 2, Y[:14], F.one_hot(Y[:14])], ids=["binary", "softmax", "multilabel"]
)
def test_the_differentiable_fit_passes_gradcheck(labels):
    x = F.pad(X[:14, :2].double(), (0, 1), value=2.0).requires_grad_()  # with a constant column
    weights = torch.linspace(0.5, 2, 14, dtype=torch.float64, requires_grad=True)
    decay = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
    weight, _ = torchlogit.differentiable_fit(x, labels, decay, weights)
    torch.testing.assert_close(
        weight, plain_fit(x, labels, weight_decay=0.1, sample_weight=weights).weight
    )
    assert torch.autograd.gradcheck(
        lambda x, d, w: torchlogit.differentiable_fit(x, labels, d, w), (x, decay, weights)
    )
