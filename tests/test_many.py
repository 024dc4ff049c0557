"""Many fits in one call, the differentiable fit of a batch, and few-shot episodes."""

import numpy as np
import pytest
import torch
from pytest import approx
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from torch.nn import functional as F

import torchlogit
from torchlogit import ConfigError, DataError
from torchlogit.fitting import batched, many, search_batch


def problems(fits, rows, width, classes, *, shared=False, seed=0):
    """Columns of unlike sizes and centres. Every fit has every class."""
    random = np.random.default_rng(seed)
    z = random.standard_normal((1 if shared else fits, rows, width))
    logits = z @ random.standard_normal((fits, width, classes)) * 2 / width**0.5
    y = (logits + random.gumbel(size=logits.shape)).argmax(2)
    y[:, :classes] = np.arange(classes)
    x = z * np.geomspace(0.1, 30, width) + random.standard_normal(width) * 5
    return x[0] if shared else x, y


def assert_as_in_a_loop(x, y, weights=None, decays=None, **options):
    fitted = torchlogit.fit_many(x, y, sample_weight=weights, weight_decay=decays, **options)
    probabilities = fitted.predict_proba(x)
    for index in range(len(y)):
        rows = x if x.ndim == 2 else x[index]
        own = {"sample_weight": None if weights is None else weights[index]}
        own["weight_decay"] = decays[index] if isinstance(decays, list) else decays
        alone = torchlogit.fit(rows, y[index], **own, **options)
        expected = alone.predict_proba(rows)
        assert probabilities[index][:, alone.classes] == approx(expected, abs=2e-4)
        assert fitted[index].predict_proba(rows) == approx(probabilities[index])
        assert fitted[index].weight_decay == approx(alone.weight_decay)
        assert fitted[index].feature_deviations == approx(alone.feature_deviations)
    return fitted


@pytest.fixture
def lone_fits(monkeypatch):
    """The fits that went through `fit`."""
    indices, fit_alone = [], many._fit_alone  # noqa: SLF001

    def counted(data, index, *rest):
        indices.append(index)
        return fit_alone(data, index, *rest)

    monkeypatch.setattr(many, "_fit_alone", counted)
    return indices


