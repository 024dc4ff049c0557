"""The options, in groups. One field is a `fit` keyword, a YAML key, a flag and its help."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeGuard

from torchlogit import limits
from torchlogit.errors import ConfigError
from torchlogit.options import checks as c
from torchlogit.options.checks import checked
from torchlogit.options.formula import parse
from torchlogit.options.keywords import Label, LabelTree, PerRow
from torchlogit.options.settings import Settings, option

if TYPE_CHECKING:
    from torchlogit.results.classifier.classifier import Classifier


HOLDOUT = 0.2  # of the rows
_FOLDS = 5
_CHEAP = 3e9  # rows x coefficients squared: about a third of a second for standard errors
_TIGHTEST_TOLERANCE = 1e-12  # float64 rounds the objective itself at about a thousandth of this
_MINIBATCH_EPOCHS = 100
_MINIBATCH_PATIENCE = 10  # epochs
#: An option, those that it cannot be given with, and why.
_CLASHES = (
    ("choice", ("threshold", "class_weight"), "the highest score in each set is chosen"),
    ("choice", ("multiclass", "prior", "label_smoothing"), "a set has no classes"),
    ("firth", ("choice", "bounds", "max_features"), "use a weight_decay instead"),
    ("ordinal", ("intercept=False",), "the cutpoints are its intercepts"),
    ("prior", ("intercept=False",), "it works by moving the intercept"),
    (
        "prior",
        ("ordinal", "multiclass"),
        "only a sigmoid or softmax keeps its weights under other shares",
    ),
    ("max_features", ("l1",), "the columns that the lasso picks are fitted without it"),
    ("posterior", ("l1", "bounds", "max_features"), "a kink in the penalty has no curvature"),
    ("posterior", ("minibatches", "early_stopping"), "it is taken at the optimum"),
    ("posterior", ("ordinal", "multiclass", "choice"), "it is for binary and softmax models"),
    ('folds="loo"', ("ordinal", "l1_groups", 'select="accuracy"'), "give a number of folds"),
    ('folds="loo"', ("max_features",), "the columns would be picked with each row in"),
    ("bounds", ("l1_groups",), "a group's norm has no simple form within bounds"),
)


@dataclass(frozen=True)
class ReadOptions(Settings):
    """How to read a file, where that cannot be told from the file."""

    header: bool = option(True, c.boolean, "with false, the columns are named c1, c2, ...")
    names: list[str] | None = option(None, c.names, "column names of a file with no header")
    sheet: str | None = option(None, c.name, "a workbook's sheet", verbatim=True)
    skip: list[int] | None = option(None, c.rows, "so many first rows, or a list of rows from 1")
    missing: list[str] | None = option(None, c.cell_texts, "further cell texts that mean missing")
    separator: str | None = option(None, c.character, "between cells", verbatim=True)
    decimal: str | None = option(None, c.choice(".", ","), "the decimal mark", verbatim=True)
    quote: str = option('"', c.quote_mark, "the quotation mark, or none", verbatim=True)
    encoding: str = option("utf-8", c.encoding, "the text encoding")
    day_first: bool | None = option(None, c.boolean, "whether 01/02/2024 is in February")
    year_first: bool | None = option(None, c.boolean, "whether 24/01/15 is in 2024")
    latest_year: int | None = option(
        None, c.integer(1000, 9999), "the latest that a two-digit year can be"
    )
    case_sensitive: bool = option(False, c.boolean, "keep names, labels and levels apart by case")
    stream: bool | None = option(None, c.boolean, "read in chunks (default: above 256 MB)")

    def updated(self, changes: Mapping[str, object] | None) -> "ReadOptions":
        if not changes:
            return self
        return ReadOptions.of(self.values() | checked("read", c.mapping(lambda v: v), changes))


@dataclass(frozen=True)
class DataOptions(Settings):
    """Which rows have which labels, and what else comes with each row."""

    target: str | list[str] | None = option(
        None, c.either(c.name, c.names), "label column; a list is multi-label", verbatim=True
    )
    positive: Label | None = option(None, c.label, "the positive label of two", verbatim=True)
    classes: list[Label] | None = option(None, c.labels, "the labels in order")
    relabel: dict[Label, Label] | None = option(
        None, c.mapping(c.label), "rename labels: {old: new}"
    )
    soft: bool | None = option(
        None,
        c.boolean,
        "several target columns are classes, not multi-label (default: if each row sums to 1)",
    )
    trials: "PerRow | None" = option(
        None, c.per_row_number, "column of trials; the label counts successes", verbatim=True
    )
    sample_weight: "PerRow | None" = option(
        None, c.column_or_vector, "column of row weights", verbatim=True
    )
    survey: bool | None = option(
        None,
        c.boolean,
        "sample_weight is survey weights, not counts; tests of whole weights need this said",
    )
    offset: "PerRow | None" = option(
        None, c.per_row_number, "column added to a binary model's logit", verbatim=True
    )
    groups: "PerRow | None" = option(
        None,
        c.column_or_vector,
        "column whose groups are the units of splits and errors",
        verbatim=True,
    )
    split_by: "PerRow | None" = option(
        None, c.column_or_vector, "column of times; later rows score earlier ones", verbatim=True
    )
    cluster: "PerRow | None" = option(
        None, c.column_or_vector, "as groups, but standard errors follow it alone", verbatim=True
    )
    choice: "PerRow | None" = option(
        None,
        c.column_or_vector,
        "column of sets, from each of which one row is chosen",
        verbatim=True,
    )
    read: ReadOptions = option(
        ReadOptions(), ReadOptions.of, "how to read files; also --read.KEY VALUE"
    )

    @property
    def targets(self) -> list[str]:
        return [self.target] if isinstance(self.target, str) else self.target or []

    @property
    def label_file(self) -> str | None:
        """For a matrix, `target` may name a file of labels instead of a column."""
        return self.targets[0] if len(self.targets) == 1 and is_npy(self.targets[0]) else None


@dataclass(frozen=True)
class ScoringOptions(DataOptions):
    """As those, for rows that are being scored."""

    by: "PerRow | None" = option(
        None,
        c.column_or_vector,
        "also give the metrics for each level of this column",
        verbatim=True,
    )


@dataclass(frozen=True)
class FeatureOptions(Settings):
    """Which columns of a table become features, and how."""

    formula: str | None = option(
        None, c.name, "such as 'y ~ spline(age, 4) * sex + log(fare)'", verbatim=True
    )
    splines: int | None = option(
        None,
        c.integer(2, limits.CURVE_FREEDOM),
        "give each numeric column a spline with this many degrees of freedom",
    )
    features: list[str] | None = option(None, c.names, "use only these columns")
    ignore: list[str] | None = option(None, c.names, "leave these columns out")
    categorical: list[str] | None = option(None, c.names, "treat these columns as categories")
    text: dict[str, dict[str, list[int]]] | None = option(
        None, c.text_columns, "columns of words, or {column: {words: [1, 2], chars: [2, 5]}}"
    )
    missing: str | None = option(
        None,
        c.choice("mean", "drop", "error"),
        "mean, drop or error (default: drop where p-values are computed, else mean)",
    )
    reference: dict[str, Label] | None = option(
        None, c.mapping(c.label), "level that odds ratios compare with: {column: level}"
    )


@dataclass(frozen=True)
class ModelOptions(Settings):
    """The objective."""

    weight_decay: float | str | list[float] | None = option(
        None, c.penalty, 'L2 strength, "auto", "1se", or a list to choose from (default: 1 / rows)'
    )
    l1: float | str | list[float] = option(
        0.0, c.penalty, 'L1 strength, "auto", "1se", or a list to choose from'
    )
    l1_groups: str | list[Label] | None = option(
        None,
        c.column_groups,
        "terms, or a group for each column of a matrix: l1 then drops whole groups",
    )
    max_features: int | None = option(
        None, c.integer(1), "use only so many columns: the first to enter the lasso's path"
    )
    bounds: list[float | None] | dict[str, list[float | None]] | None = option(
        None, c.bounds, "[low, high] for every coefficient, or {column: [low, high]}"
    )
    prior: dict[Label, float] | None = option(
        None,
        c.shares,
        "{label: share} among the rows that the model will meet",
    )
    unpenalized: list[str] | None = option(None, c.names, "columns that no penalty touches")
    standardize: bool = option(True, c.boolean, "penalise standardised coefficients")
    intercept: bool = option(True, c.boolean, "fit a bias")
    label_smoothing: float = option(
        0.0, c.number(0, 1), "the share of each label that is spread over all classes"
    )
    firth: bool = option(False, c.boolean, "bias-reduced binary fit, finite under separation")
    multiclass: "str | list[LabelTree]" = option(
        "softmax",
        c.either(c.choice("softmax", "ovr", "ordinal"), c.nesting),
        "softmax, ovr, ordinal, or a nesting such as [[A, B], C]",
    )
    base_class: Label | None = option(
        None, c.label, "the class that a softmax's others are measured against", verbatim=True
    )
    inference: bool | None = option(
        None, c.boolean, "keep an unpenalised fit's standard errors (default: when cheap)"
    )
    profile: bool | None = option(
        None, c.boolean, "profile-likelihood intervals in summary (default: with firth)"
    )
    posterior: bool = option(False, c.boolean, "keep a penalised fit's Laplace posterior")

    @property
    def searches(self) -> bool:
        """Whether a penalty is to be chosen."""
        return is_searched(self.weight_decay) or is_searched(self.l1)

    @property
    def unpenalised(self) -> bool:
        return self.firth or (self.weight_decay == 0 and self.l1 == 0)


@dataclass(frozen=True)
class DecisionOptions(Settings):
    """From probabilities to decisions."""

    threshold: float | list[float] | str | dict[str, float] = option(
        0.5, c.threshold, "a probability, f1, or a goal: {min_recall: 0.8}"
    )
    class_weight: str | dict[Label, float] | None = option(
        None,
        c.either(c.choice("balanced"), c.mapping(c.number(0, strict=True))),
        "balanced or {label: weight}; moves decisions, not probabilities",
    )


@dataclass(frozen=True)
class TrainingOptions(Settings):
    """How the objective is minimised, and where."""

    validation: object = option(None, c.fraction_or_data, "a fraction of the rows, or a file")
    folds: int | str | None = option(
        None,
        c.either(c.integer(2, 100), c.choice("loo")),
        "cross-validation folds, or loo for approximate leave-one-out (default: 5)",
    )
    select: str = option(
        "log_loss", c.choice("log_loss", "accuracy"), "what chooses a penalty: log_loss or accuracy"
    )
    init: "Classifier | str | None" = option(
        None, c.model_or_path, "a model to start from", verbatim=True
    )
    solver: str = option("auto", c.choice("auto", "sgd", "adam"), "auto (full batch), sgd or adam")
    tolerance: float = option(
        limits.TOLERANCE,
        c.number(_TIGHTEST_TOLERANCE, 1),
        "the relative distance from the optimal objective that solver auto promises",
    )
    batch_size: int | None = option(None, c.integer(1), "rows in a minibatch")
    lr: float | None = option(None, c.number(0, strict=True), "first learning rate of sgd or adam")
    max_epochs: int | None = option(None, c.integer(1), "default: 100, or 5,000 for solver auto")
    early_stopping: int | None = option(
        None, c.integer(0), "patience in epochs; 0 is off (default: 10 for sgd and adam)"
    )
    device: str = option("auto", c.device, "auto, cpu, cuda, cuda:N or mps")
    seed: int = option(0, c.integer(0), "for splits and shuffling")
    progress: bool = option(
        False, c.boolean, "show a bar with the distance left, on standard error"
    )
    trainer: dict[str, Any] | None = option(
        None, c.mapping(lambda value: value), "lightning.Trainer arguments; also --trainer.KEY"
    )

    @property
    def minibatch(self) -> bool:
        return self.solver != "auto"

    @property
    def fold_count(self) -> int:
        return self.folds if isinstance(self.folds, int) else _FOLDS

    @property
    def patience(self) -> int:
        if self.early_stopping is not None:
            return self.early_stopping
        return _MINIBATCH_PATIENCE if self.minibatch else 0

    @property
    def epochs(self) -> int:
        given = self.max_epochs or (self.trainer or {}).get("max_epochs")
        if given is not None:
            return checked("max_epochs", c.integer(1), given)
        return _MINIBATCH_EPOCHS if self.minibatch else limits.EPOCHS

    @property
    def asks_for_float64(self) -> bool:
        return str((self.trainer or {}).get("precision")) in ("64", "64-true")

    @property
    def needs_trainer(self) -> bool:
        """A plain full-batch fit has nothing for a Lightning Trainer to do."""
        return self.minibatch or self.patience > 0 or self.trainer is not None


@dataclass(frozen=True)
class Options(TrainingOptions, DecisionOptions, ModelOptions, FeatureOptions, DataOptions):
    """The keywords of `fit`: every group, and the checks that span them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.formula is not None:
            self._follow_formula(self.formula)
        if self.choice is not None:
            object.__setattr__(self, "intercept", False)
        self._refuse_clashes()
        if self.select == "accuracy" and "1se" in (self.weight_decay, self.l1):
            raise ConfigError('"1se" chooses by log loss, so select cannot be "accuracy".')
        if self.firth and (self.weight_decay or self.l1 or self.minibatch):
            raise ConfigError("firth=True takes no weight_decay or l1, and needs solver auto.")
        if is_searched(self.weight_decay) and is_searched(self.l1):
            raise ConfigError("Only one of weight_decay and l1 can be chosen; fix the other.")
        if not self.minibatch and (self.lr or self.batch_size):
            raise ConfigError('lr and batch_size are for solver "sgd" or "adam"; pick one.')
        if self.minibatch and self.tolerance != limits.TOLERANCE:
            raise ConfigError('tolerance is for solver "auto". sgd and adam make no promise.')
        if self.inference and not self.maximum_likelihood:
            raise ConfigError(
                "Standard errors (inference) need weight_decay=0 or firth=True, "
                "with solver auto, and no early stopping, label_smoothing, bounds or max_features."
            )
        in_trainer = (self.trainer or {}).get("max_epochs")
        if self.max_epochs and in_trainer not in (None, self.max_epochs):
            raise ConfigError("max_epochs and trainer.max_epochs differ. Give only one of them.")

    def _refuse_clashes(self) -> None:
        given = {
            "choice": self.choice is not None,
            "intercept=False": not self.intercept,
            "multiclass": self.multiclass != "softmax",
            "ordinal": self.multiclass == "ordinal",
            "minibatches": self.minibatch,
            'folds="loo"': self.folds == "loo",
            'select="accuracy"': self.select == "accuracy",
            "threshold": self.threshold != type(self).threshold,
        }
        for first, others, reason in _CLASHES:
            for second in others:
                if all(given.get(name, getattr(self, name, None)) for name in (first, second)):
                    raise ConfigError(f"{first} does not go with {second}: {reason}.")

    @property
    def spans_constant(self) -> bool:
        """Whether a constant column would add nothing, so that a category needs a reference."""
        return self.intercept or self.choice is not None

    def _follow_formula(self, text: str) -> None:
        """Take the target and the intercept from it."""
        formula = parse(text)
        if self.splines:
            raise ConfigError("splines is for a model with no formula. Write spline(x, 4) in it.")
        if self.features and not formula.has_dot:
            raise ConfigError('The formula names its own columns. features can only limit a ".".')
        if formula.targets:
            given = self.targets
            if given and [*map(str.casefold, given)] != [*map(str.casefold, formula.targets)]:
                raise ConfigError("target and the left side of the formula differ. Give one.")
            several = len(formula.targets) > 1
            object.__setattr__(self, "target", formula.targets if several else formula.targets[0])
        if not formula.intercept:
            object.__setattr__(self, "intercept", False)

    @property
    def unpenalised_optimum(self) -> bool:
        """Whether the fit goes all the way with no penalty, so that its optimum may not exist."""
        return self.unpenalised and not self.minibatch and not self.patience

    @property
    def maximum_likelihood(self) -> bool:
        """Whether the fit ends where standard errors are valid."""
        limited = self.bounds or self.max_features
        return self.unpenalised_optimum and not (self.label_smoothing or limited)

    def wants_errors(self, rows: int, coefficients: int) -> bool:
        """Say whether standard errors were asked for, or else are cheap."""
        if self.cluster is not None or self.profile:
            return True
        return rows * coefficients**2 <= _CHEAP if self.inference is None else self.inference

    def tests_significance(self, *, multilabel: bool, classes: int) -> bool:
        """Whether the fit is one for p-values, which changes some defaults."""
        one_likelihood = not multilabel and (
            classes <= 2 or self.multiclass in ("softmax", "ordinal")
        )
        return self.maximum_likelihood and self.inference is not False and one_likelihood


