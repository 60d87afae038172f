"""The additive model of `weights="adjusted"` as a document entry. The residuals are computed again from the rows."""

from typing import Any

import numpy as np

from knn_fast._learning.additive_model import AdditiveModel, count_target_columns, get_categorical_mask
from knn_fast._persistence.archive import Document, check_file_invariant
from knn_fast._prediction import Targets
from knn_fast._preprocessing import TableEncoder
from knn_fast._typing import Array

_DTYPES = {"knots": np.float64, "knot_offsets": np.int64, "effects": np.float64}


def serialize_additive_model(model: AdditiveModel) -> Document:
    return {"knots": model.knots, "knot_offsets": model.knot_offsets, "effects": model.effects}


def restore_additive_model(entry: Document, encoder: TableEncoder) -> AdditiveModel:
    """Rebuild the model from a trusted or validated entry."""
    arrays: dict[str, Array] = {key: np.ascontiguousarray(entry[key], dtype) for key, dtype in _DTYPES.items()}
    return AdditiveModel(**arrays, categorical_mask=get_categorical_mask(encoder))


def deserialize_additive_model(entry: Any, encoder: TableEncoder, targets: Targets) -> AdditiveModel:
    """Validate an untrusted entry, and rebuild the model."""
    has_arrays = all(isinstance(entry[key], np.ndarray) and entry[key].dtype == dtype for key, dtype in _DTYPES.items())
    check_file_invariant(has_arrays, "its additive model has arrays of the wrong type")
    model = restore_additive_model(entry, encoder)
    knots, offsets = model.knots, model.knot_offsets
    expected_shapes = (knots.size,), (encoder.column_count + 1,), (knots.size, count_target_columns(targets))
    has_shapes = (knots.shape, offsets.shape, model.effects.shape) == expected_shapes
    check_file_invariant(has_shapes, "its additive model does not match its columns and targets")
    covers_knots = offsets[0] == 0 and offsets[-1] == len(knots) and (offsets[:-1] <= offsets[1:]).all()
    knot_counts = np.diff(offsets)
    check_file_invariant(covers_knots and (knot_counts != 1).all(), "its additive model's offsets are out of range")
    is_last = np.zeros(len(knots), bool)
    is_last[offsets[1:][knot_counts > 0] - 1] = True
    is_sorted = (np.isnan(knots) == is_last).all() and not (knots[:-1] >= knots[1:]).any()
    check_file_invariant(is_sorted, "its additive model's knots are not in ascending order")
    check_file_invariant(np.isfinite(model.effects).all(), "its additive model has effects that are not finite")
    return model
