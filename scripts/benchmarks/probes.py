"""Probes of real networks, against forward hooks and scikit-learn's `LogisticRegressionCV`."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import PredefinedSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

import torchlogit
from benchmarks import real_data
from benchmarks.timing import Result, best_time, peer_time
from torchlogit.tools.probing.recipe import Recipe

_BATCH = 32
_IMAGES, _PIXELS = 4000, 112
_SENTENCES, _CLASSES = 4000, 10
Batches = list[dict[str, Tensor]]
Pool = Callable[[Tensor, Tensor | None], Tensor]


class _Enough(Exception):
    """A hook's way out of a forward pass."""


@dataclass(frozen=True)
class Task:
    """Each of `layers` and of `pools` is a list to join, and every pair of them is one probe."""

    model: nn.Module
    sets: tuple[Batches, Batches, Batches]  # to train, to validate, which may be empty, and to test
    layers: list[list[str]]
    pools: list[list[Pool]]
    select: str

    def ours(self) -> tuple[float, float, float]:
        """Return the seconds of the forward passes and of the fitting, and the mean accuracy."""
        fits, run = [], Recipe.run

        def timed(*given: Any) -> torchlogit.Classifier:
            start = time.perf_counter()
            classifier = run(*given)
            fits.append(time.perf_counter() - start)
            return classifier

        train, val, test = self.sets
        what = (self.model, train, val or None, self.layers, self.pools)
        with patch.object(Recipe, "run", timed):
            work = partial(torchlogit.probe_layers, *what, test_loader=test, select=self.select)
            seconds, probes = best_time(work, 1)
        return seconds - sum(fits), sum(fits), probes.table["accuracy"].mean()

    @torch.no_grad()
    def hooked(self) -> dict[tuple[str, Pool], list[Tensor]]:
        """Return the pooled outputs of every set's batches, by hooks that end the pass early."""
        names = list(dict.fromkeys(name for names in self.layers for name in names))
        pools = list(dict.fromkeys(pool for pools in self.pools for pool in pools))
        found: dict[tuple[str, Pool], list[Tensor]] = {key: [] for key in product(names, pools)}

        def hook(name: str, _layer: nn.Module, _inputs: object, output: Tensor) -> None:
            for pool in pools:
                found[name, pool].append(pool(output, inputs.get("attention_mask")))
            if name == names[-1]:
                raise _Enough

        names.sort(key=[name for name, _ in self.model.named_modules()].index)
        with ExitStack() as hooks:
            for name in names:
                layer = self.model.get_submodule(name)
                hooks.enter_context(layer.register_forward_hook(partial(hook, name)))
            for batch in (batch for batches in self.sets for batch in batches):
                inputs = {key: value for key, value in batch.items() if key != "labels"}
                with suppress(_Enough):
                    self.model(**inputs)
        return found

    def fitted(self, found: dict[tuple[str, Pool], list[Tensor]]) -> float:
        """Return the mean test accuracy of scikit-learn's searches."""
        y = torch.cat([batch["labels"] for batches in self.sets for batch in batches]).numpy()
        train, val, _ = (sum(len(batch["labels"]) for batch in each) for each in self.sets)
        folds = PredefinedSplit(np.repeat([-1, 0], [train, val])) if val else 5
        scoring = "accuracy" if self.select == "accuracy" else "neg_log_loss"
        accuracies = []
        for names, pools in product(self.layers, self.pools):
            x = torch.cat([torch.cat(found[key]) for key in product(names, pools)], 1).numpy()
            search = LogisticRegressionCV(cv=folds, scoring=scoring, max_iter=1000)
            peer = make_pipeline(StandardScaler(), search).fit(x[: train + val], y[: train + val])
            accuracies.append(np.mean(peer.predict(x[train + val :]) == y[train + val :]))
        return float(np.mean(accuracies))


def race(build: Callable[[], Task]) -> str:
    task, accuracies = build(), []
    forward, fitting, accuracy = task.ours()
    hooks, found = best_time(task.hooked, 1)
    searches = peer_time(lambda: accuracies.append(task.fitted(found)), 1)
    return (
        f"forward passes {forward:.3g} s against {hooks:.3g} s, a ratio of {hooks / forward:.2f}; "
        f"fitting {fitting:.3g} s against {searches:.3g} s, a ratio of {searches / fitting:.2f}; "
        f"mean test accuracy {accuracy:.3f} against {accuracies[-1]:.3f}"
    )


def dinov2() -> Task:
    """Return the work of examples/dinov2_linear.py."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small")
    mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    x, y = (torch.tensor(each[:_IMAGES]) for each in real_data.fashion())
    x = nn.functional.interpolate(x.view(-1, 1, 28, 28), _PIXELS, mode="bicubic")
    pairs = zip(((x - mean) / spread).split(_BATCH), y.long().split(_BATCH), strict=True)
    batches = [{"pixel_values": images, "labels": labels} for images, labels in pairs]

    def token(output: Tensor, _mask: Tensor | None) -> Tensor:
        return model.layernorm(output[:, 0])

    def patches(output: Tensor, _mask: Tensor | None) -> Tensor:
        return model.layernorm(output[:, 1:]).mean(1)

    blocks = [f"encoder.layer.{block}" for block in range(8, 12)]
    sets = (batches[::2], batches[1::4], batches[3::4])
    return Task(model, sets, [blocks[-1:], blocks], [[token], [token, patches]], "accuracy")


def distilgpt2(blocks: Sequence[int] = range(6)) -> Task:
    """Return the work of examples/probe_language_model.py, on WordNet's commonest classes."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(real_data.LANGUAGE_MODEL)
    tokeniser = AutoTokenizer.from_pretrained(real_data.LANGUAGE_MODEL, pad_token="<|endoftext|>")
    table = real_data.gloss_table()
    table = table[table["kind"].isin(table["kind"].value_counts().index[:_CLASSES])]
    table = table.sample(_SENTENCES, random_state=0).sort_values("text", key=lambda t: t.str.len())
    labels, texts = torch.tensor(table["kind"].astype(int).to_numpy()), table["text"].tolist()
    batches = [
        {
            **tokeniser(texts[at : at + _BATCH], padding=True, return_tensors="pt"),
            "labels": labels[at : at + _BATCH],
        }
        for at in range(0, len(texts), _BATCH)
    ]

    def mean(output: Tensor, mask: Tensor) -> Tensor:
        return (output * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)

    layers = [[f"transformer.h.{block}"] for block in blocks]
    return Task(model, (batches[::2], [], batches[1::2]), layers, [[mean]], "log_loss")


def first_block() -> Result:
    task = distilgpt2(blocks=[0])
    train, _, test = task.sets
    ours = best_time(partial(torchlogit.extract, task.model, train + test, *task.layers, "mean"))[0]
    work = f"`extract` of distilgpt2's first block, {_SENTENCES:,} sentences"
    return Result(work, ours, "a hook that ends the pass", best_time(task.hooked)[0])


ALL: dict[str, Callable[[], str]] = {
    build.__name__: partial(race, build) for build in (dinov2, distilgpt2)
}
