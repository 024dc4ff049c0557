"""Hand-derived derivatives against autograd, and tuned kernels against plain products."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import sparse
from support import problem
from torch.nn import functional as F

import torchlogit
from torchlogit import metrics
from torchlogit.core.families import family_of
from torchlogit.core.matrix import kernels
from torchlogit.core.objective.moments import outliers
from torchlogit.core.objective.penalty import Strengths
from torchlogit.core.solvers import blocks, preconditioners
from torchlogit.data.labels.loading import load_training
from torchlogit.fitting.preparation import prepare
from torchlogit.fitting.training.entry import train
from torchlogit.fitting.training.job import Job
from torchlogit.fitting.training.trainer import module_for
from torchlogit.options.groups import Options
from torchlogit.runtime.lanes import lanes

CPU = torch.device("cpu")
FAMILIES = [
    family_of(2),
    family_of(4),
    family_of(4, "ovr"),
    family_of(4, [[0, 2], [3, 1]]),
    family_of(3, "multilabel"),
]
each_family = pytest.mark.parametrize("family", FAMILIES, ids=lambda s: s.name)
each_storage = pytest.mark.parametrize(
    "store", [np.asarray, sparse.csr_array], ids=["dense", "sparse"]
)


def prepared_for(family, store, rows=60, **keywords):
    x, y = problem(rows, 4, family.classes)
    x = np.where(x > -0.5, x, 0) * [1, 10, 0.1, 1]
    y = (x[:, :3] > x[::-1, :3]).astype(int) if not family.exclusive else y
    weights = np.linspace(0.5, 2, rows)
    options = Options(sample_weight=weights, standardize=False, **keywords)
    made = prepare(load_training(store(x), y, options), family, options, CPU)
    return made, *map(torch.from_numpy, (x, y, weights))


def build(*arguments, **keywords):
    prepared, *data = prepared_for(*arguments, **keywords)
    return prepared.problem, *data


@each_family
@each_storage
@pytest.mark.parametrize("standardised", [False, True])
def test_gradient_and_hessian_equal_autograd(family, store, standardised):
    made, x, y, weights = build(family, store)
    objective = (made.standardised() if standardised else made).objective(Strengths(0.3))
    generator = torch.Generator().manual_seed(0)
    theta, direction = torch.randn(2, *objective.shape, generator=generator).double()

    def value(theta):
        weight, bias = objective.coordinates.linear(theta)
        losses = objective.family.loss(x @ weight.T + bias, y)
        return weights @ losses / weights.sum() + 0.15 * weight.square().sum()

    point, hessian = objective.evaluate(theta), torch.autograd.functional.hessian(value, theta)
    assert point.value == pytest.approx(value(theta).item(), rel=1e-12)
    torch.testing.assert_close(point.gradient, torch.func.grad(value)(theta))
    torch.testing.assert_close(
        objective.hessian_product(point, direction), torch.tensordot(hessian, direction)
    )
    blocks = objective.penalised_hessian(theta)
    torch.testing.assert_close(torch.block_diag(*blocks), hessian.view(theta.numel(), -1))


def general_targets(family, form):
    """Targets of each form, and the loss that torch's own functions give for them."""
    generator = torch.Generator().manual_seed(1)
    shape = {"binary": (60,), "multilabel": (60, 3)}.get(family.name, (60, 4))
    shares = torch.rand(shape, generator=generator, dtype=torch.float64)
    if not family.thresholded:
        shares = (3 * shares).softmax(1)
    if form == "hard":
        return shares.round().long() if family.thresholded else shares.argmax(1)
    if not family.exclusive:
        shares[::3, 1] = torch.nan
    return shares


def torchs_loss(family, logits, targets, smoothing):
    if not family.exclusive:  # each label is a choice between two classes
        binary = family_of(2)
        losses = (
            torchs_loss(binary, z[:, None], t.nan_to_num(0), smoothing) * ~t.isnan()
            for z, t in zip(logits.T, targets.T, strict=True)
        )
        return sum(losses)
    if family.has_positive:
        logits = F.pad(logits, (1, 0))
        targets = torch.stack([1 - targets, targets], 1).double()
    if family.name == "ovr":
        shares = targets if targets.ndim == 2 else F.one_hot(targets).double()
        shares = (1 - smoothing) * shares + smoothing / 4
        return F.binary_cross_entropy_with_logits(logits, shares, reduction="none").sum(1)
    logits = family.class_logits(logits)
    return F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)


