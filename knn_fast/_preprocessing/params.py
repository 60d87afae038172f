"""Validation of the parameters `scale`, `categorical_features`, `ignore_features` and `feature_weights`."""

from collections.abc import Iterable
from numbers import Integral
from typing import cast

import numpy as np

from knn_fast._preprocessing.table import TableSource
from knn_fast._typing import Float64Array
from knn_fast._utils.validation import is_one_of

SCALE_NAMES = ("minmax", "minmax_symmetric", "standard")


def validate_scale(scale: object, metric_name: str) -> str | None:
    """Return `scale` if it is valid for the metric."""
    if scale is None:
        return None
    if not isinstance(scale, str) or (scale != "auto" and scale not in SCALE_NAMES):
        raise ValueError(f"scale must be 'auto', None or one of {', '.join(map(repr, SCALE_NAMES))}; got {scale!r}.")
    if metric_name == "precomputed" and scale != "auto":
        raise ValueError(f"scale={scale!r} scales columns, but under metric='precomputed' X holds distances.")
    return scale


def resolve_scale(scale: str | None, metric_name: str, has_categories: bool) -> str | None:
    """Return `scale`, with "auto" replaced by the default for the metric and the column types."""
    if scale != "auto":
        return scale
    if metric_name in ("precomputed", "callable"):
        return None
    return "minmax" if has_categories or metric_name == "gower" else None


def resolve_categorical_features(categorical_features: object, table: TableSource) -> frozenset[int]:
    """Return the indices of the columns that `categorical_features` selects."""
    if categorical_features is None or is_one_of(categorical_features, ("from_dtype",)):
        return frozenset()
    if isinstance(categorical_features, str) or not np.iterable(categorical_features):
        raise ValueError(
            "categorical_features must be 'from_dtype', or a list of names, indices or booleans; "
            f"got {categorical_features!r}."
        )
    return resolve_column_indices(categorical_features, table, "categorical_features")


def resolve_ignore_features(ignore_features: object, table: TableSource, metric_name: str) -> frozenset[int]:
    """Return the indices of the columns that `ignore_features` lists. "auto" lists none."""
    if ignore_features is None or is_one_of(ignore_features, ("auto",)):
        return frozenset()
    if isinstance(ignore_features, str) or not np.iterable(ignore_features):
        raise ValueError(
            f"ignore_features must be None, 'auto', or a list of names, indices or booleans; got {ignore_features!r}."
        )
    indices = resolve_column_indices(ignore_features, table, "ignore_features")
    if indices and metric_name == "precomputed":
        raise ValueError("ignore_features applies to columns, but under metric='precomputed' X holds distances.")
    return indices


def resolve_column_indices(selection: object, table: TableSource, param_name: str) -> frozenset[int]:
    """Return the indices of the columns in `selection`, an iterable of names, indices or booleans."""
    keys = list(cast(Iterable[object], selection))
    if keys and all(isinstance(key, bool | np.bool_) for key in keys):
        if len(keys) != table.column_count:
            raise ValueError(f"{param_name} is a mask of {len(keys)} columns, but X has {table.column_count}.")
        return frozenset(column_index for column_index, is_selected in enumerate(keys) if is_selected)
    return frozenset(_resolve_column_index(key, table, param_name) for key in keys)


def resolve_feature_weights(feature_weights: object, table: TableSource, metric_name: str) -> Float64Array | None:
    """Return one weight per column. A column that a mapping omits has weight 1."""
    if feature_weights is None:
        return None
    if metric_name == "precomputed":
        raise ValueError("feature_weights applies to columns, but under metric='precomputed' X holds distances.")
    if hasattr(feature_weights, "items"):  # a mapping or a pandas.Series
        weight_by_index = {
            _resolve_column_index(key, table, "feature_weights"): weight for key, weight in feature_weights.items()
        }
        feature_weights = [weight_by_index.get(column_index, 1) for column_index in range(table.column_count)]
    try:
        weights = np.array(feature_weights, dtype=np.float64)
    except TypeError, ValueError:
        raise ValueError(f"feature_weights must be numbers; got {feature_weights!r}.") from None
    if weights.shape != (table.column_count,):
        raise ValueError(f"feature_weights has shape {weights.shape}, but X has {table.column_count} columns.")
    invalid_columns = np.flatnonzero(~np.isfinite(weights) | (weights < 0))
    if len(invalid_columns):
        column_index = int(invalid_columns[0])
        raise ValueError(
            "feature_weights must be finite and not negative, "
            f"but {table.describe_column(column_index)} has {weights[column_index]}."
        )
    if not weights.any():
        raise ValueError("feature_weights are all zero. At least one must be positive.")
    return weights


def _resolve_column_index(key: object, table: TableSource, param_name: str) -> int:
    """Return the non-negative index of the column whose name or index is `key`."""
    column_count = table.column_count
    if isinstance(key, str):
        if table.column_names is None:
            raise ValueError(f"{param_name} names column {key!r}, but X has no column names. Use column indices.")
        if key not in table.column_names:
            raise ValueError(f"{param_name} names column {key!r}, which X does not have.")
        return table.column_names.index(key)
    if isinstance(key, bool) or not isinstance(key, Integral) or not -column_count <= int(key) < column_count:
        raise ValueError(
            f"{param_name} contains {key!r}, which is not the name or index of one of {column_count} columns."
        )
    return int(key) % column_count
