"""Votes, which reduce a rectangular or ragged search result to predictions.

Each prediction takes two steps. The first (`compute_mode`, `compute_proba`, `compute_mean`) returns an array with one
row per query, and can run on any chunk in any thread. The second (`decode_labels`, `finalize_proba`, `finalize_mean`)
formats the whole batch and emits each warning once. `predict` performs both steps.

In the second step, `stacklevel` means what it would if the caller passed it to `warnings.warn`.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from math import isnan

import numpy as np

from knn_fast._kernels import reduction
from knn_fast._metrics import Metric
from knn_fast._prediction.neighbor_weights import Weights, compute_distance_weights, compute_named_weights
from knn_fast._prediction.targets import ClassTargets, RegressionTargets
from knn_fast._prediction.tie_sums import MIN_SUMMED_TIE_SIZE, SummedResult, TieAdder, TieSums
from knn_fast._search import PackedResult, RaggedResult, RectangularResult, SearchResult, unpack_result
from knn_fast._typing import Array, BoolArray, Float64Array, Int64Array
from knn_fast._utils.validation import is_one_of, validate_param
lazy from knn_fast._prediction.infinite_distances import clip_infinite_distances, compute_clipped_weights

# The distances, row ids, query offsets, weights and summed ties that the compiled votes take. The first may be
# the data of a packed result, which holds the next two.
type _VoteInput = tuple[
    Float64Array | bytearray,
    Int64Array | None,
    Int64Array | None,
    Float64Array | None,
    tuple[TieSums, Float64Array | None] | None,
]


@dataclass(slots=True)
class BaseVote[TargetsT: (ClassTargets, RegressionTargets)]:
    """An entry of a search result at infinite distance, such as padding, is not a neighbor and does not vote.

    Every other row id must be a valid index in `targets`: the compiled loops do not check it.
    """

    targets: TargetsT
    row_weights: Float64Array | None = None
    weights: Weights = "uniform"
    radius: float | None = None
    """Set for a radius search. It is the bandwidth of the weight kernel."""
    temperature: float = 1.0
    counts_infinite_distances: bool = False
    """See `Metric.counts_infinite_distances`."""
    deferred_k: int | None = field(default=None, kw_only=True)
    """Set by `defer_ties_to_vote`: a result has every row, and only the k nearest and their ties vote."""
    sums_ties: bool = field(default=False, kw_only=True)
    """Set by `enable_tie_sums`: a large last tie votes through exact sums."""
    needs_squares: bool = field(default=False, kw_only=True)
    """Set it before a search for `compute_mean` with `return_std`."""

    def compute_neighbor_weights(
        self, result: SearchResult, tie_counts: Int64Array | None = None
    ) -> Float64Array | None:
        """Return unnormalized weights with the shape of `result.row_ids`, or None if all are equal.

        `tie_counts` is the size of each query's last tie if `result` may omit some of its rows, and otherwise 0.
        """
        return self._apply_row_weights(self._compute_distance_weights(result, tie_counts), result)

    def compute_totals(self, result: SearchResult) -> Float64Array:
        """Return three columns: each query's neighbor count, their total weight, and the size of its summed tie."""
        neighbors = result if type(result) is SummedResult else result.to_ragged()
        *_, weights, summed_ties = self._prepare_input(neighbors)
        distances, query_count = neighbors.distances, neighbors.query_count
        pair_queries = np.arange(query_count).repeat(np.diff(neighbors.query_offsets))
        is_separate = distances < np.inf
        tie_counts, tie_weights = np.zeros(query_count, np.int64), np.zeros(query_count)
        if summed_ties is not None:
            sums, distance_weights = summed_ties
            tie_counts = sums.row_counts
            is_summed = tie_counts > 0
            finite_counts = np.bincount(pair_queries[is_separate], minlength=query_count)
            last_pairs = neighbors.query_offsets[:-1] + finite_counts - 1
            is_separate &= ~is_summed[pair_queries] | (distances < distances[last_pairs[pair_queries]])
            digit_queries = np.arange(query_count).repeat(np.diff(sums.offsets))
            tie_weights += np.bincount(digit_queries, sums.digits * (sums.slots == 0), query_count)
            if distance_weights is not None:
                tie_weights[is_summed] *= distance_weights[last_pairs[is_summed]]
        separate_queries = pair_queries[is_separate]
        counts = np.bincount(separate_queries, minlength=query_count)
        totals = np.bincount(separate_queries, None if weights is None else weights[is_separate], query_count)
        return np.column_stack([counts + tie_counts, totals + tie_weights, tie_counts])

    def _can_prepare(self) -> bool:
        is_uniform = is_one_of(self.weights, ("uniform",)) and self.row_weights is None
        return is_uniform and self.targets.is_single_output and not self.counts_infinite_distances

    def _compute_distance_weights(
        self, result: SearchResult, tie_counts: Int64Array | None = None
    ) -> Float64Array | None:
        if self.weights == "uniform" or self.weights is None:
            return None
        if self.counts_infinite_distances:
            return compute_clipped_weights(self.weights, result, self.radius, self.temperature)
        offsets = None if isinstance(result, RectangularResult) else result.query_offsets
        return compute_distance_weights(
            self.weights, result.distances, offsets, self.radius, self.temperature, tie_counts
        )

    def _apply_row_weights(self, distance_weights: Float64Array | None, result: SearchResult) -> Float64Array | None:
        if self.row_weights is None:
            return distance_weights
        weights = self.row_weights.take(result.row_ids)
        if distance_weights is not None:
            weights *= distance_weights
        return weights

    def _prepare_input(self, result: SearchResult | PackedResult) -> _VoteInput:
        if (
            type(result) is PackedResult
            and type(self.weights) is str
            and self.row_weights is None
            and not self.counts_infinite_distances
            and (result.max_neighbor_count < MIN_SUMMED_TIE_SIZE or not self.sums_ties)
        ):
            if self.weights == "uniform":
                return result.data, None, None, None, None
            kernel_weights = compute_named_weights(self.weights, result.data, None, self.radius, self.temperature)
            return result.data, None, None, kernel_weights, None
        result = unpack_result(result)
        if self.counts_infinite_distances:
            result = clip_infinite_distances(result, self.deferred_k)
        elif (
            len(result.row_ids) >= MIN_SUMMED_TIE_SIZE
            and self.sums_ties
            and type(result) is RaggedResult
            and reduction.get_max_neighbor_count(result.query_offsets) >= MIN_SUMMED_TIE_SIZE
        ):
            result = TieAdder(self.targets, self.row_weights, self.needs_squares).sum_large_ties(result)
        if type(result) is SummedResult:
            distance_weights = self._compute_distance_weights(result, result.tie_sums.row_counts)
            weights = self._apply_row_weights(distance_weights, result)
            return result.distances, result.row_ids, result.query_offsets, weights, (result.tie_sums, distance_weights)
        weights = None if self.weights == "uniform" else self._compute_distance_weights(result)
        if self.row_weights is not None:
            weights = self._apply_row_weights(weights, result)
        offsets = result.query_offsets if type(result) is RaggedResult else None
        return result.distances, result.row_ids, offsets, weights, None


