"""Outlier and novelty detection by the local outlier factor."""

import warnings
from collections.abc import Callable, Mapping
from copy import copy
from typing import Any, Literal, Never, Self, cast

import numpy as np

from knn_fast._estimators.base import KNeighborsMixin
from knn_fast._estimators.docstrings import fill_docstring
from knn_fast._estimators.types import (
    Algorithm,
    CategoricalFeatures,
    FeatureWeights,
    IgnoreFeatures,
    IntOutput,
    MetricLike,
    MissingRule,
    NeighborCount,
    OutputArray,
    Scale,
    TableLike,
)
from knn_fast._model.outlier_factor import LocalDensities, compute_query_factors, fit_densities
from knn_fast._model.state import resolve_n_neighbors
from knn_fast._search import make_knn_params
from knn_fast._typing import Float64Array, Matrix
from knn_fast._utils.exports import set_public_module
from knn_fast._utils.validation import is_one_of, is_positive_integer
lazy from knn_fast._persistence.archive import Document, check_file_invariant
lazy from knn_fast._persistence.state_format import validate_array

type ScoreOutput = OutputArray[np.float64 | np.float32]

_AUTO_OFFSET = -1.5  # the threshold of the original paper


class _NoveltyMethod[FunctionT: Callable[..., object]]:
    """A method that exists for only one value of `novelty`, because scikit-learn tests for it with `hasattr`."""

    def __init__(self, function: FunctionT, novelty: bool) -> None:
        self._function = function
        self._novelty = novelty

    def __get__(self, estimator: LocalOutlierFactor | None, owner: type) -> object:
        if estimator is not None and bool(estimator.novelty) != self._novelty:
            # Both messages begin with scikit-learn's wording, which callers match.
            name = self._function.__name__
            cause = AttributeError(f"{name} is not available when novelty={estimator.novelty}.")
            purpose = "score new rows" if self._novelty else "label the training rows"
            raise AttributeError(
                f"This {owner.__name__!r} has no attribute {name!r}. Set novelty={self._novelty} to {purpose}."
            ) from cause
        return self._function.__get__(estimator, owner)


def _require_novelty[FunctionT: Callable[..., object]](novelty: bool) -> Callable[[FunctionT], FunctionT]:
    def wrap_method(function: FunctionT) -> FunctionT:
        return cast(FunctionT, _NoveltyMethod(function, novelty))

    return wrap_method


