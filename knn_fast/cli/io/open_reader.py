"""The choice of reader for an input path."""

from collections.abc import Sequence

from knn_fast.cli.io.file_types import get_format_suffix
from knn_fast.cli.io.options import InputOptions
from knn_fast.cli.io.readers import TableReader
lazy from knn_fast.cli.io.csv_reader import CsvReader
lazy from knn_fast.cli.io.parquet_reader import ParquetReader


def open_reader(options: InputOptions, names: Sequence[str]) -> TableReader:
    """Read the header of `options.path`. In a text file, it is the record that contains `names`."""
    path = options.path
    if not path.exists():
        raise ValueError(f"There is no file {path}.")
    if not path.is_file() and not path.is_dir():
        raise ValueError(f"{path} is not a regular file.")
    if path.is_dir() or get_format_suffix(path) == ".parquet":
        return ParquetReader(options)
    return CsvReader(options, names)
