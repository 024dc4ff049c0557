"""Linear probes: extracting features, fitting to them, and watching a model train."""

import pickle
import random
from collections import UserDict
from functools import partial
from types import SimpleNamespace

import lightning
import numpy as np
import polars as pl
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from matplotlib.figure import Figure
from pytest import approx
from sklearn.linear_model import LogisticRegression
from support import problem, trainer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import torchlogit
from torchlogit.data.sources import row_store
from torchlogit.tools.probing import controls

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

X, Y = (torch.from_numpy(each) for each in problem(300, 6, 3, signal=3))
X = X.float()


def loader(rows=slice(None), **options):
    return DataLoader(TensorDataset(X[rows], Y[rows]), **{"batch_size": 32, **options})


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
    assert calls == [0, 0, 1, 1, 3, 3]  # the first two are the trial before training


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
            pool="flatten",
            weight_decay=0.1,
        )
    torch.testing.assert_close(
        fitted.weight, torchlogit.fit(X.half().double(), Y, weight_decay=0.1).weight
    )
    assert fitted.classes == ["a", "b", "c"] and not fitted.metrics["optimistic"]
    with pytest.raises(torchlogit.ConfigError, match='Did you mean "body"'):
        torchlogit.probe(Host(), loader(), loader(), layer="bdy")


class Transformer(nn.Module):
    """Padding gives NaN, so that any of it in a feature shows."""

    class Block(nn.Linear):
        def forward(self, x):
            return super().forward(x), None

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(9, 4)
        self.blocks = nn.ModuleList(self.Block(4, 4) for _ in range(2))
        self.passes = 0

    def forward(self, input_ids, attention_mask):
        self.passes += 1
        x = self.embed(input_ids).masked_fill(attention_mask[..., None] == 0, torch.nan)
        for block in self.blocks:
            x = block(x)[0].tanh_()
        return {"loss": torch.tensor(0.0), "last_hidden_state": x}


TEXTS = [torch.arange(1, 2 + row % 4) + row % 5 for row in range(40)]


def padded(texts, side, value=0):
    return nn.utils.rnn.pad_sequence(texts, True, value, side)


def text_batches(side="right", labels=lambda texts, side: torch.stack([t[0] % 2 for t in texts])):
    parts = (TEXTS[:3], TEXTS[3:])
    return [
        {
            "input_ids": padded(part, side),
            "attention_mask": (padded(part, side) > 0).long(),
            "labels": labels(part, side),
        }
        for part in parts
    ]


@pytest.mark.parametrize("side", ["left", "right"])
def test_one_pass_pools_every_layer_as_if_there_were_no_padding(side):
    def total(x, mask):
        return x.where(mask[..., None], 0).sum(1)

    by_hand = {"mean": lambda x: x.mean(0), "max": lambda x: x.amax(0), total: lambda x: x.sum(0)}
    by_hand |= {"first": lambda x: x[0], "last": lambda x: x[-1]}
    model = Transformer()
    found, labels = torchlogit.extract(model, text_batches(side), ["blocks.*", None], list(by_hand))
    assert model.passes == 2 and labels.tolist() == [int(text[0]) % 2 for text in TEXTS]
    assert len(found) == 15
    with torch.no_grad():
        first = [model.blocks[0](model.embed(text))[0] for text in TEXTS]
        last = [model.blocks[1](each.tanh())[0].tanh() for each in first]
    for pool, work in by_hand.items():
        torch.testing.assert_close(found["blocks.0", pool], torch.stack([*map(work, first)]))
        torch.testing.assert_close(found[None, pool], torch.stack([*map(work, last)]))


def test_tokens_leave_out_padding_and_those_with_no_label():
    def labels(texts, side):
        return padded([text.where(text != 3, -100) for text in texts], side, 7)

    model = Transformer()
    found, y = torchlogit.extract(model, text_batches("left", labels), "embed", "tokens")
    tokens = torch.cat(TEXTS)
    assert y.tolist() == tokens[tokens != 3].tolist()
    assert found["embed", "tokens"].equal(model.embed.weight[y])


def test_a_function_that_tokenises_for_itself_still_has_its_padding_masked():
    model, (batch, _) = Transformer(), text_batches()
    y = batch.pop("labels")
    found, _ = torchlogit.extract(lambda _: model(**batch), [("abc", y)], pool="mean", owner=model)
    assert found[None, "mean"].isfinite().all()


