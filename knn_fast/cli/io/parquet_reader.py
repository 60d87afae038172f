"""A Parquet file, or a directory of them as Dask and Spark write."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from knn_fast.cli.io.cells import cast_to_text
from knn_fast.cli.io.options import InputOptions
from knn_fast.cli.io.periods import convert_periods, get_period_frequency
from knn_fast.cli.io.readers import RawBatch, TableReader

_MAX_BATCH_ROWS = 1 << 18
_MIN_BATCH_ROWS = 2048
_BATCH_CELLS = 1 << 21
_READ_BUFFER_BYTES = 1 << 16  # For each column. Without a buffer, Arrow loads a whole row group.
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


class ParquetReader(TableReader):
    """Names and types come from the Parquet schema. A directory named key=value adds a text column."""

    def __init__(self, options: InputOptions) -> None:
        root = options.path
        self._part_paths = _list_parts(root) if root.is_dir() else [root]
        self._row_count = 0
        schemas = []
        for path in self._part_paths:
            with _open_part(path) as file:
                schemas.append(file.schema_arrow)
                self._row_count += file.metadata.num_rows
        types = _unify_types(schemas, self._part_paths)
        names = schemas[0].names
        self._partition_keys = [key for key in _parse_partition(root, self._part_paths[0]) if key not in names]
        super().__init__(options, names + self._partition_keys, types + [pa.string()] * len(self._partition_keys))
        index_columns = (schemas[0].pandas_metadata or {}).get("index_columns", [])
        self._ordered_names = {field.name for field in schemas[0] if getattr(field.type, "ordered", False)}
        self.index_names = [name for name in index_columns if isinstance(name, str)]

    def estimate_row_count(self) -> int:
        return self._row_count

    def read_ordered_categories(self, column_index: int) -> list[str] | None:
        name = self.header[column_index]
        if name not in self._ordered_names:
            return None
        dictionaries = []
        for path in self._part_paths:
            with _open_part(path) as file:
                chunks = file.read([name], use_threads=False).column(0).chunks
                dictionaries += [cast_to_text(chunk.dictionary_encode().dictionary).to_pylist() for chunk in chunks]
        categories: list[str] = max(dictionaries, key=len, default=[])
        for dictionary in dictionaries:  # A row group may omit the categories that it does not use.
            if dictionary != list(filter(set(dictionary).__contains__, categories)):
                raise ValueError(
                    f"The parts of {self.path} disagree on the ordered categories of column {name!r}. "
                    "Pass it to --categorical to ignore the order."
                )
        return categories

    def _read_batches(self, column_indices: Sequence[int]) -> Iterator[RawBatch]:
        names = [self.header[index] for index in column_indices]
        stored_names = [name for name in dict.fromkeys(names) if name not in self._partition_keys]
        batch_size = max(min(_MAX_BATCH_ROWS, _BATCH_CELLS // len(names)), _MIN_BATCH_ROWS)
        for path in self._part_paths:
            partition = _parse_partition(self.path, path)
            with _open_part(path) as file:
                frequencies = {field.name: get_period_frequency(field) for field in file.schema_arrow}
                for batch in file.iter_batches(batch_size, columns=stored_names, use_threads=False):
                    columns = [
                        pa.repeat(pa.scalar(partition.get(name), pa.string()), batch.num_rows)
                        if name in self._partition_keys
                        else _decode_column(batch.column(name), frequencies[name], name).cast(self.types[index])
                        for index, name in zip(column_indices, names, strict=True)
                    ]
                    yield RawBatch(columns)


@contextmanager
def _open_part(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        # Given an open file, Arrow cannot interpret the path as a URL.
        with pa.OSFile(str(path)) as file:
            yield pq.ParquetFile(
                file, buffer_size=_READ_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
            )
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, OSError) as error:
        raise ValueError(f"Cannot read {path} as Parquet: {error}") from error


def _list_parts(directory: Path) -> list[Path]:
    """Return the data files in natural order, so that part.2 precedes part.10."""

    def is_data_file(path: Path) -> bool:
        return path.is_file() and not any(name.startswith((".", "_")) for name in path.relative_to(directory).parts)

    def get_sort_key(path: Path) -> list[int | str]:
        return [int(token) if token.isdecimal() else token for token in re.split(r"(\d+)", str(path))]

    if paths := sorted(filter(is_data_file, directory.rglob("*")), key=get_sort_key):
        return paths
    raise ValueError(f"{directory} is a directory without Parquet files.")


def _parse_partition(root: Path, path: Path) -> dict[str, str | None]:
    pairs = (name.split("=", 1) for name in path.relative_to(root).parts[:-1] if "=" in name)
    return {unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in pairs}


def _unify_types(schemas: Sequence[pa.Schema], paths: Sequence[Path]) -> list[pa.DataType]:
    """Return a type for each column that holds its values in every part."""
    unified = _decode_schema(schemas[0])
    for schema, path in zip(schemas[1:], paths[1:], strict=True):
        if sorted(schema.names) != sorted(unified.names):
            raise ValueError(f"{path} has other columns than {paths[0]}.")
        try:
            unified = pa.unify_schemas([unified, _decode_schema(schema)], promote_options="permissive")
        except pa.ArrowException as error:
            raise ValueError(f"{path} has other column types than {paths[0]}: {error}") from error
    return list(unified.types)


def _decode_column(values: pa.Array, period_frequency: str | None, name: str) -> pa.Array:
    return values if period_frequency is None else convert_periods(values, period_frequency, name)


def _decode_schema(schema: pa.Schema) -> pa.Schema:
    """Replace dictionary, view and period types, which are encodings, by the types of their values."""
    fields = []
    for field in schema:
        data_type = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
        if get_period_frequency(field):
            data_type = pa.timestamp("us")
        fields.append(pa.field(field.name, pa.large_string() if pa.types.is_string_view(data_type) else data_type))
    return pa.schema(fields)
