"""Adding rows to a fitted state, and removing rows from it. Each function returns a new state."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from knn_fast._learning.additive_model import count_target_columns
from knn_fast._learning.adjustment import Adjustment, drop_retired_knots, make_adjustment, remap_classes
from knn_fast._metrics import Metric
from knn_fast._metrics.registry import COMPILED_METRICS
from knn_fast._model.constraints import FittedConstraints
from knn_fast._model.state import FittedState, StateContents, add_adjustment, build_state, get_eligibility
from knn_fast._prediction import ClassTargets, Targets
from knn_fast._prediction.target_updates import (
    ClassCounts,
    compute_new_row_weights,
    count_classes,
    merge_classes,
    remove_class_rows,
)
from knn_fast._preprocessing import TableEncoder
from knn_fast._preprocessing.column_data import MISSING_CODE
from knn_fast._preprocessing.constraint_columns import read_constraint_columns
from knn_fast._preprocessing.dictionary_updates import (
    CodeCounts,
    add_code_counts,
    drop_retired_codes,
    encode_new_rows,
    has_dictionaries,
    retire_unused_codes,
)
from knn_fast._search.segmented_index import SegmentedIndex
from knn_fast._typing import Array, BoolArray, Int64Array
from knn_fast._utils.array_appender import ArrayAppender


class NewRows(NamedTuple):
    """The arguments of `add_rows`, with `y` encoded."""

    X: object
    targets: Targets | None = None
    sample_weight: object = None
    class_weight: object = None


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class UpdatedState(FittedState[SegmentedIndex]):
    """Targets, residuals, row weights and constraints are indexed by row id. A removed row's entries are arbitrary."""

    code_counts: CodeCounts
    class_counts: ClassCounts
    target_appender: ArrayAppender = field(default_factory=ArrayAppender)
    weight_appender: ArrayAppender = field(default_factory=ArrayAppender)
    residual_appender: ArrayAppender = field(default_factory=ArrayAppender)

    def export_contents(self) -> StateContents:
        index = self.index
        row_ids, rows = index.get_live_row_ids(), index.get_rows()
        encoder, is_live = drop_retired_codes(self.encoder, rows), None
        if index.live_count < index.row_count:
            encoder = _drop_unused_origin(encoder)
            is_live = np.zeros(index.row_count, bool)
            is_live[row_ids] = True
        return StateContents(
            encoder=encoder,
            rows=rows,
            targets=None if self.targets is None else self.targets.select_rows(row_ids),
            row_weights=None if self.row_weights is None else self.row_weights[row_ids],
            constraints=None if self.constraints is None else self.constraints.take(row_ids),
            is_live=is_live,
            additive_model=None if self.adjustment is None else drop_retired_knots(self.adjustment.model, self.encoder),
        )

    def __reduce__(self) -> tuple[Callable[..., FittedState], tuple[object, ...]]:
        index = self.index
        arguments = self.export_contents(), index.metric, index.requested_algorithm, index.expected_k, self.input_format
        return _rebuild_state, arguments


def add_rows(state: FittedState, new_rows: NewRows, n_jobs: int | None, estimator_name: str) -> FittedState:
    """Return a state that also has `new_rows`, with the next row ids."""
    state = _make_updatable(state)
    encoder, rows = encode_new_rows(state.encoder, new_rows.X, estimator_name)
    row_count = int(rows.shape[0])
    targets, class_counts, new_targets, new_weights = state.targets, state.class_counts, new_rows.targets, None
    if targets is not None and new_targets is not None:
        _validate_new_targets(new_targets, row_count, targets.output_count)
    if row_count == 0:
        return state
    if isinstance(targets, ClassTargets) and isinstance(new_targets, ClassTargets):
        targets, class_counts, new_targets = merge_classes(targets, class_counts, new_targets)
    if new_targets is not None:
        new_weights = compute_new_row_weights(new_targets, new_rows.sample_weight, new_rows.class_weight)
    constraints = state.constraints
    if constraints is not None:
        new_columns = read_constraint_columns(new_rows.X, encoder.layout, constraints.constraints, estimator_name)
        new_columns = tuple(old.parse_text(new) for old, new in zip(constraints.columns, new_columns, strict=True))
        constraints = FittedConstraints.concatenate([constraints.columns, new_columns])
    index = state.index.add_rows(rows, get_eligibility(new_weights), encoder.scaling, n_jobs)

    adjustment = _update_adjustment_classes(state, state.index, targets)
    if adjustment is not None and new_targets is not None:
        new_residuals = make_adjustment(adjustment.model, rows, new_targets).residuals
        adjustment = adjustment._replace(residuals=state.residual_appender.append(adjustment.residuals, new_residuals))
    if targets is not None and new_targets is not None:
        targets = targets.with_array(state.target_appender.append(targets.get_array(), new_targets.get_array()))
    row_weights = state.row_weights
    if row_weights is not None or new_weights is not None:
        row_weights = state.weight_appender.append(
            np.ones(state.index.row_count) if row_weights is None else row_weights,
            np.ones(row_count) if new_weights is None else new_weights,
        )
    return replace(
        state,
        encoder=encoder,
        index=index,
        targets=targets,
        row_weights=row_weights,
        constraints=constraints,
        adjustment=adjustment,
        code_counts=add_code_counts(state.code_counts, encoder, rows),
        class_counts=class_counts,
    )


