"""Classification by a vote of the neighbors."""

import warnings
from collections.abc import Mapping
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from knn_fast._estimators.base import BaseSupervisedNeighbors, KNeighborsMixin, RadiusNeighborsMixin
from knn_fast._estimators.docstrings import fill_docstring
from knn_fast._estimators.protocol import ClassifierMixin
from knn_fast._estimators.types import (
    Algorithm,
    CategoricalFeatures,
    ClassWeight,
    ConstraintFeatures,
    FeatureWeights,
    FloatOutput,
    IgnoreFeatures,
    LabelOutput,
    MetricLike,
    MissingRule,
    NeighborCount,
    Scale,
    TableLike,
    TargetsLike,
    TieBreak,
    WeightsLike,
)
from knn_fast._learning.adjustment import ADJUSTED_WEIGHTS
from knn_fast._model.adjusted_vote import predict_adjusted
from knn_fast._model.predictor_cache import Settings
from knn_fast._model.state import FittedState
from knn_fast._prediction import ClassTargets, ClassVote, compute_row_weights
from knn_fast._prediction import targets as target_encoding
from knn_fast._search import Index, SearchIndex
from knn_fast._typing import Array
from knn_fast._utils.exports import set_public_module
from knn_fast._utils.sklearn_compat import get_conversion_warning_class
lazy from knn_fast._persistence.archive import Document, check_file_invariant


def encode_class_targets(y: TargetsLike, n_jobs: int | None = 1) -> ClassTargets:
    """Encode the `y` of a classifier's `fit`, with scikit-learn's warning for a column vector."""
    targets = target_encoding.encode_class_targets(y, n_jobs)
    if targets.is_single_output and _count_dimensions(y) == 2:
        message = "A column-vector y was passed when a 1d array was expected. Predictions will be 1-D."
        warnings.warn(message, get_conversion_warning_class(), stacklevel=3)
    return targets


def _count_dimensions(y: TargetsLike) -> int:
    if hasattr(y, "shape"):
        return len(y.shape)
    return np.asarray(y[:1] if isinstance(y, list) else y).ndim  # the first item of a list is enough


