"""The k-nearest-neighbor estimators for Dask arrays and data frames. Results are bit-identical to those in memory."""

from knn_fast._optional import import_optional

import_optional("dask.array", "dask")
import_optional("distributed", "dask")

from knn_fast.dask._estimators import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors  # noqa: E402

__all__ = ["KNeighborsClassifier", "KNeighborsRegressor", "NearestNeighbors"]
