"""The public cross-validated estimators."""

from collections.abc import Mapping
from typing import Self

from numpy.typing import ArrayLike

from knn_fast._estimators.classification import BaseNeighborsClassifier, KNeighborsClassifier, encode_class_targets
from knn_fast._estimators.docstrings import make_docstring_filler
from knn_fast._estimators.regression import BaseNeighborsRegressor, KNeighborsRegressor
from knn_fast._estimators.types import (
    Algorithm,
    CategoricalFeatures,
    ClassWeight,
    FeatureWeights,
    IgnoreFeatures,
    MetricLike,
    MissingRule,
    NeighborCount,
    Scale,
    TableLike,
    TargetsLike,
    TieBreak,
    WeightsLike,
)
from knn_fast._model_selection.base import BaseNeighborsCV
from knn_fast._model_selection.types import (
    CallableScorer,
    ClassificationScoring,
    CrossValidator,
    OneOrMany,
    RandomState,
    RegressionScoring,
    Tunable,
)
from knn_fast._prediction import encode_regression_targets
from knn_fast._utils.exports import set_public_module

fill_docstring = make_docstring_filler(
    {
        "cv_summary": """\
With no arguments it tunes `n_neighbors`, `weights`, `metric` and `scale`, and learns `feature_weights`. A value or a
list replaces the tuning of that parameter, and every combination of the lists is a candidate. One search for each
fold and distance scores every k and weight function. The best candidate is then fitted on all rows.

The default of `weights`, `metric`, `scale` and `feature_weights` is "tune". It selects candidates that suit `X`, and
screens the distances on a sample. No row is scored with feature weights that were learned from its own target.""",
        "cv_params": """\
n_neighbors : int, "sqrt" or a list of them, optional
    The values of k to try. None is every k up to 10, then a geometric progression, which is extended up to 1,000 for
    as long as the best k is near its end.
cv : int, splitter or list of (train, test) indices, optional
    None is leave-one-out, which fits the scaling once, on all rows. If a parameter is tuned and there are over 10,000
    rows, it is a holdout sample instead. An integer is that many shuffled folds, stratified by class. Both hold out
    the copies of a row together. Any scikit-learn splitter is accepted. Each fold fits its own scaling.
random_state : int, default=0
    The seed of the folds when `cv` is an integer, and of the samples that tuning uses.""",
        "cv_attributes": """\
best_params_ : dict
    The `metric`, `n_neighbors`, `scale` and `weights` with the best mean score, and `feature_weights` unless one value
    was given. A tie goes to the first candidate.
best_score_ : float
    The mean score of that candidate.
best_index_ : int
    Its index in `cv_results_`.
best_estimator_ : estimator
    The base estimator with those parameters. It shares this estimator's index.
cv_results_ : dict
    As in `GridSearchCV`: `params`, `param_NAME`, `mean_test_score`, `std_test_score`, `rank_test_score` and, with
    folds, `splitN_test_score`. ``cv=None`` scores all rows together, and its standard deviation is that between rows,
    or between `groups` (NaN if `scoring` is a callable). Distances that were dropped on a sample are not listed.
n_splits_ : int
    The number of folds. Under ``cv=None`` it is the number of scored rows, or of `groups`.""",
        "cv_fit_params": """\
sample_weight : array-like of shape (n_samples,), optional
    A factor on each row's vote, and on its contribution to the score. A row of weight 0 is never a neighbor.
groups : array-like of shape (n_samples,), optional
    The rows of a group are held out together. If `cv` is None, one group is held out at a time, and the predictions
    for all groups are scored together. An integer gives unstratified folds. A splitter receives `groups` unchanged.""",
    }
)


