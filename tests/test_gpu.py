"""Each test runs on a simulated GPU, and on a real one where there is one.

They need no test dependency but pytest: `pytest --noconftest tests/test_gpu.py` runs anywhere.
"""

import warnings
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
from pytest import approx
from scipy import sparse
from simulated_gpu import SimulatedGpu
from support import choices

import torchlogit
from torchlogit.core.objective.penalty import Strengths
from torchlogit.core.objective.precision import StoppingRule
from torchlogit.core.solvers.solver import Solver
from torchlogit.data.labels.loading import load_training
from torchlogit.fitting.preparation import chosen_family, prepare
from torchlogit.options.groups import Options
from torchlogit.runtime.ranks import Ranks

MIB = 2**20
WORKSPACE = 128 * MIB  # as docs/scale.md states it
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(params=["simulated", pytest.param("real", marks=[pytest.mark.gpu, NO_GPU])])
def gpu(request):
    if request.param == "real":
        yield
    else:
        with SimulatedGpu():
            yield


@cache
def problem(rows, width, classes=2):
    """Neighbouring columns are correlated, so that a fit takes some work."""
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, width), dtype=np.float32)
    x += np.roll(x, 1, 1) / 2
    logits = x @ random.standard_normal((width, classes)) * 2 / width**0.5
    return x, (logits + random.gumbel(size=logits.shape)).argmax(1)


def thinned(x):
    return sparse.csr_array(x * (x > 1))


def objective(fitted, x, y):
    """From NumPy alone, for a fit with `standardize=False`."""
    weight = fitted.weight.numpy()
    logits = x @ weight.T + fitted.bias.numpy()
    logits = np.pad(logits, ((0, 0), (int(len(weight) == 1), 0)))
    losses = np.logaddexp.reduce(logits, 1) - logits[np.arange(len(y)), y]
    return (
        losses.mean() + fitted.weight_decay / 2 * (weight**2).sum() + fitted.l1 * abs(weight).sum()
    )


def fit(x, y, device="cuda", **options):
    with warnings.catch_warnings(action="ignore", category=torchlogit.TorchlogitWarning):
        return torchlogit.fit(x, y, device=device, **{"standardize": False, **options})


def assert_the_cpus_answer(fitted, x, y, **options):
    expected = objective(fit(x, y, "cpu", **options), x, y)
    assert objective(fitted, x, y) == approx(expected, rel=1e-6)


ROWS = np.arange(6000)
OPTIONS = {
    "plain": {},
    "lasso": {"l1": 1e-3},
    "search": {"weight_decay": "auto", "folds": 2},
    "lasso search": {"l1": [1e-2, 1e-3], "validation": 0.2},
    "ovr": {"multiclass": "ovr", "sample_weight": ROWS % 3},
    "no penalty": {"weight_decay": 0, "cluster": ROWS % 50},
    "early stopping": {"early_stopping": 2},
    "adam": {"solver": "adam", "max_epochs": 2},
    "ordinal": {"multiclass": "ordinal", "weight_decay": 0},
    "groups": {"l1": 1e-2, "l1_groups": np.arange(12) // 3},
    "bounds": {"bounds": [0, None], "max_features": 6},
}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("store", [np.asarray, thinned])
def test_a_gpu_gives_the_cpus_model(gpu, name, store):
    x, y = problem(6000, 12, 3)
    x = store(x)
    ours, expected = (fit(x, y, device, **OPTIONS[name]) for device in ("cuda", "cpu"))
    allowed = 1e-2 if name == "early stopping" else 2e-3  # a GPU takes slightly other steps
    torch.testing.assert_close(ours.weight, expected.weight, atol=allowed, rtol=0)
    torch.testing.assert_close(ours.standard_errors, expected.standard_errors, equal_nan=True)


@pytest.mark.parametrize("options", [{"weight_decay": 0}, {"solver": "adam", "max_epochs": 1}])
def test_a_gpu_keeps_sets_whole(gpu, options):
    x, y, sets = choices(3000, 5)
    there = torch.from_numpy(x).to("cuda")
    ours, expected = fit(there, y, choice=sets, **options), fit(x, y, "cpu", choice=sets, **options)
    found = ours.predict_proba(there, choice=sets).cpu()
    torch.testing.assert_close(found, expected.predict_proba(x, choice=sets), atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"l1": 1e-3}, {"threshold": "f1"}, {"weight_decay": 0}])
