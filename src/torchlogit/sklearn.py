"""A scikit-learn estimator that gives `LogisticRegression`'s converged answer."""

import math
from typing import Any

import numpy as np
import torch

from torchlogit.errors import ConfigError, DataError, MissingExtraError
from torchlogit.fitting.single import fit
from torchlogit.model.structure import Structure
from torchlogit.options import checks
from torchlogit.options.groups import checked

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils import check_array
    from sklearn.utils.class_weight import compute_class_weight
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise MissingExtraError("scikit-learn", "sklearn") from error


class LogisticClassifier(ClassifierMixin, BaseEstimator):
    """`C`, `l1_ratio` and `class_weight` mean what they do in scikit-learn.

    So does the older `penalty`. `max_iter`, `tol`, `solver`, `random_state`, `n_jobs`, `verbose`
    and `warm_start` are accepted so that existing calls run. The optimum depends on none of them.
    The fitted `torchlogit.Classifier` is `classifier_`; its labels are indices into `classes_`.
    """

    def __init__(
        self,
        C: float = 1.0,
        *,
        l1_ratio: float = 0.0,
        penalty: str | None = "elasticnet",
        fit_intercept: bool = True,
        class_weight: Any = None,
        standardize: bool = False,
        device: str = "auto",
        max_iter: int | None = None,
        tol: float | None = None,
        solver: str | None = None,
        random_state: Any = None,
        n_jobs: int | None = None,
        verbose: int = 0,
        warm_start: bool = False,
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

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "LogisticClassifier":
        X, y = validate_data(self, X, y, accept_sparse="csr", dtype=[np.float64, np.float32])
        check_classification_targets(y)
        self.classes_, codes = np.unique(y, return_inverse=True)
        weights = self._weights(y, codes, sample_weight)
        total = len(y) if weights is None else weights.sum()
        if not total > 0:
            raise DataError("sample_weight must have at least one weight that is not zero.")
        l2, l1 = self._strengths()
        self.classifier_ = fit(
            X,
            codes,
            sample_weight=weights,
            weight_decay=l2 / total,
            l1=l1 / total,
            standardize=self.standardize,
            device=self.device,
        )
        self.coef_, self.intercept_ = self._coefficients()
        self.n_iter_ = np.array([len(self.classifier_.history)])
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", reset=False)
        logits = np.asarray(X @ self.coef_.T + self.intercept_)
        return logits[:, 0] if len(self.classes_) == 2 else logits

    def predict_proba(self, X: Any) -> np.ndarray:
        logits = torch.from_numpy(self.decision_function(X))
        return Structure.of(len(self.classes_)).probabilities(logits.view(len(logits), -1)).numpy()

    def predict_log_proba(self, X: Any) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> np.ndarray:
        logits = self.decision_function(X)
        return self.classes_[(logits > 0).astype(int) if logits.ndim == 1 else logits.argmax(1)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _strengths(self) -> tuple[float, float]:
        """Of L2 and L1, against the summed loss."""
        if not self.fit_intercept:
            raise ConfigError("fit_intercept=False is not supported: there is always an intercept.")
        if self.penalty is None or math.inf == self.C:
            return 0.0, 0.0
        shares = {"l2": 0, "l1": 1, "elasticnet": self.l1_ratio or 0}
        share = shares[checked("penalty", checks.choice(*shares), self.penalty)]
        share = checked("l1_ratio", checks.number(0, 1), share)
        inverse = 1 / checked("C", checks.number(0, strict=True), self.C)
        return (1 - share) * inverse, share * inverse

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
        intercept[fitted.classes] = 0
        coef[fitted.output_names], intercept[fitted.output_names] = weight, bias
        return coef, intercept
