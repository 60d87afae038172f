"""Which rows are scored, which rows vote for them, and which rows the weights for them are learned from."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil
from numbers import Integral
from typing import Any

import numpy as np

from knn_fast._learning.copies import find_originals
from knn_fast._learning.row_order import compute_row_order, order_row_ids, sample_row_ids
from knn_fast._model_selection.folds import Fold, assign_folds, factorize_groups, make_folds, select_fold
from knn_fast._prediction import ClassTargets, Targets, compute_row_weights
from knn_fast._typing import Float64Array, Int64Array, Matrix

PART_COUNT = 3

MAX_LEAVE_ONE_OUT_ROWS = 10_000  # above this, tuning scores a holdout sample
MIN_ROWS_PER_HOLDOUT_ROW = 5
HOLDOUT_ROWS = 10_000
MAX_HOLDOUT_ROWS = 50_000
MIN_HOLDOUT_MINORITY_ROWS = 200  # a holdout sample grows until it has this many rows outside the largest class

MIN_SCREENING_TEST_ROWS = 100
SCREENING_TEST_ROWS = 500
MAX_SCREENING_TEST_ROWS = 2000
MAX_SCREENING_TRAIN_ROWS = 10_000


@dataclass(frozen=True, slots=True)
class FitInputs:
    """The arguments of `fit`, and the weights that follow from them."""

    X: object
    y: object
    groups: Any
    targets: Targets
    sample_weight: Float64Array | None
    class_weight: object

    def compute_row_weights(self, row_ids: Int64Array | None = None) -> Float64Array | None:
        """Return the weights that a fit on the rows `row_ids`, or on all rows, gives them."""
        if row_ids is None:
            return compute_row_weights(self.targets, self.sample_weight, self.class_weight)
        sample_weight = select_weights(self.sample_weight, row_ids)
        return compute_row_weights(self.targets.select_rows(row_ids), sample_weight, self.class_weight)


def select_weights(weights: Float64Array | None, row_ids: Int64Array) -> Float64Array | None:
    return None if weights is None else weights[row_ids]


class ValidationPlan:
    """The folds of one fit.

    Learning weights for every row or group of ``cv=None`` would take too long. Instead the rows are divided into a few
    parts, and a row is scored with the weights that were learned from the other parts (cross-fitting).
    """

    def __init__(self, inputs: FitInputs, rows: Matrix, params: dict[str, Any], allows_holdout: bool) -> None:
        cv, targets = params["cv"], inputs.targets
        self._targets = targets
        self._random_state = params["random_state"]
        self.row_weights = inputs.compute_row_weights()
        self._is_eligible = np.ones(targets.row_count, bool) if self.row_weights is None else self.row_weights > 0
        self.eligible_count = int(self._is_eligible.sum())

        # One row or one small group has no meaningful R², F1 or AUC, so their predictions are scored together.
        self.is_pooled = cv is None
        self._has_splitter = not self.is_pooled and not isinstance(cv, Integral)
        self.group_ids = None if inputs.groups is None else factorize_groups(inputs.groups, targets.row_count)
        self.row_order = compute_row_order(rows, targets, self.row_weights, self.group_ids)
        self.original_ids = None
        """The first occurrence of each row in `row_order`, if some rows are copies that must be held out together."""
        if inputs.groups is None and not self._has_splitter:
            self.original_ids = find_originals(rows, targets, self.row_order, params["n_jobs"])
        self.folds = make_folds(cv, inputs.X, inputs.y, targets, inputs.groups, self._random_state, self.original_ids)
        """None for leave-one-out and leave-one-group-out, which are one search of all rows."""
        self.held_out_keys = self.original_ids if self.group_ids is None else self.group_ids
        """Without folds, rows that have the same key do not vote for each other. None if each row has its own."""
        if self.is_pooled and self.group_ids is not None and not self.group_ids.any():
            raise ValueError("groups must have at least 2 distinct values; got 1.")

        self._part_count = PART_COUNT
        is_leave_one_out = self.is_pooled and self.group_ids is None
        self.is_holdout = is_leave_one_out and allows_holdout and self.eligible_count > MAX_LEAVE_ONE_OUT_ROWS
        if self.is_holdout:
            self._part_count = max(self.eligible_count // _get_holdout_size(targets), MIN_ROWS_PER_HOLDOUT_ROW)
            self.folds = [select_fold(self.part_indices, 0)]

    @cached_property
    def part_indices(self) -> Int64Array:
        """Each row's part. A group, or a row and its copies, is in one part. A holdout sample is part 0."""
        return assign_folds(
            self._part_count, self._targets, self.row_order, self.group_ids, self.original_ids, self._random_state
        )

    @property
    def scored_part_count(self) -> int:
        return 1 if self.is_holdout else int(self.part_indices.max()) + 1

    def list_learning_rows(self) -> list[Int64Array | None]:
        """Return the ids of the rows outside each scored part, and last None, which stands for all rows."""
        return [*(np.flatnonzero(self.part_indices != index) for index in range(self.scored_part_count)), None]

    @cached_property
    def max_k(self) -> int:
        """The largest k for which every test row has enough neighbors."""
        if self.folds is not None:
            return min(int(self._is_eligible[fold.train_ids].sum()) for fold in self.folds)
        if self.held_out_keys is None:
            return self.eligible_count - 1
        return self.eligible_count - int(np.bincount(self.held_out_keys[self._is_eligible]).max(initial=0))

    @property
    def test_row_count(self) -> int:
        return self._targets.row_count if self.folds is None else sum(len(fold.test_ids) for fold in self.folds)

    @property
    def split_count(self) -> int:
        """The number of independent scores that a mean score is based on."""
        if self.folds is None:
            return self.eligible_count if self.group_ids is None else int(self.group_ids.max()) + 1
        return int(self._is_eligible[self.folds[0].test_ids].sum()) if self.is_holdout else len(self.folds)

    @cached_property
    def screening_fold(self) -> Fold | None:
        """A fold of bounded size for comparing distances, or None if too few rows could tell them apart.

        Under ``cv=None`` its test rows are in part 0. A splitter's own fold is used if it is large enough, because the
        splitter may keep related rows together.
        """
        fold = select_fold(self.part_indices, 0)
        if self._has_splitter and self.folds is not None and len(self.folds[-1].test_ids) >= MIN_SCREENING_TEST_ROWS:
            fold = self.folds[-1]
        train_ids = order_row_ids(self.row_order, fold.train_ids, self.row_weights)
        test_ids = order_row_ids(self.row_order, fold.test_ids, self.row_weights)
        if min(len(train_ids), len(test_ids)) < MIN_SCREENING_TEST_ROWS:
            return None
        is_large = self.eligible_count > MAX_LEAVE_ONE_OUT_ROWS
        test_count = MAX_SCREENING_TEST_ROWS if is_large else SCREENING_TEST_ROWS
        return Fold(_sample_ids(train_ids, MAX_SCREENING_TRAIN_ROWS), _sample_ids(test_ids, test_count))


def _sample_ids(row_ids: Int64Array, max_count: int) -> Int64Array:
    return sample_row_ids(row_ids, max_count, np.random.default_rng(0))


def _get_holdout_size(targets: Targets) -> int:
    if not isinstance(targets, ClassTargets):
        return HOLDOUT_ROWS
    minority_count = targets.row_count - int(np.bincount(targets.codes[:, 0]).max())
    required_count = ceil(MIN_HOLDOUT_MINORITY_ROWS * targets.row_count / max(minority_count, 1))
    return min(max(required_count, HOLDOUT_ROWS), MAX_HOLDOUT_ROWS)
