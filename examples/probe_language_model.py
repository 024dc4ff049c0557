"""Probe every block of distilgpt2 for the labels of some sentences.

python examples/probe_language_model.py SMSSpamCollection.tsv [ROWS]

Each line of the file has a label, a tab and a sentence. This needs transformers, and downloads the
network from Hugging Face.
"""

import sys
from pathlib import Path

from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import torchlogit

model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")


def collate(lines):
    labels, sentences = zip(*(line.split("\t", 1) for line in lines), strict=True)
    tokens = tokenizer(sentences, padding=True, truncation=True, return_tensors="pt")
    return {**tokens, "labels": labels}


lines = Path(sys.argv[1]).read_text(encoding="utf-8").strip().split("\n")
lines = sorted(lines[: int(sys.argv[2]) if sys.argv[2:] else None], key=len)  # for little padding
train, test = (DataLoader(lines[half::2], 32, collate_fn=collate) for half in (0, 1))
probes = torchlogit.probe_layers(model, train, None, "transformer.h.*", "mean", test_loader=test)
print(probes)