@each_family
@each_storage
@pytest.mark.parametrize(("form", "smoothing"), [("hard", 0.2), ("soft", 0), ("soft", 0.1)])
@pytest.mark.parametrize("intercept", [True, False])
def test_the_general_objective_equals_autograd_of_torchs_losses(
    family, store, form, smoothing, intercept
):
    x, weights = torch.from_numpy(problem(60, 4)[0]).relu(), torch.linspace(0.5, 2, 60).double()
    targets, binary = general_targets(family, form), family.has_positive
    offset = torch.linspace(-2, 3, 60).double() * binary
    options = Options(
        sample_weight=weights,
        offset=offset if binary else None,
        soft=form == "soft" and not family.thresholded,
        label_smoothing=smoothing,
        intercept=intercept,
        standardize=False,
    )
    data = load_training(store(x.numpy()), targets, options)
    made = prepare(data, family, options, CPU).problem
    objective, free = made.objective(Strengths(0.3)), made.coordinates.free
    generator = torch.Generator().manual_seed(0)
    theta, direction = torch.randn(2, *objective.shape, generator=generator).double() * free

    def value(theta):
        weight, bias = made.coordinates.coefficients(theta * free)
        losses = torchs_loss(family, x @ weight.T + bias + offset[:, None], targets, smoothing)
        return weights @ losses / weights.sum() + 0.15 * weight.square().sum()

    point, hessian = objective.evaluate(theta), torch.autograd.functional.hessian(value, theta)
    assert point.value == pytest.approx(value(theta).item(), rel=1e-12)
    torch.testing.assert_close(point.gradient, torch.func.grad(value)(theta))
    bent = torch.tensordot(hessian, direction)
    torch.testing.assert_close(objective.hessian_product(point, direction), bent)
    blocks = torch.block_diag(*objective.penalised_hessian(theta))
    torch.testing.assert_close(blocks @ direction.flatten(), bent.flatten())
    logits = x @ theta[:, :4].T
    torch.testing.assert_close(
        made.family.loss(logits, targets), torchs_loss(family, logits, targets, smoothing)
    )
    # The start is the best model without features.
    assert objective.evaluate(made.start()).gradient[:, -1].abs().max() < 1e-10


def test_the_firth_gradient_equals_autograd():
    made, x, y, weights = build(FAMILIES[0], np.asarray, firth=True, survey=False)
    objective, theta = made.objective(Strengths(0.0)), torch.linspace(-1, 1, 5).double()[None]
    design = torch.cat(
        [(x - objective.coordinates.centre) * objective.coordinates.gain, torch.ones(len(x), 1)], 1
    )

    def value(theta):
        p = (design @ theta[0]).sigmoid()
        prior = torch.logdet(design.T @ (design * (weights * p * (1 - p))[:, None])) / 2
        return -(weights @ torch.where(y == 1, p, 1 - p).log() + prior) / weights.sum()

    torch.testing.assert_close(objective.evaluate(theta).gradient, torch.func.grad(value)(theta))


def test_only_columns_with_rows_far_out_count_as_having_outliers():
    x, y = problem(2000, 3)
    x[5, 1] = 1e6
    x[:, 2] = np.where(np.arange(2000) % 4, 0.14 + x[:, 2] / 500, 0)  # like a very common word
    made = prepare(load_training(x, y, Options()), FAMILIES[0], Options(), CPU).problem
    assert outliers(made.rows, made.moments)[0].tolist() == [1]


