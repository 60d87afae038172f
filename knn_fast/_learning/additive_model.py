"""An additive model of the targets: a sum of one function of each column. `weights="adjusted"` uses its differences."""

from typing import NamedTuple

import numpy as np

from knn_fast._kernels import reduction
from knn_fast._learning.row_order import compute_row_order, order_row_ids, sample_row_ids
from knn_fast._prediction import ClassTargets, Targets
from knn_fast._preprocessing import TableEncoder
from knn_fast._preprocessing.scaling import find_constant_columns
from knn_fast._search import compute_offsets
from knn_fast._typing import Array, BoolArray, Float64Array, Int64Array, Matrix

# The sample has as many rows as keep rows * columns * `count_target_columns` within a limit.
MIN_SAMPLE_ROWS = 2000
MAX_SAMPLE_ROWS = 10_000
MAX_SAMPLE_PRODUCTS = 2**21
INTERVAL_COUNT = 32  # between the knots of a numeric term, which are rounded quantiles
# A knot is stored, so it must not be the value of a row, which may be removed later. See `_round_quantiles`.
CELLS_PER_INTERVAL = 8
MIN_CELL_ULPS = 1024
KNOT_CELL_FRACTION = (3 - 5**0.5) / 2  # irrational, so that no knot is a round number
# Short first steps divide an effect among correlated columns, where full steps would give it to the first.
BACKFITTING_STEPS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.0, 1.0)
MIN_LR_STATISTIC = 3.0  # of the likelihood-ratio test in `Backfitting.update_terms`
SHRINKAGE = 0.85  # a factor on all effects, because the neighbors' targets already hold a part of each
MAX_BLOCK_VALUES = 2**17  # converted to float64 at a time
MIN_RELATIVE_ROW_WEIGHT = 1e-9  # keeps the pivots of the normal equations positive


