"""`feature_weights="learn"`: neighborhood components analysis with one weight for each feature.

Each round searches the neighbors of some rows under the current weights, and then takes Adam steps (Kingma and Ba,
2015) on the logarithms of the weights, to lower the loss of a softmax vote among those neighbors.
"""

from dataclasses import dataclass
from math import ceil

import numpy as np

from knn_fast._kernels import reduction
from knn_fast._learning.copies import find_originals
from knn_fast._learning.row_order import compute_row_order, order_row_ids, sample_row_ids
from knn_fast._learning.sample import LearningSample, make_learning_sample
from knn_fast._metrics import Metric, resolve_metric
from knn_fast._prediction import ClassTargets, Targets
from knn_fast._preprocessing import ColumnScaling, TableEncoder
from knn_fast._search import Index, RowFilter, RowKeys, SearchParams
from knn_fast._typing import Array, Float64Array, Int64Array, Matrix

LEARNABLE_POWERS = {"manhattan": 1, "gower": 1, "euclidean": 2, "sqeuclidean": 2, "nan_euclidean": 2}
"""The metrics that increase with a sum over the columns, and the power of a difference in that sum."""

MAX_SAMPLE_ROWS = 10_000
MIN_SAMPLE_ROWS = 3  # a row needs two neighbors to prefer one
ROUND_COUNT = 3
QUERIES_PER_ROUND = 640
STEPS_PER_ROUND = 20
BATCH_SIZE = 128
NEIGHBOR_COUNT = 32

INITIAL_ENERGY_RANGE = 3  # between a query's nearest and farthest neighbor; it sets the softmax temperature
LEARNING_RATE = 0.24
MOMENTUM_DECAY = 0.8
VARIANCE_DECAY = 0.95
ADAM_EPSILON = 1e-4
# Penalties on the ratio r of a weight to the common initial weight, each relative to the loss of one row.
DISPERSION_PENALTY = 0.5  # on the squared deviation of log(r) from its mean: with few rows, the weights stay similar
SPARSITY_PENALTY = 3  # on log(1 + r): it removes irrelevant features, and barely affects the important ones

# A feature without a marginal effect can matter only through an interaction. It starts at a lower weight, and has a
# penalty on log(r) in place of the dispersion penalty, which would keep every noise column in the distance.
UNSUPPORTED_INITIAL_LOG_RATIO = -1.5
UNSUPPORTED_PENALTY = 1
MIN_UNSUPPORTED_LOG_RATIO = -2  # if it ends below this, the feature is pruned
MAX_THRESHOLD_INCREASE = 1  # that threshold rises by `LearningSample.noise_log_odds`, up to this
PRUNED_LOG_RATIO = -8  # a weight of 0 could make most rows tie


def validate_learnable(metric: Metric, rows: Matrix, targets: Targets | None) -> None:
    """Raise a ValueError that names the reason why `feature_weights="learn"` is not possible, if there is one."""
    if targets is None:
        raise ValueError("feature_weights='learn' needs y, so only classifiers and regressors accept it.")
    if not isinstance(rows, np.ndarray):
        raise ValueError("feature_weights='learn' needs dense input, but X is sparse.")
    if metric.name not in LEARNABLE_POWERS:
        raise ValueError(
            f"feature_weights='learn' needs one of the metrics {list(LEARNABLE_POWERS)}; got {metric.name!r}."
        )
    if "w" in metric.params:
        raise ValueError("feature_weights='learn' cannot be combined with the weights in metric_params['w'].")


