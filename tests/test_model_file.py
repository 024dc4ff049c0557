"""Saving and loading. The files in fixtures/ come from released versions and must always open."""

import json
import os
from copy import deepcopy
from pathlib import Path

import polars as pl
import pytest
import safetensors.torch
import torch
from pytest import approx
from support import mixed_table, problem

import torchlogit
from torchlogit import ModelFileError
from torchlogit.results.classifier import model_file

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture
def saved():
    fitted = torchlogit.fit(mixed_table(), target="bought", weight_decay="auto", threshold="f1")
    fitted.save("model.safetensors")
    return fitted


def test_a_model_comes_back_whole(saved):
    loaded, table = torchlogit.load("model.safetensors"), mixed_table(seed=1)
    assert torch.equal(loaded.predict_proba(table), saved.predict_proba(table))
    assert loaded.evaluate(table) == saved.evaluate(table)
    for name in (
        "classes",
        "feature_names",
        "threshold",
        "weight_decay",
        "l1",
        "history",
        "path",
        "data_spec",
    ):
        assert getattr(loaded, name) == getattr(saved, name)
    loaded.save("again.safetensors")
    assert Path("again.safetensors").read_bytes() == Path("model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "labels", [[False, True], [-1, 7], [0.5, 1.5], ["1", "nine"], ["<b>", "é\né"]]
)
def test_labels_keep_their_type(labels):
    x, y = problem()
    torchlogit.fit(x, [labels[each] for each in y]).save("model.safetensors")
    classes = torchlogit.load("model.safetensors").classes
    assert [(type(each), each) for each in classes] == [(type(each), each) for each in labels]


@pytest.mark.filterwarnings("ignore::torchlogit.TorchlogitWarning")
@pytest.mark.parametrize(
    "file", sorted(FIXTURES.glob("*/*.safetensors")), ids=lambda f: f"{f.parent.name}-{f.stem}"
)
def test_models_from_every_released_format_open_and_agree(file):
    expected, loaded = json.loads(file.with_suffix(".json").read_text()), torchlogit.load(file)
    data = (
        pl.DataFrame(expected["data"]) if isinstance(expected["data"], dict) else expected["data"]
    )
    assert loaded.predict_proba(data).flatten().tolist() == approx(
        expected["probabilities"], abs=1e-12
    )
    assert loaded.predict(data).tolist() == expected["predictions"]
    assert loaded.summary()["se"].to_list() == approx(expected["se"], nan_ok=True)
    assert (loaded.feature_names, loaded.threshold) == (expected["features"], expected["threshold"])


def test_the_current_format_has_fixtures():
    assert len(list((FIXTURES / f"format-{model_file.FORMAT_VERSION}").glob("*.safetensors"))) >= 7


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-9], "damaged"),
        (lambda content: b"", "damaged"),
        (lambda content: content[:-2] + bytes([content[-2] ^ 1]) + content[-1:], "checksum"),
        (lambda content: content.replace(b"Oslo", b"Osla"), "checksum"),
        (lambda content: content.replace(b'version\\": 5', b'version\\": 9'), "version 9.*Upgrade"),
        (lambda content: content.replace(b'version\\": 5', b'version\\": 3'), "no release"),
        (lambda content: safetensors.torch.save({"a": torch.ones(1)}), "not a torchlogit model"),
    ],
)
def test_a_damaged_file_is_refused(saved, damage, message):
    path = Path("model.safetensors")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelFileError, match=message):
        torchlogit.load(path)


def test_a_failed_save_leaves_the_earlier_file_and_nothing_else(saved, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = Path("model.safetensors").read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    saved.threshold = 0.9
    with pytest.raises(torchlogit.TorchlogitError, match="No space left"):
        saved.save("model.safetensors")
    assert [file.read_bytes() for file in Path().iterdir()] == [before]


def edits_of(value):
    """Yield copies with one part taken out, or given another type."""
    yield from (None, "text", [])
    if isinstance(value, dict):
        for key, part in value.items():
            yield {other: each for other, each in value.items() if other != key}
            yield from (value | {key: edit} for edit in edits_of(part))
    elif isinstance(value, list) and value:
        yield value[1:]
        yield from ([edit, *value[1:]] for edit in edits_of(value[0]))


@pytest.mark.filterwarnings("ignore::torchlogit.TorchlogitWarning")
def test_a_file_that_was_edited_and_signed_again_works_or_gives_our_error(monkeypatch):
    from torchlogit.results.classifier import model_file

    rows = mixed_table(60)
    torchlogit.fit(rows, formula="bought ~ city + spline(income, 2)", weight_decay=0).save("model")
    tensors, model = model_file.read("model")
    refused = 0
    for edited in edits_of(model):
        monkeypatch.setattr(model_file, "read", lambda _, own=edited: (tensors, deepcopy(own)))
        try:
            loaded = torchlogit.load("model")
            loaded.predict(rows[:2])
            loaded.summary()
        except torchlogit.TorchlogitError:
            refused += 1
    assert refused > 200


@pytest.mark.parametrize("name", ["weight", "bias", "feature_means", "feature_deviations"])
def test_a_file_with_a_number_that_is_not_finite_is_refused(saved, monkeypatch, name):
    tensors, model = model_file.read("model.safetensors")
    tensors[name] = torch.full_like(tensors[name], torch.nan)
    monkeypatch.setattr(model_file, "read", lambda _: (tensors, model))
    with pytest.raises(ModelFileError, match="does not fit"):
        torchlogit.load("model.safetensors")
