"""The README's and the manual's examples run, and the fuzzer finds nothing."""

import re
import runpy
import shlex
import sys
from dataclasses import fields

import pytest
import torch
from support import ROOT

from torchlogit.options.groups import ReadOptions, Run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.filterwarnings("ignore::torchlogit.TorchlogitWarning", "ignore:::lightning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run_and_its_links_lead_somewhere(page, cli, tmp_path):
    """Python blocks, and the torchlogit commands of sh blocks. Sketches are marked as text."""
    text, names = page.read_text(encoding="utf-8"), {}
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    for language, code in BLOCK.findall(text):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        for line in re.findall("^torchlogit (.*)", code.replace("\\\n", ""), re.MULTILINE):
            status, _, err = cli(*shlex.split(line, comments=True))
            assert status == 0, err
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link


def test_every_option_is_documented():
    text = (ROOT / "docs/configs.md").read_text(encoding="utf-8")
    assert [
        each.name for each in (*fields(Run), *fields(ReadOptions)) if f"`{each.name}`" not in text
    ] == []


def last_numbers(script, capsys):
    with torch.random.fork_rng():
        runpy.run_path(str(ROOT / "examples" / script))
    return [
        float(number)
        for number in re.findall(r" (\d\.\S+)$", capsys.readouterr().out, re.MULTILINE)
    ]


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize(
    ("script", "accuracy"),
    [("probe_during_training.py", 0.78), ("head_in_network.py", 0.85), ("meta_learning.py", 0.85)],
)
def test_an_example_improves_as_it_trains(script, accuracy, capsys):
    *_, last = found = last_numbers(script, capsys)
    assert last > found[0] and last > accuracy


def test_the_sentence_probe_agrees_with_scikit_learn(public_data, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(public_data / "sms_spam.tsv"), "480"])
    f1, difference = last_numbers("probe_sentences.py", capsys)
    assert f1 > 0.85 and difference < 1e-4


@pytest.mark.parametrize("reader", ["table", "libsvm", "formula", "config", "model"])
def test_a_damaged_file_gives_a_result_or_one_of_our_errors(reader):
    fuzz = runpy.run_path(str(ROOT / "scripts/fuzz.py"))["fuzz"]
    assert fuzz(reader, range(120), seconds=600) == (120, {})
