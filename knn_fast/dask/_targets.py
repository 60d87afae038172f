"""Repartitioning of `y` and the row weights to match the shards, with classes learned from all partitions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import dask
import numpy as np
from dask.delayed import Delayed

from knn_fast._prediction import (
    ClassTargets,
    Targets,
    compute_row_weights,
    encode_class_targets,
    validate_sample_weight,
)
from knn_fast._prediction.row_weights import compute_class_weights
from knn_fast._search import compute_offsets
from knn_fast._typing import Array, Float64Array, Int32Array
from knn_fast.dask._graph import (
    Partitions,
    add_error_location,
    count_rows,
    create_constant_task,
    create_task,
    persist_tasks,
    repartition_arrays,
)
from knn_fast.dask._query import NO_ROW_IDS

type TargetEncoder = Callable[[object], Targets]

type _CodeMaps = list[Int32Array]
"""For each output, the map from a partition's class codes to the codes among all classes."""


@dataclass(frozen=True, slots=True)
class ShardedTargets:
    meta: Targets
    """Targets with the classes and outputs of `y`, and no rows."""
    tasks: list[Delayed]
    """For each shard, a task that yields its targets."""


def shard_targets(y: object, encode_targets: TargetEncoder, shard_row_counts: list[int]) -> ShardedTargets:
    """Encode and repartition `y`, which is `Partitions` or data in memory."""
    if isinstance(y, Partitions):
        encoded = [
            create_task(_encode_partition, task, encode_targets=encode_targets, partition_index=partition_index)
            for partition_index, task in enumerate(y.tasks)
        ]
    else:
        encoded = [create_constant_task(encode_targets(y))]
    encoded = persist_tasks(encoded)
    row_counts, metas = zip(*dask.compute(*(create_task(_describe_targets, task) for task in encoded)), strict=True)
    _check_row_count("y", sum(row_counts), sum(shard_row_counts))

    nonempty_indices = np.flatnonzero(row_counts)
    meta, code_maps = _merge_classes([metas[i] for i in nonempty_indices])
    arrays = [
        create_task(_remap_codes, encoded[i], code_maps=maps)
        for i, maps in zip(nonempty_indices, code_maps, strict=True)
    ]
    shard_arrays = repartition_arrays(arrays, [row_counts[i] for i in nonempty_indices], shard_row_counts)
    return ShardedTargets(meta, [create_task(meta.with_array, task) for task in shard_arrays])


def shard_row_weights(
    sample_weight: object, class_weight: object, targets: ShardedTargets, shard_row_counts: list[int]
) -> Sequence[Delayed | None]:
    """Return each shard's row weights. `sample_weight` is `Partitions`, data in memory or None."""
    sample_weights = _shard_sample_weights(sample_weight, shard_row_counts)
    if class_weight is None or not isinstance(targets.meta, ClassTargets):
        return sample_weights
    if isinstance(class_weight, list | tuple):
        class_weights = list(class_weight)
    else:
        class_weights = [class_weight] * targets.meta.output_count
    for output, (mode, classes) in enumerate(zip(class_weights, targets.meta.classes, strict=False)):
        if not isinstance(mode, str):
            continue
        # "balanced" depends on all rows, so it becomes a dict that each shard can apply alone.
        totals = create_constant_task(np.zeros(len(classes)))
        for target_task, weight_task in zip(targets.tasks, sample_weights, strict=True):
            totals = create_task(_accumulate_class_totals, totals, target_task, weight_task, output=output)
        factors = compute_class_weights(mode, classes, np.arange(len(classes), dtype=np.int32), totals.compute())
        class_weights[output] = dict(zip(classes, factors, strict=True))
    return [
        create_task(compute_row_weights, target_task, weight_task, class_weight=class_weights, allow_all_zero=True)
        for target_task, weight_task in zip(targets.tasks, sample_weights, strict=True)
    ]


def _shard_sample_weights(sample_weight: object, shard_row_counts: list[int]) -> Sequence[Delayed | None]:
    if sample_weight is None:
        return [None] * len(shard_row_counts)
    total_row_count = sum(shard_row_counts)
    if not isinstance(sample_weight, Partitions):
        tasks = persist_tasks([create_constant_task(validate_sample_weight(sample_weight, total_row_count))])
        return repartition_arrays(tasks, [total_row_count], shard_row_counts)
    tasks = persist_tasks(
        [create_task(_validate_weights, task, partition_index=i) for i, task in enumerate(sample_weight.tasks)]
    )
    row_counts = dask.compute(*(create_task(len, task) for task in tasks))
    _check_row_count("sample_weight", sum(row_counts), total_row_count)
    return repartition_arrays(tasks, row_counts, shard_row_counts)


def _check_row_count(input_name: str, row_count: int, expected_count: int) -> None:
    if row_count != expected_count:
        raise ValueError(
            f"Found inconsistent numbers of samples: X has {expected_count} rows and {input_name} has {row_count}."
        )


def _encode_partition(partition: object, encode_targets: TargetEncoder, partition_index: int) -> Targets:
    with add_error_location(f"partition {partition_index} of y"):
        return encode_targets(partition)


def _validate_weights(partition: object, partition_index: int) -> Float64Array | None:
    with add_error_location(f"partition {partition_index} of sample_weight"):
        return validate_sample_weight(partition, count_rows(partition), allow_all_zero=True)


def _describe_targets(targets: Targets) -> tuple[int, Targets]:
    """Return the row count, and the targets without their rows."""
    return targets.row_count, targets.select_rows(NO_ROW_IDS)


def _merge_classes(metas: list[Targets]) -> tuple[Targets, Sequence[_CodeMaps | None]]:
    """Return the meta with the classes of all partitions, and each partition's code maps."""
    class_metas = [meta for meta in metas if isinstance(meta, ClassTargets)]
    if not class_metas:
        return metas[0], [None] * len(metas)
    merged_classes = []
    code_maps: list[_CodeMaps] = [[] for _ in metas]
    for classes_by_partition in zip(*(meta.classes for meta in class_metas), strict=True):
        merged = encode_class_targets(np.concatenate(classes_by_partition))
        merged_classes.append(merged.classes[0])
        offsets = compute_offsets(np.array([len(classes) for classes in classes_by_partition]))
        for maps, code_map in zip(code_maps, np.split(merged.codes[:, 0], offsets[1:-1]), strict=True):
            maps.append(code_map)
    return class_metas[0]._replace(classes=tuple(merged_classes)), code_maps


def _remap_codes(targets: Targets, code_maps: _CodeMaps | None) -> Array:
    array = targets.get_array()
    if code_maps is None:
        return array
    return np.column_stack([code_map[codes] for code_map, codes in zip(code_maps, array.T, strict=True)])


def _accumulate_class_totals(
    totals: Float64Array, targets: ClassTargets, weights: Float64Array | None, output: int
) -> Array:
    """Add a shard's weights to `totals`. Shards are added in row order, so the sums round as they do in memory."""
    if weights is None:
        weights = np.ones(targets.row_count)
    codes = np.concatenate([np.arange(len(totals)), targets.codes[:, output]])
    return np.bincount(codes, np.concatenate([totals, weights]))
