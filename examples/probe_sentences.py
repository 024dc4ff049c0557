"""Probe a pretrained sentence encoder for spam, and compare with scikit-learn on its features.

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
features = []  # kept only for the comparison


def embed(messages):
    tokens = tokenizer(list(messages), padding=True, truncation=True, return_tensors="pt")
    mask = tokens["attention_mask"][:, :, None]
    features.append((encoder(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))
    return features[-1]


lines = Path(sys.argv[1]).read_text(encoding="utf-8").strip().split("\n")
rows = [line.split("\t", 1)[::-1] for line in lines[: int(sys.argv[2]) if sys.argv[2:] else None]]
first, second = len(rows) * 6 // 10, len(rows) * 8 // 10
train, validation, test = (
    DataLoader(part, 16) for part in (rows[:first], rows[first:second], rows[second:])
)

classifier = torchlogit.probe(
    embed, train, validation, test_loader=test, owner=encoder, standardize=False
)
print(f"weight decay {classifier.weight_decay:.2g}, test F1 {classifier.metrics['f1']:.3f}")

x, y = torch.cat(features).double().numpy(), [label for _, label in rows]
peer = LogisticRegression(
    C=1 / (first * classifier.weight_decay), solver="newton-cholesky", tol=1e-10
)
peer.fit(x[:first], y[:first])
difference = abs(peer.predict_proba(x) - classifier.predict_proba(x).numpy()).max()
print(f"largest difference from scikit-learn's probabilities: {difference:.1e}")
