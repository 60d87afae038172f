"""Type aliases that several packages share."""

from collections.abc import Callable
from os import PathLike
from typing import Any

import numpy as np
from numpy.typing import NDArray

type BoolArray = NDArray[np.bool_]
type Float32Array = NDArray[np.float32]
type Float64Array = NDArray[np.float64]
type Int32Array = NDArray[np.int32]
type Int64Array = NDArray[np.int64]

type Array = NDArray[Any]
"""An array whose dtype depends on the data."""

type CsrMatrix = Any
"""A SciPy CSR matrix or array. SciPy is optional and ships no type information."""

type Matrix = Array | CsrMatrix
"""Encoded rows: a 2-D array, or a CSR matrix."""

type FilePath = str | PathLike[str]

type ProgressCallback = Callable[[int], None]
"""Called, from any thread, with the number of rows completed since the last call."""
