"""One fold under one metric and scale: a single search, whose result serves every k and weight function."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import batched
from typing import Any, Literal, Self

import numpy as np

from knn_fast._kernels import reduction
from knn_fast._model.state import FittedState, resolve_n_neighbors
from knn_fast._model_selection.grid import Grid
from knn_fast._prediction import ClassTargets, ClassVote, MeanVote, Targets, Vote, enable_tie_sums, get_tie_adder
from knn_fast._prediction.tie_sums import SummedResult, TieAdder
from knn_fast._search import (
    QuerySelection,
    RaggedResult,
    RectangularResult,
    RowFilter,
    SearchParams,
    SearchResult,
    compute_offsets,
    make_knn_params,
    select_finite_neighbors,
)
from knn_fast._typing import Array, Float64Array, Int64Array, Matrix, ProgressCallback

type PredictionKind = Literal["codes", "proba", "true_class_proba", "means"]

# The maximum size of the temporary arrays with which one thread applies the votes to a block of queries.
MAX_BLOCK_VALUES = 2**18
# Predictions for several outputs or classes that exceed this size are computed for a few values of k at a time.
MAX_PREDICTION_VALUES = 2**21

_VOTE_METHODS: dict[PredictionKind, Callable[[Any, SearchResult], Array]] = {
    "codes": ClassVote.compute_mode,
    "proba": ClassVote.compute_proba,
    "true_class_proba": ClassVote.compute_proba,
    "means": MeanVote.compute_mean,
}
# Under a kernel or a callable, a neighbor's weight may depend on k.
_WEIGHTS_INDEPENDENT_OF_K = (None, "uniform", "distance", "inverse_square", "softmax")


@dataclass(kw_only=True)
class Evaluation[TargetsT: Targets]:
    """The predictions of all candidates for some test rows, computed on first use.

    Axis 0 of a prediction is the test row. Axis 1 is the candidate, ordered by k and then by weight function.
    """

    y_true: TargetsT
    score_weights: Float64Array | None
    grid: Grid
    progress: ProgressCallback | None
    _predictions: dict[PredictionKind, Array] = field(default_factory=dict, init=False)

    def predict_codes(self) -> Int64Array:
        return self._predict("codes")

    def predict_proba(self) -> Float64Array:
        return self._predict("proba")

    def predict_true_class_proba(self) -> Float64Array:
        """Return the probability of each row's true class, without storing those of the other classes."""
        return self._predict("true_class_proba")

    def predict_means(self) -> Float64Array:
        return self._predict("means")

    def split_by_k(self, prediction_width: int) -> Iterator[Self]:
        """Yield evaluations for consecutive values of k, whose predictions each have a bounded size.

        `prediction_width` is the number of values that a scorer reads for one row and candidate.
        """
        k_values = self.grid.n_neighbors
        values_per_k = self.y_true.row_count * len(self.grid.weights) * prediction_width
        batch_size = max(MAX_PREDICTION_VALUES // values_per_k, 1)
        if prediction_width == 1 or batch_size >= len(k_values) or not self._prepare_split(prediction_width):
            yield self
            return
        progress = self.progress
        for batch in batched(k_values, batch_size, strict=False):
            yield replace(self, grid=self.grid._replace(n_neighbors=list(batch)), progress=progress)
            progress = None

    def _prepare_split(self, prediction_width: int) -> bool:
        """Compute what the batches of `split_by_k` share. Return whether splitting saves memory."""
        return True

    def _predict(self, kind: PredictionKind) -> Array:
        if kind not in self._predictions:
            self._predictions[kind] = self._compute_predictions(kind)
            self.progress = None  # count each test row once, even if a scorer calls two methods
        return self._predictions[kind]

    def _compute_predictions(self, kind: PredictionKind) -> Array:
        raise NotImplementedError


@dataclass(kw_only=True)
class FoldEvaluation[TargetsT: Targets](Evaluation[TargetsT]):
    """The predictions of one fitted state."""

    state: FittedState
    queries: Matrix | None
    """The encoded test rows, or None for leave-one-out."""
    row_filter: RowFilter | None = None
    """Excludes each query and its copies, if the queries are training rows. It must leave each at least k rows."""
    votes: list[Vote]
    """One for each weight function."""
    include_ties: bool
    n_jobs: int | None
    neighbors: SearchResult | None = None
    """The stored search result that batches of k share. If None, neighbors are streamed and never stored."""

    def __post_init__(self) -> None:
        if self.include_ties:
            for vote in self.votes:
                enable_tie_sums(vote, self.state.index.metric)

    def _resolve_k_values(self) -> list[int]:
        return [resolve_n_neighbors(k, self.state.index.eligible_count) for k in self.grid.n_neighbors]

    def _make_search_params(self, k: int) -> SearchParams:
        params = make_knn_params(k, self.include_ties)
        if self.row_filter is None:
            return params
        return params._replace(row_filter=self.row_filter, pads_result=not self.include_ties)

    def _prepare_split(self, prediction_width: int) -> bool:
        k_values = self._resolve_k_values()
        neighbor_values = 2 * max(k_values)  # a distance and a row id for each neighbor
        if neighbor_values >= len(k_values) * len(self.votes) * prediction_width:
            return False
        params = self._make_search_params(max(k_values))
        if self.include_ties:
            counts = self.state.search_and_reduce(self.queries, params, _count_neighbors, self.n_jobs, None, self.votes)
            if 2 * counts.mean() >= len(k_values) * len(self.votes) * prediction_width:
                return False
        self.neighbors = self.state.index.search(self.queries, params, self.n_jobs, self.progress)
        return True

    def _compute_predictions(self, kind: PredictionKind) -> Array:
        k_values = self._resolve_k_values()
        params = self._make_search_params(max(k_values))
        block_size = max(MAX_BLOCK_VALUES // self._count_values_per_query(kind, k_values), 1)

        def predict_blocks(result: SearchResult, true_codes: Array | None = None) -> Array:
            blocks = []
            for start in range(0, max(result.query_count, 1), block_size):
                stop = start + block_size
                block = self._apply_votes(kind, _slice_result(result, start, stop), k_values)
                if true_codes is not None:
                    block = block[np.arange(len(block)), :, true_codes[start:stop]]
                blocks.append(block)
            return blocks[0] if len(blocks) == 1 else np.concatenate(blocks)

        true_codes = self.y_true.get_array()[:, 0] if kind == "true_class_proba" else None
        if self.neighbors is not None:
            return predict_blocks(self.neighbors, true_codes)
        if true_codes is None:
            return self.state.search_and_reduce(
                self.queries, params, predict_blocks, self.n_jobs, self.progress, self.votes
            )
        proba = np.empty((len(true_codes), len(k_values) * len(self.votes)))

        def store_chunk(selection: QuerySelection, result: SearchResult) -> None:
            proba[selection] = predict_blocks(result, true_codes[selection])

        self.state.stream(self.queries, params, store_chunk, self.n_jobs, self.progress, self.votes)
        return proba

    def _count_values_per_query(self, kind: PredictionKind, k_values: list[int]) -> int:
        """Return the size of the largest array in `_apply_votes`, for one query."""
        targets = self.y_true
        candidate_count = len(k_values) * len(self.votes)
        if not isinstance(targets, ClassTargets):  # running means gather the targets of all neighbors
            return max(candidate_count, *k_values) * targets.output_count
        return candidate_count * (targets.output_count if kind == "codes" else sum(map(len, targets.classes)))

    def _apply_votes(self, kind: PredictionKind, result: SearchResult, k_values: list[int]) -> Array:
        result = _try_make_rectangular(result, max(k_values))
        running_votes = [
            vote for vote in self.votes if isinstance(vote, MeanVote) and vote.weights in _WEIGHTS_INDEPENDENT_OF_K
        ]
        is_finite_rectangle = isinstance(result, RectangularResult) and result.distances.max(initial=0) < np.inf
        if is_finite_rectangle and len(running_votes) == len(self.votes):
            prefix = RectangularResult(result.distances[:, : max(k_values)], result.row_ids[:, : max(k_values)])
            means = np.stack([_compute_running_means(vote, prefix, k_values) for vote in running_votes], axis=2)
            query_count, k_count, vote_count, output_count = means.shape
            return means.reshape(query_count, k_count * vote_count, output_count)
        vote_method = _VOTE_METHODS[kind]
        predictions: list[Array] = []
        predictions_by_size: dict[int, list[Array]] = {}  # within large ties, several k have the same neighbors
        adder = get_tie_adder(self.votes)
        min_complete_k = np.inf  # from this k on, every neighbor in `result` votes
        for k in k_values:
            neighbors = result if k >= min_complete_k else _truncate_result(result, k)
            size = neighbors.row_ids.size
            if size == result.row_ids.size:
                min_complete_k = min(min_complete_k, k)
            if size not in predictions_by_size:
                if adder is not None and isinstance(neighbors, RaggedResult):
                    neighbors = _sum_truncated_result(adder, result, neighbors)
                predictions_by_size[size] = [vote_method(vote, neighbors) for vote in self.votes]
            predictions += predictions_by_size[size]
        table = np.array(predictions).swapaxes(0, 1)
        if result.distances.max(initial=0) == np.inf:
            has_no_neighbors = _count_neighbors(select_finite_neighbors(result)) == 0
            table[has_no_neighbors] = self._predict_without_features(kind)
        return table

    def _predict_without_features(self, kind: PredictionKind) -> Array:
        """Return the uniform vote of all training rows, so that a test row with no neighbor has a valid score."""
        vote = replace(self.votes[0], weights="uniform")
        row_ids = np.arange(vote.targets.row_count, dtype=np.int64)[None]
        return _VOTE_METHODS[kind](vote, RectangularResult(np.zeros(row_ids.shape), row_ids))


@dataclass(kw_only=True)
class PooledEvaluation[TargetsT: Targets](Evaluation[TargetsT]):
    """The out-of-fold predictions of all rows. Each row must be a test row of exactly one fold."""

    test_ids: list[Int64Array]
    """Those of each fold."""
    evaluate_folds: Callable[[Grid, ProgressCallback | None], Iterable[Evaluation[TargetsT]]]
    """Fits and yields the folds one at a time."""

    def _compute_predictions(self, kind: PredictionKind) -> Array:
        pooled = None
        for test_ids, evaluation in zip(self.test_ids, self.evaluate_folds(self.grid, self.progress), strict=True):
            predictions = evaluation._predict(kind)
            if pooled is None:
                pooled = np.empty((self.y_true.row_count, *predictions.shape[1:]), predictions.dtype)
            pooled[test_ids] = predictions
        assert pooled is not None
        return pooled


def _count_neighbors(result: SearchResult) -> Int64Array:
    """For a query with a summed tie, the count includes the listed rows of that tie twice."""
    counts = np.diff(result.to_ragged().query_offsets)
    return counts + result.tie_sums.row_counts if isinstance(result, SummedResult) else counts


def _slice_result(result: SearchResult, start: int, stop: int) -> SearchResult:
    """Return the neighbors of the queries from `start` to `stop`."""
    if isinstance(result, RectangularResult):
        return RectangularResult(result.distances[start:stop], result.row_ids[start:stop])
    offsets = result.query_offsets[start : stop + 1]
    entries = slice(offsets[0], offsets[-1])
    sliced = RaggedResult(result.distances[entries], result.row_ids[entries], offsets - offsets[0])
    if isinstance(result, SummedResult):
        return SummedResult.from_result(sliced, result.tie_sums.slice_entries(start, stop))
    return sliced


def _try_make_rectangular(result: SearchResult, k: int) -> SearchResult:
    """If each query has `k` neighbors and none are tied, return a rectangular result, whose prefixes are views."""
    if type(result) is not RaggedResult or (np.diff(result.query_offsets) != k).any():
        return result
    distances = result.distances.reshape(-1, k)
    if (distances[:, 1:] == distances[:, :-1]).any():
        return result
    return RectangularResult(distances, result.row_ids.reshape(-1, k))


def _truncate_result(result: SearchResult, k: int) -> SearchResult:
    """Return the result of a search for a smaller `k`. Neighbors are totally ordered, so it is a prefix of `result`."""
    if isinstance(result, RectangularResult):
        return RectangularResult(result.distances[:, :k], result.row_ids[:, :k])
    return RaggedResult(*reduction.truncate_neighbors(result.distances, result.row_ids, result.query_offsets, k))


def _sum_truncated_result(adder: TieAdder, result: SearchResult, truncated: RaggedResult) -> RaggedResult:
    """Sum the large ties of `truncated`. A query that still has its last tie from `result` keeps those sums."""
    if not isinstance(result, SummedResult):
        return adder.sum_large_ties(truncated)
    sums = result.tie_sums
    finite_counts = np.diff(compute_offsets(result.distances < np.inf)[result.query_offsets])
    has_last_tie = np.diff(truncated.query_offsets) >= finite_counts
    return adder.sum_large_ties(truncated, sums._replace(row_counts=np.where(has_last_tie, sums.row_counts, 0)))


def _compute_running_means(vote: MeanVote, result: RectangularResult, k_values: list[int]) -> Float64Array:
    """Return the mean for every k from prefix sums. They add in the order of `compute_mean`, so are bit-identical."""
    terms = vote.targets.values.take(result.row_ids, axis=0)
    weights = vote.compute_neighbor_weights(result)
    last_indices = np.subtract(k_values, 1)
    if weights is None:
        weight_sums = last_indices + 1.0
    else:
        terms *= weights[:, :, None]
        weight_sums = weights.cumsum(axis=1).take(last_indices, axis=1)
    term_sums = terms.cumsum(axis=1).take(last_indices, axis=1)
    return np.asarray(term_sums / weight_sums[..., None])
