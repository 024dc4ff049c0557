"""The types of `fit`'s arguments, for editors and type checkers. Nothing here runs."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias, TypedDict

if TYPE_CHECKING:
    from os import PathLike

    from numpy.typing import ArrayLike
    from torch import Tensor

    from torchlogit.results.classifier.classifier import Classifier

Label: TypeAlias = str | int | float | bool
LabelTree: TypeAlias = "Label | Sequence[LabelTree]"
Vector: TypeAlias = "Tensor | ArrayLike"
PerRow: TypeAlias = "str | Vector"  # a column's name, or a value for each row
Names: TypeAlias = str | Sequence[str]
Strength: TypeAlias = 'float | Literal["auto", "1se"] | Sequence[float] | Vector'
Threshold: TypeAlias = float | Sequence[float] | Literal["f1"] | Mapping[str, float]
ByLabel: TypeAlias = Mapping[str, float] | Mapping[int, float] | Mapping[Label, float]
Renaming: TypeAlias = Mapping[str, Label] | Mapping[int, Label] | Mapping[Label, Label]


Limits: TypeAlias = Sequence[float | None]  # the least and the most


class NGrams(TypedDict, total=False):
    """The fewest and the most in an n-gram."""

    words: Sequence[int]
    chars: Sequence[int]


class ReadKeywords(TypedDict, total=False):
    header: bool
    names: Sequence[str] | None
    sheet: str | int | None
    skip: int | Sequence[int] | None
    missing: Sequence[str | float] | str | None
    separator: str | None
    decimal: Literal[".", ","] | None
    quote: str | None
    encoding: str
    day_first: bool | None
    year_first: bool | None
    latest_year: int | None
    case_sensitive: bool
    stream: bool | None


class LabelKeywords(TypedDict, total=False):
    """Those that say how labelled rows are read, in training and in scoring alike."""

    target: Names | None
    relabel: Renaming | None
    soft: bool | None
    survey: bool | None
    groups: "PerRow | None"
    cluster: "PerRow | None"
    choice: "PerRow | None"
    trials: "PerRow | None"
    sample_weight: "PerRow | None"
    offset: "PerRow | None"
    read: ReadKeywords | None


class ScoringKeywords(LabelKeywords, total=False):
    by: "PerRow | None"


class FitKeywords(LabelKeywords, total=False):
    config: "str | PathLike[str] | Sequence[str | PathLike[str]] | None"
    positive: Label | None
    classes: Sequence[Label] | None
    split_by: "PerRow | None"

    formula: str | None
    splines: int | None
    features: Names | None
    ignore: Names | None
    categorical: Names | None
    text: Names | Mapping[str, NGrams | None] | None
    missing: Literal["mean", "drop", "error"] | None
    reference: Mapping[str, Label] | None

    weight_decay: "Strength | None"
    l1: "Strength"
    l1_groups: 'Literal["terms"] | Sequence[Label] | Vector | None'
    max_features: int | None
    bounds: Limits | Mapping[str, Limits] | Mapping[int, Limits] | None
    prior: ByLabel | None
    unpenalized: Names | Sequence[int] | None
    base_class: Label | None
    standardize: bool
    intercept: bool
    label_smoothing: float
    firth: bool
    multiclass: 'Literal["softmax", "ovr", "ordinal"] | Sequence[LabelTree]'
    inference: bool | None
    profile: bool | None
    posterior: bool

    threshold: Threshold
    class_weight: Literal["balanced"] | ByLabel | None

    validation: object
    folds: int | Literal["loo"] | None
    select: Literal["log_loss", "accuracy"]
    init: "Classifier | str | PathLike[str] | None"
    solver: Literal["auto", "sgd", "adam"]
    tolerance: float
    batch_size: int | None
    lr: float | None
    max_epochs: int | None
    early_stopping: int | None
    device: str
    seed: int
    progress: bool
    trainer: Mapping[str, object] | None


class ManyKeywords(TypedDict, total=False):
    """Those of `fit` that `fit_many` applies to every fit."""

    l1: "Strength"
    standardize: bool
    intercept: bool
    label_smoothing: float
    firth: bool
    multiclass: Literal["softmax", "ovr"]
    inference: bool | None
    survey: bool | None
    folds: int | None
    tolerance: float
    max_epochs: int | None
    device: str
    seed: int