def remove_rows(state: FittedState, row_ids: object, n_jobs: int | None) -> FittedState:
    """Return a state without the given rows, and without the categories and classes that only they had."""
    state = _make_updatable(state)
    removed_ids = _validate_row_ids(row_ids, state.index.row_count)
    index = state.index.remove_rows(removed_ids, n_jobs)
    encoder, code_counts = state.encoder, state.code_counts
    if code_counts:
        code_counts = add_code_counts(code_counts, encoder, state.index.get_rows(removed_ids), sign=-1)
        encoder = retire_unused_codes(encoder, code_counts)
    targets, class_counts = state.targets, state.class_counts
    if isinstance(targets, ClassTargets):
        targets, class_counts = remove_class_rows(targets, class_counts, removed_ids)
    return replace(
        state,
        encoder=encoder,
        index=index,
        targets=targets,
        adjustment=_update_adjustment_classes(state, index, targets),
        code_counts=code_counts,
        class_counts=class_counts,
    )


def restore_row_ids(state: FittedState, is_live: BoolArray) -> FittedState:
    """Give the rows of a newly built state the ids at which `is_live` is true."""
    updated_state = _make_updatable(state)
    targets, row_weights, constraints = state.targets, state.row_weights, state.constraints
    if constraints is not None:
        columns = [
            replace(column, codes=_scatter(column.codes, is_live, MISSING_CODE)) for column in constraints.columns
        ]
        constraints = FittedConstraints(tuple(columns))
    adjustment = state.adjustment
    if adjustment is not None:
        adjustment = adjustment._replace(residuals=_scatter(adjustment.residuals, is_live, 0))
    return replace(
        updated_state,
        adjustment=adjustment,
        index=SegmentedIndex.from_index(state.index, get_eligibility(row_weights), is_live),
        targets=None if targets is None else targets.with_array(_scatter(targets.get_array(), is_live, 0)),
        row_weights=None if row_weights is None else _scatter(row_weights, is_live, 0),
        constraints=constraints,
    )


def _make_updatable(state: FittedState) -> UpdatedState:
    if isinstance(state, UpdatedState):
        return state
    index, encoder, targets = state.index, state.encoder, state.targets
    if index.metric.name == "precomputed":
        raise ValueError(
            "add_rows and remove_rows do not support metric='precomputed', because every query has a column for each "
            "training row. Fit again, or exclude rows with row_mask."
        )
    return UpdatedState(
        encoder=encoder,
        index=SegmentedIndex.from_index(index, get_eligibility(state.row_weights)),
        targets=targets,
        row_weights=state.row_weights,
        input_format=state.input_format,
        constraints=state.constraints,
        adjustment=state.adjustment,
        code_counts=add_code_counts({}, encoder, index.get_rows()) if has_dictionaries(encoder) else {},
        class_counts=count_classes(targets) if isinstance(targets, ClassTargets) else (),
    )


def _update_adjustment_classes(state: FittedState, index: SegmentedIndex, targets: Targets | None) -> Adjustment | None:
    """Return the adjustment of `state` for the rows of `index`, whose `targets` may have gained or lost classes."""
    adjustment, old_targets = state.adjustment, state.targets
    if adjustment is None or not isinstance(targets, ClassTargets) or not isinstance(old_targets, ClassTargets):
        return adjustment
    if count_target_columns(targets) == count_target_columns(old_targets):
        return adjustment
    model, row_ids = remap_classes(adjustment.model, old_targets, targets), index.get_live_row_ids()
    residuals = np.zeros((index.row_count, count_target_columns(targets)))
    residuals[row_ids] = make_adjustment(model, index.get_rows(), targets.select_rows(row_ids)).residuals
    return Adjustment(model, residuals)


def _rebuild_state(
    contents: StateContents, metric: Metric, algorithm: str, expected_k: int, input_format: dict[str, object] | None
) -> FittedState:
    state = build_state(
        contents.encoder, contents.rows, metric, contents.targets, contents.row_weights, algorithm, None, expected_k
    )
    state = replace(state, input_format=input_format, constraints=contents.constraints)
    state = add_adjustment(state, contents.additive_model, contents.rows)
    return state if contents.is_live is None else restore_row_ids(state, contents.is_live)


def _drop_unused_origin(encoder: TableEncoder) -> TableEncoder:
    """The origin of minmax scaling is the value of some row. A metric of differences does not read it."""
    definition, scaling = COMPILED_METRICS.get(encoder.metric_name), encoder.scaling
    if scaling.origin is None or definition is None or definition.bound != "norm":
        return encoder
    return replace(encoder, scaling=scaling._replace(origin=np.zeros_like(scaling.origin)))


def _scatter(live_values: Array, is_live: BoolArray, fill_value: int) -> Array:
    values = np.full((len(is_live), *live_values.shape[1:]), fill_value, live_values.dtype)
    values[is_live] = live_values
    return values


def _validate_new_targets(new_targets: Targets, row_count: int, output_count: int) -> None:
    if new_targets.row_count != row_count:
        raise ValueError(
            f"Found inconsistent numbers of samples: X has {row_count} rows and y has {new_targets.row_count}."
        )
    if row_count and new_targets.output_count != output_count:
        raise ValueError(f"y has {new_targets.output_count} outputs, but the model was fitted with {output_count}.")


def _validate_row_ids(row_ids: object, row_count: int) -> Int64Array:
    """Return the distinct ids in ascending order."""
    array = np.asarray(list(row_ids) if isinstance(row_ids, set | frozenset) else row_ids)
    if array.size and array.dtype.kind not in "iu":
        advice = " Convert a mask with numpy.flatnonzero." if array.dtype == bool else ""
        raise TypeError(f"row_ids must hold integers, but has dtype {array.dtype}.{advice}")
    distinct_ids = np.unique(array)
    if len(distinct_ids) and not 0 <= distinct_ids[0] <= distinct_ids[-1] < row_count:
        invalid_id = distinct_ids[0] if distinct_ids[0] < 0 else distinct_ids[-1]
        raise ValueError(f"row_ids has {invalid_id}, but the model's row ids are from 0 to {row_count - 1}.")
    return distinct_ids.astype(np.int64)
