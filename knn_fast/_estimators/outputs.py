"""Conversion of search results to the forms that scikit-learn returns: arrays of arrays, and sparse graphs."""

import numpy as np

from knn_fast._estimators.types import GraphMode, ObjectOutput
from knn_fast._optional import import_optional
from knn_fast._search import SearchResult
from knn_fast._typing import Array, CsrMatrix, Int64Array
from knn_fast._utils.sklearn_compat import get_config_value
from knn_fast._utils.validation import validate_param


def split_by_query(values: Array, query_offsets: Int64Array) -> ObjectOutput:
    """Return an object array that holds each query's slice of the ragged array `values`."""
    offsets = query_offsets.tolist()
    slices = map(slice, offsets[:-1], offsets[1:], strict=True)
    return np.fromiter(map(values.__getitem__, slices), object, len(offsets) - 1)


def validate_graph_mode(mode: object) -> None:
    """Validate the `mode` of a graph method, with the message that scikit-learn raises there."""
    try:
        validate_param("mode", mode)
    except ValueError:
        message = f'Unsupported mode, must be one of "connectivity", or "distance" but got "{mode}" instead'
        raise ValueError(message) from None


def validate_sort_results(sort_results: bool, return_distance: bool) -> None:
    """Reject the combination that scikit-learn rejects. Results are sorted regardless."""
    if sort_results and not return_distance:
        raise ValueError("return_distance must be True if sort_results is True.")


def to_sparse_graph(result: SearchResult, row_count: int, mode: GraphMode) -> CsrMatrix:
    """Return a CSR matrix with one row for each query, ordered by distance. A distance of 0 is an explicit zero."""
    sparse = import_optional("scipy.sparse", "sparse")
    edges = result.to_ragged()
    data = edges.distances if mode == "distance" else np.ones(len(edges.row_ids))
    uses_sparse_arrays = get_config_value("sparse_interface", "spmatrix") == "sparray"
    csr_class = sparse.csr_array if uses_sparse_arrays else sparse.csr_matrix
    return csr_class((data, edges.row_ids, edges.query_offsets), shape=(edges.query_count, row_count))