def test_feature_maps_pool_over_their_places_and_can_be_normalised():
    images = X.view(50, 3, 4, 3)
    found, y = torchlogit.extract(nn.Identity(), [images], pool=["max", None], normalize=True)
    assert y is None and found[None, None].shape == (50, 36)
    torch.testing.assert_close(found[None, "max"], F.normalize(images.amax((2, 3))))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, 'a sequence.*"mean", "max", "first", "last", "tokens"'),
        ({"pool": "average"}, "pool must be"),
        ({"pool": ["tokens", "mean"]}, "cannot join"),
        ({"pool": "tokens"}, "a label for each token"),
        ({"pool": lambda x: x.mean(0)}, "first dimension"),
        ({"layers": "*.*.*"}, "no layer"),
    ],
)
def test_a_mistake_in_what_to_extract_is_named(options, message):
    with pytest.raises(torchlogit.TorchlogitError, match=message):
        torchlogit.extract(Transformer(), text_batches()[::-1], **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_features_that_outgrow_memory_go_to_disk(monkeypatch, dtype):
    monkeypatch.setattr(row_store, "_MOST_IN_MEMORY", 1000)
    features = torchlogit.extract(lambda x: x.to(dtype), loader()).features[None, None]
    assert features.equal(X.to(dtype))
    assert not features.untyped_storage().resizable()  # as the memory is a file's


@pytest.mark.filterwarnings("ignore::torchlogit.MetricWarning")
def test_a_table_of_layers_has_each_probes_metrics_and_a_control():
    model = nn.Sequential(nn.Identity(), nn.Linear(6, 1))
    train, val, test = (loader(slice(start, None, 3)) for start in range(3))
    found = torchlogit.probe_layers(model, train, val, "*", test_loader=test, control=True)
    table = found.table
    assert table["layer"].to_list() == ["0", "1"] and found.best == ("0", None)
    peer = LogisticRegression(C=1 / (100 * found["0"].weight_decay), tol=1e-10)
    scaled = (X.double() / X[::3].std(0, correction=0)).numpy()
    assert table["accuracy"][0] == approx(
        peer.fit(scaled[::3], Y[::3]).score(scaled[2::3], Y[2::3])
    )
    assert table["control_accuracy"][0] < table["accuracy"][0] - 0.2
    assert found["1", None].evaluate(test)["log_loss"] == approx(table["log_loss"][1])
    line, control = found.plot(ax=Figure().subplots()).lines
    assert list(line.get_ydata()) == table["accuracy"].to_list()
    assert list(control.get_ydata()) == table["control_accuracy"].to_list()


def test_a_probe_scores_new_loaders_and_is_copied_without_its_network():
    fitted = torchlogit.probe(lambda x: x[:, :4], loader(), loader(), weight_decay=0.1)
    assert fitted.predict_proba(loader()) == approx(fitted.predict_proba(X[:, :4]))
    assert fitted.evaluate([(X, Y)])["accuracy"] == fitted.metrics["accuracy"]
    with pytest.raises(torchlogit.DataError, match="shuffles"):
        fitted.predict(loader(shuffle=True))
    with pytest.raises(torchlogit.ConfigError, match="no network"):
        pickle.loads(pickle.dumps(fitted)).predict(loader())


def test_a_probe_with_no_validation_rows_is_scored_by_cross_validation():
    noise = torch.randn(100, 300, generator=torch.Generator().manual_seed(0))
    fitted = torchlogit.probe(nn.Identity(), [(noise, Y[:100] % 2)], weight_decay=1e-3, folds=3)
    assert fitted.metrics["scored_on"] == "cross-validation" and fitted.metrics["rows"] == 100
    assert fitted.metrics["accuracy"] < 0.75 < fitted.evaluate(noise, Y[:100] % 2)["accuracy"]


def test_a_probe_chosen_by_accuracy_is_refitted_to_all_its_rows():
    train, val = loader(slice(100)), loader(slice(100, None))
    fitted = torchlogit.probe(nn.Identity(), train, val, select="accuracy", refit=True)
    accuracies = [
        torchlogit.fit(X[:100], Y[:100], weight_decay=line["weight_decay"]).evaluate(val)[
            "accuracy"
        ]
        for line in fitted.path
    ]
    assert [line["val_accuracy"] for line in fitted.path] == approx(accuracies)
    assert fitted.metrics["accuracy"] == max(accuracies)
    assert fitted.weight == approx(torchlogit.fit(X, Y, weight_decay=fitted.weight_decay).weight)


def watching(**options):
    return torchlogit.LinearProbe([(X, Y)], [(X, Y)], layer="head", weight_decay=0.1, **options)


def test_the_callback_logs_chosen_metrics_every_nth_step_and_in_validate():
    probe, logger = watching(every_n_steps=4, metrics=["f1"]), CSVLogger("logs")
    running, host = trainer(max_epochs=1, callbacks=[probe], logger=logger), Host()
    running.fit(host, loader())
    logged = pl.read_csv(f"{logger.log_dir}/metrics.csv")
    assert logged.select("step", "probe/f1")["step"].to_list() == [4, 8]
    (found,) = running.validate(host, loader(), verbose=False)
    assert found == {
        "probe/f1": approx(
            torchlogit.probe(host, [(X, Y)], [(X, Y)], weight_decay=0.1).metrics["f1"]
        )
    }


@pytest.mark.parametrize("when", [{}, {"every_n_epochs": 3}, {"every_n_steps": 7}])
@pytest.mark.parametrize("interval", [4, None])
def test_a_checkpoint_has_the_score_of_its_own_weights(when, interval):
    saver, host = ModelCheckpoint("saved", monitor="probe/log_loss"), Host()
    options = {"enable_checkpointing": True, "val_check_interval": interval, "max_epochs": 2}
    running = trainer(callbacks=[watching(**when), saver], **options)
    running.fit(host, loader(), interval and loader())
    best = Host.load_from_checkpoint(saver.best_model_path)
    expected = torchlogit.probe(best, [(X, Y)], [(X, Y)], weight_decay=0.1).metrics["log_loss"]
    assert saver.best_model_score.item() == approx(expected)


def test_a_probe_that_fails_later_warns_and_the_run_goes_on():
    probe = torchlogit.LinearProbe([(X, Y)], [(X, Y)], features=lambda _, x: x * torch.nan)
    stopper = EarlyStopping("probe/accuracy", mode="max", patience=1)
    running = trainer(max_epochs=2, callbacks=[probe, stopper])
    with pytest.warns(torchlogit.MetricWarning, match="probe at step .* failed.*NaN"):
        running.fit(Host(), loader())
    assert running.global_step == 20


def test_a_sequence_with_no_pool_fails_before_training():
    probe, host = torchlogit.LinearProbe([(X, Y)], features=lambda _, x: x.view(-1, 2, 3)), Host()
    with pytest.raises(torchlogit.ConfigError, match="Set pool"):
        trainer(max_epochs=1, callbacks=[probe]).fit(host, loader())
    assert not host.modes
    with pytest.raises(torchlogit.ConfigError, match='Did you mean "accuracy"'):
        watching(metrics=["acuracy"])


def test_a_scheduler_can_monitor_a_probe_in_the_trainers_own_precision():
    class Scheduled(Host):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "probe/log_loss"}

    probe = watching(every_n_epochs=5)
    running = trainer(max_epochs=1, callbacks=[probe], precision="64-true")
    running.fit(Scheduled(), loader())
    best = running.lr_scheduler_configs[0].scheduler.best
    assert best == approx(probe.classifier.metrics["log_loss"])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_mask_that_only_an_inner_module_sees_is_found():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(9, 4)
            self.body = nn.TransformerEncoder(
                nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1
            )

        def forward(self, ids):
            return self.body(self.embed(ids), None, ids == 0)

    model, how = Wrapper(), {"layers": "body.layers.*", "pool": "mean"}
    together, _ = torchlogit.extract(model, [F.pad(padded(TEXTS, "right"), (0, 1))], **how)
    apart, _ = torchlogit.extract(model, [text[None] for text in TEXTS], **how)
    torch.testing.assert_close(together, apart)


