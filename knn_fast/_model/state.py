"""The state that `fit` learns, and the functions that build it."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import sqrt
from typing import NamedTuple, cast

import numpy as np

from knn_fast._learning.additive_model import AdditiveModel, fit_additive_model
from knn_fast._learning.adjustment import Adjustment, make_adjustment, validate_adjustable
from knn_fast._metrics import Metric, resolve_metric
from knn_fast._metrics.fitting import fit_metric
from knn_fast._model.constraints import FittedConstraints, fit_constraints
from knn_fast._model.predictor_cache import PredictorCache
from knn_fast._prediction import Targets, Vote, get_tie_adder
from knn_fast._preprocessing import TableEncoder, fit_encoder
from knn_fast._preprocessing.constraint_columns import read_constraint_columns
from knn_fast._search import ChunkCallback, Index, ReduceFunc, SearchIndex, SearchParams
from knn_fast._search.index import DEFAULT_EXPECTED_K
from knn_fast._typing import Array, BoolArray, Float64Array, Matrix, ProgressCallback
from knn_fast._utils.sklearn_compat import make_not_fitted_error, unwrap_metric
from knn_fast._utils.validation import is_one_of
lazy from knn_fast._learning.feature_weights import learn_feature_weights, validate_learnable
lazy from knn_fast._model.tie_search import TieSearch

_TREE_ALGORITHMS = ("kd_tree", "ball_tree")


class FitParams(NamedTuple):
    """The estimator parameters that determine the encoder and the index. The code that uses each one validates it."""

    metric: object = "minkowski"
    p: float | None = 2
    metric_params: Mapping[str, object] | None = None
    algorithm: str = "auto"
    n_jobs: int | None = None
    n_neighbors: object = None
    """Only a hint for the planner. None stands for `DEFAULT_EXPECTED_K`."""
    scale: object = "auto"
    missing: object = "expected"
    categorical_features: object = "from_dtype"
    ignore_features: object = None
    feature_weights: object = None
    constraint_features: Mapping[str, object] = {}
    """The result of `list_constraint_features`."""
    adjusts_targets: bool = False
    """Whether `weights` is "adjusted", which needs an additive model."""

    @property
    def learns_weights(self) -> bool:
        return is_one_of(self.feature_weights, ("learn",))

    def get_scale(self, metric: Metric) -> object:
        """Return `scale`. Learned weights apply to standardized columns by default, which makes them comparable."""
        if self.learns_weights and metric.name not in ("gower", "precomputed") and is_one_of(self.scale, ("auto",)):
            return "standard"
        return self.scale

    def resolve_metric(self) -> Metric:
        """Return the canonical metric for `metric`, `p` and `metric_params`."""
        metric, metric_params = unwrap_metric(self.metric, self.metric_params)
        return resolve_metric(metric, self.p, metric_params)


class StateContents(NamedTuple):
    """What a file or a new fit takes from a state. It holds no value of a removed row."""

    encoder: TableEncoder
    rows: Matrix
    targets: Targets | None
    row_weights: Float64Array | None
    constraints: FittedConstraints | None
    is_live: BoolArray | None = None
    """For each row id, whether it is one of `rows`. None if no row was removed."""
    additive_model: AdditiveModel | None = None


@dataclass(frozen=True, slots=True, eq=False)
class FittedState[IndexT: SearchIndex = Index]:
    """Everything that `fit` learns. It is immutable, so threads and estimators may share it.

    Invariant: the index never returns a row whose weight is 0.
    """

    encoder: TableEncoder
    index: IndexT
    targets: Targets | None = None
    row_weights: Float64Array | None = None
    input_format: dict[str, object] | None = None
    """How the command line read the training file. The library only stores it."""
    constraints: FittedConstraints | None = None
    """Every search must go through `add_constraints`, because the index does not know them."""
    adjustment: Adjustment | None = None
    """Set if the model was fitted with `weights="adjusted"`."""
    predictor_cache: PredictorCache = field(default_factory=PredictorCache, init=False, repr=False)

    def encode_queries(self, X: object, estimator_name: str) -> Matrix | None:
        """Convert `X` to the matrix that the index takes. None, a self-query, stays None."""
        if X is None:
            return None
        encoder = self.encoder
        if encoder.metric_name == "precomputed":
            _validate_graph_format(X)
        return encoder.encode(X, estimator_name)

    def add_constraints(self, params: SearchParams, X: object, estimator_name: str) -> SearchParams:
        """Return `params` with the constraints, if there are any, for the queries `X`. None is a self-query."""
        constraints = self.constraints
        if constraints is None:
            return params
        if X is None:
            return constraints.restrict_search(params, None)
        query_columns = read_constraint_columns(X, self.encoder.layout, constraints.constraints, estimator_name)
        return constraints.restrict_search(params, query_columns)

    def count_queries(self, queries: Matrix | None) -> int:
        """Return the number of encoded queries, or of training rows for a self-query."""
        return self.index.live_count if queries is None else int(queries.shape[0])

    def export_contents(self: FittedState[Index]) -> StateContents:
        rows, model = self.index.get_rows(), None if self.adjustment is None else self.adjustment.model
        return StateContents(self.encoder, rows, self.targets, self.row_weights, self.constraints, None, model)

    def search_and_reduce(
        self: FittedState[Index],
        queries: Matrix | None,
        params: SearchParams,
        reduce_func: ReduceFunc,
        n_jobs: int | None,
        progress: ProgressCallback | None = None,
        votes: Sequence[Vote] = (),
    ) -> Array:
        """Apply `reduce_func` to each query's neighbors, in bounded memory.

        If `reduce_func` reads the rows beyond the k nearest only through `votes`, large ties may be summed.
        """
        index = self.index
        adder = get_tie_adder(votes)
        if adder is None:
            return index.search_and_reduce(queries, params, reduce_func, n_jobs, progress)
        return TieSearch(index, queries, params, adder, n_jobs).reduce_results(reduce_func, progress)

    def stream(
        self: FittedState[Index],
        queries: Matrix | None,
        params: SearchParams,
        chunk_callback: ChunkCallback,
        n_jobs: int | None,
        progress: ProgressCallback | None,
        votes: Sequence[Vote],
    ) -> None:
        """Pass each chunk's result to `chunk_callback`. `votes` is as in `search_and_reduce`."""
        adder = get_tie_adder(votes)
        if adder is None:
            self.index.stream(queries, params, chunk_callback, n_jobs, progress)
        else:
            TieSearch(self.index, queries, params, adder, n_jobs).stream_results(chunk_callback, progress)


