from enum import IntEnum
from typing import Any, Self, final

import numpy as np
from numpy.typing import NDArray

type _SumArrays = tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int32], NDArray[np.float64]]

class WeightKernel(IntEnum):
    DISTANCE = 0
    INVERSE_SQUARE = 1
    TRIANGULAR = 2
    EPANECHNIKOV = 3
    GAUSSIAN = 4
    SOFTMAX = 5
    ADJUSTED = 6

@final
class PreparedClassVote:
    def __new__(cls, codes: NDArray[np.int32], classes: tuple[NDArray[Any], ...], prefer_nearest: bool) -> Self: ...
    def predict(self, data: bytearray) -> NDArray[Any] | None: ...

@final
class PreparedMeanVote:
    def __new__(cls, values: NDArray[np.float64]) -> Self: ...
    def predict(self, data: bytearray) -> NDArray[np.float64] | None: ...

def are_items_identical(first: tuple[object, ...], second: tuple[object, ...]) -> bool: ...
def compute_kernel_weights(
    distances: NDArray[np.float64] | bytearray,
    query_offsets: NDArray[np.int64] | None,
    kernel: int,
    radius: float,
    temperature: float = ...,
    tie_counts: NDArray[np.int64] | None = None,
) -> NDArray[np.float64]: ...
def compute_mode(
    distances: NDArray[np.float64] | bytearray,
    row_ids: NDArray[np.int64] | None,
    query_offsets: NDArray[np.int64] | None,
    weights: NDArray[np.float64] | None,
    summed_ties: tuple[_SumArrays, NDArray[np.float64] | None] | None,
    codes: NDArray[np.int32],
    classes: tuple[NDArray[Any], ...],
    is_single_output: bool,
    prefer_nearest: bool,
) -> NDArray[np.int64]: ...
def compute_proba(
    distances: NDArray[np.float64] | bytearray,
    row_ids: NDArray[np.int64] | None,
    query_offsets: NDArray[np.int64] | None,
    weights: NDArray[np.float64] | None,
    summed_ties: tuple[_SumArrays, NDArray[np.float64] | None] | None,
    codes: NDArray[np.int32],
    classes: tuple[NDArray[Any], ...],
) -> NDArray[np.float64]: ...
def has_zero_sum_row(proba: NDArray[np.float64]) -> bool: ...
def compute_mean(
    distances: NDArray[np.float64] | bytearray,
    row_ids: NDArray[np.int64] | None,
    query_offsets: NDArray[np.int64] | None,
    weights: NDArray[np.float64] | None,
    summed_ties: tuple[_SumArrays, NDArray[np.float64] | None] | None,
    values: NDArray[np.float64],
    return_std: bool,
) -> NDArray[np.float64]: ...
def get_max_neighbor_count(query_offsets: NDArray[np.int64]) -> int: ...
def sum_last_ties(
    distances: NDArray[np.float64],
    row_ids: NDArray[np.int64],
    query_offsets: NDArray[np.int64],
    min_count: int,
    targets: NDArray[np.int32] | NDArray[np.float64],
    classes: tuple[NDArray[Any], ...] | None,
    row_weights: NDArray[np.float64] | None,
    has_squares: bool,
    large_groups: tuple[NDArray[np.int32], NDArray[np.int64], _SumArrays] | None,
    known_sums: _SumArrays | None,
    own_row_ids: NDArray[np.int64] | None,
) -> _SumArrays | None: ...
def add_sums(sums: _SumArrays, indices: NDArray[np.int64], offsets: NDArray[np.int64]) -> _SumArrays: ...
def compute_mean_reachability(
    distances: NDArray[np.float64],
    row_ids: NDArray[np.int64],
    k_distances: NDArray[np.float64],
    densities: NDArray[np.float64] | None = None,
) -> NDArray[np.float64]: ...
def truncate_neighbors(
    distances: NDArray[np.float64], row_ids: NDArray[np.int64], query_offsets: NDArray[np.int64], k: int
) -> tuple[NDArray[np.float64], NDArray[np.int64], NDArray[np.int64]]: ...
def factorize_bytes(items: NDArray[np.uint8]) -> tuple[NDArray[np.int32], NDArray[np.int64]]: ...
def factorize_objects(items: list[Any]) -> tuple[NDArray[np.int32], NDArray[np.int64]]: ...

LOSS_COLUMN_MULTIPLE: int

@final
class SoftmaxLoss:
    def __init__(
        self,
        rows: NDArray[np.float32],
        max_differences: NDArray[np.float32],
        missing_differences: NDArray[np.float32],
        targets: NDArray[np.float32],
        row_weights: NDArray[np.float32],
        is_classification: bool,
        is_squared: bool,
        max_neighbor_count: int,
    ) -> None: ...
    def add_gradient(
        self,
        query_ids: NDArray[np.int64],
        neighbor_ids: NDArray[np.int64],
        weights: NDArray[np.float32],
        gradient: NDArray[np.float32],
    ) -> float: ...

def add_term_effects(
    rows: NDArray[np.float64],
    knots: NDArray[np.float64],
    knot_offsets: NDArray[np.int64],
    categorical_mask: NDArray[np.uint8],
    effects: NDArray[np.float64],
    totals: NDArray[np.float64],
) -> None: ...

@final
class Backfitting:
    def __init__(
        self,
        columns: NDArray[np.float64],
        knots: NDArray[np.float64],
        knot_offsets: NDArray[np.int64],
        categorical_mask: NDArray[np.uint8],
        residuals: NDArray[np.float64],
        row_weights: NDArray[np.float64],
        free_output_count: int,
        effects: NDArray[np.float64],
    ) -> None: ...
    def update_terms(self, step: float, min_lr_statistic: float, lr_statistics: NDArray[np.float64]) -> None: ...