@set_public_module
@fill_docstring
class LocalOutlierFactor(KNeighborsMixin):
    """Detect rows whose density is much lower than that of their k nearest training rows.

    A row with k or more duplicates would have an infinite density. In place of its k-distance of 0 it gets the median
    distance of its k nearest rows that are not duplicates, so scores stay finite.

    Parameters
    ----------
    n_neighbors : int or "sqrt", default=20
        The number of neighbors, k. It is reduced to the number of other training rows, if that is smaller.
    contamination : "auto" or float in (0, 0.5], default="auto"
        The fraction of the training rows to label as outliers. With "auto", those whose factor exceeds 1.5.
    novelty : bool, default=False
        If False, `fit_predict` labels the training rows. If True, `predict`, `decision_function` and `score_samples`
        apply to new rows instead.
    {search}

    Attributes
    ----------
    negative_outlier_factor_ : ndarray of shape (n_samples_fit_,)
        The negated factor of each training row: near -1 for an inlier, and lower for an outlier.
    offset_ : float
        A row whose negated factor is below this is an outlier.
    {n_neighbors_}
    {fitted}

    Examples
    --------
    >>> LocalOutlierFactor(2).fit_predict([[0], [1], [2], [3], [50]])
    array([ 1,  1,  1,  1, -1])
    """

    _format_name = "LocalOutlierFactor"
    _estimator_kind = "outlier_detector"
    _estimator_type = "outlier_detector"

    contamination: float | Literal["auto"]
    novelty: bool

    negative_outlier_factor_: ScoreOutput
    offset_: float

    _densities: dict[str, Any]
    """The fields of a `LocalDensities`. As a dict, they keep a pickle free of private classes."""

    def __init__(
        self,
        n_neighbors: NeighborCount = 20,
        *,
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        metric: MetricLike = "minkowski",
        p: float | None = 2,
        metric_params: Mapping[str, object] | None = None,
        contamination: float | Literal["auto"] = "auto",
        novelty: bool = False,
        scale: Scale = "auto",
        missing: MissingRule = "expected",
        categorical_features: CategoricalFeatures = "from_dtype",
        ignore_features: IgnoreFeatures = None,
        feature_weights: FeatureWeights = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self._set_init_params(locals())

    @fill_docstring
    def fit(self, X: TableLike, y: object = None) -> Self:
        """Index the training rows, and compute their outlier factors.

        Parameters
        ----------
        {X}
        {y_ignored}

        Returns
        -------
        self
            The fitted estimator.
        """
        fitted = copy(self)._fit(X)  # a copy, so that an error below leaves this estimator unchanged
        if fitted._get_state().constraints is not None:
            raise ValueError("LocalOutlierFactor does not support an estimator with constraint columns as X.")
        row_count = fitted.n_samples_fit_
        requested_k = resolve_n_neighbors(self.n_neighbors, row_count)
        make_knn_params(requested_k)  # rejects None
        k = max(min(requested_k, row_count - 1), 1)
        densities, factors = fit_densities(fitted._make_searcher(make_knn_params(k)), k)
        if requested_k > row_count:
            # The last clause is scikit-learn's wording, for warning filters that match the message.
            message = f"n_neighbors={requested_k} exceeds the {row_count} training rows, so "
            warnings.warn(message + "n_neighbors will be set to (n_samples - 1).", stacklevel=2)
        scores = _convert_to_scores(factors, X)
        offset = _AUTO_OFFSET
        if not is_one_of(self.contamination, ("auto",)):
            offset = float(np.percentile(scores, 100 * float(self.contamination)))
        return self._set_state(fitted._get_state())._set_scores(densities, scores, offset)

    @_require_novelty(False)
    @fill_docstring
    def fit_predict(self, X: TableLike, y: object = None) -> IntOutput:
        """Fit the estimator, and label the training rows. Available only if `novelty` is False.

        Parameters
        ----------
        {X}
        {y_ignored}

        Returns
        -------
        int64 ndarray of shape (n_samples,)
            -1 for an outlier, and 1 for an inlier.
        """
        return self.fit(X)._predict()

    @_require_novelty(True)
    @fill_docstring
    def predict(self, X: TableLike | None = None) -> IntOutput:
        """Label new rows. Available only if `novelty` is True.

        Parameters
        ----------
        {queries}

        Returns
        -------
        int64 ndarray of shape (n_queries,)
            -1 for an outlier, and 1 for an inlier.
        """
        return self._predict(X)

    @_require_novelty(True)
    @fill_docstring
    def decision_function(self, X: TableLike | None) -> ScoreOutput:
        """Compute ``score_samples(X) - offset_``. Available only if `novelty` is True.

        Parameters
        ----------
        {queries}

        Returns
        -------
        ndarray of shape (n_queries,)
            Negative for an outlier.
        """
        return self._compute_scores(X) - self.offset_

    @_require_novelty(True)
    @fill_docstring
    def score_samples(self, X: TableLike | None) -> ScoreOutput:
        """Compute the negated outlier factor of new rows. Available only if `novelty` is True.

        Parameters
        ----------
        {queries}

        Returns
        -------
        ndarray of shape (n_queries,)
            Near -1 for an inlier, and lower for an outlier. It is float32 if `X` is a float32 matrix, else float64.
        """
        return self._compute_scores(X)

    @property
    def _fit_X(self) -> Matrix:
        """A copy of the encoded training rows, under the name that scikit-learn's tests of this class read."""
        return self._get_state().index.get_rows()

    def _predict(self, X: TableLike | None = None) -> IntOutput:
        return np.where(self._compute_scores(X) < self.offset_, -1, 1)

    def _compute_scores(self, X: TableLike | None) -> ScoreOutput:
        searcher = self._make_searcher(make_knn_params(self.n_neighbors_))
        if X is None:
            return self.negative_outlier_factor_.copy()
        return _convert_to_scores(compute_query_factors(searcher, LocalDensities(**self._densities), X), X)

    def _apply_update(self, update_state: object) -> Never:
        raise NotImplementedError(
            "LocalOutlierFactor does not support add_rows or remove_rows, because a row changes the densities of "
            "others. Fit again."
        )

    def _get_n_neighbors(self) -> NeighborCount:
        return LocalDensities(**self._densities).k

    def _set_scores(self, densities: LocalDensities, scores: ScoreOutput, offset: float) -> Self:
        self._densities = densities._asdict()
        self.negative_outlier_factor_ = scores
        self.offset_ = offset
        return self

    def _to_document(self) -> Document:
        document = super()._to_document()
        densities = LocalDensities(**self._densities)
        document["outlier_factor"] = {
            "n_neighbors": densities.k,
            "k_distances": densities.k_distances,
            "densities": densities.densities,
            "scores": self.negative_outlier_factor_,
            "offset": self.offset_,
        }
        return document

    @classmethod
    def _from_document(cls, document: Document) -> Self:
        estimator = super()._from_document(document)
        entry, row_count = document["outlier_factor"], estimator.n_samples_fit_
        k, offset = entry["n_neighbors"], entry["offset"]
        check_file_invariant(is_positive_integer(k) and k < row_count, "its outlier factors have an invalid k")
        check_file_invariant(type(offset) is float and offset < 0, "its outlier offset is not a negative number")
        arrays = [validate_array(entry[name], name, "f", 1) for name in ("k_distances", "densities", "scores")]
        k_distances, densities, scores = (array.astype(np.float64, copy=False) for array in arrays)
        check_file_invariant(all(len(array) == row_count for array in arrays), "it lacks a density for each row")
        are_positive = bool((k_distances > 0).all() and (densities > 0).all())
        check_file_invariant(are_positive, "its densities or k-distances are not positive")
        return estimator._set_scores(LocalDensities(k, k_distances, densities), scores, offset)


def _convert_to_scores(factors: Float64Array, X: TableLike) -> ScoreOutput:
    """Negate `factors`. As in scikit-learn, a float32 matrix gives float32 scores."""
    dtype = getattr(X, "dtype", None)
    is_float32 = isinstance(dtype, np.dtype) and dtype == np.float32
    return np.negative(factors, dtype=np.float32 if is_float32 else np.float64)