class BaseNeighborsClassifier(BaseSupervisedNeighbors, ClassifierMixin):
    """The methods that all classifiers share."""

    class_weight: ClassWeight = None
    tie_break: TieBreak
    outlier_label: object = None

    classes_: LabelOutput
    outputs_2d_: bool
    outlier_label_: list[object] | None = None

    @fill_docstring
    def fit(self, X: TableLike, y: TargetsLike, sample_weight: ArrayLike | None = None) -> Self:
        """Index the training rows.

        Parameters
        ----------
        {X}
        {y_labels}
        {sample_weight}

        Returns
        -------
        self
            The fitted estimator.
        """
        targets = encode_class_targets(y, self.n_jobs)
        return self._fit(X, targets, compute_row_weights(targets, sample_weight, self.class_weight))

    @fill_docstring
    def predict(self, X: TableLike | None, *, row_mask: ArrayLike | None = None) -> LabelOutput:
        """Predict the class with the largest total weight among each query's neighbors.

        Parameters
        ----------
        {queries}
        {row_mask}

        Returns
        -------
        ndarray of shape (n_queries,) or (n_queries, n_outputs)
            The class labels.
        """
        predictor = self._get_predictor(row_mask)
        vote = predictor.vote
        assert type(vote) is ClassVote
        if vote.weights == ADJUSTED_WEIGHTS:
            return vote.decode_labels(predict_adjusted(predictor, X, "codes"))
        return predictor.predict(X)

    @fill_docstring
    def predict_proba(self, X: TableLike | None, *, row_mask: ArrayLike | None = None) -> FloatOutput:
        """Estimate class probabilities: each class's fraction of the total weight of a query's neighbors.

        Parameters
        ----------
        {queries}
        {row_mask}

        Returns
        -------
        float64 ndarray of shape (n_queries, n_classes)
            The columns are in the order of `classes_`. With several outputs the result is a list of such arrays, one
            for each output; the annotation describes a single output.
        """
        predictor = self._get_predictor(row_mask)
        vote = predictor.vote
        assert type(vote) is ClassVote
        if vote.weights == ADJUSTED_WEIGHTS:
            return cast(FloatOutput, vote.finalize_proba(predict_adjusted(predictor, X, "proba")))
        return cast(FloatOutput, vote.finalize_proba(predictor.search_and_vote(X, vote.compute_proba)))

    def _get_vote_settings(self) -> Settings:
        return self._get_weights(), self.temperature, self.tie_break, self.outlier_label_

    def _make_vote(self, state: FittedState[SearchIndex]) -> ClassVote:
        targets = state.targets
        assert type(targets) is ClassTargets
        outlier_labels = self.outlier_label_
        if outlier_labels is not None and self._fitted is not state:  # another thread has updated the model since
            outlier_labels = _resolve_outlier_labels(self.outlier_label, state)
        return ClassVote(
            targets,
            state.row_weights,
            self._get_weights(),
            None,
            self.temperature,
            state.index.metric.counts_infinite_distances,
            self.tie_break,
            outlier_labels,
        )

    def _get_fitted_attributes(self, state: FittedState[SearchIndex]) -> dict[str, object]:
        targets = state.targets
        assert type(targets) is ClassTargets
        return super()._get_fitted_attributes(state) | {
            "classes_": targets.classes[0] if targets.is_single_output else list(targets.classes),
            "outputs_2d_": not targets.is_single_output,
            "outlier_label_": _resolve_outlier_labels(self.outlier_label, state),
        }

    def _to_document(self) -> Document:
        document = super()._to_document()
        document["labels"]["outliers"] = self.outlier_label_
        return document

    @classmethod
    def _from_document(cls, document: Document) -> Self:
        estimator = super()._from_document(document)
        outlier_labels = document["labels"].get("outliers")
        if outlier_labels is not None:
            _validate_saved_outlier_labels(outlier_labels, document["labels"]["classes"])
            estimator.outlier_label_ = list(outlier_labels)
        return estimator


