"""Workloads from public files: UCI Adult and the UCI SMS Spam Collection."""

from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import TfidfVectorizer

from benchmarks.workloads import Workload


def adult(folder: Path) -> Workload:
    table = pd.read_csv(folder / "adult_train.csv", header=None, skipinitialspace=True)
    y = (table.pop(14) == ">50K").to_numpy(np.int64)
    numbers = table.select_dtypes("number")
    table[numbers.columns] = (numbers - numbers.mean()) / numbers.std()
    return Workload(np.ascontiguousarray(pd.get_dummies(table), np.float64), y, 1 / len(y))


def sms(folder: Path) -> Workload:
    messages, y = _messages(folder)
    return Workload(TfidfVectorizer().fit_transform(messages), y, 1e-6)


def embeddings(folder: Path) -> Workload:
    """The same messages through all-MiniLM-L6-v2. Needs transformers."""
    from transformers import pipeline

    messages, y = _messages(folder)
    tokens = pipeline("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2")
    means = [each[0].mean(0) for each in tokens(messages, return_tensors=True, truncation=True)]
    return Workload(np.stack(means), y, 1e-5)


def _messages(folder: Path) -> tuple[list[str], np.ndarray]:
    table = pd.read_csv(folder / "sms_spam.tsv", sep="\t", header=None, quoting=3)
    return table[1].tolist(), (table[0] == "spam").to_numpy(np.int64)


ALL = {"adult": adult, "sms": sms, "embeddings": embeddings}