@each_storage
def test_the_objective_does_not_depend_on_chunking(store):
    objective = build(FAMILIES[1], store)[0].objective(Strengths(0.1))
    (whole,) = objective.rows.chunks
    chunks = [whole.take(slice(start, start + 7)) for start in range(0, 60, 7)]
    chunked = replace(objective, rows=replace(objective.rows, chunks=chunks))
    theta = torch.linspace(-1, 1, 20).double().view(4, 5)
    torch.testing.assert_close(chunked.evaluate(theta).gradient, objective.evaluate(theta).gradient)
    samples = (each.sample(theta, 30) for each in (chunked, objective))
    torch.testing.assert_close(*(sample.hessian(theta) for sample in samples))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("rows", "width", "outputs"), [(1001, 70, 1), (4301, 70, 9), (100, 1100, 3)]
)
@pytest.mark.parametrize("processor", [{"cpu_name": "Intel"}, {}, {"avx512_f": True}])
@pytest.mark.parametrize("order", ["C", "F"])
def test_each_processors_kernels_equal_plain_products(
    monkeypatch, processor, order, rows, width, outputs, dtype
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: processor)
    generator = torch.Generator().manual_seed(0)
    shapes = [(rows, width), (outputs, width), (rows, outputs)]
    x, weight, residual = (torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes)
    x, total = torch.from_numpy(x.numpy().copy(order)), x.new_ones(width, width)
    with lanes():
        kernels.add_gram(total, x, -1)
        found = [kernels.forward(x, weight), kernels.gram(x), total]
        found += [kernels.backward(x, residual), kernels.exact_backward(x, residual)]
    expected = [x @ weight.T, x.T @ x, 1 - x.T @ x, residual.T @ x, residual.T @ x]
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4, check_dtype=False)


@each_family
@each_storage
@pytest.mark.parametrize(
    ("solver", "l1"), [("auto", 0), ("auto", 0.01), ("sgd", 0), ("adam", 0.01)]
)
def test_solvers_make_every_tensor_on_the_data_device(family, store, solver, l1):
    """Under the meta device, a tensor made without a device cannot meet the data."""
    prepared = prepared_for(family, store)[0]
    options = Options(solver=solver, max_epochs=50 if solver == "auto" else 2, early_stopping=0)

    def solve():
        job = Job(prepared, Strengths(0.1, l1))
        if solver == "auto":
            return train(job, options).weight
        module, method = module_for(job, options)  # a Trainer makes tensors of its own
        for batch in method.loader:
            method.optimiser.step(
                closure=lambda batch=batch: module.training_step(batch).backward()
            )
        method.end_epoch(prepared.problem.rows.ranks)
        return module.model.linear.weight

    with torch.device("meta"):
        theta = solve()
    assert torch.equal(theta, solve())


def preconditioner(kind, objective, point, rows):
    ridge = objective.penalty.l2
    if kind == "diagonal":
        return preconditioners.diagonal(objective, point, ridge)
    if kind == "rotated":
        shared = blocks.shared(objective, point, ridge, rows)
        return preconditioners.rotated(objective, point, ridge, shared)
    if kind == "whole":
        return preconditioners.whole(objective, point, ridge, rows)
    made = blocks.Blocks.empty(objective, point, len(point.theta))
    made.mend(objective, point, ridge, rows)
    return made.factored(objective, ridge)


@each_family
@each_storage
@pytest.mark.parametrize("kind", ["diagonal", "rotated", "blocks", "whole"])
@pytest.mark.parametrize("rows", [200, 400])
def test_every_preconditioner_shortens_the_way_on_the_data_device(family, store, kind, rows):
    made = build(family, store, rows=400)[0]
    objective = made.objective(Strengths(1e-3))
    point = objective.evaluate(made.start())
    with torch.device("meta"):
        step = preconditioner(kind, objective, point, rows).solve(family, point.gradient)
    length = (step * point.gradient).sum() / (step * objective.hessian_product(point, step)).sum()
    assert (
        objective.evaluate(point.theta - length * step).gradient.norm()
        < 0.6 * point.gradient.norm()
    )


