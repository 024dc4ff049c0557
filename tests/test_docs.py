"""The README's and the manual's examples run, and the fuzzer finds nothing."""

import os
import re
import runpy
import shlex
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch
from support import ROOT

from torchlogit.options.groups import ReadOptions, Run

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(python|sh|yaml|output)\n(.*?)^```", re.MULTILINE | re.DOTALL)
NUMBER = re.compile(r"-?\d+\.\d+(?:e[-+]?\d+)?")


def assert_begins_with(printed, shown):
    """Apart from the width of a table, and from digits that another processor may change."""
    printed = "\n".join(printed.splitlines()[: len(shown.splitlines())])
    words, expected = (re.findall(r"\w+", NUMBER.sub("0", each)) for each in (printed, shown))
    assert words == expected
    numbers, expected = ([*map(float, NUMBER.findall(each))] for each in (printed, shown))
    assert numbers == pytest.approx(expected, rel=0.02, abs=0.005)


@pytest.mark.filterwarnings("ignore::torchlogit.TorchlogitWarning", "ignore:::lightning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_print_what_it_shows_and_its_links_lead_somewhere(page, cli, capsys):
    """Python blocks, the torchlogit commands of sh blocks, and YAML that begins with a file's name.

    An output block holds the first lines of what the block before it printed. With UPDATE_DOCS set
    they are written afresh, and an empty one is filled. Sketches are marked as text.
    """
    text, names, printed = page.read_text(encoding="utf-8"), {}, ""
    Path("configs").symlink_to(ROOT / "configs")

    def run(block):
        nonlocal printed
        language, code = block.groups()
        if language == "output" and "UPDATE_DOCS" in os.environ:
            lines = printed.splitlines()[: len(code.splitlines()) or None]
            return "```output\n" + "".join(f"{line.rstrip()}\n" for line in lines) + "```"
        if language == "output":
            assert_begins_with(printed, code)
        if language == "yaml" and (name := re.match(r"# (\S+\.yaml)", code)):
            Path(name[1]).write_text(code)
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        printed = capsys.readouterr().out
        for line in re.findall("^torchlogit (.*)", code.replace("\\\n", ""), re.MULTILINE):
            status, out, err = cli(*shlex.split(line, comments=True))
            assert status == 0, err
            printed += out
        printed = printed.lstrip("\n")
        return block[0]

    with torch.random.fork_rng():
        updated = BLOCK.sub(run, text)
    if updated != text:
        page.write_text(updated, encoding="utf-8")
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
    monkeypatch.setattr(sys, "argv", ["", str(public_data / "sms_spam.tsv"), "192"])
    f1, difference = last_numbers("probe_sentences.py", capsys)
    assert f1 > 0.8 and difference < 1e-4


def test_flipped_labels_are_found_and_chosen_labels_beat_random(public_data, capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(public_data / "sms_spam.tsv"), "rows.npz", "600"])
    last_numbers("embed_sentences.py", capsys)
    monkeypatch.setattr(sys, "argv", ["", "rows.npz"])
    (found,) = last_numbers("flipped_labels.py", capsys)
    at_random, by_entropy, _ = last_numbers("active_learning.py", capsys)
    assert found > 0.7 and by_entropy > at_random


#: For each reader, some first seeds, and then those that have found a fault.
SEEDS = {
    **dict.fromkeys(["table", "libsvm", "formula", "config", "model"], range(70)),
    "jsonl": [*range(20), 90092],
    "compressed": [*range(10), 116, 1002],
    "workbook": [*range(10), 125],
    "arrow": [*range(10), 103, 438],
    "parquet": [*range(10), 770],
    "npz": [*range(20), 671, 2217],
}


@pytest.mark.parametrize(("reader", "seeds"), SEEDS.items(), ids=SEEDS)
def test_a_damaged_file_gives_a_result_or_one_of_our_errors(reader, seeds):
    fuzz = runpy.run_path(str(ROOT / "scripts/fuzz.py"))["fuzz"]
    assert fuzz(reader, seeds, seconds=600) == (len(seeds), {})


@pytest.mark.protocols
@pytest.mark.filterwarnings("ignore::torchlogit.TorchlogitWarning")
@pytest.mark.parametrize(
    ("script", "data", "rows", "lines"),
    [
        ("probe_language_model.py", "sms_spam.tsv", 96, 6),
        ("dinov2_linear.py", "/usr/share/datasets/fashion-mnist", 128, 4),
    ],
)
def test_a_papers_protocol_gives_its_table(public_data, monkeypatch, script, data, rows, lines):
    if not (public_data / data).exists():
        pytest.skip(f"no {data}")
    monkeypatch.setattr(sys, "argv", ["", str(public_data / data), str(rows)])
    table = runpy.run_path(str(ROOT / "examples" / script))["probes"].table
    assert len(table) == lines and table["auroc"].min() > 0.8