class Turning(nn.Module):
    """It puts the tokens first, as torch's recurrent layers do by default."""

    def __init__(self):
        super().__init__()
        self.lstm, self.after, self.idle = nn.LSTM(3, 5), nn.Tanh(), nn.Dropout()

    def forward(self, x):
        return self.after(self.lstm(x.transpose(0, 1))[0])[-1]


@pytest.mark.parametrize("tokens", [6, 9])
def test_a_layer_that_puts_the_tokens_first_is_pooled_over_them(tokens):
    network, x = Turning(), torch.randn(6, tokens, 3)
    features, _ = torchlogit.extract(network, [x], layers="lstm", pool="last")
    assert features["lstm", "last"].tanh().allclose(network(x))
    if tokens == len(x):
        with pytest.raises(torchlogit.DataError, match="another batch size"):
            torchlogit.extract(network, [x], layers="after", pool="last")
    else:
        features, _ = torchlogit.extract(network, [x], layers="*", pool="last")
        assert list(features) == [("lstm", "last"), ("after", "last")]  # and none that never ran
        assert features["after", "last"].allclose(network(x))


def test_a_convolution_and_its_activation_are_pooled_over_their_places():
    layers = nn.Conv1d(2, 4, 3), nn.ReLU(), nn.ConstantPad1d(2, 1.0), nn.GLU(1), nn.Linear(8, 2)
    network, x = nn.Sequential(*layers), torch.randn(8, 2, 6)
    features, _ = torchlogit.extract(network, [x], layers="*", pool="mean")
    for at, axis in enumerate([2, 2, 2, 2, 1]):
        assert features[str(at), "mean"].allclose(network[: at + 1](x).mean(axis))


