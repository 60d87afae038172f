"""What `weights="adjusted"` adds to a fitted model: an additive model, and the residuals of the training rows.

A neighbor votes with its target plus the model's difference between the query and itself, as in the bias-corrected
matching estimator (Abadie and Imbens, 2011). The query's part of that difference is the same for every neighbor, so the
vote is computed as the weighted mean of the neighbors' residuals, plus the query's effect.
"""

from typing import NamedTuple

import numpy as np

from knn_fast._learning.additive_model import AdditiveModel, expand_targets
from knn_fast._metrics import Metric
from knn_fast._prediction import ClassTargets, Targets
from knn_fast._preprocessing import TableEncoder
from knn_fast._typing import Float64Array, Matrix

ADJUSTED_WEIGHTS = "adjusted"


class Adjustment(NamedTuple):
    model: AdditiveModel
    residuals: Float64Array
    """For each row id, `expand_targets` minus the row's effects."""


def make_adjustment(model: AdditiveModel, rows: Matrix, targets: Targets) -> Adjustment:
    return Adjustment(model, expand_targets(targets) - model.compute_effects(rows))


def validate_adjustable(metric: Metric, rows: Matrix) -> None:
    """Raise a ValueError that names the reason why `weights="adjusted"` is not possible, if there is one."""
    if metric.name == "precomputed":
        raise ValueError("weights='adjusted' needs the values of the rows, so metric cannot be 'precomputed'.")
    if not isinstance(rows, np.ndarray):
        raise ValueError("weights='adjusted' needs dense input, but X is sparse.")


def remap_classes(model: AdditiveModel, old_targets: ClassTargets, targets: ClassTargets) -> AdditiveModel:
    """Return the model for the classes of `targets`. An added class has no effects of its own."""
    blocks, start = [], 0
    for old_classes, classes in zip(old_targets.classes, targets.classes, strict=True):
        old_indices = {label: start + index for index, label in enumerate(old_classes.tolist())}
        indices = np.array([old_indices.get(label, -1) for label in classes.tolist()])
        block = np.where(indices >= 0, model.effects[:, indices], 0)
        if len(classes) < len(old_classes):  # an output's effects must sum to 0, so that its votes sum to 1
            block -= block.mean(axis=1, keepdims=True)
        blocks.append(block)
        start += len(old_classes)
    return model._replace(effects=np.ascontiguousarray(np.hstack(blocks)))


def drop_retired_knots(model: AdditiveModel, encoder: TableEncoder) -> AdditiveModel:
    """Return the model for the rows that `drop_retired_codes(encoder, rows)` has renumbered."""
    knots, is_kept = model.knots.copy(), np.ones(len(model.knots), bool)
    for column, schema in encoder.encoded_columns.items():
        if not schema.is_categorical:
            continue
        term = slice(*model.knot_offsets[column : column + 2])
        retired_codes = np.array(sorted(schema.retired_codes))
        is_kept[term] = ~np.isin(knots[term], retired_codes)
        knots[term] -= retired_codes.searchsorted(knots[term])
    return model._replace(knots=knots).select_knots(is_kept)