def learn_feature_weights(
    encoder: TableEncoder,
    rows: Array,
    metric: Metric,
    targets: Targets,
    row_weights: Float64Array | None,
    n_jobs: int | None,
    *,
    row_ids: Int64Array | None = None,
    group_ids: Int64Array | None = None,
    row_order: Int64Array | None = None,
) -> Float64Array:
    """Return a weight for each matrix column, for use with the scaling of `encoder`. The largest is 1.

    Only the rows in `row_ids` are read, or all if it is None. Rows with equal `group_ids` do not vote for each other.
    `row_order` is the result of `compute_row_order`, if the caller has it.
    """
    generator = np.random.default_rng(0)
    if row_order is None:
        row_order = compute_row_order(rows, targets, row_weights, group_ids)
    row_ids = sample_row_ids(order_row_ids(row_order, row_ids, row_weights), MAX_SAMPLE_ROWS, generator)
    if len(row_ids) >= MIN_SAMPLE_ROWS:
        original_ids = find_originals(rows[row_ids], targets.select_rows(row_ids), np.arange(len(row_ids)), n_jobs)
        if original_ids is not None:
            row_ids = row_ids[np.unique(original_ids)]
    if len(row_ids) < MIN_SAMPLE_ROWS:
        return np.ones(encoder.column_count)

    power = LEARNABLE_POWERS[metric.name]
    sample = make_learning_sample(encoder, rows, targets, row_weights, group_ids, row_ids, power)
    if not len(sample.column_indices) or sample.max_neighbor_count < MIN_SAMPLE_ROWS - 1:
        return np.ones(encoder.column_count)
    learner = _WeightLearner(sample, power, isinstance(targets, ClassTargets), generator, n_jobs)
    weights = np.zeros(encoder.column_count)
    weights[sample.column_indices] = learner.learn_factors() / sample.units
    return np.asarray(weights / weights.max())


@dataclass(slots=True)
class _Adam:
    """The optimizer's state. The learning rate falls linearly to 0 over the second half of the steps."""

    total_step_count: int
    step_count: int = 0
    momentum: Float64Array | float = 0.0
    variance: Float64Array | float = 0.0

    def compute_step(self, gradient: Float64Array) -> Float64Array:
        learning_rate = LEARNING_RATE * min(1, 2 * (1 - self.step_count / self.total_step_count))
        self.step_count += 1
        self.momentum = MOMENTUM_DECAY * self.momentum + (1 - MOMENTUM_DECAY) * gradient
        self.variance = VARIANCE_DECAY * self.variance + (1 - VARIANCE_DECAY) * gradient**2
        momentum = self.momentum / (1 - MOMENTUM_DECAY**self.step_count)
        deviation = np.sqrt(self.variance / (1 - VARIANCE_DECAY**self.step_count))
        return np.asarray(-learning_rate * momentum / (deviation + ADAM_EPSILON))


