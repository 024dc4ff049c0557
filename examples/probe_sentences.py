"""Probe every layer of a sentence encoder for spam, and compare with a loop over scikit-learn.

python examples/probe_sentences.py SMSSpamCollection.tsv [ROWS]

The file is the UCI SMS Spam Collection: a label, a tab and a message on each line. This needs
transformers and scikit-learn, and downloads the encoder from Hugging Face.
"""

import sys
from pathlib import Path

import torch
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

import torchlogit

NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer, encoder = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME)


def collate(lines):
    labels, messages = zip(*(line.split("\t", 1) for line in lines), strict=True)
    tokens = tokenizer(list(messages), padding=True, truncation=True, return_tensors="pt")
    return {**tokens, "labels": torch.tensor([label == "spam" for label in labels]).long()}


lines = Path(sys.argv[1]).read_text(encoding="utf-8").strip().split("\n")
lines = lines[: int(sys.argv[2]) if sys.argv[2:] else None]
train, val = (DataLoader(lines[half::2], 16, collate_fn=collate) for half in (0, 1))

probes = torchlogit.probe_layers(
    encoder, train, val, layers="encoder.layer.*", pool=["mean", "first"], standardize=False
)
print(probes)
print(f"best: {probes.best}, with F1 {probes[probes.best].metrics['f1']:.3f}")


@torch.no_grad()
def by_hand(loader):
    """The mean of each layer's tokens, (layers, rows, features), and the labels."""
    features, labels = [], []
    for batch in loader:
        labels.append(batch.pop("labels"))
        states = torch.stack(encoder(**batch, output_hidden_states=True).hidden_states[1:])
        mask = batch["attention_mask"][:, :, None]
        features.append((states * mask).sum(2) / mask.sum(1))
    return torch.cat(features, 1).double().numpy(), torch.cat(labels).numpy()


(x, y), (val_x, _), difference = by_hand(train), by_hand(val), 0
for layer in range(len(x)):
    ours = probes[f"encoder.layer.{layer}", "mean"]
    peer = LogisticRegression(C=1 / (len(y) * ours.weight_decay), solver="newton-cg", tol=1e-10)
    theirs = peer.fit(x[layer], y).predict_proba(val_x[layer])
    difference = max(difference, abs(theirs - ours.predict_proba(val_x[layer]).numpy()).max())
print(f"largest difference from scikit-learn's probabilities: {difference:.1e}")
