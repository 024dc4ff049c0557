"""The rows that a run trains on, and those that it is scored on."""

import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import NamedTuple, cast

from torchlogit.data.labels import splits
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.labels.loading import load_training
from torchlogit.data.labels.spec import DataSpec
from torchlogit.data.sources.opening import Opened, open_source
from torchlogit.data.sources.partitions import parquet_files
from torchlogit.errors import OptionWarning, warn
from torchlogit.options.groups import HOLDOUT, FeatureOptions, Run, ScoringOptions
from torchlogit.options.keywords import ScoringKeywords
from torchlogit.runtime.ranks import Ranks

_READING = [each.name for group in (ScoringOptions, FeatureOptions) for each in fields(group)]


class Datasets(NamedTuple):
    train: LabelledData
    test: LabelledData
    scored_on: str  # what to call the latter


@dataclass
class Reader:
    """It keeps what it last read, so that the runs of a sweep read their data once."""

    opened: dict[str, tuple[str, Opened]] = field(default_factory=dict)  # for data and test
    loaded: tuple[str, LabelledData] | None = None
    checksum: Callable[[Path], int] = field(default_factory=lambda: cache(_checksum))

    def datasets(self, run: Run, ranks: Ranks) -> Datasets:
        data = self._training(run, ranks)
        if run.test:  # read now, so that a fault in it does not waste the training
            if run.holdout:
                warn(
                    OptionWarning, "holdout had no effect, as the model is scored on the test file."
                )
            spec = DataSpec.of(data, run)
            changes = cast("ScoringKeywords", {"read": run.read.values(), "by": run.by})
            wanted = [*data.target, *data.blank_encoder().wanted()]
            test = self._open("test", run.test, run, wanted, ranks)
            return Datasets(data, spec.like(data, test, None, changes), "test")
        if run.cv:
            return Datasets(data, data, "cross-validation")
        holdout = run.holdout
        if holdout is None:  # an estimate and its p-value should rest on every row
            tested = run.tests_significance(multilabel=data.multilabel, classes=len(data.classes))
            holdout = 0 if tested and run.split_by is None else HOLDOUT
        if holdout:
            return Datasets(*splits.hold_out(data, holdout, run.seed, "holdout"), "holdout")
        return Datasets(data, data, "training")

    def _training(self, run: Run, ranks: Ranks) -> LabelledData:
        # Whether a fit is for p-values decides how missing values are read.
        tested = (run.maximum_likelihood, run.inference, run.multiclass, run.firth)
        key = repr([run.data, tested, *(getattr(run, name) for name in _READING)])
        if self.loaded is None or self.loaded[0] != key:
            target = [] if run.label_file else run.targets
            source = self._open("data", str(run.data), run, target, ranks)
            self.loaded = key, load_training(source, None, run, ranks)
        return self.loaded[1]

    def _open(self, role: str, path: str, run: Run, wanted: list[str], ranks: Ranks) -> Opened:
        key = repr((path, run.read, run.target))
        if role not in self.opened or self.opened[role][0] != key:
            self.opened[role] = key, Opened(open_source(path, run.read, wanted, ranks=ranks), path)
        return self.opened[role][1]


def _checksum(path: Path) -> int:
    total = 0
    for file in parquet_files(path) if path.is_dir() else [path]:
        total = zlib.crc32(os.fsencode(file.relative_to(path)), total)
        with file.open("rb") as stream:
            while content := stream.read(2**22):
                total = zlib.crc32(content, total)
    return total