class _WeightLearner:
    def __init__(
        self,
        sample: LearningSample,
        power: int,
        is_classification: bool,
        generator: np.random.Generator,
        n_jobs: int | None,
    ) -> None:
        self._sample = sample
        self._power = power
        self._is_classification = is_classification
        self._generator = generator
        self._n_jobs = n_jobs
        self._row_count, column_count = sample.rows.shape
        self._neighbor_count = min(NEIGHBOR_COUNT, sample.max_neighbor_count)  # so no search result is padded
        self._group_keys = RowKeys(("different",), sample.group_ids.astype(np.int32)[:, None])
        self._padded_count = ceil(column_count / reduction.LOSS_COLUMN_MULTIPLE) * reduction.LOSS_COLUMN_MULTIPLE
        self._loss = reduction.SoftmaxLoss(
            self._pad_columns(sample.rows),
            self._pad_columns(np.where(sample.categorical_mask, 1, np.inf)),
            self._pad_columns(sample.missing_differences),
            sample.targets,
            sample.row_weights,
            is_classification,
            power == 2,
            self._neighbor_count,
        )
        self._optimizer = _Adam(ROUND_COUNT * STEPS_PER_ROUND)
        self._is_unsupported = np.bincount(sample.feature_indices, sample.lacks_marginal_effect) > 0
        if self._is_unsupported.all():
            self._is_unsupported[:] = False
        # For each feature, the logarithm of the ratio of its weight to `_initial_weight`.
        self._log_ratios = np.where(self._is_unsupported, UNSUPPORTED_INITIAL_LOG_RATIO, 0.0)
        self._initial_weight = 1.0
        self._mean_loss: float | None = None

    def learn_factors(self) -> Float64Array:
        """Return a factor on the differences in each column of the sample."""
        for round_index in range(ROUND_COUNT):
            query_ids = self._generator.permutation(self._row_count)[:QUERIES_PER_ROUND]
            distances, neighbor_ids = self._search_neighbors(query_ids)
            if round_index == 0:
                energy_range = np.ptp(distances**self._power, axis=1).mean()
                self._initial_weight = INITIAL_ENERGY_RANGE / max(energy_range, 1e-3)
            batch_size = min(BATCH_SIZE, len(query_ids))
            batches = np.arange(STEPS_PER_ROUND * batch_size).reshape(-1, batch_size) % len(query_ids)
            for batch in batches:
                gradient = self._compute_loss_gradient(query_ids[batch], neighbor_ids[batch])
                self._log_ratios += self._optimizer.compute_step(gradient + self._compute_penalty_gradient())
        threshold = MIN_UNSUPPORTED_LOG_RATIO + min(self._sample.noise_log_odds, MAX_THRESHOLD_INCREASE)
        self._log_ratios[self._is_unsupported & (self._log_ratios < threshold)] = PRUNED_LOG_RATIO
        return self._get_factors()

    def _get_factors(self) -> Float64Array:
        return np.asarray(np.exp(self._log_ratios / self._power)[self._sample.feature_indices])

    def _pad_columns(self, values: Array) -> Array:
        padded = np.zeros((*values.shape[:-1], self._padded_count), np.float32)
        padded[..., : values.shape[-1]] = values
        return padded

    def _search_neighbors(self, query_ids: Int64Array) -> tuple[Float64Array, Int64Array]:
        """Return each query's nearest rows outside its group."""
        sample, factors = self._sample, self._get_factors()
        scaling = ColumnScaling(
            factor=factors,
            categorical_mask=sample.categorical_mask,
            missing_distance=factors * sample.missing_differences,
        )
        metric = resolve_metric("minkowski", self._power)
        index = Index(sample.rows, metric, scaling, expected_k=self._neighbor_count, n_jobs=self._n_jobs)
        row_filter = RowFilter(None, self._group_keys, self._group_keys.keys[query_ids])
        params = SearchParams(self._neighbor_count, row_filter=row_filter, pads_result=True)
        result = index.search(sample.rows[query_ids], params, self._n_jobs)
        return result.distances, result.row_ids

    def _compute_loss_gradient(self, query_ids: Int64Array, neighbor_ids: Int64Array) -> Float64Array:
        """Return the gradient of the mean loss with respect to `_log_ratios`."""
        feature_indices = self._sample.feature_indices
        weights = self._initial_weight * np.exp(self._log_ratios)[feature_indices]
        column_gradient = np.zeros(self._padded_count, np.float32)
        loss = self._loss.add_gradient(query_ids, neighbor_ids, self._pad_columns(weights), column_gradient)
        gradient = np.bincount(feature_indices, weights * column_gradient[: len(weights)])
        if self._is_classification:
            return np.asarray(gradient / len(query_ids))
        # Half the logarithm of the squared error is a log-likelihood too, so the same penalties suit both tasks.
        self._mean_loss = loss if self._mean_loss is None else 0.9 * self._mean_loss + 0.1 * loss
        return np.asarray(gradient / (2 * self._mean_loss + 1e-12))

    def _compute_penalty_gradient(self) -> Float64Array:
        supported_ratios = self._log_ratios[~self._is_unsupported]
        dispersion = DISPERSION_PENALTY * (self._log_ratios - supported_ratios.sum() / len(supported_ratios))
        dispersion[self._is_unsupported] = UNSUPPORTED_PENALTY
        sparsity = 1 / (1 + np.exp(-self._log_ratios))
        return np.asarray((dispersion + SPARSITY_PENALTY * sparsity) / self._row_count)