@dataclass(slots=True)
class ClassVote(BaseVote[ClassTargets]):
    """Predicts the class with the largest total weight."""

    tie_break: str = "label"
    outlier_labels: Sequence[object] | None = None
    """For each output, the label of a query with no neighbors. If None, such a query raises an error."""

    def predict(self, result: SearchResult) -> Array:
        return self.decode_labels(self.compute_mode(result))

    def prepare(self) -> reduction.PreparedClassVote | None:
        """Return a compiled `predict` for packed results that have no large tie, or None if there is none."""
        labels = self.targets.classes[0]
        if not self._can_prepare() or labels.dtype.hasobject or not is_one_of(self.tie_break, ("label", "nearest")):
            return None
        classes = (np.ascontiguousarray(labels),)
        return reduction.PreparedClassVote(self.targets.codes, classes, self.tie_break == "nearest")

    def compute_mode(self, result: SearchResult | PackedResult) -> Int64Array:
        """Return the predicted class codes, in the shape of the predictions, with -1 for a query with no neighbors."""
        if self.tie_break != "label":
            validate_param("tie_break", self.tie_break)
        distances, row_ids, query_offsets, weights, summed_ties = self._prepare_input(result)
        targets = self.targets
        return reduction.compute_mode(
            distances,
            row_ids,
            query_offsets,
            weights,
            summed_ties,
            targets.codes,
            targets.classes,
            targets.is_single_output,
            self.tie_break == "nearest",
        )

    def compute_proba(self, result: SearchResult | PackedResult) -> Float64Array:
        """Return the class probabilities of all outputs, concatenated along axis 1. All are 0 without neighbors."""
        distances, row_ids, query_offsets, weights, summed_ties = self._prepare_input(result)
        targets = self.targets
        return reduction.compute_proba(
            distances, row_ids, query_offsets, weights, summed_ties, targets.codes, targets.classes
        )

    def decode_labels(self, predicted_codes: Int64Array, *, stacklevel: int = 2) -> Array:
        """Return the labels for the result of `compute_mode`."""
        classes = self.targets.classes
        is_single_output = self.targets.is_single_output
        if _get_minimum(predicted_codes) < 0:
            first_output_codes = predicted_codes if is_single_output else predicted_codes[:, 0]
            outlier_labels = self._get_outlier_labels(first_output_codes < 0, stacklevel + 1)
            if outlier_labels is not None:  # append each as the last class, which code -1 selects
                classes = tuple(
                    np.append(output_classes, np.asarray(label))
                    for output_classes, label in zip(classes, outlier_labels, strict=True)
                )
        if is_single_output:
            return classes[0][predicted_codes]
        labels = [output_classes[codes] for output_classes, codes in zip(classes, predicted_codes.T, strict=True)]
        return np.stack(labels, axis=1)

    def finalize_proba(self, proba: Float64Array, *, stacklevel: int = 2) -> Float64Array | list[Float64Array]:
        """Format the result of `compute_proba` for `predict_proba`: a list if there are several outputs.

        The rows of queries with no neighbors are overwritten in `proba`.
        """
        if self.targets.is_single_output and not reduction.has_zero_sum_row(proba):
            return proba
        proba_by_output = self._split_outputs(proba)
        has_no_neighbors = np.einsum("ij->i", proba) == 0  # faster than `any` along a short axis
        outlier_labels = self._get_outlier_labels(has_no_neighbors, stacklevel + 1)
        for output_index, label in enumerate(outlier_labels or ()):
            proba_by_output[output_index][has_no_neighbors] = self.targets.classes[output_index] == label
        if self.targets.is_single_output:
            return proba
        return [np.ascontiguousarray(output_proba) for output_proba in proba_by_output]

    def _split_outputs(self, proba: Float64Array) -> list[Float64Array]:
        """Return a view of each output's columns."""
        if self.targets.is_single_output:
            return [proba]
        class_offsets = accumulate(map(len, self.targets.classes), initial=0)
        return [proba[:, start:stop] for start, stop in pairwise(class_offsets)]

    def _get_outlier_labels(self, has_no_neighbors: BoolArray | np.bool_, stacklevel: int) -> Sequence[object] | None:
        """Return `outlier_labels`, or None if every query has a neighbor."""
        if not has_no_neighbors.any():
            return None
        if self.outlier_labels is None:
            message = f"No neighbors found for test samples {np.flatnonzero(has_no_neighbors)}"
            if self.radius is None:
                raise ValueError(
                    f"{message}: no qualifying training row is at a finite distance from them. "
                    "Set outlier_label to the class that they should get. A CV estimator has no such parameter, so "
                    "fit a KNeighborsClassifier with its best_params_."
                )
            raise ValueError(
                f"{message} within radius {self.radius}. "
                "Use a larger radius, or set outlier_label to the class that they should get."
            )
        for classes, label in zip(self.targets.classes, self.outlier_labels, strict=True):
            if label not in classes:
                message = f"Outlier label {label} is not in training classes, so outliers have probability 0 for each."
                warnings.warn(message, stacklevel=stacklevel + 1)
        return self.outlier_labels


