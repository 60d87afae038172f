"""The public classes. Each takes its parameters, fitted attributes and `Predictor` from its in-memory class."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Self, overload

import dask.array as da

from knn_fast._estimators import classification, regression, unsupervised
from knn_fast._estimators.protocol import ClassifierMixin, RegressorMixin
from knn_fast._estimators.types import LabelOutput, TableLike, TargetsLike
from knn_fast._prediction import ClassVote, MeanVote, encode_class_targets, encode_regression_targets
from knn_fast._prediction.scores import compute_accuracy, compute_r2
from knn_fast._search import make_radius_params
from knn_fast._utils.validation import validate_param
from knn_fast.dask._base import ArrayPair, DaskNeighbors, fill_docstring, use_constructor
from knn_fast.dask._fit import Supervision
from knn_fast.dask._graph import Partitions
from knn_fast.dask._inputs import compute_together, split_together


def _compute_score_inputs(
    predict: Callable[[TableLike | None], da.Array], X: TableLike | None, y: TargetsLike, sample_weight: object
) -> dict[str, Any]:
    """Return `y`, `y_pred` and `sample_weight` in memory, from a single computation of their common source."""
    X, y, sample_weight = split_together(X, y, sample_weight)
    predictions = predict(X)
    y_pred = Partitions(list(predictions.to_delayed(optimize_graph=False).flat), predictions.chunks[0])
    return compute_together(y=y, y_pred=y_pred, sample_weight=sample_weight)


@fill_docstring
class NearestNeighbors(DaskNeighbors[unsupervised.NearestNeighbors]):
    """`knn_fast.NearestNeighbors` on Dask collections, with the same parameters and attributes.

    {dask_params}

    Examples
    --------
    >>> import dask.array as da
    >>> model = NearestNeighbors(n_neighbors=2).fit(da.from_array([[0], [1], [9]], chunks=2))
    >>> model.kneighbors(da.from_array([[7]]), return_distance=False).compute()
    array([[2, 1]])
    """

    __module__ = "knn_fast.dask"
    _local_class = unsupervised.NearestNeighbors

    radius: float

    @use_constructor(unsupervised.NearestNeighbors.__init__)
    def __init__(self) -> None: ...

    @fill_docstring
    def fit(self, X: TableLike, y: object = None) -> Self:
        """Index the training rows.

        Parameters
        ----------
        {X}
        {y_ignored}

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(X)

    @overload
    def radius_neighbors(
        self, X: TableLike | None = ..., radius: float | None = ..., return_distance: Literal[True] = ...
    ) -> ArrayPair: ...
    @overload
    def radius_neighbors(
        self, X: TableLike | None = ..., radius: float | None = ..., *, return_distance: Literal[False]
    ) -> da.Array: ...
    @overload
    def radius_neighbors(
        self, X: TableLike | None = ..., radius: float | None = ..., return_distance: bool = ...
    ) -> ArrayPair | da.Array: ...
    @fill_docstring
    def radius_neighbors(
        self, X: TableLike | None = None, radius: float | None = None, return_distance: bool = True
    ) -> ArrayPair | da.Array:
        """Find the training rows within a radius of each query, ordered by (distance, row id).

        Parameters
        ----------
        {queries}
        radius : float, optional
            The maximum distance, inclusive. The default is the estimator's `radius`.
        {return_distance}

        Returns
        -------
        distances : object Dask array of shape (n_queries,)
            A float64 array for each query. Returned only if `return_distance` is True.
        row_ids : object Dask array of shape (n_queries,)
            An int64 array for each query.
        """
        if radius is None:
            radius = self.radius
        # A scalar: a radius for each query would have to be partitioned too.
        validate_param("radius", radius, is_signed=True)
        return self._submit_search(X, make_radius_params(radius), return_distance)