@pytest.mark.parametrize("seed", range(24))
def test_a_batch_gives_what_fit_gives_in_a_loop(seed, lone_fits):
    random = np.random.default_rng(seed)
    rows, width = [(60, 5), (15, 40), (200, 25)][seed % 3]
    x, y = problems(3, rows, width, [2, 4][seed % 2], shared=seed % 4 > 1, seed=seed)
    weights = random.poisson(1.0, y.shape) + (np.arange(rows) < 4.0)
    x[..., 0] = x[..., 0] * (weights[0] == 0) + 0.1  # constant in the first fit alone
    options = {name: random.random() < 0.7 for name in ("standardize", "intercept")}
    options["label_smoothing"] = random.choice([0, 0, 0.1])
    decays = [None, 0.03, [1e-4, 1e-2, 10.0]][seed // 8]
    assert_as_in_a_loop(x, y, weights if random.random() < 0.6 else None, decays, **options)
    assert not lone_fits


def test_bootstrap_fits_agree_with_scikit_learn():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    weights = np.random.default_rng(0).poisson(1, (12, len(y)))
    fitted = torchlogit.fit_many(x, y, sample_weight=weights, weight_decay=1e-3, standardize=False)
    assert fitted.weight.shape == (12, 1, 30)
    for model, own in zip(fitted, weights, strict=True):
        peer = LogisticRegression(C=1e3 / own.sum(), solver="newton-cholesky", tol=1e-12)
        assert model.weight == approx(peer.fit(x, y, own).coef_, abs=1e-3)


@pytest.mark.parametrize(
    "options", [{"l1": 0.01}, {"multiclass": "ovr"}, {"decays": "auto", "folds": 2}, {"decays": 0}]
)
def test_what_a_batch_cannot_solve_goes_through_fit(options):
    assert_as_in_a_loop(*problems(2, 150, 3, 3), **options)


@pytest.mark.parametrize("options", [{}, {"l1": 0.01}])
def test_a_class_that_a_fit_lacks_gets_no_probability(options):
    x, y = problems(3, 40, 4, 4)
    y[0], y[1] = np.maximum(y[0], 1), y[1] % 2 * 3
    assert assert_as_in_a_loop(x, y, **options).predict_proba(x)[0, :, 0].max() < 1e-12


def test_padding_may_hold_anything_and_is_left_as_it_is():
    x, y = problems(2, 30, 4, 3)
    expected = torchlogit.fit(x[0, :20], y[0, :20]).weight
    weights = np.ones(y.shape)
    x[0, 20:], y[0, 20:25], y[0, 25:], weights[0, 25:] = np.nan, -100, -7, 0
    assert torchlogit.fit_many(x, y, sample_weight=weights).weight[0] == approx(expected, abs=1e-3)
    assert np.isnan(x[0, 20:]).all()


def test_a_hard_problem_spoils_no_other(lone_fits):
    x, y = problems(6, 20, 30, 3)
    x[4] *= 1e9
    assert_as_in_a_loop(x, y, decays=1e-3, standardize=False)
    assert set(lone_fits) <= {4}


def test_groups_change_nothing(monkeypatch):
    x, y = problems(7, 30, 4, 3)
    whole = torchlogit.fit_many(x, y)
    monkeypatch.setattr(batched, "_CPU_GROUP", 40_000)
    assert torchlogit.fit_many(x, y).weight == approx(whole.weight, abs=1e-3)


def spoilt(name, place, value):
    parts = dict(zip("xy", problems(3, 20, 4, 2), strict=True), sample_weight=np.ones((3, 20)))
    parts[name] = parts[name].astype(float)
    parts[name][place] = value
    return parts


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (spoilt("x", (1, 5, 2), np.nan), DataError, "Fit 1 .*row 5, column 2.* is NaN"),
        (spoilt("y", 2, 1), DataError, "Fit 2 .*fewer than two classes"),
        (spoilt("y", (2, 3), 1.5), DataError, "fit 2, row 3 .*class index"),
        (spoilt("sample_weight", (1, 0), -1), DataError, "fit 1, row 0 .*0 or more"),
        (spoilt("sample_weight", 1, 0), DataError, "Fit 1 .*fewer than two classes"),
        (spoilt("x", 0, 0) | {"weight_decay": [1, 2]}, DataError, "weight_decay has 2"),
        (spoilt("x", 0, 0) | {"y": np.zeros((3, 19))}, DataError, "the 20 rows of x"),
        (spoilt("x", 0, 0) | {"target": "y"}, ConfigError, "does not take target"),
    ],
)
def test_an_error_names_the_fit(arguments, error, message):
    with pytest.raises(error, match=message):
        torchlogit.fit_many(**arguments)


def test_one_of_many_models_can_be_saved(tmp_path):
    x, y = problems(2, 30, 4, 3)
    fitted = torchlogit.fit_many(x, y)
    fitted[-1].save(tmp_path / "model")
    assert torchlogit.load(tmp_path / "model").logits(x[1]) == approx(fitted.logits(x)[1])


@pytest.mark.parametrize("options", [{}, {"sample_weight": np.arange(178) % 3}])
def test_a_small_search_finds_the_same_path_in_a_batch(monkeypatch, options):
    x, y = datasets.load_wine(return_X_y=True)
    batched = torchlogit.fit(x, y, weight_decay="auto", **options).path
    monkeypatch.setattr(search_batch, "_MOST_WORK", 0)
    expected = torchlogit.fit(x, y, weight_decay="auto", **options).path
    assert batched != expected
    assert batched == [approx(line, rel=1e-2) for line in expected]