def test_rows_that_do_not_fit_are_streamed(gpu, monkeypatch, options):
    x, y = problem(30_000, 30)
    monkeypatch.setattr("torchlogit.core.matrix.placement.free_bytes", lambda device: 0)
    assert_the_cpus_answer(fit(x, y, **options), x, y, **options)


def test_data_on_the_gpu_is_fitted_and_scored_there(gpu):
    x, y = problem(20_000, 30, 4)
    there = [torch.from_numpy(each).to("cuda") for each in (x, y)]
    fitted = fit(*there, "auto")
    assert_the_cpus_answer(fitted, x, y)
    logits = fitted.logits(there[0])
    assert logits.is_cuda
    on_cpu = torchlogit.metrics.auroc(logits.cpu(), y)
    assert torchlogit.metrics.auroc(logits, there[1]) == approx(on_cpu)


def precisions():
    return torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision


@contextmanager
def tf32(spelling):
    before = precisions()
    if spelling == "allow_tf32":
        torch.backends.cuda.matmul.allow_tf32 = True
    elif spelling == "fp32_precision":
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    else:
        torch.set_float32_matmul_precision(spelling)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.cuda.matmul.fp32_precision = before[0]
        torch.backends.mkldnn.matmul.fp32_precision = before[1]


def test_torchs_global_switch_still_governs_tf32_after_a_fit(gpu):
    torch.backends.fp32_precision = "tf32"
    try:
        fit(*problem(6000, 12, 3))
    finally:
        torch.backends.fp32_precision = "none"
    assert precisions() == ("none", "none")


@pytest.mark.parametrize("spelling", ["allow_tf32", "fp32_precision", "high", "medium"])
def test_tf32_costs_no_accuracy_and_stays_on(gpu, spelling):
    x, y = problem(20_000, 30, 4)
    with tf32(spelling):
        before = precisions()
        fitted = fit(x, y)
        assert precisions() == before
        if spelling in ("high", "medium"):
            assert torch.get_float32_matmul_precision() == spelling
    assert_the_cpus_answer(fitted, x, y)