def test_a_compiled_network_that_has_run_can_be_tapped():
    network, x = (
        nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, 2)).eval(),
        torch.randn(4, 5),
    )
    compiled = torch.compile(network, backend="eager")
    with torch.no_grad():
        compiled(x)
    for name in ("1", "_orig_mod.1"):
        features, _ = torchlogit.extract(compiled, [x], layers=name)
        assert features[name, None].allclose(network[:2](x))


class Chain(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 6)
        self.ends = SimpleNamespace(seen=[])  # where it does not show as a change of the network
        self.last.register_forward_hook(lambda *_: self.ends.seen.append(1))

    def forward(self, x):
        try:
            return self.last(self.second(self.first(x)))
        except Exception:
            return self.last(x)


def test_only_the_first_pass_goes_beyond_the_last_probed_layer():
    network = Chain()
    torchlogit.probe_layers(network, loader(), loader(), ["second", "first"], weight_decay=0.1)
    assert len(network.ends.seen) == 1
    found, _ = torchlogit.extract(network, loader(), ["second", "first"])
    torch.testing.assert_close(found["second", None], network.second(network.first(X)))


class Repeating(Chain):
    def forward(self, x):
        return self.last(self.first(self.second(self.first(x))))


class Looping(Chain):
    """It takes a step for each two rows, so that the first batches show no loop."""

    def forward(self, x):
        for _ in x.split(2):
            x = self.first(x).tanh()
        return self.last(x)


class Remembering(Chain):
    def __init__(self, in_place):
        super().__init__()
        self.in_place, self.memory = in_place, nn.Buffer(torch.zeros(6))

    def forward(self, x):
        output = self.last(self.first(x + self.memory))
        self.memory = self.memory if self.in_place else self.memory.clone()
        self.memory.data.copy_(output[0])
        return output


def with_closing_hook():
    network = Chain()
    network.register_forward_hook(lambda own, _, output: output + own.first.bias.data.add_(1))
    return network


@pytest.mark.parametrize(
    "build",
    [
        Repeating,
        Looping,
        partial(Remembering, True),
        partial(Remembering, False),
        with_closing_hook,
    ],
)
def test_a_pass_runs_to_its_end_where_that_could_change_the_features(build):
    batches, expected = list(X[:9].split([1, 2, 3, 3])), []
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = build()
        torch.manual_seed(0)
        twin = build()
    outputs = []
    twin.first.register_forward_hook(lambda _layer, _inputs, output: outputs.append(output))
    with torch.no_grad():
        for batch in batches:
            twin(batch)
            expected.append(outputs[-1])
    found, _ = torchlogit.extract(network, batches, "first")
    torch.testing.assert_close(found["first", None], torch.cat(expected))


def test_an_iterator_is_refused_if_its_batches_must_be_read_again():
    with pytest.raises(torchlogit.DataError, match="read again: The loader gave no batches"):
        torchlogit.extract(Looping(), iter([X[:2], X[:4]]), "first")


