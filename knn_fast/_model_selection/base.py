"""The base class of the cross-validated estimators."""

from typing import Any, ClassVar, NotRequired, Self, TypedDict

from numpy.typing import ArrayLike
lazy from matplotlib.axes import Axes

from knn_fast._estimators.base import BaseSupervisedNeighbors, KNeighborsMixin
from knn_fast._estimators.types import (
    FeatureWeights,
    MetricLike,
    NeighborCount,
    Scale,
    TableLike,
    TargetsLike,
    WeightsLike,
)
from knn_fast._model_selection.grid import GRID_PARAM_NAMES
from knn_fast._model_selection.types import CallableScorer, CrossValidator, RandomState
from knn_fast._prediction import Targets, Weights, validate_sample_weight
lazy from knn_fast._model_selection.cv_results import (
    CVResults,
    deserialize_cv_results,
    serialize_cv_params,
    serialize_cv_results,
)
lazy from knn_fast._model_selection.grid_search import GridSearch
lazy from knn_fast._model_selection.plot import plot_scores
lazy from knn_fast._model_selection.validation_plan import FitInputs
lazy from knn_fast._persistence.archive import Document


class BestParams(TypedDict):
    feature_weights: NotRequired[FeatureWeights]
    metric: MetricLike
    n_neighbors: NeighborCount
    scale: Scale
    weights: WeightsLike


class BaseNeighborsCV[EstimatorT: BaseSupervisedNeighbors](KNeighborsMixin, BaseSupervisedNeighbors):
    """After `fit` it behaves as its base estimator, with `n_neighbors` and `weights` read from `best_params_`."""

    _grid_param_names = GRID_PARAM_NAMES
    _default_scoring: ClassVar[str]
    _base_estimator_class: type[EstimatorT]

    cv: CrossValidator
    scoring: str | CallableScorer | None
    random_state: RandomState

    best_params_: BestParams
    best_score_: float
    best_index_: int
    cv_results_: CVResults
    n_splits_: int

    @property
    def best_estimator_(self) -> EstimatorT:
        """The base estimator with the best parameters, fitted on all rows. It shares this estimator's index."""
        state = self._get_state()
        params: dict[str, Any] = {
            name: getattr(self, name) for name in self._base_estimator_class._get_param_defaults()
        }
        params.update(self.best_params_)
        return self._base_estimator_class(**params)._set_state(state)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot the score against k, with a band of one standard error. Requires matplotlib.

        Each combination of the other parameters has a curve, and the best candidate is circled. The legend is below
        the axes, and names the six best curves.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            The axes to draw on. None creates a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes with the plot.
        """
        eligible_count = self._get_state().index.eligible_count
        return plot_scores(
            ax,
            self.cv_results_,
            best_index=self.best_index_,
            split_count=self.n_splits_,
            row_count=eligible_count,
            score_name=self._get_score_name(),
        )

    def _get_score_name(self) -> str:
        return "score" if callable(self.scoring) else self.scoring or self._default_scoring

    def _get_displayed_settings(self) -> dict[str, object]:
        score = {f"cross-validated {self._get_score_name()}": f"{self.best_score_:.4g}"}
        return super()._get_displayed_settings() | score

    def _get_n_neighbors(self) -> NeighborCount:
        return self.best_params_["n_neighbors"]

    def _get_weights(self) -> Weights:
        return self.best_params_["weights"]

    def _fit_cv(
        self, X: TableLike, y: TargetsLike, targets: Targets, sample_weight: ArrayLike | None, groups: ArrayLike | None
    ) -> Self:
        params = vars(self)
        self._validate_params(params)
        sample_weights = validate_sample_weight(sample_weight, targets.row_count)
        inputs = FitInputs(X, y, groups, targets, sample_weights, params.get("class_weight"))
        result = GridSearch(params, self._get_fit_params(), self._default_scoring, inputs).run()
        self._set_state(result.best_state)
        vars(self).update(result.attributes)
        return self

    def _to_document(self) -> Document:
        document = super()._to_document()
        document["options"] = serialize_cv_params(document["options"])
        document["cross_validation"] = serialize_cv_results(self.cv_results_, self.best_index_, self.n_splits_)
        return document

    @classmethod
    def _read_n_neighbors(cls, document: Document) -> object:
        entry = document["cross_validation"]
        return entry["candidates"][entry["best"]]["n_neighbors"]

    @classmethod
    def _from_document(cls, document: Document) -> Self:
        attributes = deserialize_cv_results(document["cross_validation"])  # validates what _read_n_neighbors reads
        estimator = super()._from_document(document)
        vars(estimator).update(attributes)
        return estimator