class StateOwner:
    """The base of every object that holds a `FittedState`: the in-memory estimators and the trees."""

    _fitted: FittedState | None = None

    def _get_state(self) -> FittedState:
        state = self._fitted
        if state is None:
            raise make_not_fitted_error(self)
        return state


class TrainingData(NamedTuple):
    """Encoded training rows that are not indexed yet."""

    encoder: TableEncoder
    rows: Matrix
    metric: Metric
    algorithm: str
    constraints: FittedConstraints | None = None

    def refit_distance(self, params: FitParams) -> TrainingData:
        """Return the same rows, with the metric and the scaling of `params` fitted to them."""
        metric = params.resolve_metric()
        encoder = replace(self.encoder, metric_name=metric.name).refit_scaling(self.rows, params.get_scale(metric))
        return self._replace(encoder=encoder, metric=fit_metric(metric, encoder, self.rows))

    def apply_feature_weights(self, weights: Float64Array | None) -> TrainingData:
        """Return the same rows, with one weight for each matrix column."""
        encoder = replace(self.encoder, feature_weights=weights)
        return self._replace(encoder=encoder.refit_scaling(self.rows, encoder.scale))

    def build_state(
        self,
        targets: Targets | None,
        row_weights: Float64Array | None,
        n_jobs: int | None,
        expected_k: int = DEFAULT_EXPECTED_K,
    ) -> FittedState:
        return build_state(
            self.encoder,
            self.rows,
            self.metric,
            targets,
            row_weights,
            self.algorithm,
            n_jobs,
            expected_k,
            constraints=self.constraints,
        )


def fit_state(
    X: object, params: FitParams, targets: Targets | None = None, row_weights: Float64Array | None = None
) -> FittedState:
    """Fit an encoder to `X`, index the rows, and learn from the targets what `params` requests."""
    data = encode_training_data(X, params, targets)
    if params.adjusts_targets:
        validate_adjustable(data.metric, data.rows)
    if params.learns_weights:
        validate_learnable(data.metric, data.rows, targets)
        assert targets is not None
        unweighted = data.apply_feature_weights(None).encoder if isinstance(X, StateOwner) else data.encoder
        group_ids = None if data.constraints is None else data.constraints.get_group_ids()
        row_ids = None if group_ids is None else np.flatnonzero(group_ids >= 0)
        weights = learn_feature_weights(
            unweighted,
            data.rows,
            data.metric,
            targets,
            row_weights,
            params.n_jobs,
            row_ids=row_ids,
            group_ids=group_ids,
        )
        data = data.apply_feature_weights(weights)
    expected_k = get_expected_k(params.n_neighbors, data.rows.shape[0])
    state = data.build_state(targets, row_weights, params.n_jobs, expected_k)
    if not params.adjusts_targets or targets is None:
        return state
    return add_adjustment(state, fit_additive_model(data.encoder, data.rows, targets, row_weights), data.rows)


def add_adjustment(state: FittedState, model: AdditiveModel | None, rows: Matrix) -> FittedState:
    """Return a newly built state of `rows` with the residuals of `model`, if there is one."""
    if model is None:
        return state
    assert state.targets is not None
    return replace(state, adjustment=make_adjustment(model, rows, state.targets))


