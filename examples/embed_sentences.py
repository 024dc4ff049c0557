"""Embed labelled sentences, for flipped_labels.py and active_learning.py.

python examples/embed_sentences.py SMSSpamCollection.tsv embeddings.npz [ROWS]

Each line of the file has a label, a tab and a sentence. This needs transformers, and downloads the
encoder from Hugging Face.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer, encoder = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME)

lines = Path(sys.argv[1]).read_text(encoding="utf-8").strip().split("\n")
lines = sorted(lines[: int(sys.argv[3]) if sys.argv[3:] else None], key=len)  # for little padding
labels, sentences = zip(*(line.split("\t", 1) for line in lines), strict=True)

means = []
with torch.no_grad():
    for batch in torch.utils.data.DataLoader(sentences, 32):
        tokens = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
        mask = tokens["attention_mask"][:, :, None]
        means.append((encoder(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1))
np.savez(sys.argv[2], x=torch.cat(means), y=np.unique(labels, return_inverse=True)[1])
