"""The fitted model that users hold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import torch
from torch import Tensor, nn

from torchlogit import limits
from torchlogit.core.families import EVEN, Family, Nesting
from torchlogit.core.families.choice import Sets
from torchlogit.core.matrix.sparse import Sparse
from torchlogit.core.model import LogisticRegression
from torchlogit.data.features.array_encoder import ArrayEncoder
from torchlogit.data.features.protocol import Encoded, Encoder, scoring_rows
from torchlogit.data.labels.digests import source_digest
from torchlogit.data.labels.labelled import LabelledData
from torchlogit.data.labels.spec import DataSpec, require_binary_offset
from torchlogit.data.sources.arrays import Array, as_vector
from torchlogit.errors import (
    ConfigError,
    DataError,
    LeakWarning,
    MetricWarning,
    count,
    listing,
    quote,
    warn,
)
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.options.keywords import Label, PerRow, ReadKeywords, ScoringKeywords, Threshold
from torchlogit.results.classifier import storage
from torchlogit.results.classifier.conformal import least_probability
from torchlogit.results.classifier.empty_classes import without_empty
from torchlogit.results.classifier.layers import class_names, read_layer
from torchlogit.results.classifier.paths import PathCoefficients, path_table
from torchlogit.results.classifier.scoring import (
    logit_chunks,
    scored_rows,
    scoring_lanes,
)
from torchlogit.results.classifier.thresholds import (
    chosen_rule,
    fixed_rule,
    is_goal,
    require_positive,
)
from torchlogit.results.inference.curvature import Covariance
from torchlogit.results.inference.profiles import Profiles
from torchlogit.results.metrics.bootstrap import USUAL_LEVEL
from torchlogit.results.metrics.evaluation import Scored
from torchlogit.results.metrics.rule import Rule
from torchlogit.results.metrics.sets import log_odds, winners
from torchlogit.runtime import files
from torchlogit.runtime.devices import own_modes

if TYPE_CHECKING:
    import polars as pl

    from torchlogit.data.sources.table import Table
    from torchlogit.results.classifier.analysis import Analysis

#: The options that shape a fit, beyond those that a model has a field for.
SETTINGS = (
    "solver",
    "standardize",
    "label_smoothing",
    "firth",
    "bounds",
    "l1_groups",
    "max_features",
)
_LEVEL = checks.number(0, 1, strict=True)


@dataclass(eq=False, repr=False)
class Classifier:
    """A fitted logistic regression. `weight`, `bias` and every score are float64.

    Methods take data in any form that `fit` does. `read` overrides how a file is read. `offset`
    is a column or vector to add to the logits, in place of the column that training read.
    """

    weight: Tensor  # (outputs, features), or for an ordinal model one row that its outputs share
    bias: Tensor  # (outputs,)
    classes: list[Label]
    rule: Rule
    encoder: Encoder
    data_spec: DataSpec
    feature_means: Tensor
    feature_deviations: Tensor
    weight_decay: float
    l1: float
    history: list[dict[str, float]]
    best_epoch: int | None = None  # whose weights early stopping restored
    path: list[dict[str, float]] = field(default_factory=list)  # the penalties tried
    standard_errors: dict[str, Tensor] = field(default_factory=dict)
    statistics: dict[str, float] = field(default_factory=dict)
    caveat: str | None = None  # what `summary` must say of the standard errors, or their absence
    metrics: dict[str, Any] = field(default_factory=dict)  # set by `probe`
    validation_metrics: dict[str, Any] = field(default_factory=dict)
    float32: bool = False  # whether `module` is
    intercept: bool = True  # without one, `bias` is zero
    covariances: dict[str, Tensor] = field(default_factory=dict)  # see inference/covariance.py
    #: Changes of a weight and bias that move no training row's logit. (aliases, features + 1)
    aliases: Tensor | None = None
    label_penalties: list[float] = field(default_factory=list)  # where each label chose its own
    base_class: Label | None = None  # that `summary` measures a softmax against; else the first
    unpenalized: list[str] = field(default_factory=list)
    prior: list[float] = field(default_factory=list)  # the shares that `bias` was moved to
    empty_classes: list[int] = field(default_factory=list)  # the places of those with no rows
    settings: dict[str, Any] = field(default_factory=dict)  # the `SETTINGS` of its fit, if known
    path_coefficients: PathCoefficients | None = None  # for `coefficient_path`
    profiles: Profiles | None = None  # for `summary`
    posterior: Covariance | None = None  # of a penalised fit, and only of the classes with rows
    coverage: float | None = None  # that `predict_set` was chosen for
    set_threshold: float | None = None  # the probability that puts a class in a row's set
    labels_digest: str | None = None  # of the training rows, by which `lr_test` knows them
    source_digest: int | None = None  # of the data that they came from, for `trained_on`

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        classes: Sequence[Label] | None = None,
        *,
        multiclass: "str | Nesting" = "softmax",
    ) -> "Classifier":
        """A copy of any trained `nn.Linear`, whose outputs are taken to be logits.

        One output is a binary model, and more are a softmax. Otherwise give `multiclass`, as for
        `LogisticRegression`. `classes` names the classes; the default is 0, 1 and so on.
        """
        if not isinstance(linear, nn.Linear):
            raise ConfigError(f"from_linear needs an nn.Linear, not a {type(linear).__name__}.")
        with own_modes():
            return cls.of_layer(linear, classes, *read_layer(linear, multiclass))

    @classmethod
    def of_layer(
        cls,
        linear: nn.Linear,
        classes: Sequence[Label] | None,
        family: Family,
        weight: Tensor,
        bias: Tensor,
    ) -> "Classifier":
        """Return the model of a layer's coefficients, of which nothing else is known."""
        if not (weight.isfinite().all() and bias.isfinite().all()):
            raise DataError(
                "The layer has weights that are not finite, so its training went wrong."
            )
        means, deviations = (
            weight.new_zeros(linear.in_features),
            weight.new_ones(linear.in_features),
        )
        return cls(
            weight=weight,
            bias=bias,
            classes=class_names(classes, family),
            rule=fixed_rule(family, EVEN),
            encoder=ArrayEncoder(linear.in_features, sparse=False),
            data_spec=DataSpec(positive_named=True, has_sets=family.in_sets),
            feature_means=means,
            feature_deviations=deviations,
            weight_decay=0.0,
            l1=0.0,
            history=[],
            caveat="No standard errors or p-values: this model was trained elsewhere.",
            float32=linear.weight.dtype != torch.float64,
            intercept=linear.bias is not None,
        )

    @property
    def family(self) -> Family:
        return self.rule.family

    @property
    def feature_names(self) -> list[str]:
        return list(self.encoder.names)

    @property
    def positive(self) -> Label | None:
        """The positive label of a binary model, else None."""
        return self.classes[1] if self.family.has_positive else None

    @property
    def threshold(self) -> Any:
        """A probability strictly above it is positive. A list for multi-label; else None."""
        thresholds = self.rule.thresholds
        if self.family.in_sets:
            return None
        return thresholds[0] if self.family.has_positive else thresholds or None

    @threshold.setter
    def threshold(self, value: Threshold | None) -> None:
        self.rule = self._rule(value)

    @property
    def cutpoints(self) -> Tensor | None:
        """Of ordered classes, or of two: P(class <= k) is sigmoid(cutpoints[k] - x . weight)."""
        has_them = self.family.ordered or (self.family.has_positive and self.intercept)
        return -self.bias if has_them else None

    @property
    def goal(self) -> str | dict[str, float] | None:
        """That `threshold` was chosen for, if it was."""
        return self.rule.goal

    @property
    def output_names(self) -> list[Label]:
        """What each logit argues for."""
        return self.family.output_names(self.classes)

    @property
    def default_errors(self) -> str:
        """Clustered if the fit had clusters, robust if it had survey weights, else classical."""
        kinds = ("cluster", "classical", "robust")
        return next((kind for kind in kinds if kind in self.standard_errors), "classical")

    @cached_property
    def module(self) -> LogisticRegression:
        """From encoded features to logits. Copied once, so training it changes nothing here."""
        shape, multiclass = (self.encoder.width, len(self.classes)), self.family.multiclass
        with own_modes():
            module = LogisticRegression(
                *shape, multiclass=multiclass, bias=self.intercept, device="cpu", dtype=self._dtype
            )
            module.assign(self.weight, self.bias)
        return module

    def logits(
        self, data: object, *, offset: "PerRow | None" = None, read: ReadKeywords | None = None
    ) -> Tensor:
        """(rows, outputs), on the device of the data. For a choice, they are the rows' scores."""
        return self._logits(self.open(data, read), offset)

    def _logits(self, source: "Array | Table", offset: "PerRow | None") -> Tensor:
        with own_modes():
            with scoring_lanes(source, len(self.weight)):
                chunks = list(self.logit_chunks(source, offset))
            if len(chunks) == 1:
                return chunks[0]
            return torch.cat(chunks) if chunks else self.weight.new_zeros(0, len(self.bias))

    def predict_proba(
        self,
        data: object,
        *,
        offset: "PerRow | None" = None,
        choice: "PerRow | None" = None,
        read: ReadKeywords | None = None,
    ) -> Tensor:
        """(rows, classes), in the order of `classes`."""
        source = self.open(data, read)
        if self.family.in_sets or choice is not None:
            return self.family.probabilities(self.decided(source, offset, choice)[0])
        return self.family.probabilities(self._logits(source, offset))

    def predict(
        self,
        data: object,
        *,
        threshold: Threshold | None = None,
        offset: "PerRow | None" = None,
        choice: "PerRow | None" = None,
        read: ReadKeywords | None = None,
    ) -> np.ndarray:
        """The user's own labels; for multi-label, a 0/1 matrix."""
        decisions = self.decided(self.open(data, read), offset, choice, threshold)[1].cpu().numpy()
        if not self.family.exclusive:
            return decisions.astype(np.int64)
        return np.array(self.classes)[decisions]

    def evaluate(
        self,
        data: object,
        y: object = None,
        *,
        intervals: bool | float = False,
        threshold: Threshold | None = None,
        **how: Unpack[ScoringKeywords],
    ) -> dict[str, Any]:
        """Metrics on labelled data. `intervals` is True for 95% bootstrap intervals, or a level.

        The intervals resample whole `groups`. `by` is a column or vector, for each level of which
        the result's `groups` has the same metrics.
        """
        level = None
        if intervals:
            level = USUAL_LEVEL if intervals is True else checked("intervals", _LEVEL, intervals)
        with own_modes():
            scored = self.scored(data, y, threshold=threshold, **how)
            if level and self.data_spec.has_units and scored.sampling.units is None:
                warn(
                    MetricWarning,
                    "The training rows had groups, but these have none, so the intervals take "
                    "each row to be independent. If they are not, pass groups.",
                )
            return scored.results(level)

    def choose_threshold(
        self, goal: Threshold, data: object, y: object = None, **how: Unpack[ScoringKeywords]
    ) -> Any:
        """Set `threshold` to meet `goal` on rows that did not train the model, and return it."""
        goal = checked("goal", checks.either(checks.choice("f1"), checks.goal), goal)
        require_positive(self.family, self.classes, named=self.data_spec.positive_named)
        scored = self.scored(data, y, **how)
        rows = (scored.logits, scored.targets, scored.weights)
        self.rule = chosen_rule(self.family, goal, self.classes, *rows)
        return self.threshold

    def summary(self, errors: str | None = None, level: float = USUAL_LEVEL) -> "pl.DataFrame":
        """Coefficients and odds ratios, with Wald tests and intervals where those are valid.

        `errors` is "classical", "robust" or "cluster"; the default is `default_errors`. Each level
        of a category is measured against the one that the column `reference` names.
        """
        return self._analysis(errors, level).summary()

    @property
    def covariance(self) -> Tensor:
        """Of the coefficients, in the order of `summary`'s rows, and of its default kind."""
        return self.covariance_of(None)

    def covariance_of(self, errors: str | None) -> Tensor:
        """`covariance`, of a kind that `summary` takes."""
        return self._analysis(errors).covariance()

    def anova(self, errors: str | None = None) -> "pl.DataFrame":
        """Test that each term's coefficients are zero, with the terms that contain it left out."""
        return self._analysis(errors).anova()

    def predict_interval(
        self,
        data: object,
        level: float = USUAL_LEVEL,
        *,
        errors: str | None = None,
        offset: "PerRow | None" = None,
        read: ReadKeywords | None = None,
    ) -> "pl.DataFrame":
        """Each row's probability `p`, between `low` and `high`: the Wald interval of its log-odds.

        A softmax gives each row a line for each class.
        """
        analysis, source = self._analysis(errors, level), self.open(data, read)
        with own_modes(), scoring_lanes(source, len(self.weight)):
            return analysis.intervals(self.encoder.prepare(source), self._offsets(source, offset))

    def uncertainty(
        self, data: object, *, offset: "PerRow | None" = None, read: ReadKeywords | None = None
    ) -> "pl.DataFrame":
        """Return each row's `entropy`, and the `information` that its label would give, in nats."""
        source = self.open(data, read)
        with own_modes(), scoring_lanes(source, len(self.weight)):
            analysis = without_empty(self)._analysis(None)  # noqa: SLF001
            return analysis.uncertainty(self.encoder.prepare(source), self._offsets(source, offset))

    def contrast(
        self, row: object, other: object, level: float = USUAL_LEVEL, *, errors: str | None = None
    ) -> dict[str, Any]:
        """Return the odds of one row against those of another, through all the model's terms."""
        analysis, features = self._analysis(errors, level), []
        for each in (row, other):
            is_vector = not hasattr(each, "items") and getattr(each, "ndim", 1) == 1
            is_vector = is_vector and isinstance(self.encoder, ArrayEncoder)
            source = self.open(as_vector(each, "A row")[None] if is_vector else each)
            features.append(
                [self.encoder.fold(x.dense().double().cpu()) for _, x in self._encoded(source)]
            )
            if sum(map(len, features[-1])) != 1:
                raise DataError("contrast takes one row on each side.")
        with own_modes():
            return analysis.contrast((features[0][0] - features[1][0])[0])

    def influence(
        self,
        x: object,
        y: object = None,
        on: object = None,
        *,
        device: str = "auto",
        **how: Unpack[ScoringKeywords],
    ) -> "pl.DataFrame":
        """Say what leaving out each of the training rows would do, with no refits.

        `on` is other rows, as a table, `(x, y)` or `(x, y, offset)`. `effect` is then the change in
        their mean log loss, so it is negative for a row that does them harm.
        """
        from torchlogit.results.classifier.influence import influence_of

        empty, device = tuple(self.empty_classes), checked("device", checks.device, device)
        if self.family.classes - len(empty) < 2:
            raise ConfigError("influence needs a model that had rows of at least two classes.")
        with own_modes():
            data = self.labelled(x, y, **how)
            others = None if on is None else self._other_rows(on)
            if empty:
                data, others = data.without_empty(empty), others and others.without_empty(empty)
            return influence_of(without_empty(self), data, others, device)

    def _other_rows(self, on: object) -> LabelledData:
        match on:
            case tuple([x, y]):
                return self.labelled(x, y)
            case tuple([x, y, offset]):
                return self.labelled(x, y, offset=offset)
            case tuple():
                raise ConfigError("on must be a table, (x, y) or (x, y, offset).")
        return self.labelled(on)

    def choose_coverage(
        self, coverage: float, data: object, y: object = None, **how: Unpack[ScoringKeywords]
    ) -> float:
        """Make `predict_set` hold the true class that often, and return its `set_threshold`.

        The rows must not have trained the model.
        """
        coverage, labelled = checked("coverage", _LEVEL, coverage), self.labelled(data, y, **how)
        if self.trained_on(labelled):
            warn(
                LeakWarning,
                f"{labelled.name} trained this model, so new rows will be covered less often.",
            )
        self.set_threshold, self.coverage = (
            least_probability(self.scored(labelled), coverage),
            coverage,
        )
        return self.set_threshold

    def predict_set(
        self, data: object, *, offset: "PerRow | None" = None, read: ReadKeywords | None = None
    ) -> np.ndarray:
        """Return whether each class is in each row's conformal set. (rows, classes)"""
        if self.set_threshold is None:
            raise ConfigError("predict_set needs a coverage: call choose_coverage first.")
        return (
            (self.predict_proba(data, offset=offset, read=read) >= self.set_threshold).cpu().numpy()
        )

    def margins(
        self,
        data: object,
        level: float = USUAL_LEVEL,
        *,
        errors: str | None = None,
        sample_weight: "PerRow | None" = None,
        offset: "PerRow | None" = None,
        read: ReadKeywords | None = None,
    ) -> "pl.DataFrame":
        """Average marginal effects on the probability, over these rows.

        That of a number is a derivative. That of a level, or of a 0/1 column, is a change.
        """
        analysis, source = self._analysis(errors, level), self.open(data, read)
        weights = self.data_spec.weights(source, sample_weight)
        offsets = self._offsets(source, offset)
        with own_modes():
            return analysis.margins(self.encoder.prepare(source), offsets, weights)

    def explain(
        self, data: object, *, offset: "PerRow | None" = None, read: ReadKeywords | None = None
    ) -> "pl.DataFrame":
        """Each column's contribution to each row's logit, against the average training row.

        With `baseline`, and `offset` if there is one, they add up to the logit. Several outputs
        give a line each, under `class`.
        """
        from torchlogit.results.classifier.explanations import contributions

        source = self.open(data, read)
        offsets = self._offsets(source, offset)
        table = contributions(self, self._encoded(source))
        if offsets is None:
            return table
        return table.with_columns(**{"(offset)" if "offset" in table else "offset": offsets})

    def reasons(
        self,
        data: object,
        count: int = 3,
        *,
        offset: "PerRow | None" = None,
        read: ReadKeywords | None = None,
    ) -> "pl.DataFrame":
        """`reason_1` and so on: the terms that push each row most toward its prediction."""
        import polars as pl

        return pl.concat(self.reason_chunks(self.open(data, read), count, offset))

    def drift(
        self,
        data: object,
        *,
        sample_weight: "PerRow | None" = None,
        read: ReadKeywords | None = None,
    ) -> "pl.DataFrame":
        """How far each column has moved from the training rows, the worst first."""
        from torchlogit.results.classifier.drift import drift_of

        source = self.open(data, read)
        weights = self.data_spec.weights(source, sample_weight)
        with own_modes():
            return drift_of(self, self.encoder.prepare(source), weights)

    def coefficient_path(self) -> "pl.DataFrame":
        """Return the coefficients at each penalty that a search tried, with a line for each."""
        return path_table(self)

    def trained_on(self, data: object, y: object = None, **how: Unpack[ScoringKeywords]) -> bool:
        """Whether this is the data that the training rows came from, in the same order."""
        return source_digest(self.labelled(data, y, **how)) == self.source_digest

    def encode(self, data: object, *, read: ReadKeywords | None = None) -> Tensor:
        """The dense features that `module` takes. (rows, features)"""
        source = self.open(data, read)
        chunks = [x for _, x in self._encoded(source)]
        rows = sum(x.shape[0] for x in chunks)
        expands = any(isinstance(x, Sparse) for x in chunks)
        if expands and rows * self.encoder.width > limits.DENSE_CELLS:
            raise DataError(
                f"{source.name}: {rows:,} sparse rows x {self.encoder.width:,} features is over "
                f"the limit of {limits.DENSE_CELLS:,} dense cells. Encode fewer rows at a time."
            )
        parts = [self.encoder.fold(x.cast(self._dtype).dense()) for x in chunks]
        return torch.cat(parts) if parts else torch.zeros(0, self.encoder.width, dtype=self._dtype)

    def save(self, path: files.PathLike) -> None:
        """Write one safetensors file, atomically."""
        storage.save(self, path)

    def open(self, data: object, read: ReadKeywords | None = None) -> "Array | Table":
        """`data` as a source of rows for `logit_chunks`."""
        with own_modes():
            return self.data_spec.unlabelled(data, self.encoder, read)

    def decided(
        self,
        source: "Array | Table",
        offset: "PerRow | None",
        choice: "PerRow | None",
        threshold: Threshold | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the logits that give the rows' probabilities, and the rows' decisions."""
        rule, codes = self._rule(threshold), self.data_spec.sets(source, choice)
        logits = self._logits(source, offset)
        if codes is None:
            return logits, rule.decide(logits)
        sets = Sets.of(torch.from_numpy(codes).to(logits.device))
        return log_odds(logits[:, 0], sets)[:, None], winners(logits[:, 0], sets)

    def refuse_sets(self, method: str) -> None:
        if self.family.in_sets:
            raise ConfigError(
                f"{method} takes each row by itself, but in a choice a row's chance depends on "
                "the rest of its set. Use summary or explain."
            )

    def logit_chunks(
        self, source: "Array | Table", offset: "PerRow | None" = None
    ) -> Iterator[Tensor]:
        """Logits a chunk at a time, in order, for data too large to hold."""
        offsets = self._offsets(source, offset)
        prepared = self.encoder.prepare(source)
        chunks = logit_chunks(self.encoder, self.weight, self.bias, prepared, offsets)
        return (logits for _, logits in chunks)

    def reason_chunks(
        self, source: "Array | Table", count: int, offset: "PerRow | None" = None
    ) -> Iterator["pl.DataFrame"]:
        """`reasons`, a chunk at a time."""
        from torchlogit.results.classifier.explanations import reasons

        count = checked("reasons", checks.integer(1, limits.REASONS), count)
        return reasons(self, self._encoded(source), self._offsets(source, offset), count)

    def scored(
        self,
        data: object,
        y: object = None,
        *,
        threshold: Threshold | None = None,
        **how: Unpack[ScoringKeywords],
    ) -> Scored:
        """Logits beside their labels: what metrics, plots and reports are made from."""
        rule = self._rule(threshold)
        if isinstance(data, Scored):
            return data if threshold is None else replace(data, rule=rule, decided=None)
        with own_modes():
            labelled = self.labelled(data, y, **how)
            return scored_rows(rule, self.encoder, self.weight, self.bias, labelled)

    def labelled(
        self, data: object, y: object = None, **how: Unpack[ScoringKeywords]
    ) -> LabelledData:
        """`data`, read as the training data was."""
        if isinstance(data, LabelledData):
            return data
        known = (self.encoder, self.classes, how)
        return self.data_spec.labelled(data, y, *known, multilabel=not self.family.exclusive)

    def __repr__(self) -> str:
        what = f"classes {listing(self.classes, 5)}"
        if self.family.in_sets:
            what = f"chosen {quote(self.positive)}"
        elif self.family.has_positive:
            what = f"positive {quote(self.positive)}, threshold {self.threshold:.4g}"
        size, decay = count(self.encoder.width, "feature"), f"weight_decay {self.weight_decay:.3g}"
        return f"<Classifier: {self.family.name}, {size}, {what}, {decay}>"

    @property
    def _dtype(self) -> torch.dtype:
        return torch.float32 if self.float32 else torch.float64

    def _analysis(self, errors: str | None, level: float = USUAL_LEVEL) -> "Analysis":
        from torchlogit.results.classifier.analysis import Analysis  # which loads polars

        return Analysis.of(self, errors, level)

    def _encoded(self, source: "Array | Table") -> Iterator[Encoded]:
        return scoring_rows(self.encoder, self.encoder.prepare(source), None)

    def _offsets(self, source: "Array | Table", given: "PerRow | None") -> np.ndarray | None:
        if given is not None:
            require_binary_offset(self.family.takes_offset)
        return self.data_spec.offsets(source, given)

    def _rule(self, threshold: Threshold | None) -> Rule:
        if threshold is None:
            return self.rule
        threshold = checked("threshold", checks.threshold, threshold)
        if is_goal(threshold):
            raise ConfigError("A threshold goal needs rows to choose on: use choose_threshold.")
        fixed = fixed_rule(self.family, threshold)
        return replace(self.rule, thresholds=fixed.thresholds, goal=None)


def load(path: files.PathLike) -> Classifier:
    """Open a model file, or the run folder that holds one."""
    return storage.restored(path, Classifier)
