"""Keeps a classifier's classes equal to the labels of a changing set of rows."""

from collections.abc import Mapping

import numpy as np

from knn_fast._prediction.row_weights import compute_row_weights
from knn_fast._prediction.targets import ClassTargets, Targets, encode_class_targets
from knn_fast._typing import Array, Float64Array, Int32Array, Int64Array
from knn_fast._utils.validation import is_one_of

type ClassCounts = tuple[Int64Array, ...]
"""For each output, the number of live rows in each class."""

_COMPATIBLE_DTYPE_KINDS = ("biuf", "UT", "S", "M", "m")


def count_classes(targets: ClassTargets) -> ClassCounts:
    pairs = zip(targets.classes, targets.codes.T, strict=True)
    return tuple(np.bincount(codes, minlength=len(classes)) for classes, codes in pairs)


def merge_classes(
    targets: ClassTargets, counts: ClassCounts, new_targets: ClassTargets
) -> tuple[ClassTargets, ClassCounts, ClassTargets]:
    """Give both targets the union of their classes, and add the new rows to `counts`.

    `targets` is returned as it is if it has every class already.
    """
    all_classes, old_maps, new_maps = [], [], []
    for classes, new_classes in zip(targets.classes, new_targets.classes, strict=True):
        union = encode_class_targets(_concatenate_labels(classes, new_classes))
        all_classes.append(union.classes[0])
        old_maps.append(union.codes[: len(classes), 0])
        new_maps.append(union.codes[len(classes) :, 0])
    if list(map(len, all_classes)) != list(map(len, targets.classes)):
        dtype = np.result_type(*all_classes)  # the outputs of a prediction share one array
        targets = _renumber_classes(targets, [classes.astype(dtype) for classes in all_classes], old_maps)
    new_targets = _renumber_classes(new_targets, list(targets.classes), new_maps)
    totals = count_classes(new_targets)
    for total, old_counts, old_map in zip(totals, counts, old_maps, strict=True):
        total[old_map] += old_counts
    return targets, totals, new_targets


def remove_class_rows(
    targets: ClassTargets, counts: ClassCounts, row_ids: Int64Array
) -> tuple[ClassTargets, ClassCounts]:
    """Subtract the given rows from `counts`, and drop the classes that have no row left."""
    removed_counts = count_classes(targets.select_rows(row_ids))
    counts = tuple(total - removed for total, removed in zip(counts, removed_counts, strict=True))
    if all(output_counts.all() for output_counts in counts):
        return targets, counts
    kept_masks = [output_counts > 0 for output_counts in counts]
    classes = [output_classes[is_kept] for output_classes, is_kept in zip(targets.classes, kept_masks, strict=True)]
    code_maps = [(np.cumsum(is_kept, dtype=np.int32) - 1).clip(0) for is_kept in kept_masks]  # removed rows never vote
    kept_counts = tuple(output_counts[output_counts > 0] for output_counts in counts)
    return _renumber_classes(targets, classes, code_maps), kept_counts


def compute_new_row_weights(new_targets: Targets, sample_weight: object, class_weight: object) -> Float64Array | None:
    """`compute_row_weights` for rows that join a fitted model. They may all have weight zero."""
    if isinstance(new_targets, ClassTargets) and class_weight is not None:
        per_output = class_weight if isinstance(class_weight, list | tuple) else [class_weight]
        if any(is_one_of(output_weight, ("balanced",)) for output_weight in per_output):
            raise ValueError(
                "add_rows does not support class_weight='balanced', under which a new row would change the weight of "
                "every other. Fit with a dict of class weights."
            )
        # The dicts were validated by `fit`. Since then, a class that they name may have lost its last row.
        labels = {label for classes in new_targets.classes for label in classes}
        per_output = [_select_keys(output_weight, labels) for output_weight in per_output]
        class_weight = per_output if isinstance(class_weight, list | tuple) else per_output[0]
    return compute_row_weights(new_targets, sample_weight, class_weight, allow_all_zero=True)


def _select_keys(class_weight: object, labels: set[object]) -> object:
    if not isinstance(class_weight, Mapping):
        return class_weight
    return {label: class_weight.get(label, 1) for label in labels}


def _concatenate_labels(classes: Array, new_classes: Array) -> Array:
    """NumPy would convert numbers to text, and large integers to floats."""
    kinds = {classes.dtype.kind, new_classes.dtype.kind}
    if "O" in kinds:
        return np.concatenate([classes.astype(object), new_classes.astype(object)])
    if not any(kinds <= set(compatible_kinds) for compatible_kinds in _COMPATIBLE_DTYPE_KINDS):
        raise ValueError(
            f"y has labels of dtype {new_classes.dtype}, but the model's classes have dtype {classes.dtype}. "
            "Convert them to one type."
        )
    if classes.dtype.kind in "biu":
        with np.errstate(invalid="ignore"):
            converted = new_classes.astype(classes.dtype)
        if converted.tolist() == new_classes.tolist():
            new_classes = converted
    return np.concatenate([classes, new_classes])


def _renumber_classes(targets: ClassTargets, classes: list[Array], code_maps: list[Int32Array]) -> ClassTargets:
    outputs = [code_map.take(codes) for code_map, codes in zip(code_maps, targets.codes.T, strict=True)]
    return targets._replace(classes=tuple(classes), codes=np.stack(outputs, axis=1))