@pytest.mark.filterwarnings("ignore::torchlogit.MetricWarning")
def test_deterministic_mode_refuses_nothing(gpu, monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    x, y = problem(6000, 12, 3)
    x = np.where(ROWS[:, None] == 5, 1e7, x)  # outliers take a way of their own
    weights = 1.5 + ROWS % 2
    torch.use_deterministic_algorithms(True)
    try:
        fitted = fit(x, y, l1="auto", sample_weight=weights, folds=2)
        p, labels, w = (
            torch.as_tensor(each).to("cuda") for each in (fitted.predict_proba(x), y, weights)
        )
        error = torchlogit.metrics.calibration_error(p, labels, sample_weight=w)
        accuracy = torchlogit.metrics.accuracy(p.argmax(1), labels, sample_weight=w)
    finally:
        torch.use_deterministic_algorithms(False)
    expected = fitted.evaluate(x, y, sample_weight=weights)
    assert (error, accuracy) == approx((expected["calibration_error"], expected["accuracy"]))


@pytest.mark.parametrize("shape", [(4, 50, 12), (20, 10, 12), (200, 12)])
def test_many_fits_give_the_cpus_models(gpu, shape):
    x, y = (each[:200] for each in problem(6000, 12, 3))
    x, y = x.reshape(shape), y.reshape(shape[:-1])
    weights = None if len(shape) == 3 else np.random.default_rng(0).poisson(1, (12, 200))
    there = torch.from_numpy(x).to("cuda")
    expected = torchlogit.fit_many(x, y, sample_weight=weights, device="cpu").predict_proba(x)
    for rows in (x, there):
        fitted = torchlogit.fit_many(rows, y, sample_weight=weights, device="cuda")
        assert fitted.predict_proba(there).cpu() == approx(expected, abs=1e-3)


def test_a_differentiable_fit_stays_on_the_gpu(gpu):
    x, y = problem(60, 5, 3)
    expected = torchlogit.differentiable_fit(torch.from_numpy(x), y)[0]
    weight = torchlogit.differentiable_fit(torch.from_numpy(x).to("cuda"), y)[0]
    assert weight.is_cuda
    torch.testing.assert_close(weight.cpu(), expected)


@pytest.mark.parametrize("store", [np.asarray, thinned])
def test_a_gpu_gives_the_cpus_posterior_and_influence(gpu, store):
    pytest.importorskip("polars")
    x, y = problem(300, 6, 3)
    x, found = store(x), []
    for device in ("cpu", "cuda"):
        fitted = fit(x, y, device, posterior=True, weight_decay="auto", folds="loo")
        rows = fitted.influence(x, y, on=(x[:9], y[:9]), device=device)
        found.append(np.column_stack([rows.to_numpy(), fitted.uncertainty(x).to_numpy()]))
    assert found[1] == approx(found[0], rel=1e-2, abs=1e-4)


# The rest count what only the simulated device can.


def test_the_simulated_device_refuses_what_cuda_does_and_counts_what_it_does():
    with SimulatedGpu(capacity=MIB) as gpu:
        there = torch.ones(1000).to("cuda")
        with pytest.raises(RuntimeError, match="same device"):
            there + torch.ones(1000)
        with pytest.raises(TypeError, match="numpy"):
            there.numpy()
        with pytest.raises(torch.OutOfMemoryError):
            there.repeat(1000)
        gpu.reset()
        with torch.inference_mode():
            assert (there * 2).sum().item() == 2000
        assert (gpu.waits.total(), gpu.kernels, gpu.peak >= 8000) == (1, 2, True)
        with tf32("allow_tf32"):
            assert (torch.full((1, 1), 1 + 2**-16, device="cuda") @ there[None, :1]).item() == 1


@pytest.mark.parametrize("free", [40, 55, 120])
def test_any_amount_of_free_memory_gives_the_cpus_answer(free):
    x, y = problem(125_000, 100)  # 48 MiB
    with SimulatedGpu(free * MIB) as gpu:
        fitted = fit(x, y)
    assert_the_cpus_answer(fitted, x, y)
    if free > 60:
        assert gpu.uploaded < 1.05 * x.nbytes and not gpu.pinned
    else:
        assert x.nbytes <= gpu.pinned < 1.05 * x.nbytes  # once, however many passes there are


def test_the_allocators_idle_blocks_count_as_free():
    x, y = problem(125_000, 100)
    with SimulatedGpu(200 * MIB, cached=190 * MIB) as gpu:
        fit(x, y)
    assert gpu.uploaded < 1.05 * x.nbytes


def test_running_out_of_memory_falls_back_to_streaming_and_then_says_so(monkeypatch):
    x, y = problem(30_000, 100)
    monkeypatch.setattr("torchlogit.core.matrix.placement.free_bytes", lambda device: 2**40)
    with SimulatedGpu(10 * MIB):
        fitted = fit(x, y)
    assert_the_cpus_answer(fitted, x, y)
    with SimulatedGpu(MIB // 4), pytest.raises(torchlogit.TorchlogitError, match="too little free"):
        fit(x, y)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((400_000, 100), torch.float32, {}),
        ((400_000, 100), torch.float16, {}),
        ((30_000, 8, 300), torch.float32, {"weight_decay": 1}),
        ((125_000, 100), torch.float32, {"weight_decay": 0, "inference": True}),
        ((125_000, 100), torch.float32, {"weight_decay": [1e-2], "folds": 2}),
        ((40_000, 100), torch.float16, {"threshold": "f1", "trainer": {}}),
    ],
    ids=["tall", "half precision", "many classes", "standard errors", "folds", "converted folds"],
)
def test_data_is_uploaded_once_and_needs_little_memory_beside_itself(shape, dtype, options):
    x, y = problem(*shape)
    x = torch.from_numpy(x).to(dtype)
    # Converted rows stay within this however much is free.
    enough = 1.3 * x.nbytes + WORKSPACE
    with SimulatedGpu(int(enough) if dtype == torch.float32 else 2**40) as gpu:
        fit(x, y, **options)
    assert gpu.uploaded < 1.1 * x.nbytes and not gpu.pinned
    assert gpu.peak < enough