class AdditiveModel(NamedTuple):
    """It has no intercept, because only differences between rows are used. See additive_terms.pyx for the terms."""

    knots: Float64Array
    knot_offsets: Int64Array
    """Delimits the knots of each matrix column. A column without an effect has none."""
    effects: Float64Array
    """An array row for each knot, with the columns of `expand_targets`."""
    categorical_mask: BoolArray

    def compute_effects(self, rows: Matrix) -> Float64Array:
        """Return the sum of the terms for each encoded row."""
        totals = np.zeros((rows.shape[0], self.effects.shape[1]))
        mask = self.categorical_mask.view(np.uint8)
        block_size = max(MAX_BLOCK_VALUES // rows.shape[1], 1)
        for start in range(0, len(totals), block_size):
            block = slice(start, start + block_size)
            values = rows[block] if isinstance(rows, np.ndarray) else rows[block].toarray()  # queries may be sparse
            values = np.ascontiguousarray(values, np.float64)
            reduction.add_term_effects(values, self.knots, self.knot_offsets, mask, self.effects, totals[block])
        return totals

    def select_knots(self, is_kept: BoolArray) -> AdditiveModel:
        """Return the model with only the given knots. A term that keeps no knot but NaN is dropped."""
        kept_counts = np.diff(compute_offsets(is_kept)[self.knot_offsets])
        is_kept = is_kept & (kept_counts > 1).repeat(np.diff(self.knot_offsets))
        knot_offsets = compute_offsets(is_kept)[self.knot_offsets]
        return self._replace(knots=self.knots[is_kept], knot_offsets=knot_offsets, effects=self.effects[is_kept])


def count_target_columns(targets: Targets) -> int:
    """Return the number of columns of `expand_targets`."""
    return sum(map(len, targets.classes)) if isinstance(targets, ClassTargets) else targets.output_count


def expand_targets(targets: Targets) -> Float64Array:
    """Return a regressor's values, or the indicator of each class of each output."""
    if not isinstance(targets, ClassTargets):
        return targets.values
    pairs = zip(targets.classes, targets.codes.T, strict=True)
    return np.hstack([codes[:, None] == np.arange(len(classes)) for classes, codes in pairs], dtype=np.float64)


def get_categorical_mask(encoder: TableEncoder) -> BoolArray:
    mask = encoder.scaling.categorical_mask
    return np.zeros(encoder.column_count, bool) if mask is None else mask


def fit_additive_model(
    encoder: TableEncoder,
    rows: Array,
    targets: Targets,
    row_weights: Float64Array | None,
    row_ids: Int64Array | None = None,
    row_order: Int64Array | None = None,
) -> AdditiveModel:
    """Fit the encoded `rows` in `row_ids`, or all if it is None. The encoder's scaling and weights have no effect.

    `row_order` is the result of `compute_row_order`, if the caller has it.
    """
    if row_order is None:
        row_order = compute_row_order(rows, targets, row_weights)
    sample_size = MAX_SAMPLE_PRODUCTS // (encoder.column_count * count_target_columns(targets))
    sample_size = min(max(sample_size, MIN_SAMPLE_ROWS), MAX_SAMPLE_ROWS)
    row_ids = sample_row_ids(order_row_ids(row_order, row_ids, row_weights), sample_size, np.random.default_rng(0))
    # The codes of large integers are renumbered when rows are removed, and are not quantities.
    is_used = np.ones(encoder.column_count, bool)
    is_used[[column for column, schema in encoder.encoded_columns.items() if schema.large_integers]] = False
    weights = np.ones(len(row_ids)) if row_weights is None else row_weights[row_ids]
    fit = AdditiveFit(rows[row_ids], get_categorical_mask(encoder), targets.select_rows(row_ids), weights, is_used)
    return fit.fit_model()


class AdditiveFit:
    """One fit to a sample of rows with positive weights. Columns where `is_used` is false get no term."""

    def __init__(
        self, rows: Array, categorical_mask: BoolArray, targets: Targets, row_weights: Array, is_used: BoolArray
    ) -> None:
        columns = np.ascontiguousarray(rows.T, np.float64)
        minimum, maximum = np.fmin.reduce(columns, 1, initial=np.inf), np.fmax.reduce(columns, 1, initial=-np.inf)
        self._has_term = is_used & ~find_constant_columns(minimum, maximum)
        self._categorical_mask = categorical_mask
        columns, is_categorical = columns[self._has_term], categorical_mask[self._has_term]
        knots = list(map(_select_knots, np.sort(columns), is_categorical, strict=True))
        self._knots = np.concatenate([np.empty(0), *knots])
        self._knot_counts = np.zeros(len(is_used), np.int64)
        self._knot_counts[self._has_term] = list(map(len, knots))
        values, self._target_units = _standardize_targets(targets)
        self._effects = np.zeros((len(values), len(self._knots)))
        free_output_count = len(values) - targets.output_count * isinstance(targets, ClassTargets)
        self._backfitting = None
        if len(knots) and free_output_count:
            self._backfitting = reduction.Backfitting(
                columns,
                self._knots,
                compute_offsets(self._knot_counts[self._has_term]),
                is_categorical.view(np.uint8),
                values,
                _normalize_row_weights(row_weights),
                free_output_count,
                self._effects,
            )

    def compute_marginal_lr_statistics(self) -> Float64Array:
        """Return each column's statistic if its term were the only one. It must precede `fit_model`."""
        return self._update_terms(0)

    def fit_model(self) -> AdditiveModel:
        for step in BACKFITTING_STEPS:
            lr_statistics = self._update_terms(step)
        effects = np.ascontiguousarray(self._effects.T * (SHRINKAGE * self._target_units))
        model = AdditiveModel(self._knots, compute_offsets(self._knot_counts), effects, self._categorical_mask)
        return model.select_knots((lr_statistics > MIN_LR_STATISTIC).repeat(self._knot_counts))

    def _update_terms(self, step: float) -> Float64Array:
        lr_statistics = np.zeros(len(self._has_term))
        if self._backfitting is not None:
            term_lr_statistics = lr_statistics[self._has_term]
            self._backfitting.update_terms(step, MIN_LR_STATISTIC, term_lr_statistics)
            lr_statistics[self._has_term] = term_lr_statistics
        return lr_statistics


def _select_knots(sorted_values: Float64Array, is_categorical: bool) -> Float64Array:
    """Return the distinct categories or rounded quantiles of a column, followed by NaN."""
    values = sorted_values[: sorted_values.searchsorted(np.nan)]
    if not is_categorical:
        quantiles = values[np.arange(INTERVAL_COUNT + 1) * (len(values) - 1) // INTERVAL_COUNT]
        values = _round_quantiles(np.unique(quantiles))
    return np.concatenate([np.unique(values), [np.nan]])


def _round_quantiles(quantiles: Float64Array) -> Float64Array:
    """Replace each of two or more ascending values by a fixed point of its cell in a coarse grid.

    The cell's width is the largest power of two that fits `CELLS_PER_INTERVAL` times between the value and the nearest
    other one. The minimum and the maximum move outward by a cell, so that the results enclose all values.
    """
    with np.errstate(over="ignore", invalid="ignore"):  # building the index rejects infinite values
        gaps = np.diff(quantiles / CELLS_PER_INTERVAL)
        max_widths = np.minimum(np.concatenate([gaps[:1], gaps]), np.concatenate([gaps, gaps[-1:]]))
        max_widths = np.fmax(max_widths, MIN_CELL_ULPS * np.spacing(np.abs(quantiles) / 2))
        widths = np.ldexp(0.5, np.frexp(max_widths)[1])
        cells = np.floor(quantiles / widths)
        cells[0] -= 1
        cells[-1] += 1
        limit = np.finfo(np.float64).max
        return np.asarray(((cells + KNOT_CELL_FRACTION) * widths).clip(-limit, limit))


def _standardize_targets(targets: Targets) -> tuple[Float64Array, Float64Array]:
    """Return an array row for each column of `expand_targets`, and the units in which it is expressed."""
    values = np.array(expand_targets(targets).T, order="C")
    if isinstance(targets, ClassTargets) or not targets.row_count:
        return values, np.ones(len(values))
    magnitudes = np.abs(values).max(axis=1, keepdims=True)
    values /= np.where(magnitudes > 0, magnitudes, 1)  # so that their squares cannot overflow
    deviations = values.std(axis=1, keepdims=True)
    values /= np.where(deviations > 0, deviations, 1)
    return values, (magnitudes * deviations)[:, 0]


def _normalize_row_weights(row_weights: Array) -> Float64Array:
    """Scale the weights so that their sum is the effective sample size."""
    weights = (row_weights.astype(np.float64) / row_weights.max()).clip(MIN_RELATIVE_ROW_WEIGHT)
    return np.asarray(weights * (weights.sum() / np.square(weights).sum()))