@pytest.mark.parametrize("family", FAMILIES, ids=lambda s: s.name)
def test_the_whole_preconditioner_inverts_the_hessian(family):
    objective = build(family, np.asarray)[0].objective(Strengths(1e-3))
    theta = torch.linspace(-0.3, 0.3, np.prod(objective.shape)).double().view(objective.shape)
    point = objective.evaluate(family.centre(theta))
    step = preconditioner("whole", objective, point, 60).solve(family, point.gradient)
    torch.testing.assert_close(objective.hessian_product(point, step), point.gradient)


@each_family
@each_storage
def test_mended_blocks_stay_within_a_factor_of_two_of_the_hessians_own(family, store):
    made = build(family, store, rows=400)[0]
    objective = made.objective(Strengths(1e-3))
    ridge, generator = objective.penalty.l2, torch.Generator().manual_seed(0)
    mended = blocks.Blocks.empty(objective, objective.evaluate(made.start()), family.outputs)
    for size in (0, 0.1, 0.3):
        theta = size * torch.randn(objective.shape, generator=generator).double()
        mended.mend(objective, objective.evaluate(theta), ridge, 10**6)
        factors = mended.factored(objective, ridge).factors.tril()
        uncentred = (
            torch.eye(5)
            .double()
            .index_copy(1, torch.tensor([4]), F.pad(mended.centre, (0, 1), value=1)[:, None])
        )
        exact = torch.block_diag(*objective.penalised_hessian(theta))
        for at, factor in enumerate(uncentred @ factors):
            block = exact[5 * at : 5 * at + 5, 5 * at : 5 * at + 5]
            ratios = torch.linalg.eigvals(torch.linalg.solve(block, factor @ factor.T)).real
            assert 0.5 <= ratios.min() <= ratios.max() <= 2


def test_whole_fits_and_metrics_make_every_tensor_on_the_data_device():
    x, y = map(torch.from_numpy, problem(60_000, 5, 3))
    weights = torch.linspace(1, 2, len(y))

    def results():
        fitted = torchlogit.probe(lambda x: x, [(x.float(), y)], [(x[:500].float(), y[:500])])
        logits = fitted.logits(x)
        found = [
            fitted.metrics["auroc"],
            metrics.mcc(logits.argmax(1), y),
            metrics.top_k_accuracy(logits, y, 2),
        ]
        for given in ({}, {"sample_weight": weights}):
            found += [
                metrics.f1(logits.argmax(1), y, **given),
                metrics.log_loss(logits, y, **given),
            ]
            found += [
                metrics.average_precision(logits, y, **given),
                metrics.auroc(logits, y, **given),
            ]
            found += [metrics.calibration_error(logits.softmax(1), y, **given)]
            found += [metrics.roc_curve(logits, y, **given)[0].tpr.sum().item()]
        return found

    with torch.device("meta"):
        found = results()
    assert found == results()


@each_family
@each_storage
def test_the_hessian_by_each_outputs_own_columns_is_part_of_the_whole(family, store):
    made, *_ = build(family, store)
    objective = made.standardised().objective(Strengths(0.3))
    generator, (outputs, width) = torch.Generator().manual_seed(0), objective.shape
    theta = torch.randn(outputs, width, generator=generator).double()
    columns = torch.rand(outputs, width - 1, generator=generator).topk(2).indices.sort().values
    places = (
        objective.coordinates.places(columns) + width * torch.arange(outputs)[:, None]
    ).ravel()
    own = objective.hessian(theta, columns=columns if outputs > 1 else columns[0])
    whole = torch.block_diag(*objective.hessian(theta))
    torch.testing.assert_close(torch.block_diag(*own), whole[places][:, places])


def test_a_wide_softmaxs_hessian_is_that_of_its_definition():
    random = torch.Generator().manual_seed(0)
    x, logits = torch.randn(40, 164, generator=random).double().split([160, 4], 1)
    p, weights = logits.softmax(1), torch.rand(40, generator=random).double()
    by_logits = (p.diag_embed() - p[:, :, None] * p[:, None]) * weights[:, None, None]
    expected = torch.einsum("rkl,ri,rj->kilj", by_logits, x, x).reshape(1, 640, 640)
    torch.testing.assert_close(family_of(4).hessian(x, p, weights), expected)
