"""Validation, encoding and scaling of input tables.

An `InputLayout` says which columns of `X` are features, and reads them as an `InputTable`. A `TableProfile` holds
mergeable statistics of its rows, from which a `TableEncoder` is fitted. The encoder turns tables into numeric matrices,
and its `ColumnScaling` tells the search how to weight the difference in each column.
"""

from knn_fast._preprocessing.constraint_columns import Relation
from knn_fast._preprocessing.encoder import TableEncoder, fit_encoder, profile_table
from knn_fast._preprocessing.layout import InputLayout
from knn_fast._preprocessing.scaling import ColumnScaling
from knn_fast._preprocessing.schema import ColumnSchema
from knn_fast._preprocessing.table import convert_to_array
lazy from knn_fast._preprocessing.profile import TableProfile

__all__ = [
    "ColumnScaling",
    "ColumnSchema",
    "InputLayout",
    "Relation",
    "TableEncoder",
    "TableProfile",
    "convert_to_array",
    "fit_encoder",
    "profile_table",
]