@set_public_module
@fill_docstring
class KNeighborsClassifier(KNeighborsMixin, BaseNeighborsClassifier):
    """Classify by a vote of the k nearest training rows.

    Parameters
    ----------
    {n_neighbors}
    {weights}
    {class_weight}
    {tie_break}
    {include_ties}
    {max_distance}
    {constraints}
    {outlier_label}
    {search}

    Attributes
    ----------
    {classes_}
    {outlier_label_}
    {n_neighbors_}
    {fitted}

    Examples
    --------
    >>> model = KNeighborsClassifier(3).fit([[0], [1], [2], [9]], ["low", "low", "high", "high"])
    >>> model.predict([[0.5], [7]]).tolist()
    ['low', 'high']
    """

    _format_name = "KNeighborsClassifier"

    def __init__(
        self,
        n_neighbors: NeighborCount = 5,
        *,
        weights: WeightsLike = "uniform",
        temperature: float = 1.0,
        class_weight: ClassWeight = None,
        tie_break: TieBreak = "label",
        include_ties: bool = True,
        max_distance: float | None = None,
        require_equal: ConstraintFeatures = None,
        require_different: ConstraintFeatures = None,
        require_earlier: ConstraintFeatures = None,
        outlier_label: object = None,
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        metric: MetricLike = "minkowski",
        p: float | None = 2,
        metric_params: Mapping[str, object] | None = None,
        scale: Scale = "auto",
        missing: MissingRule = "expected",
        categorical_features: CategoricalFeatures = "from_dtype",
        ignore_features: IgnoreFeatures = None,
        feature_weights: FeatureWeights = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self._set_init_params(locals())


@set_public_module
@fill_docstring
class RadiusNeighborsClassifier(RadiusNeighborsMixin, BaseNeighborsClassifier):
    """Classify by a vote of all training rows within a radius.

    Parameters
    ----------
    {radius}
    {weights}
    {outlier_label}
    {tie_break}
    {constraints}
    {search}

    Attributes
    ----------
    {classes_}
    {outlier_label_}
    {fitted}

    Examples
    --------
    >>> model = RadiusNeighborsClassifier(2, outlier_label=0).fit([[0], [1], [9]], [0, 0, 1])
    >>> model.predict([[8], [50]]).tolist()
    [1, 0]
    """

    _format_name = "RadiusNeighborsClassifier"

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: WeightsLike = "uniform",
        temperature: float = 1.0,
        outlier_label: object = None,
        tie_break: TieBreak = "label",
        require_equal: ConstraintFeatures = None,
        require_different: ConstraintFeatures = None,
        require_earlier: ConstraintFeatures = None,
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        metric: MetricLike = "minkowski",
        p: float | None = 2,
        metric_params: Mapping[str, object] | None = None,
        scale: Scale = "auto",
        missing: MissingRule = "expected",
        categorical_features: CategoricalFeatures = "from_dtype",
        ignore_features: IgnoreFeatures = None,
        feature_weights: FeatureWeights = None,
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self._set_init_params(locals())

    def _make_vote(self, state: FittedState[SearchIndex]) -> ClassVote:
        vote = super()._make_vote(state)
        vote.radius = self.radius
        return vote


def _resolve_outlier_labels(outlier_label: Any, state: FittedState[SearchIndex]) -> list[object] | None:
    """Convert the `outlier_label` parameter to one label for each output."""
    if outlier_label is None:
        return None
    targets, row_weights, index = state.targets, state.row_weights, state.index
    assert type(targets) is ClassTargets
    if isinstance(outlier_label, str) and outlier_label == "most_frequent":
        if isinstance(index, Index) and index.live_count < index.row_count:
            row_ids = index.get_live_row_ids()
            targets, row_weights = targets.select_rows(row_ids), None if row_weights is None else row_weights[row_ids]
        class_totals = [np.bincount(codes, row_weights) for codes in targets.codes.T]
        return [classes[totals.argmax()] for classes, totals in zip(targets.classes, class_totals, strict=True)]
    labels = list(outlier_label) if np.ndim(outlier_label) else [outlier_label] * targets.output_count
    if len(labels) != targets.output_count:
        raise ValueError(f"outlier_label has {len(labels)} entries, but y has {targets.output_count} outputs.")
    for label, classes in zip(labels, targets.classes, strict=True):
        _validate_outlier_label(label, classes)
    return labels


def _validate_outlier_label(label: Any, classes: Array) -> None:
    """Require that predictions can hold `label` beside `classes`, without converting either to another type."""
    if np.ndim(label):
        raise TypeError(f"An outlier_label must be a scalar, not {label!r}.")
    common_kind = np.append(classes, label).dtype.kind
    is_same_kind = common_kind == classes.dtype.kind or {common_kind, classes.dtype.kind} <= {"i", "u"}
    is_coerced_to_string = common_kind == "U" and not isinstance(label, str)
    if not is_same_kind or is_coerced_to_string:
        raise TypeError(f"The type of outlier_label {label!r} differs from that of the classes {classes}.")


def _validate_saved_outlier_labels(labels: list[Any], classes_by_output: list[Array]) -> None:
    check_file_invariant(len(labels) == len(classes_by_output), "it needs one outlier label for each output")
    for label, classes in zip(labels, classes_by_output, strict=True):
        if not classes.dtype.hasobject:
            is_scalar = not isinstance(label, list | tuple) and np.append(classes[:1], label).shape == (2,)
            check_file_invariant(is_scalar, "an outlier label is not a single value")