def encode_training_data(X: object, params: FitParams, targets: Targets | None) -> TrainingData:
    """Fit an encoder to `X`, with no feature weights if they are to be learned.

    If `X` is a fitted estimator or tree, its encoder, rows, constraints, metric and algorithm are used instead.
    """
    source_state = X._fitted if isinstance(X, StateOwner) else None
    if source_state is not None:
        contents = source_state.export_contents()
        encoder, rows, constraints = contents.encoder, contents.rows, contents.constraints
        metric, algorithm = source_state.index.metric, source_state.index.algorithm
        if params.constraint_features and constraints is None:
            raise ValueError(f"{', '.join(params.constraint_features)} needs a table as X, not a fitted estimator.")
    else:
        metric, algorithm = params.resolve_metric(), params.algorithm
        if metric.name == "precomputed":
            _validate_graph_format(X)
        encoder, rows = fit_encoder(
            X,
            metric_name=metric.name,
            scale=params.get_scale(metric),
            missing=params.missing,
            categorical_features=params.categorical_features,
            feature_weights=None if params.learns_weights else params.feature_weights,
            ignore_features=_get_ignore_features(params.ignore_features, metric),
            constraint_features=params.constraint_features,
        )
        constraints = fit_constraints(X, encoder.layout, params.constraint_features)
        metric = fit_metric(metric, encoder, rows)
    _validate_row_count(rows, targets)
    if algorithm in _TREE_ALGORITHMS and not isinstance(rows, np.ndarray):
        # This is scikit-learn's wording, for warning filters that match the message.
        warnings.warn("cannot use tree with sparse input: using brute force", stacklevel=5)
        algorithm = "brute"
    return TrainingData(encoder, rows, metric, algorithm, constraints)


def build_state(
    encoder: TableEncoder,
    rows: Matrix,
    metric: Metric,
    targets: Targets | None,
    row_weights: Float64Array | None,
    algorithm: str,
    n_jobs: int | None,
    expected_k: int = DEFAULT_EXPECTED_K,
    input_format: dict[str, object] | None = None,
    constraints: FittedConstraints | None = None,
) -> FittedState:
    """Index rows that `encoder` has already encoded."""
    _validate_row_count(rows, targets)
    eligible = get_eligibility(row_weights)
    index = Index(
        rows, metric, encoder.scaling, algorithm=algorithm, eligible=eligible, expected_k=expected_k, n_jobs=n_jobs
    )
    return FittedState(encoder, index, targets, row_weights, input_format, constraints)


def get_eligibility(row_weights: Float64Array | None) -> BoolArray | None:
    """Return which rows may be neighbors, or None if all may."""
    return None if row_weights is None or row_weights.all() else row_weights > 0


def get_input_weights(encoder: TableEncoder) -> Float64Array:
    """Return the feature weight of each input column, with 0 for one that is not a feature."""
    weights = np.zeros(encoder.layout.input_count)
    weights[encoder.layout.source_indices] = 1 if encoder.feature_weights is None else encoder.feature_weights
    return weights


def resolve_n_neighbors(n_neighbors: object, row_count: int) -> int:
    """Return the k that `n_neighbors` means for `row_count` training rows.

    An invalid value is returned unchanged, for `make_knn_params` to reject.
    """
    if isinstance(n_neighbors, np.integer):  # arithmetic on a narrow NumPy integer would overflow
        return int(n_neighbors)
    if is_one_of(n_neighbors, ("sqrt",)):
        return round(sqrt(row_count))
    return cast(int, n_neighbors)


def get_expected_k(n_neighbors: object, row_count: int) -> int:
    """Return the k for which the planner optimizes an index."""
    return DEFAULT_EXPECTED_K if n_neighbors is None else resolve_n_neighbors(n_neighbors, row_count)


def _get_ignore_features(ignore_features: object, metric: Metric) -> object:
    """Disable "auto" under a metric that refers to columns by position, because removing one would shift the others."""
    is_positional = metric.name in ("precomputed", "callable", "haversine") or any(map(np.ndim, metric.params.values()))
    return None if is_positional and is_one_of(ignore_features, ("auto",)) else ignore_features


def _validate_row_count(rows: Matrix, targets: Targets | None) -> None:
    if targets is not None and targets.row_count != rows.shape[0]:
        raise ValueError(
            f"Found inconsistent numbers of samples: X has {rows.shape[0]} rows and y has {targets.row_count}."
        )


def _validate_graph_format(X: object) -> None:
    """In a distance graph an explicit zero is an exact match, and these sparse formats drop or add explicit zeros."""
    if hasattr(X, "tocsr") and hasattr(X, "format") and X.format in ("bsr", "dia", "dok"):
        raise TypeError(f"A {X.format} graph is not supported due to its handling of explicit zeros. Use CSR.")
