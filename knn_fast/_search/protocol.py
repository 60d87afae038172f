"""What estimators may assume of an index, whether it is in memory or sharded over a cluster."""

from typing import Protocol

from knn_fast._metrics import Metric


class SearchIndex(Protocol):
    """The properties that determine an estimator's fitted attributes and its valid search parameters."""

    @property
    def row_count(self) -> int:
        """The number of row ids, including those of removed rows."""

    @property
    def live_count(self) -> int:
        """The number of rows that have not been removed, which are the queries of a self-query."""

    @property
    def eligible_count(self) -> int:
        """The number of rows that may be returned as neighbors."""

    @property
    def metric(self) -> Metric: ...

    @property
    def algorithm(self) -> str:
        """The algorithm in use, which is never "auto"."""

    @property
    def requested_algorithm(self) -> str: ...

    @property
    def expected_k(self) -> int:
        """The k that the index was planned for. It affects only speed."""
