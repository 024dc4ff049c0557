"""A scikit-learn estimator that gives `LogisticRegression`'s converged answer."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy import sparse, special

from torchlogit.data.features.array_encoder import ArrayEncoder
from torchlogit.errors import DataError, MissingExtraError, OptionWarning, SeparationError, warn
from torchlogit.fitting.single import fit
from torchlogit.options import checks
from torchlogit.options.checks import checked
from torchlogit.options.keywords import FitKeywords
from torchlogit.results.classifier.classifier import Classifier
from torchlogit.results.classifier.scoring import logit_chunks
from torchlogit.runtime.devices import own_modes

try:
    from sklearn.base import BaseEstimator
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model._base import LinearClassifierMixin, SparseCoefMixin
    from sklearn.utils import check_array, check_consistent_length, column_or_1d
    from sklearn.utils.class_weight import compute_class_weight
    from sklearn.utils.extmath import safe_sparse_dot
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise MissingExtraError("scikit-learn", "sklearn") from error

_VANISHING_DECAY = 1e-10  # makes the optimum of separated classes finite, and moves nothing else


class LogisticClassifier(LinearClassifierMixin, SparseCoefMixin, BaseEstimator):
    """`C`, `l1_ratio` and `class_weight` mean what they do in scikit-learn.

    So do `fit_intercept`, `warm_start` and the older `penalty`. `max_iter`, `tol`, `solver`,
    `dual`, `intercept_scaling`, `random_state`, `n_jobs` and `verbose` are accepted so that
    existing calls run. They steer scikit-learn's solvers, and the optimum depends on none of them.

    A data frame with columns that are not numbers is encoded as `torchlogit.fit` would, and `text`
    names those that hold sentences. scikit-learn pairs `coef_` with the columns, so there is one
    only if each column gives one feature. Otherwise `feature_importances_` has each one's effect.

    The fitted `torchlogit.Classifier` is `classifier_`; its labels are indices into `classes_`.
    """

    def __init__(
        self,
        C: float = 1.0,
        *,
        l1_ratio: float = 0.0,
        penalty: str | None = "elasticnet",
        fit_intercept: bool = True,
        class_weight: str | dict[Any, float] | None = None,
        standardize: bool = False,
        device: str = "auto",
        max_iter: int | None = None,
        tol: float | None = None,
        solver: str | None = None,
        random_state: object = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        warm_start: bool = False,
        dual: bool = False,
        intercept_scaling: float = 1.0,
        text: Sequence[str] | None = None,
    ) -> None:
        self.C = C
        self.l1_ratio = l1_ratio
        self.penalty = penalty
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.standardize = standardize
        self.device = device
        self.max_iter = max_iter
        self.tol = tol
        self.solver = solver
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.verbose = verbose
        self.warm_start = warm_start
        self.dual = dual
        self.intercept_scaling = intercept_scaling
        self.text = text

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "LogisticClassifier":
        if self.text or _is_mixed_frame(X):
            X, y = validate_data(self, X, y, skip_check_array=True)
            y = column_or_1d(y, warn=True)
            check_consistent_length(X, y)
        else:
            X, y = validate_data(self, X, y, accept_sparse="csr", dtype=[np.float64, np.float32])
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        weights = self._weights(y, codes, sample_weight)
        total = len(y) if weights is None else weights.sum()
        if not total > 0:
            raise DataError("sample_weight must have at least one weight that is not zero.")
        l2, l1 = self._strengths()
        keywords: FitKeywords = {
            "sample_weight": weights,
            "survey": False,
            "weight_decay": l2 / total,
            "l1": l1 / total,
            "standardize": self.standardize,
            "intercept": self.fit_intercept,
            "text": self.text,
            "init": self._earlier_fit(X, codes if weights is None else codes[weights > 0]),
            "device": self.device,
        }
        self.classifier_ = _finite_fit(X, codes, keywords)
        dtype = np.float32 if self.classifier_.float32 else np.float64
        coef, self.intercept_ = (each.astype(dtype) for each in self._coefficients())
        for stale in ("coef_", "feature_importances_"):
            self.__dict__.pop(stale, None)
        owners = self._columns_of_features(X)
        if owners == list(range(X.shape[1])):
            self.coef_ = coef
        else:
            variances = np.square(coef * self.classifier_.feature_deviations.numpy()).sum(0)
            self.feature_importances_ = np.sqrt(np.bincount(owners, variances, X.shape[1]))
        self.n_iter_ = np.array([len(self.classifier_.history)])
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        # There is no `classifier_` if the user has set the coefficients without fitting.
        if not hasattr(self, "classifier_") or isinstance(self.classifier_.encoder, ArrayEncoder):
            X = validate_data(self, X, accept_sparse="csr", reset=False)
            logits = safe_sparse_dot(X, self.coef_.T, dense_output=True) + self.intercept_
        else:
            logits = self._table_logits(X)
        return logits[:, 0] if logits.shape[1] == 1 else logits

    def predict_proba(self, X: Any) -> np.ndarray:
        logits = self.decision_function(X)
        if logits.ndim == 1:
            return special.expit(np.stack([-logits, logits], 1))
        return special.softmax(logits, 1)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        logits = self.decision_function(X)
        if logits.ndim == 1:
            return special.log_expit(np.stack([-logits, logits], 1))
        return special.log_softmax(logits, 1)

    def sparsify(self) -> "LogisticClassifier":
        return self if hasattr(self, "feature_importances_") else super().sparsify()

    def densify(self) -> "LogisticClassifier":
        return self if hasattr(self, "feature_importances_") else super().densify()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _strengths(self) -> tuple[float, float]:
        """Of L2 and L1, against the summed loss."""
        if self.penalty is None and self.C not in (1, math.inf):
            warn(OptionWarning, f"Setting penalty=None will ignore the C of {self.C}.")
        if self.penalty is None or math.inf == self.C:
            return 0.0, 0.0
        shares = {"l2": 0, "l1": 1, "elasticnet": self.l1_ratio or 0}
        shares["deprecated"] = shares["elasticnet"]  # which is scikit-learn's own default
        share = shares[checked("penalty", checks.choice(*shares), self.penalty)]
        if self.l1_ratio and self.l1_ratio != share:
            warn(
                OptionWarning,
                "The l1_ratio parameter is only used when penalty is 'elasticnet'. "
                f"Got (penalty={self.penalty}), so l1_ratio={self.l1_ratio} has no effect.",
            )
        share = checked("l1_ratio", checks.number(0, 1), share)
        inverse = 1 / checked("C", checks.number(0, strict=True), self.C)
        return (1 - share) * inverse, share * inverse

    def _earlier_fit(self, X: Any, codes: np.ndarray) -> Classifier | None:
        """The model to start from, if `warm_start` asks for one and it suits this data."""
        earlier: Classifier | None = getattr(self, "classifier_", None)
        if not self.warm_start or earlier is None or earlier.classes != np.unique(codes).tolist():
            return None
        if isinstance(earlier.encoder, ArrayEncoder):
            suits = not hasattr(X, "columns") and X.shape[1] == earlier.encoder.width
        else:
            suits = set(earlier.encoder.wanted()) <= set(getattr(X, "columns", ()))
        return earlier if suits else None

    def _columns_of_features(self, X: Any) -> list[int]:
        encoder = self.classifier_.encoder
        if isinstance(encoder, ArrayEncoder):
            return list(range(encoder.width))
        from torchlogit.data.sources.table import unique_names  # which loads polars

        places = {name: at for at, name in enumerate(unique_names([*map(str, X.columns)]))}
        columns = [places[name] for name in encoder.term_names()]
        return [columns[term] for term in encoder.owners()[: encoder.width].tolist()]

    def _table_logits(self, frame: Any) -> np.ndarray:
        """From `coef_` and `intercept_`, which users may have changed."""
        coef = self.coef_ if hasattr(self, "coef_") else self._coefficients()[0]
        coef = sparse.csr_array(coef).toarray()  # whether or not it was sparsified
        encoder = self.classifier_.encoder
        with own_modes():
            weight, bias = (torch.tensor(v, dtype=torch.float64) for v in (coef, self.intercept_))
            source = encoder.prepare(self.classifier_.open(frame))
            chunks = [logits for _, logits in logit_chunks(encoder, weight, bias, source)]
        return np.concatenate([np.zeros((0, len(coef))), *chunks])

    def _weights(self, y: np.ndarray, codes: np.ndarray, given: Any) -> np.ndarray | None:
        if given is None and self.class_weight is None:
            return None
        if given is None or np.isscalar(given):
            given = np.full(len(y), 1 if given is None else given)
        weights = check_array(given, ensure_2d=False, dtype=np.float64)
        if weights.shape != y.shape:
            raise DataError(f"sample_weight has shape {weights.shape}, but y has {y.shape}.")
        by_class = compute_class_weight(
            self.class_weight, classes=self.classes_, y=y, sample_weight=weights
        )
        return weights * np.nan_to_num(by_class, posinf=0)[codes]

    def _coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        """For every class in `classes_`; one whose rows all have zero weight is never predicted."""
        fitted, size = self.classifier_, len(self.classes_)
        weight, bias = fitted.weight.numpy(), fitted.bias.numpy()
        if len(fitted.classes) == size:
            return weight, bias
        coef, intercept = np.zeros((size, weight.shape[1])), np.full(size, -np.inf)
        present, outputs = np.array(fitted.classes), np.array(fitted.output_names)
        intercept[present] = 0
        coef[outputs], intercept[outputs] = weight, bias
        return coef, intercept


def _is_mixed_frame(X: Any) -> bool:
    """Whether X is a pandas or polars frame with a column that does not hold numbers."""
    if not hasattr(X, "columns") or not hasattr(X, "dtypes"):
        return False
    if hasattr(X, "infer_objects"):  # pandas, which may keep numbers as objects
        return any(dtype.kind not in "biufc" for dtype in X.infer_objects().dtypes)
    return any(not dtype.is_numeric() and dtype.to_python() is not bool for dtype in X.dtypes)


def _finite_fit(X: Any, codes: np.ndarray, keywords: FitKeywords) -> Classifier:
    """scikit-learn returns a classifier for separated classes, so a search over C must get one."""
    try:
        return fit(X, codes, **keywords)
    except SeparationError as error:
        message = f"{error} These coefficients are those of weight_decay {_VANISHING_DECAY:g}."
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
    keywords = keywords.copy()
    keywords["weight_decay"] = _VANISHING_DECAY
    return fit(X, codes, **keywords)
