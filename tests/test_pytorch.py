"""Inside someone else's PyTorch project."""

import copy
from types import SimpleNamespace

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
    [
        (X, F.one_hot(Y, 4)),
        (X[:, :2], Y),
        (X, Y + 1),
        (X, Y, -torch.ones(300)),
        {"x": X, "target": Y},
        {"x": X, "index": Y, "y": Y},
    ],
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
    "labels", [Y[:14] % 2, Y[:14], 1 - F.one_hot(Y[:14])], ids=["binary", "softmax", "multilabel"]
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


@pytest.mark.parametrize("key", ["labels", "label", "y"])
def test_fit_takes_batches_that_are_mappings(key):
    rows = DataLoader([{"pixels": x.view(2, 3), key: y} for x, y in zip(X, Y, strict=True)], 64)
    fitted = torchlogit.fit(rows)
    assert fitted.weight == approx(torchlogit.fit(X, Y).weight)
    assert fitted.evaluate(rows)["log_loss"] == approx(fitted.evaluate(X, Y)["log_loss"])
    with pytest.raises(torchlogit.DataError, match='has "x", "index"'):
        torchlogit.fit(DataLoader([{"x": X[0], "index": 0, key: 1}]))


class Summing(torch.nn.Module):
    def forward(self, left, right):
        return left + 2 * right


@pytest.mark.parametrize(
    ("backbone", "inputs"),
    [
        (None, {"features": X}),
        (torch.nn.Identity(), {"image": X}),
        (Summing(), {"right": X, "left": -X}),
    ],
)
def test_the_module_trains_on_mappings_as_it_does_on_pairs(backbone, inputs):
    module, twin = (
        torchlogit.LogisticModule(6, 3, backbone=backbone),
        torchlogit.LogisticModule(6, 3),
    )
    twin.model.load_state_dict(module.model.state_dict())
    batches = DataLoader([inputs | {"label": Y}], None)
    trainer(max_epochs=2).fit(module, batches, batches)
    trainer(max_epochs=2).fit(twin, DataLoader([(X, Y)], None), DataLoader([(X, Y)], None))
    assert module.history[-1] == approx(twin.history[-1])
    torch.testing.assert_close(module.predict_step(inputs), twin.predict_step(X))


@pytest.mark.parametrize("example", [lambda x, y: {"x": x, "y": y}, lambda x, y: (x, y)])
def test_examples_that_are_lists_are_not_transposed(example):
    rows = [example(x, y) for x, y in zip(X.tolist(), Y.tolist(), strict=True)]
    with pytest.raises(torchlogit.DataError, match="rows or its columns"):
        torchlogit.fit(DataLoader(rows, 6))
    by_row = DataLoader(range(300), 49, collate_fn=lambda at: example([*X[at]], Y[at]))
    assert torchlogit.fit(by_row).weight == approx(torchlogit.fit(X, Y).weight)
    with pytest.raises(torchlogit.DataError, match="must be numbers"):
        torchlogit.fit(DataLoader([example("text", 1)]))


def test_a_batch_to_predict_may_be_any_object_that_the_backbone_takes():
    class Graphs(torch.nn.Module):
        def forward(self, batch):
            return batch.nodes

    module = torchlogit.LogisticModule(6, 3, backbone=Graphs())
    module.model.assign(torch.eye(3, 6), torch.zeros(3))
    torch.testing.assert_close(module.predict_step(SimpleNamespace(nodes=X)), X[:, :3].softmax(1))