@dataclass(slots=True)
class MeanVote(BaseVote[RegressionTargets]):
    """Predicts the weighted mean of the neighbors' values."""

    def predict(
        self, result: SearchResult, return_std: bool = False
    ) -> Float64Array | tuple[Float64Array, Float64Array]:
        return self.finalize_mean(self.compute_mean(result, return_std))

    def prepare(self) -> reduction.PreparedMeanVote | None:
        """See `ClassVote.prepare`."""
        return reduction.PreparedMeanVote(self.targets.values) if self._can_prepare() else None

    def compute_mean(self, result: SearchResult | PackedResult, return_std: bool = False) -> Float64Array:
        """Return one column of means per output, then with `return_std` one column of standard deviations per output.

        Both are NaN for a query with no neighbors.
        """
        assert not return_std or self.needs_squares or not self.sums_ties
        distances, row_ids, query_offsets, weights, summed_ties = self._prepare_input(result)
        return reduction.compute_mean(
            distances, row_ids, query_offsets, weights, summed_ties, self.targets.values, return_std
        )

    def finalize_mean(
        self, moments: Float64Array, *, stacklevel: int = 2
    ) -> Float64Array | tuple[Float64Array, Float64Array]:
        """Format the result of `compute_mean` for `predict`: the means, or the means and the standard deviations."""
        if isnan(_get_minimum(moments)):
            # This is scikit-learn's wording, for warning filters that match the message.
            scope = "that qualify and are at a finite distance" if self.radius is None else "within specified radius"
            message = f"One or more samples have no neighbors {scope}; predicting NaN."
            warnings.warn(message, stacklevel=stacklevel + 1)
        targets = self.targets
        if moments.shape[1] == targets.values.shape[1]:
            return moments.ravel() if targets.is_single_output else moments
        mean, std = np.hsplit(moments, 2)
        if targets.is_single_output:
            return mean.flatten(), std.flatten()
        return mean.copy(), std.copy()


type Vote = ClassVote | MeanVote


def _get_minimum(values: Array) -> float:
    """Return the smallest value, NaN if one is NaN, or 0 if there are none. `min` would slow a one-row prediction."""
    size = values.size
    minimum: float = values.item(values.argmin() if size > 1 else 0) if size else 0
    return minimum


def enable_tie_sums(vote: Vote, metric: Metric) -> None:
    """Configure the vote of a search with ties. A weight function needs every row, and format 1 adds row by row."""
    vote.sums_ties = not (metric.adds_ties_in_order or metric.counts_infinite_distances or callable(vote.weights))


def get_tie_adder(votes: Sequence[Vote]) -> TieAdder | None:
    """Return the adder for `votes`, which share targets and row weights, or None unless all of them sum ties."""
    if not votes or not all(vote.sums_ties for vote in votes):
        return None
    return TieAdder(votes[0].targets, votes[0].row_weights, votes[0].needs_squares)