@set_public_module
@fill_docstring
class KNeighborsClassifierCV(BaseNeighborsCV[KNeighborsClassifier], BaseNeighborsClassifier):
    """A `KNeighborsClassifier` that selects k and other parameters by cross-validation.

    {cv_summary}

    Parameters
    ----------
    {cv_params}
    scoring : str or callable, optional
        "accuracy", "balanced_accuracy", "f1", "f1_macro", "f1_weighted", "average_precision", "roc_auc",
        "neg_brier_score", "neg_log_loss", or ``scorer(estimator, X, y)`` as in scikit-learn. Higher is better. Under
        leave-one-out the scorer's `X` is None. None is accuracy, with each row weighted by its `class_weight`.
    {weights}
    {class_weight}
    {tie_break}
    {include_ties}
    {search}

    Attributes
    ----------
    {cv_attributes}
    {classes_}
    {n_neighbors_}
    {fitted}

    Examples
    --------
    >>> X, y = [[0], [1], [2], [3], [10], [11], [12], [13]], ["a", "a", "b", "a", "b", "b", "b", "b"]
    >>> model = KNeighborsClassifierCV([1, 3]).fit(X, y)
    >>> model.n_neighbors_, model.best_score_
    (3, 0.875)
    """

    _format_name = "KNeighborsClassifierCV"
    _base_estimator_class = KNeighborsClassifier
    _default_scoring = "accuracy"

    def __init__(
        self,
        n_neighbors: OneOrMany[NeighborCount] | None = None,
        *,
        cv: CrossValidator = None,
        random_state: RandomState = 0,
        scoring: ClassificationScoring | CallableScorer | None = None,
        weights: Tunable[WeightsLike] = "tune",
        temperature: float = 1.0,
        class_weight: ClassWeight = None,
        tie_break: TieBreak = "label",
        include_ties: bool = True,
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        metric: Tunable[MetricLike] = "tune",
        p: float | None = 2,
        metric_params: Mapping[str, object] | None = None,
        scale: Tunable[Scale] = "tune",
        missing: MissingRule = "expected",
        categorical_features: CategoricalFeatures = "from_dtype",
        ignore_features: IgnoreFeatures = "auto",
        feature_weights: Tunable[FeatureWeights] = "tune",
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self._set_init_params(locals())

    @fill_docstring
    def fit(
        self, X: TableLike, y: TargetsLike, sample_weight: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> Self:
        """Score every candidate, and fit the best on all rows.

        Parameters
        ----------
        {X}
        {y_labels}
        {cv_fit_params}

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit_cv(X, y, encode_class_targets(y), sample_weight, groups)


@set_public_module
@fill_docstring
class KNeighborsRegressorCV(BaseNeighborsCV[KNeighborsRegressor], BaseNeighborsRegressor):
    """A `KNeighborsRegressor` that selects k and other parameters by cross-validation.

    {cv_summary}

    Parameters
    ----------
    {cv_params}
    scoring : str or callable, optional
        "r2" (the default), "neg_mean_squared_error", "neg_root_mean_squared_error", "neg_mean_absolute_error", or
        ``scorer(estimator, X, y)`` as in scikit-learn. Higher is better. Under leave-one-out the scorer's `X` is None.
    {weights}
    {include_ties}
    {search}

    Attributes
    ----------
    {cv_attributes}
    {n_neighbors_}
    {fitted}

    Examples
    --------
    >>> KNeighborsRegressorCV().fit([[x] for x in range(20)], range(20)).n_neighbors_
    1
    """

    _format_name = "KNeighborsRegressorCV"
    _base_estimator_class = KNeighborsRegressor
    _default_scoring = "r2"

    def __init__(
        self,
        n_neighbors: OneOrMany[NeighborCount] | None = None,
        *,
        cv: CrossValidator = None,
        random_state: RandomState = 0,
        scoring: RegressionScoring | CallableScorer | None = None,
        weights: Tunable[WeightsLike] = "tune",
        temperature: float = 1.0,
        include_ties: bool = True,
        algorithm: Algorithm = "auto",
        leaf_size: int = 30,
        metric: Tunable[MetricLike] = "tune",
        p: float | None = 2,
        metric_params: Mapping[str, object] | None = None,
        scale: Tunable[Scale] = "tune",
        missing: MissingRule = "expected",
        categorical_features: CategoricalFeatures = "from_dtype",
        ignore_features: IgnoreFeatures = "auto",
        feature_weights: Tunable[FeatureWeights] = "tune",
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self._set_init_params(locals())

    @fill_docstring
    def fit(
        self, X: TableLike, y: TargetsLike, sample_weight: ArrayLike | None = None, groups: ArrayLike | None = None
    ) -> Self:
        """Score every candidate, and fit the best on all rows.

        Parameters
        ----------
        {X}
        {y_values}
        {cv_fit_params}

        Returns
        -------
        self
            The fitted estimator.
        """
        return self._fit_cv(X, y, encode_regression_targets(y), sample_weight, groups)