@fill_docstring
class KNeighborsClassifier(DaskNeighbors[classification.KNeighborsClassifier], ClassifierMixin):
    """`knn_fast.KNeighborsClassifier` on Dask collections, with the same parameters and attributes.

    {dask_params}

    Examples
    --------
    >>> import dask.array as da
    >>> X, y = da.from_array([[0], [1], [2], [9]], chunks=2), da.from_array(["low", "low", "high", "high"])
    >>> KNeighborsClassifier(3).fit(X, y).predict(da.from_array([[0.5], [7]])).compute().tolist()
    ['low', 'high']
    """

    __module__ = "knn_fast.dask"
    _local_class = classification.KNeighborsClassifier

    class_weight: object
    classes_: LabelOutput

    @use_constructor(classification.KNeighborsClassifier.__init__)
    def __init__(self) -> None: ...

    @fill_docstring
    def fit(self, X: TableLike, y: TargetsLike, sample_weight: object = None) -> Self:
        """Index the training rows.

        Parameters
        ----------
        {X}
        {y}
        {sample_weight}

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(X, Supervision(y, encode_class_targets, sample_weight, self.class_weight))

    @fill_docstring
    def predict(self, X: TableLike | None) -> da.Array:
        """Predict the class with the largest total weight among each query's neighbors.

        Parameters
        ----------
        {queries}

        Returns
        -------
        Dask array of shape (n_queries,) or (n_queries, n_outputs)
            The class labels.
        """
        return self._submit_vote(X, ClassVote.compute_mode, ClassVote.decode_labels, "codes")

    @fill_docstring
    def predict_proba(self, X: TableLike | None) -> da.Array:
        """Estimate class probabilities: each class's fraction of the total weight of a query's neighbors.

        Parameters
        ----------
        {queries}

        Returns
        -------
        float64 Dask array of shape (n_queries, n_classes)
            The columns are in the order of `classes_`. With several outputs the result is a list of such arrays.
        """
        return self._submit_vote(X, ClassVote.compute_proba, ClassVote.finalize_proba, "proba")

    @fill_docstring
    def score(self, X: TableLike | None, y: TargetsLike, sample_weight: object = None) -> float:
        """Compute the accuracy: the fraction of queries for which every output is predicted correctly.

        Parameters
        ----------
        {score_params}

        Returns
        -------
        float
            The accuracy, from 0 to 1.
        """
        return compute_accuracy(**_compute_score_inputs(self.predict, X, y, sample_weight))


@fill_docstring
class KNeighborsRegressor(DaskNeighbors[regression.KNeighborsRegressor], RegressorMixin):
    """`knn_fast.KNeighborsRegressor` on Dask collections, with the same parameters and attributes.

    {dask_params}

    Examples
    --------
    >>> import dask.array as da
    >>> model = KNeighborsRegressor(2).fit(da.from_array([[0], [1], [9]], chunks=2), [10, 20, 90])
    >>> model.predict(da.from_array([[0.4]])).compute()
    array([15.])
    """

    __module__ = "knn_fast.dask"
    _local_class = regression.KNeighborsRegressor

    @use_constructor(regression.KNeighborsRegressor.__init__)
    def __init__(self) -> None: ...

    @fill_docstring
    def fit(self, X: TableLike, y: TargetsLike, sample_weight: object = None) -> Self:
        """Index the training rows.

        Parameters
        ----------
        {X}
        {y}
        {sample_weight}

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit(X, Supervision(y, encode_regression_targets, sample_weight))

    @overload
    def predict(self, X: TableLike | None, return_std: Literal[False] = ...) -> da.Array: ...
    @overload
    def predict(self, X: TableLike | None, return_std: Literal[True]) -> ArrayPair: ...
    @overload
    def predict(self, X: TableLike | None, return_std: bool) -> da.Array | ArrayPair: ...
    @fill_docstring
    def predict(self, X: TableLike | None, return_std: bool = False) -> da.Array | ArrayPair:
        """Predict the weighted mean of the target values of each query's neighbors.

        Parameters
        ----------
        {queries}
        {return_std}

        Returns
        -------
        mean : float64 Dask array of shape (n_queries,) or (n_queries, n_outputs)
            The predictions.
        std : float64 Dask array of the same shape
            The standard deviations. Returned only if `return_std` is True.
        """
        reduce_func = partial(MeanVote.compute_mean, return_std=return_std)
        return self._submit_vote(X, reduce_func, MeanVote.finalize_mean, "moments" if return_std else "means")

    @fill_docstring
    def score(self, X: TableLike | None, y: TargetsLike, sample_weight: object = None) -> float:
        """Compute the coefficient of determination R², averaged over the outputs.

        Parameters
        ----------
        {score_params}

        Returns
        -------
        float
            R², which is at most 1.
        """
        return compute_r2(**_compute_score_inputs(self.predict, X, y, sample_weight))