@pytest.mark.parametrize(
    ("shape", "options", "most"),
    [((125_000, 100), {}, 60), ((20_000, 60, 10), {}, 70), ((20_000, 300), {"l1": 2e-4}, 150)],
    ids=["binary", "softmax", "lasso"],
)
@pytest.mark.parametrize("chunks", [1, 16])
def test_the_host_seldom_waits_however_many_chunks_there_are(
    monkeypatch, shape, options, most, chunks
):
    x, y = problem(*shape)
    monkeypatch.setattr("torchlogit.core.matrix.placement._chunk_rows", lambda *_: len(y) // chunks)
    with SimulatedGpu() as gpu:
        fitted = fit(x, y, **options)
    assert gpu.waits.total() <= most, gpu.waits.most_common()
    assert_the_cpus_answer(fitted, x, y, **options)


def test_a_sparse_fit_waits_no_more_for_having_many_chunks(monkeypatch):
    x, y = problem(125_000, 100)
    x = thinned(x)
    monkeypatch.setattr("torchlogit.core.matrix.placement._chunk_rows", lambda *_: len(y) // 12)
    with SimulatedGpu() as gpu:
        fitted = fit(x, y)
    assert gpu.waits.total() <= 60, gpu.waits.most_common()
    assert_the_cpus_answer(fitted, x, y)


def test_a_sparse_lasso_keeps_its_rows_on_the_gpu():
    x, y = problem(125_000, 40)
    x = thinned(x)
    with SimulatedGpu() as gpu:
        fit(x, y, l1=1e-3)
    assert gpu.downloaded < x.data.nbytes / 4
    assert gpu.waits.total() <= 150, gpu.waits.most_common()


def test_tf32_serves_the_inner_products_and_moves_none_to_float64():
    x, y = problem(20_000, 60, 10)
    with tf32("allow_tf32"), SimulatedGpu() as gpu:
        fit(x, y)
    assert gpu.flops[torch.float64] < gpu.flops[torch.float32] / 100
    assert gpu.flops["tf32"] > gpu.flops[torch.float32] / 10


def test_a_solver_resumes_with_less_memory_than_it_had():
    x, y = problem(3000, 100)
    options = Options(standardize=False)
    data = load_training(x, y, options)
    made = prepare(data, chosen_family(data, options), options, torch.device("cpu")).problem
    roomy = made.objective(Strengths(1 / 3000))
    first = Solver(roomy, made.start(), StoppingRule.of("promise"))
    first.step()
    assert first.direction.plan.kind != "diagonal"
    second = Solver(
        replace(roomy, rows=replace(roomy.rows, room=1000)),
        made.start(),
        StoppingRule.of("promise"),
    )
    second.load_state_dict(first.state_dict())
    torch.testing.assert_close(second.run(), first.run(), atol=1e-2, rtol=0)


@pytest.mark.parametrize("options", [{}, {"solver": "adam", "max_epochs": 1}, {"trainer": {}}])
def test_the_callers_current_device_and_cache_are_left_alone(options):
    with SimulatedGpu() as gpu:
        fit(*problem(6000, 12, 3), "cuda:1", **options)
    assert (gpu.current, gpu.emptied_caches) == (0, 0) and gpu.kernels


def test_a_cpu_fits_sums_go_by_way_of_the_gpu_under_nccl():
    def all_reduce(tensor):
        assert tensor.is_cuda
        tensor *= 2

    nccl = {"get_backend": lambda: "nccl", "all_reduce": all_reduce}
    with SimulatedGpu(), mock.patch.multiple(torch.distributed, **nccl):
        (total,) = Ranks(0, 2).sum(torch.ones(3))
        assert total.is_cpu and total.tolist() == [2, 2, 2]


def test_a_group_made_with_no_backend_sums_on_the_gpu_only_if_it_must():
    for config, device in (
        ("cuda:nccl", "cuda"),
        ("cpu:gloo,cuda:nccl", "cpu"),
        ("cpu:gloo", "cpu"),
    ):
        group = {"get_backend": lambda: "undefined", "get_backend_config": lambda c=config: c}
        with mock.patch.multiple(torch.distributed, **group):
            assert Ranks(0, 2).device.type == device


def test_a_large_card_takes_a_fit_in_few_kernels_and_a_small_one_in_little_memory():
    x, y = problem(20_000, 200, 10)
    kernels = []
    for capacity in (80 * 2**30, 8 * x.nbytes):
        with SimulatedGpu(capacity) as gpu:
            fitted = fit(x, y)
        kernels.append(gpu.kernels)
        assert_the_cpus_answer(fitted, x, y)
    assert kernels[0] < min(3000, kernels[1] / 2)


def test_auto_leaves_small_data_on_the_cpu_and_so_does_a_full_card_or_a_fork(monkeypatch):
    def kernels(shape, capacity=2**40):
        with SimulatedGpu(capacity) as gpu:
            fit(*problem(*shape), "auto")
        return gpu.kernels

    assert kernels((125_000, 100)) and not kernels((6000, 12, 3))
    assert not kernels((125_000, 100), 10 * MIB)
    with monkeypatch.context() as patch:
        patch.setattr("torchlogit.runtime.devices.is_forked", lambda: True)
        assert not kernels((125_000, 100))
    # The card fills up after it was chosen.
    for module in ("runtime.devices", "core.matrix.placement"):
        monkeypatch.setattr(f"torchlogit.{module}.free_bytes", lambda device: 2**40)
    assert not kernels((125_000, 100), MIB // 4)
