"""The `cv` parameter: the partition of the rows into training and test sets."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from knn_fast._model_selection.types import CrossValidator, RandomState
from knn_fast._prediction import ClassTargets, Targets
from knn_fast._typing import Int64Array


@dataclass(frozen=True, slots=True, eq=False)
class Fold:
    train_ids: Int64Array
    test_ids: Int64Array


def make_folds(
    cv: CrossValidator,
    X: object,
    y: object,
    targets: Targets,
    groups: ArrayLike | None,
    random_state: RandomState,
    original_ids: Int64Array | None = None,
) -> list[Fold] | None:
    """Return the folds, or None to leave out one row or one group at a time. For `original_ids` see `assign_folds`."""
    if cv is None:
        return None
    if isinstance(cv, int | Integral):
        group_ids = None if groups is None else factorize_groups(groups, targets.row_count)
        group_count = targets.row_count if group_ids is None else int(group_ids.max()) + 1
        fold_count = int(cv)
        if not 2 <= fold_count <= group_count:
            count_name = "n_samples" if groups is None else "n_groups"
            raise ValueError(f"cv must be between 2 and {count_name}={group_count}; got cv={fold_count}.")
        row_order = np.arange(targets.row_count)  # by position, as in scikit-learn, so that two tables can share folds
        fold_indices = assign_folds(fold_count, targets, row_order, group_ids, original_ids, random_state)
        return [select_fold(fold_indices, fold_index) for fold_index in range(fold_indices.max() + 1)]
    if isinstance(cv, str | type) or not (hasattr(cv, "split") or isinstance(cv, Iterable)):
        raise ValueError(f"cv must be None, a number of folds, a splitter or (train, test) pairs, not {cv!r}.")
    row_ids = np.arange(targets.row_count)
    splits = cv.split(X, y, groups) if hasattr(cv, "split") else cv
    folds = [Fold(_select_row_ids(row_ids, train), _select_row_ids(row_ids, test)) for train, test in splits]
    if not folds or not all(len(fold.train_ids) and len(fold.test_ids) for fold in folds):
        raise ValueError("cv must yield at least one fold, and each fold needs rows to train on and rows to test.")
    return folds


def _select_row_ids(row_ids: Int64Array, selection: ArrayLike) -> Int64Array:
    """Resolve indices or a boolean mask. An empty list has a float dtype, which cannot be used as an index."""
    indices = np.asarray(selection)
    return row_ids[indices] if len(indices) else row_ids[:0]


def select_fold(fold_indices: Int64Array, fold_index: int) -> Fold:
    is_test = fold_indices == fold_index
    return Fold(np.flatnonzero(~is_test), np.flatnonzero(is_test))


def assign_folds(
    fold_count: int,
    targets: Targets,
    row_order: Int64Array,
    group_ids: Int64Array | None,
    original_ids: Int64Array | None,
    random_state: RandomState,
) -> Int64Array:
    """Return each row's fold index. The groups, or else the ids in `row_order`, are shuffled and assigned round-robin.

    Without `group_ids` the folds are stratified by class, and each row goes to the fold of its entry in `original_ids`.
    """
    generator = np.random.default_rng(random_state)
    if group_ids is None:
        group_ids = np.arange(targets.row_count) if original_ids is None else original_ids
        group_order = generator.permutation(row_order[group_ids[row_order] == row_order])
        if isinstance(targets, ClassTargets):  # round-robin over rows sorted by class stratifies the folds
            group_order = group_order[np.lexsort(targets.codes[group_order].T)]
    else:
        group_order = generator.permutation(int(group_ids.max()) + 1)
    fold_by_group = np.empty(targets.row_count, np.int64)
    fold_by_group[group_order] = np.arange(len(group_order)) % fold_count
    return fold_by_group[group_ids]


def factorize_groups(groups: ArrayLike, row_count: int) -> Int64Array:
    """Return the index of each row's group among the distinct groups."""
    if np.shape(groups) != (row_count,):
        raise ValueError(f"groups has shape {np.shape(groups)}, but there are {row_count} rows.")
    try:
        return np.unique(np.asarray(groups), return_inverse=True)[1]
    except TypeError as error:
        raise ValueError(f"groups must be of one type, with no missing value: {error}.") from None
