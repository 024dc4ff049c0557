"""Needs no test dependency but pytest: `pytest --noconftest tests/test_gpu.py` runs anywhere."""

import numpy as np
import pytest
import torch
from scipy import sparse

import torchlogit


def problem(rows, width, classes=2):
    random = np.random.default_rng(0)
    x = random.standard_normal((rows, width))
    return x, (x[:, :classes] + random.gumbel(size=(rows, classes))).argmax(1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{}, {"l1": 1e-3}, {"weight_decay": "auto"}, {"solver": "adam", "max_epochs": 5}]
)
@pytest.mark.parametrize("store", [np.asarray, sparse.csr_matrix])
def test_a_gpu_gives_the_cpus_model(options, store):
    x, y = problem(60_000, 30, 3)
    x = store(x.astype(np.float32))
    cpu, gpu = (torchlogit.fit(x, y, device=device, **options) for device in ("cpu", "cuda"))
    torch.testing.assert_close(gpu.predict_proba(x), cpu.predict_proba(x), atol=5e-3, rtol=0)


@pytest.mark.gpu
def test_rows_that_do_not_fit_on_the_gpu_are_streamed_to_it(monkeypatch):
    x, y = problem(300_000, 30)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    cpu, gpu = (torchlogit.fit(x, y, device=device) for device in ("cpu", "cuda"))
    torch.testing.assert_close(gpu.weight, cpu.weight, atol=1e-4, rtol=0)


@pytest.mark.gpu
def test_data_on_the_gpu_is_scored_there_and_tf32_costs_no_accuracy(monkeypatch):
    x, y = (torch.tensor(each, device="cuda") for each in problem(100_000, 64, 4))
    expected = torchlogit.fit(x.float(), y)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    fitted = torchlogit.fit(x.float(), y)
    assert fitted.history[-1]["train_loss"] == pytest.approx(
        expected.history[-1]["train_loss"], rel=1e-5
    )
    logits = fitted.logits(x)
    assert logits.is_cuda
    assert torchlogit.metrics.auroc(logits, y) == pytest.approx(
        torchlogit.metrics.auroc(logits.cpu(), y.cpu())
    )
