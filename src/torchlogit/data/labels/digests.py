"""Checksums by which a model knows its training data again."""

import hashlib
import zlib
from itertools import islice

import numpy as np

from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.sources.arrays import Array

_DIGESTED_LABELS, _DIGESTED_ROWS = 2**14, 8  # enough to tell files apart, and no time to read


def labels_digest(data: LabelledData) -> str:
    """Of the active rows' targets, weights, offsets and sets, in order."""
    rows = data.index
    digest = hashlib.sha256(np.ascontiguousarray(data.targets[rows], np.float64).data)
    if data.weights is not None and (data.weights[rows] != 1).any():
        digest.update(np.ascontiguousarray(data.weights[rows], np.float64).data)
    if data.offsets is not None and data.offsets[rows].any():
        digest.update(np.ascontiguousarray(data.offsets[rows], np.float64).data)
    if data.units.sets is not None:
        digest.update(np.ascontiguousarray(data.units.sets.codes[rows], np.int64).data)
    return digest.hexdigest()


def source_digest(data: LabelledData) -> int:
    """Of the source's size, its first labels and its first rows, by which it is known again."""
    labels = np.ascontiguousarray(data.targets[:_DIGESTED_LABELS], np.float32)
    digest = zlib.crc32(labels.data, len(data.targets) % 2**32)
    if isinstance(data.source, Array):
        first = data.source.x.take(slice(_DIGESTED_ROWS)).values.flatten()[:_DIGESTED_LABELS]
        return zlib.crc32(first.cpu().float().numpy().tobytes(), digest)
    blocks = islice(data.source.blocks(), 1)
    own = [block.frame.head(_DIGESTED_ROWS).rows() for block in blocks]
    return zlib.crc32(repr(data.source.ranks.gather(own)[0]).encode(), digest)