@dataclass(frozen=True)
class Run(Options, ScoringOptions):
    """The options of `torchlogit train`."""

    data: str | None = option(
        None, c.name, "a file, a folder, - for standard input, or example:NAME", verbatim=True
    )
    test: str | None = option(None, c.name, "score on this file, not on a holdout", verbatim=True)
    holdout: float | None = option(
        None,
        c.number(0, 0.95),
        "fraction to score on (default: 0.2, or 0 where p-values are computed)",
    )
    cv: int | None = option(
        None, c.integer(2, 100), "score by this many folds, and train the saved model on every row"
    )
    sweep: dict[str, list[Any]] | None = option(
        None, c.grid, "a run for each combination: {weight_decay: [0.1, 1], seed: [0, 1]}"
    )
    report: bool = option(True, c.boolean, "write report.html, which takes about a second")
    out: str | None = option(None, c.name, "run folder (default: new, in runs/)", verbatim=True)
    overwrite: bool = option(False, c.boolean, "replace the run already in that folder")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cv and (self.test or self.holdout):
            raise ConfigError("cv scores the training rows, so it takes no test or holdout.")


def is_searched(strength: object) -> TypeGuard[str | list[float]]:
    return isinstance(strength, str | list)


def is_npy(name: str) -> bool:
    return name.lower().endswith(".npy")
