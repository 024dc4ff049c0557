"""Ordered outcomes, against R's `MASS::polr` and `ordinal::clm`, and against autograd."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from pytest import approx
from scipy import sparse
from sklearn.metrics import cohen_kappa_score
from support import graded, trainer
from torch.nn import functional as F
from torch.utils.data import DataLoader

import torchlogit
from torchlogit import ConfigError, DataError, SeparationError

pytestmark = pytest.mark.filterwarnings("ignore::torchlogit.MetricWarning", "ignore:::lightning")
ORDINAL = {"multiclass": "ordinal"}
#: From polr(Sat ~ Infl + Type + Cont, weights = Freq, data = housing), with reltol = 1e-15.
POLR = {
    "Infl=High": (1.2888191, 0.1271561),
    "Infl=Medium": (0.5663937, 0.1046528),
    "Type=Apartment": (-0.5723500, 0.1192380),
    "Type=Atrium": (-0.3661864, 0.1551733),
    "Type=Terrace": (-1.0910147, 0.1514860),
    "Cont=High": (0.3602840, 0.0955358),
    "Low|Medium": (-0.4961351, 0.1248472),
    "Medium|High": (0.6907083, 0.1254719),
}


def losses(weight, cutpoints, x, y):
    """As the model is defined: the difference of two cumulative probabilities."""
    below = (cutpoints - torch.as_tensor(x) @ weight.T).sigmoid()
    chances = F.pad(F.pad(below, (1, 0)), (0, 1), value=1).diff()
    return -chances[torch.arange(len(y)), y].log()


def test_housing_agrees_with_r():
    fitted = torchlogit.fit(
        "example:housing",
        classes=["Low", "Medium", "High"],
        sample_weight="Freq",
        survey=False,
        weight_decay=0,
        reference={"Infl": "Low", "Type": "Tower", "Cont": "Low"},
        **ORDINAL,
    )
    table = fitted.summary()
    assert table["term"].to_list() == list(POLR)
    assert table["coef", "se"].to_numpy() == approx(np.array([*POLR.values()]), abs=1e-6)
    assert fitted.cutpoints.tolist() == approx([-0.4961351, 0.6907083], abs=1e-6)
    assert (fitted.statistics["aic"], fitted.statistics["lr_df"]) == approx((3495.149299, 6))
    assert fitted.covariance[6, [7, 0]].tolist() == approx([0.01436782, 0.00552750], abs=1e-7)
    first_row = fitted.predict_interval("example:housing")[:3]  # from predict.clm
    assert first_row["low"].to_list() == approx([0.3228224, 0.2652228, 0.2815818], abs=1e-6)
    assert first_row["high"].to_list() == approx([0.4374693, 0.3112230, 0.3906007], abs=1e-6)


@pytest.mark.parametrize("store", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize(("rows", "width", "dtype"), [(300, 4, float), (12_000, 60, np.float32)])
def test_a_fit_is_the_optimum_of_the_defined_loss(store, rows, width, dtype):
    x, y = graded(rows, width, 5)
    x, weights = (x * (x > 0.5)).astype(dtype), torch.linspace(0.5, 2, rows).double()
    options = {"weight_decay": 0.01, "standardize": False, "sample_weight": weights}
    fitted = torchlogit.fit(store(x), y, **options, **ORDINAL)
    found = [each.clone().requires_grad_() for each in (fitted.weight, fitted.cutpoints)]
    each = losses(*found, x.astype(float), y)
    value = weights @ each / weights.sum() + 0.005 * found[0].square().sum()
    assert max(g.abs().max() for g in torch.autograd.grad(value, found)) < 1e-4
    assert fitted.weight.shape == (1, width)
    assert -fitted.predict_proba(x)[range(rows), y].log() == approx(each.detach())


def test_robust_errors_and_margins_follow_from_autograd():
    x, y = graded(200, 2, 4)
    fitted = torchlogit.fit(x, y, weight_decay=0, **ORDINAL)
    theta = torch.cat([fitted.weight[0], fitted.cutpoints])

    def each(theta):
        return losses(theta[None, :2], theta[2:], x, y)

    def margins(theta):
        def means(step):
            moved = torch.from_numpy(x) + step
            return torch.stack(
                [
                    (-losses(theta[None, :2], theta[2:], moved, 0 * y + k)).exp().mean()
                    for k in range(4)
                ]
            )

        return torch.func.jacrev(means)(torch.zeros(2).double()).T.flatten()

    bread = torch.func.hessian(lambda theta: each(theta).sum())(theta).inverse()
    scores, slopes = torch.func.jacrev(each)(theta), torch.func.jacrev(margins)(theta)
    assert fitted.covariance == approx(bread)
    assert fitted.covariance_of("robust") == approx(bread @ scores.T @ scores @ bread)
    found = fitted.margins(x)
    assert found["effect"].to_numpy() == approx(margins(theta))
    assert found["se"].to_numpy() == approx((slopes @ bread @ slopes.T).diagonal().sqrt())


def test_the_order_comes_from_classes_a_column_or_numbers_and_never_from_the_alphabet():
    x, y = graded(200, 2, 3)
    expected = torchlogit.fit(x, y, **ORDINAL).predict_proba(x)
    order = ["poor", "fair", "good"]
    words = np.array(order)[y]
    for labels, options in [
        (words, {"classes": order}),
        (pd.Categorical(words, order, ordered=True), {}),
        (y / 2, {}),
        (np.array(["2.5", "9", "10"])[y], {}),
    ]:
        assert torchlogit.fit(x, labels, **options, **ORDINAL).predict_proba(x) == approx(expected)
    for labels in (words, pd.Categorical(words), np.array(["500", "1,000", "20,000"])[y]):
        with pytest.raises(DataError, match=r"no order.*classes"):
            torchlogit.fit(x, labels, **ORDINAL)


def test_two_ranks_are_a_binary_model():
    x, y = graded(200, 2, 2)
    binary, ranked = torchlogit.fit(x, y), torchlogit.fit(x, y, **ORDINAL)
    assert ranked.weight.equal(binary.weight) and ranked.cutpoints.equal(-binary.bias)


def test_its_metrics_count_ranks():
    x, y = graded(400, 3, 5)
    fitted = torchlogit.fit(x, y, **ORDINAL)
    found, decided = fitted.evaluate(x, y), fitted.predict(x)
    assert found["mean_rank_error"] == approx(abs(decided - y).mean())
    assert found["quadratic_kappa"] == approx(cohen_kappa_score(y, decided, weights="quadratic"))
    assert "quadratic_kappa" not in torchlogit.fit(x, y).evaluate(x, y)


def test_only_a_column_that_orders_every_class_separates():
    x, y = graded(200, 2, 3)
    fitted = torchlogit.fit(np.c_[x, y + x[:, 0] > 1.5], y, weight_decay=0, **ORDINAL)
    assert fitted.summary()["se"].max() < 1
    with pytest.raises(SeparationError, match='"x2"'):
        torchlogit.fit(np.c_[x, y == 2], y, weight_decay=0, **ORDINAL)


def test_minibatches_and_a_module_approach_the_optimum():
    x, y = graded(600, 3, 4)
    best = torchlogit.fit(x, y, **ORDINAL)
    slow = torchlogit.fit(
        x, y, solver="sgd", batch_size=100, max_epochs=30, early_stopping=0, **ORDINAL
    )
    module = torchlogit.LogisticModule(3, 4, lr=0.1, metrics=["quadratic_kappa"], **ORDINAL)
    batches = [(torch.tensor(x).float(), torch.tensor(y))]
    trainer(max_epochs=1).fit(module, DataLoader(batches * 100, None), DataLoader(batches, None))
    for fitted in (slow, module.to_classifier()):
        assert fitted.cutpoints == approx(best.cutpoints, abs=0.05)
        assert fitted.weight == approx(best.weight, abs=0.05)


def test_a_saved_model_its_module_and_its_onnx_graph_agree():
    x, y = graded(200, 3, 4)
    fitted = torchlogit.fit(x, y, classes=range(6), **ORDINAL)
    fitted.save("model")
    torchlogit.export_onnx(torchlogit.load("model"), "model.onnx")
    chances, labels = onnxruntime.InferenceSession("model.onnx").run(None, {"x": 30 * x})
    assert chances == approx(fitted.predict_proba(30 * x).numpy())
    assert labels.tolist() == fitted.predict(30 * x).tolist()
    assert fitted.module.predict_proba(torch.tensor(x)).detach() == approx(fitted.predict_proba(x))


@pytest.mark.parametrize("options", [{"intercept": False}, {"offset": 1}, {"prior": {0: 0.5}}])
def test_what_does_not_apply_is_refused(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        torchlogit.fit(*graded(50, 2, 3), **options, **ORDINAL)


def test_a_callers_default_device_is_not_used():
    x, y = graded(200, 3, 4)
    with torch.device("meta"):
        table = torchlogit.fit(x, y, weight_decay=0, **ORDINAL).summary()
        grouped = torchlogit.fit(x, y, l1=1e-9, l1_groups=[0, 0, 1], **ORDINAL)
    assert grouped.weight[0].numpy() == approx(table["coef"][:3], rel=1e-5)
