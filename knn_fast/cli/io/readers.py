"""The interface of an input file: a header, and batches of raw cells."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from knn_fast.cli.io.normalize import match_names
from knn_fast.cli.io.options import InputOptions
from knn_fast.cli.messages import format_names


class RawBatch(NamedTuple):
    columns: list[pa.Array]
    is_empty_record: pa.BooleanArray | None = None
    """Marks the records of bare delimiters. None if the batch has none."""


class TableReader(ABC):
    """An input file whose header has been read."""

    def __init__(self, options: InputOptions, header: list[str], types: list[pa.DataType]) -> None:
        self.options = options
        self.path = options.path
        self.header = header
        self.types = types
        self.delimiter: str | None = None
        """None unless the file is text."""
        self.index_names: Collection[str] = ()
        """The columns that hold the index of a saved data frame."""
        self.category_null_tokens = ["", *options.null_tokens]

    @abstractmethod
    def _read_batches(self, column_indices: Sequence[int]) -> Iterator[RawBatch]: ...

    @abstractmethod
    def estimate_row_count(self) -> int | None:
        """Return the total for a progress bar, if it is cheap to estimate."""

    def read_ordered_categories(self, column_index: int) -> list[str] | None:
        """Return the categories in ascending order, if the file declares an order for the column."""
        return None

    def read_batches(self, column_indices: Sequence[int], max_row_count: int | None = None) -> Iterator[RawBatch]:
        """Yield these columns from the start of the file, in at least one batch."""
        has_rows = False
        for batch in self._read_batches(column_indices):
            row_count = len(batch.columns[0])
            step = max_row_count or row_count or 1
            for start in range(0, row_count, step):
                has_rows = True
                mask = batch.is_empty_record
                columns = [column.slice(start, step) for column in batch.columns]
                yield RawBatch(columns, None if mask is None else mask.slice(start, step))
        if not has_rows:
            yield RawBatch([pa.nulls(0, self.types[index]) for index in column_indices])

    def find_columns(self, names: Sequence[str]) -> list[int]:
        """Return the index of each named column."""
        return find_columns(names, self.header, self.options)

    def find_flag_columns(self, flag_values: Sequence[str]) -> list[int]:
        """Return the indices of the columns in a repeatable flag, whose values may be comma-separated lists."""
        names = []
        for value, indices in zip(flag_values, match_names(flag_values, self.header), strict=True):
            names += [value] if indices else value.split(",")
        return list(dict.fromkeys(self.find_columns(names)))

    def format_cell_location(self, column_index: int, row_index: int) -> str:
        return f"{self.path}, row {row_index + 1:,}, column {self.header[column_index]!r}"


def find_columns(names: Sequence[str], header: Sequence[str], options: InputOptions) -> list[int]:
    """Return the index in `header` of each name. Raise if one is absent or repeated."""
    matches = match_names(names, header)
    if absent := [name for name, indices in zip(names, matches, strict=True) if not indices]:
        raise ValueError(
            f"{options.path} has no column {format_names(absent)}. Its columns are {format_names(header)}."
        )
    for name, indices in zip(names, matches, strict=True):
        if len(indices) > 1:
            raise ValueError(f"{options.path} has {len(indices)} columns named {name!r}. Give each its own name.")
    return [indices[0] for indices in matches]