@pytest.mark.parametrize(("rows", "width", "classes"), [(8, 2, 2), (8, 2, 4), (5, 7, 3)])
def test_the_differentiable_fit_of_a_batch_passes_gradcheck(rows, width, classes, lone_fits):
    x, y = (torch.from_numpy(each) for each in problems(2, rows, width, classes))
    y[1] %= 2
    weights = torch.linspace(0.5, 2, 2 * rows).double().view(2, rows)
    inputs = [each.requires_grad_() for each in (x / 9, torch.tensor([0.1, 0.3]).double(), weights)]

    def fit(x, decay, weights):
        return torchlogit.differentiable_fit(x, y, decay, weights, num_classes=classes)

    weight, bias = fit(*inputs)
    assert torch.autograd.gradcheck(fit, inputs, fast_mode=True)
    logits = inputs[0][1] @ weight[1].T + bias[1]
    losses = F.cross_entropy(F.pad(logits, (int(classes == 2), 0)), y[1], reduction="none")
    value = losses @ weights[1] / weights[1].sum()
    (slope,) = torch.autograd.grad(value + 0.3 / 2 * weight[1].square().sum(), weight)
    assert slope.abs().max() < 1e-6
    assert not lone_fits


@pytest.mark.parametrize("fits", [slice(None), 0], ids=["batch", "one"])
@pytest.mark.parametrize("classes", [None, 4])
def test_the_differentiable_fit_works_under_torch_func(fits, classes):
    x, y = (torch.from_numpy(each[fits]) for each in problems(2, 9, 3, 3))

    def loss(x):
        return torchlogit.differentiable_fit(x, y, num_classes=classes)[0].square().sum()

    found = torch.func.grad(loss)(x)
    loss(x.requires_grad_()).backward()
    assert found.any()
    assert found == approx(x.grad)


@pytest.mark.parametrize("classes", [2, 3])
def test_a_differentiable_fit_to_one_class_is_sure_of_it(classes):
    x = torch.from_numpy(problems(1, 6, 3, 2)[0][0]).requires_grad_()
    weight, bias = torchlogit.differentiable_fit(x, [1] * 6, num_classes=classes)
    logits = F.pad(x.detach() @ weight.T + bias, (int(classes == 2), 0))
    logits.sum().backward()
    assert logits.softmax(1)[:, 1].min() > 1 - 1e-12
    assert x.grad.abs().max() < 1e-9


def test_few_shot_agrees_with_a_loop_over_scikit_learn():
    x, y = datasets.load_digits(return_X_y=True)
    table = torchlogit.few_shot(x, np.char.mod("d%d", y), shots=[1, 5], episodes=200)
    assert table.columns == ["shots", "accuracy", "low", "high"]
    random, scores = np.random.default_rng(1), []
    for _ in range(40):
        ways = random.choice(10, 5, replace=False)
        rows = np.array([random.choice(np.flatnonzero(y == c), 16, replace=False) for c in ways])
        model = LogisticRegression(solver="newton-cg").fit(x[rows[:, 0]], y[rows[:, 0]])
        scores.append(model.score(x[rows[:, 1:].ravel()], y[rows[:, 1:].ravel()]))
    assert table["accuracy"][0] == approx(np.mean(scores), abs=0.04)
    assert (table["high"] - table["low"])[0] == approx(3.92 * np.std(scores) / 200**0.5, rel=0.3)
    assert table["low"][1] > table["high"][0]


def test_few_shot_scores_no_row_that_it_fitted():
    x = np.random.default_rng(0).standard_normal((303, 50))
    y = np.r_[np.arange(300) // 5, [60, 60, 61]]
    with pytest.warns(torchlogit.DataWarning, match="leave out 2 of the classes"):
        table = torchlogit.few_shot(x, y, shots=3, ways=4, episodes=200)
    assert table["accuracy"][0] == approx(0.25, abs=0.06)
    with pytest.raises(ConfigError, match="only 0 of the classes have more than 5 rows"):
        torchlogit.few_shot(x, y)


def test_rows_whose_sizes_differ_too_much_for_the_batch_are_fitted_alone():
    """The ridge that lets wide rows be factored would here be as large as the small rows."""
    x, y = problems(2, 12, 40, 2)
    x[:, 0, 0] = 1e7
    many = torchlogit.fit_many(x, y, weight_decay=1e-3, standardize=False)
    alone = torchlogit.fit(x[0], y[0], weight_decay=1e-3, standardize=False)
    assert many[0].predict_proba(x[0]) == approx(alone.predict_proba(x[0]), abs=1e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda: torchlogit.fit_many(np.eye(2, 9000), [0, 1], num_classes=10_000),
        lambda: torchlogit.fit_many(np.eye(2, 9000), [0, 1], weight_decay=[1.0] * 50_000),
        lambda: torchlogit.few_shot(np.eye(8), np.arange(8) % 2, 1, 2, episodes=10**9),
        lambda: torchlogit.fit(
            dict(zip("abc", np.random.default_rng(0).random((3, 1000)), strict=True)),
            np.arange(1000) % 2,
            formula="spline(a, 100):spline(b, 100):spline(c, 100)",
        ),
    ],
)
def test_small_arguments_that_would_fill_the_memory_are_refused(call):
    with pytest.raises(torchlogit.TorchlogitError, match="limit|from 2 to"):
        call()