@pytest.mark.parametrize("form", ["masked", "listed"])
def test_a_loop_that_only_a_later_batch_has_is_found(form):
    class Chunked(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.Tanh()

        def forward(self, x, attention_mask=None):
            if attention_mask is not None:
                x = x[:, : attention_mask.sum(1).max()].split(3, 1)
            return [self.cell(chunk) for chunk in x][-1].squeeze().softmax(1)

    mask = torch.arange(6) < torch.tensor([[2], [1], [6], [3]])
    batches = [{"x": X[:4, :n], "attention_mask": mask[:, :n]} for n in (3, 6)]
    if form == "listed":
        batches = [{"x": each["x"].split(3, 1)} for each in batches]
    found, _ = torchlogit.extract(Chunked(), batches, "cell")
    torch.testing.assert_close(found["cell", None], torch.cat(X[:4].split(3, 1)).tanh())


def test_a_later_mask_of_another_input_is_not_a_layers_own():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.vision, self.text = nn.Linear(2, 4), Transformer()

        def forward(self, image, ids):
            return self.vision(image), self.text(ids, ids > 0)

    model, image, ids = Towers(), X[:40].view(-1, 3, 2), padded(TEXTS, "right")[:, :3]
    found, _ = torchlogit.extract(model, [{"image": image, "ids": ids}] * 2, "vision", "mean")
    torch.testing.assert_close(found["vision", "mean"], model.vision(image).mean(1).repeat(2, 1))


def test_a_batch_with_no_labels_may_take_only_names_as_keys_and_misname_its_one_input():
    class Encoding(UserDict):
        def __getitem__(self, key):
            return super().__getitem__(key.lower())

    class Starred(nn.Module):
        def forward(self, pixel_values=None, **_):
            return pixel_values

    class Configured(nn.Module):
        def forward(self, negate=False, **inputs):
            return inputs["image"]

    for network in (Starred(), Configured()):
        assert torchlogit.extract(network, [Encoding(image=X)]).features[None, None].equal(X)


def test_the_best_key_is_not_read_as_layers_to_join():
    found = torchlogit.probe_layers(Chain(), [(X, Y)], [(X, Y)], ["first", ["first", None]])
    assert all(found[key] is probe for key, probe in found.probes.items())


def test_a_function_of_the_users_always_runs_to_its_end():
    network, ended = Chain(), []
    torchlogit.extract(lambda x: ended.append(network(x)), loader(), "first", owner=network)
    assert len(ended) == len(loader())


def test_a_layer_before_the_one_that_is_given_the_mask_leaves_out_padding():
    class Attending(nn.Module):
        def forward(self, x, attention_mask=None):
            return x

    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.body = nn.Embedding(9, 4), Attending()

        def forward(self, ids, types=None):
            return self.body(self.embed(ids), None if ids.all() else ids > 0)

    model = Wrapper()
    batches = [torch.ones(20, 4).long(), padded(TEXTS[:20], "right"), padded(TEXTS[20:], "left")]
    batches = [{"ids": ids, "types": 0 * ids} for ids in batches]
    found, _ = torchlogit.extract(model, batches, "embed", "mean")
    expected = torch.stack([model.embed(text).mean(0) for text in TEXTS])
    torch.testing.assert_close(found["embed", "mean"][20:], expected)


@pytest.mark.parametrize("normalize", [False, True])
def test_lists_of_layers_and_pools_join_their_features_in_one_probe(normalize):
    model, how = Transformer(), {"normalize": normalize, "weight_decay": 0.1}
    parts, y = torchlogit.extract(model, text_batches(), "blocks.*", ["first", "max"])
    parts = [F.normalize(each) / 2 if normalize else each for each in parts.values()]
    direct = torchlogit.fit(torch.cat(parts, 1), y, weight_decay=0.1)
    fitted = torchlogit.probe(
        model, text_batches(), layer=["blocks.*"], pool=["first", "max"], **how
    )
    assert fitted.weight == approx(direct.weight, abs=1e-4)
    assert fitted.predict_proba(text_batches()) == approx(
        direct.predict_proba(torch.cat(parts, 1)), abs=1e-5
    )


def test_an_inner_list_is_one_line_of_the_table():
    layers, pools = ["embed", ["embed", None]], ["mean", ["mean", "last"]]
    found = torchlogit.probe_layers(Transformer(), text_batches(), None, layers, pools)
    assert found.table["layer", "pool", "features"].rows() == [
        ("embed", "mean", 4),
        ("embed", "mean + last", 8),
        ("embed + output", "mean", 8),
        ("embed + output", "mean + last", 16),
    ]
    assert found[layers[1], pools[1]] is found["embed + output", "mean + last"]
    assert found[found.best] in found.probes.values()


def test_named_test_sets_each_have_their_columns_and_choose_nothing():
    model, train, val = nn.Sequential(nn.Identity(), nn.Linear(6, 2)), [(X, Y)], loader(slice(99))
    tests = {"near": loader(slice(200, None)), "far/away": [(-X, Y)]}
    found = torchlogit.probe_layers(model, train, val, "*", test_loader=tests, control=True)
    untested = torchlogit.probe_layers(model, train, val, "*").table
    assert found.table.select(untested.columns).equals(untested)
    for name, test in tests.items():
        alone = torchlogit.probe_layers(
            model, train, val, "*", test_loader=test, control=True
        ).table
        for metric in ("accuracy", "auroc", "control_accuracy"):
            assert found.table[f"{name}/{metric}"].to_list() == alone[metric].to_list()
    assert "far/away/accuracy" in repr(found) and repr(found).endswith("validation: 0")
    assert len(found.plot("near/accuracy", Figure().subplots()).lines) == 2
    with pytest.raises(torchlogit.DataError, match='test set "odd"'):
        torchlogit.probe(model, train, val, test_loader={"odd": [(X, Y + 5)]})
    with pytest.raises(torchlogit.ConfigError, match="single batch in a list"):
        torchlogit.probe(model, train, val, test_loader={"x": X, "y": Y})


def test_the_callback_sends_named_test_scores_to_the_loggers_alone():
    probe, logger = watching(test_loader={"flipped": [(-X, Y)]}), CSVLogger("logs")
    running = trainer(max_epochs=1, callbacks=[probe], logger=logger)
    running.fit(Host(), loader())
    logged = pl.read_csv(f"{logger.log_dir}/metrics.csv")["probe/flipped/accuracy"].drop_nulls()
    assert logged.to_list() == approx([probe.classifier.evaluate([(-X, Y)])["accuracy"]])
    assert "probe/flipped/accuracy" not in running.callback_metrics


def test_a_layer_that_only_knows_the_types_has_no_selectivity():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.types = nn.Embedding.from_pretrained(torch.eye(60))
            self.tags = nn.Embedding.from_pretrained(torch.eye(3).repeat(20, 1))

        def forward(self, input_ids):
            return self.types(input_ids), self.tags(input_ids)

    ids = torch.randint(60, (3, 100, 8), generator=torch.Generator().manual_seed(0))
    train, val, test = ([{"input_ids": each, "labels": each % 3}] for each in ids)
    probes = partial(torchlogit.probe_layers, Tagger(), train, control="types", weight_decay=1e-3)
    table = probes(val, "*", "tokens", test_loader=test).table
    assert table["accuracy"].to_list() == [1, 1] and table["control_accuracy"][0] == 1
    assert table["selectivity"].to_list() == approx((1 - table["control_accuracy"]).to_list())
    assert table["selectivity"][1] > 0.4
    assert probes(None, "types", "tokens", test_loader=test).table["selectivity"][0] == 0
    assert probes(val, "types", "tokens", test_loader=test, refit=True).table["selectivity"][0] == 0
    with pytest.raises(torchlogit.ConfigError, match='needs pool="tokens"'):
        probes(val, "*", "mean")


def test_control_labels_follow_the_real_shares_and_ignore_later_sets():
    labels = np.repeat(["common", "rare"], [9000, 1000])
    ids = [np.arange(10_000) % 5000, np.arange(4000, 7000), np.arange(9000)[::-1]]
    train, val, test = controls.by_type(labels, ids, 0)
    assert (train[:5000] == train[5000:]).all() and (val[:1000] == train[4000:5000]).all()
    assert (test[::-1][4000:7000] == val).all()
    assert [(each == "rare").mean() for each in (train, val, test)] == approx([0.1] * 3, abs=0.025)
    assert (controls.by_type(labels, ids[:2], 0)[1] == val).all()


@pytest.mark.parametrize("val", [None, [(X, Y)]])
def test_a_sparse_probe_keeps_the_neurons_that_matter(val):
    noise = torch.randn(300, 40, generator=torch.Generator().manual_seed(0))
    noise[:, [7, 30]] += 2 * F.one_hot(Y)[:, :2]
    val = val and [(noise, Y)]
    found = torchlogit.probe_layers(nn.Identity(), [(noise, Y)], val, max_features=2)
    assert found[None].weight.any(0).nonzero()[:, 0].tolist() == [7, 30]
    assert found.table["features"][0] == 2 and found.table["accuracy"][0] > 0.7
