"""The input of a benchmark, and the interface of an implementation that runs it."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

THREAD_COUNT = int(os.environ.get("OMP_NUM_THREADS") or os.process_cpu_count())


class BenchmarkCase(NamedTuple):
    """Fit on `X` (and `y`), then search or predict for `queries`."""

    X: Any
    queries: Any
    k: int = 10
    metric: str | Callable = "euclidean"
    params: Mapping[str, Any] = {}
    """Further estimator parameters that scikit-learn shares with knn_fast, such as `p` or `algorithm`."""
    radius: float | None = None
    y: Any = None
    query_labels: Any = None
    baseline_dtype: type = np.float32
    """Baselines get their fastest dtype, unless the workload is about float64."""

    def convert_inputs(self, dtype: type | None = None) -> tuple[Any, Any]:
        """Return `X` and `queries` in a baseline's dtype. The conversion is not timed."""
        dtype = dtype or self.baseline_dtype
        return self.X.astype(dtype, copy=False), self.queries.astype(dtype, copy=False)

    def truncate(self, row_count: int, query_count: int):
        y = None if self.y is None else self.y[:row_count]
        return self._replace(X=self.X[:row_count], queries=self.queries[:query_count], y=y)


class PreparedBenchmark(NamedTuple):
    """The timed region: imports and conversions are done, fitting and querying are not."""

    fit: Callable[[], Any]
    query: Callable[[Any, Any], Any]
    queries: Any

    def __call__(self) -> Any:
        return self.query(self.fit(), self.queries)


type Implementation = Callable[[BenchmarkCase], PreparedBenchmark]


def predict_row_by_row(implementation: Implementation) -> Implementation:
    """Make one call for each query, on a model that is fitted outside the timed region."""

    def prepare(case: BenchmarkCase) -> PreparedBenchmark:
        model = implementation(case).fit()
        rows = list(case.queries[:, None])
        return PreparedBenchmark(lambda: model, lambda model, rows: [model.predict(row) for row in rows], rows)

    return prepare