@pytest.mark.parametrize("shape", [(12,), (12, 3)])
def test_gradients_reach_soft_labels(shape):
    random = torch.Generator().manual_seed(0)
    x, scores = (torch.randn(size, generator=random).double() for size in ((12, 2), shape))

    def fit(scores):
        y = scores.sigmoid() if len(shape) == 1 else scores.softmax(1)
        return torchlogit.differentiable_fit(x, y, soft=True)

    assert torch.autograd.gradcheck(fit, [scores.requires_grad_()], fast_mode=True)


@pytest.mark.parametrize("classes", [2, 3])
def test_many_models_predict_and_are_evaluated_as_each_is_alone(classes):
    x, y = problems(5, 30, 4, classes)
    models = torchlogit.fit_many(x, y, weight_decay=0.1)
    weights = np.random.default_rng(0).random((5, 30))
    x[1, :3], y[1, :3] = np.nan, -100
    table = models.evaluate(x, y, sample_weight=weights)
    for at, model in enumerate(models):
        real = y[at] >= 0
        alone = model.evaluate(x[at, real], y[at, real], sample_weight=weights[at, real])
        line = table.drop("fit").row(at, named=True)
        assert line == approx({name: alone[name] for name in line}, nan_ok=True)
        assert models.predict(x)[at, real].tolist() == model.predict(x[at, real]).tolist()
    assert models.predict(x)[1, :3].tolist() == [-100] * 3
    assert models.evaluate(x[0], y[0], metrics=["f1"]).columns == ["fit", "rows", "f1"]
    y[1, 2] = 0
    with pytest.raises(torchlogit.DataError, match="Fit 1: x"):
        models.evaluate(x, y)


@pytest.mark.parametrize(
    "index", [slice(1, None, 2), slice(None, None, -1), [3, -4], torch.tensor([1, 0, 0, 1]) > 0]
)
def test_some_of_many_models_are_many_models(index):
    x, y = problems(4, 30, 2, 2)
    models = torchlogit.fit_many(x, y, weight_decay=[0.1, 0.2, 0.3, 0.0])
    some, places = (
        models[index],
        np.arange(4)[np.asarray(index) if torch.is_tensor(index) else index],
    )
    assert some.logits(x[0]) == approx(models.logits(x[0])[places.copy()])
    assert [bool(model.standard_errors) for model in some] == (places == 3).tolist()
    assert models[torch.tensor(-1)].weight_decay == 0
    with pytest.raises(IndexError):
        models[4]


def test_low_shot_curves_score_every_row_of_a_test_set():
    x, y = datasets.load_digits(return_X_y=True)
    names, test = np.char.mod("d%d", y), slice(300, None)
    how = {"test": (x[test], names[test]), "weight_decay": 1.0}
    table = torchlogit.few_shot(x[:300], names[:300], shots=[2, 1000], **how)
    peer = LogisticRegression(C=1 / 300, solver="newton-cg", tol=1e-8).fit(x[:300], y[:300])
    assert table["accuracy"][1] == approx(peer.score(x[test], y[test]))
    assert 0.5 < table["low"][0] < table["high"][0] < table["low"][1]
    pairs = torchlogit.few_shot(x[:300], names[:300], shots=10, ways=2, **how)
    assert table["accuracy"][1] < pairs["accuracy"][0] <= 1
    with pytest.raises(torchlogit.DataError, match='test: .*"d9"'):
        torchlogit.few_shot(x[y < 9], names[y < 9], **how)
