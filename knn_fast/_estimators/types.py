"""The types in public signatures."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from knn_fast._typing import Float64Array

type TableLike = object
"""An array, a list of rows, a data frame or a SciPy sparse matrix. These have no common static type."""

type TargetsLike = object
"""An array, a sequence, a series or a data frame."""

type Algorithm = Literal["auto", "brute", "kd_tree", "ball_tree"]
type GraphMode = Literal["connectivity", "distance"]
type NeighborCount = int | Literal["sqrt"]
type Scale = Literal["auto", "minmax", "minmax_symmetric", "standard"] | None
type TieBreak = Literal["label", "nearest"]
type WeightKernelName = Literal[
    "uniform", "distance", "inverse_square", "triangular", "epanechnikov", "gaussian", "softmax", "adjusted"
]

type WeightsLike = WeightKernelName | Callable[[Float64Array], ArrayLike] | None
type MetricLike = str | Callable[..., float]
type MissingRule = Literal["expected", "max_distance"]
type CategoricalFeatures = Literal["from_dtype"] | ArrayLike | None
type IgnoreFeatures = Literal["auto"] | ArrayLike | None
type ConstraintFeatures = str | int | Sequence[str | int] | None
type FeatureWeights = ArrayLike | Mapping[str, float] | Literal["learn"] | None
type ClassWeight = Literal["balanced"] | Mapping[Any, float] | Sequence[Mapping[Any, float]] | None

# Return types. `numpy.typing.NDArray` has the shape `tuple[Any, ...]`, and a bare `np.generic` has the item type `Any`,
# so both would put `Any` into the caller's expressions.
type OutputArray[ScalarT: np.generic] = np.ndarray[tuple[int, ...], np.dtype[ScalarT]]
type FloatOutput = OutputArray[np.float64]
type IntOutput = OutputArray[np.int64]
type ObjectOutput = OutputArray[np.object_]
type LabelOutput = OutputArray[np.generic[object]]
