"""The types of the parameters that only the cross-validated estimators have."""

from collections.abc import Callable, Iterable
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import ArrayLike

type Splits = Iterable[tuple[ArrayLike, ArrayLike]]
"""(train, test) pairs of row indices or boolean masks."""


class Splitter(Protocol):
    """A scikit-learn cross-validation splitter."""

    def split(self, X: Any, y: Any, groups: Any, /) -> Splits: ...


type CrossValidator = int | Splitter | Splits | None
type RandomState = int | np.random.Generator | None

type CallableScorer = Callable[..., float]
"""``scorer(estimator, X, y)``, which also receives ``sample_weight=`` if rows are weighted."""

type ClassificationScoring = Literal[
    "accuracy",
    "average_precision",
    "balanced_accuracy",
    "f1",
    "f1_macro",
    "f1_weighted",
    "neg_brier_score",
    "neg_log_loss",
    "roc_auc",
]
type RegressionScoring = Literal[
    "r2", "neg_mean_squared_error", "neg_root_mean_squared_error", "neg_mean_absolute_error"
]

type OneOrMany[T] = T | Iterable[T]
type Tunable[T] = OneOrMany[T] | Literal["tune"]
