"""``knn-fast predict``: a pipeline that reads, searches and writes consecutive batches concurrently."""

import re
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knn_fast._estimators.access import get_input_format, get_predictor
from knn_fast._estimators.base import BaseNeighbors
from knn_fast._load import load
from knn_fast._model.column_report import describe_columns
from knn_fast._model.state import FittedState
from knn_fast._preprocessing import ColumnSchema, InputLayout, TableEncoder
from knn_fast._preprocessing.column_data import EXACT_INTEGER_LIMIT, ValueType, has_large_values
from knn_fast._preprocessing.constraint_columns import ConstraintColumn, ConstraintColumns
from knn_fast._preprocessing.layout import list_other_indices
from knn_fast._preprocessing.numeric_text import NUMBER_PATTERN
from knn_fast._utils.progress import show_progress
from knn_fast._utils.text import escape_unprintable
from knn_fast.cli.arguments import get_input_options
from knn_fast.cli.io.cells import find_missing
from knn_fast.cli.io.convert import TableConverter, validate_not_missing
from knn_fast.cli.io.normalize import make_category_matcher
from knn_fast.cli.io.open_reader import open_reader
from knn_fast.cli.io.options import ColumnFormat, InputFormat, InputOptions
from knn_fast.cli.io.readers import RawBatch, TableReader
from knn_fast.cli.io.writer import validate_table_output, write_batches
from knn_fast.cli.messages import format_count, format_names
from knn_fast.cli.output_columns import OutputColumns

# Batches of this size keep all threads busy, in a few tens of megabytes.
_MAX_BATCH_ROWS = 1 << 18
_MIN_BATCH_ROWS = 2048
_BATCH_CELLS = 1 << 21


class QueryBatch(NamedTuple):
    queries: pa.Table
    """Without the empty records."""
    kept_columns: list[pa.Array]
    query_indices: pa.Array | None
    """The query of each output row, or null for an empty record. None if there is no empty record."""


def run_command(arguments: Namespace) -> None:
    output = arguments.output
    validate_table_output(output, arguments.input, arguments.model)
    model = load(arguments.model)
    if not isinstance(model, BaseNeighbors):
        raise ValueError(f"{arguments.model} holds a {type(model).__name__}, which does not predict.")
    predictor = get_predictor(model)
    predictor.n_jobs, predictor.verbose = arguments.jobs, False
    encoder, constraints = predictor.state.encoder, predictor.state.constraints
    output_columns = OutputColumns(predictor, arguments.proba, arguments.neighbors)

    options = _get_options(arguments, model)
    reader = open_reader(options, (_get_required_names(encoder.layout) or ()) if _has_names(options) else ())
    kept_indices = reader.find_flag_columns(arguments.keep)
    kept_names = [reader.header[index] for index in kept_indices]
    if conflicts := [name for name in kept_names if name in output_columns.names]:
        raise ValueError(f"--keep {conflicts[0]} would give the output two columns of that name.")
    constraint_columns = () if constraints is None else constraints.columns
    saved_formats = options.saved.columns if options.saved else _compute_date_formats(predictor.state)
    query_reader = QueryReader(reader, encoder, constraint_columns, kept_indices, saved_formats)
    cell_count = len(reader.header) + sum(encoder.layout.vector_lengths.values()) + len(output_columns.names)
    batch_size = max(min(_MAX_BATCH_ROWS, _BATCH_CELLS // cell_count), _MIN_BATCH_ROWS)

    def compute_batches() -> Generator[pa.RecordBatch]:
        with (
            show_progress(sys.stderr.isatty(), reader.estimate_row_count()) as advance_bar,
            closing(_prefetch_batches(query_reader.read_batches(batch_size))) as batches,
        ):
            for batch in batches:
                arrays = output_columns.compute_arrays(batch.queries)
                if batch.query_indices is not None:
                    arrays = [array.take(batch.query_indices) for array in arrays]
                yield pa.record_batch([*batch.kept_columns, *arrays], kept_names + output_columns.names)
                if advance_bar is not None:
                    advance_bar(len(arrays[0]))

    with closing(compute_batches()) as output_batches:
        write_batches(output_batches, output, escape_formulas=not arguments.raw)
    print(f"Wrote {format_count(query_reader.row_count, 'row')} to {output}", file=sys.stderr)
    for note in query_reader.get_notes() + output_columns.get_notes():
        print(f"  {note}", file=sys.stderr)


class QueryReader:
    """Reads the model's columns from a file, by the model's schema."""

    def __init__(
        self,
        reader: TableReader,
        encoder: TableEncoder,
        constraint_columns: ConstraintColumns,
        kept_indices: list[int],
        saved_formats: Mapping[str, ColumnFormat],
    ) -> None:
        self._reader = reader
        self._encoder = encoder
        self._kept_indices = kept_indices
        self._column_indices = _find_required_columns(reader, encoder.layout, kept_indices)
        layout, matrix_schemas = encoder.layout, encoder.schemas
        input_indices = _list_required_inputs(layout)
        self._names = [str(layout.get_input_label(index)) for index in input_indices]
        self._feature_positions = [
            position for position, index in enumerate(input_indices) if index not in layout.excluded
        ]
        schema_by_input = {feature.input_index: matrix_schemas[feature.start] for feature in layout.features}
        schema_by_input |= {
            column.constraint.input_index: _make_constraint_schema(column) for column in constraint_columns
        }
        schemas = [schema_by_input[index] for index in input_indices]
        value_types: list[ValueType] = [
            "vector" if index in layout.vector_lengths else _get_value_type(schema_by_input[index])
            for index in input_indices
        ]
        formats = [saved_formats.get(name, ColumnFormat()) for name in self._names]
        self._converter = TableConverter(
            reader,
            dict(zip(self._column_indices, value_types, strict=True)),
            dict(zip(self._column_indices, formats, strict=True)),
        )
        for converter, index in zip(self._converter.columns.values(), input_indices, strict=True):
            converter.vector_length = layout.vector_lengths.get(index)
        self._category_matchers = {
            position: make_category_matcher(
                [category for category in schema.categories or () if isinstance(category, str)],
                reader.category_null_tokens,
                bool(reader.options.match_case),
            )
            for position, schema in enumerate(schemas)
            if value_types[position] == "text"
        }
        accepts_missing = encoder.scaling.missing_distance is not None or encoder.metric_name == "nan_euclidean"
        self._required_positions = [
            position
            for position in self._feature_positions
            if not (accepts_missing or schemas[position].is_categorical)
        ]
        self._unseen_counts = np.zeros(len(input_indices), np.int64)
        self._empty_record_count = 0
        self.row_count = 0

    def read_batches(self, batch_size: int) -> Iterator[QueryBatch]:
        batches = self._reader.read_batches([*self._column_indices, *self._kept_indices], batch_size)
        return map(self._convert_batch, batches)

    def get_notes(self) -> list[str]:
        """Return what the user should know about the rows that were read."""
        notes = []
        if self._empty_record_count:
            notes.append(f"{format_count(self._empty_record_count, 'empty row')} with no prediction")
        for column, unseen_count in zip(self._converter.columns.values(), self._unseen_counts.tolist(), strict=True):
            name = escape_unprintable(self._reader.header[column.index])
            if unseen_count:
                notes.append(f"{name}: {format_count(unseen_count, 'value')} unseen in training")
            if column.value_type == "number" and column.number_parser.unit != column.saved.unit:
                notes.append(f"{name}: read as numbers in {column.number_parser.unit!r}; the model has no unit")
        return notes

    def _convert_batch(self, batch: RawBatch) -> QueryBatch:
        column_count = len(self._names)
        arrays, kept_columns = batch.columns[:column_count], batch.columns[column_count:]
        self._converter.convert_batch(arrays)
        for position, match_categories in self._category_matchers.items():
            arrays[position] = match_categories(arrays[position])
        for position in self._required_positions:
            is_missing = find_missing(arrays[position])
            if batch.is_empty_record is not None:
                is_missing = pc.and_not(is_missing, batch.is_empty_record)
            advice = "It has no distance in a model that was fitted without scaling."
            validate_not_missing(self._reader, self._column_indices[position], is_missing, self.row_count, advice)
        queries = pa.table(arrays, self._names)
        self.row_count += queries.num_rows

        query_indices = None
        if batch.is_empty_record is not None:
            is_query = pc.invert(batch.is_empty_record)
            queries = queries.filter(is_query)
            query_indices = pc.if_else(is_query, pc.cumulative_sum(is_query.cast(pa.int64()), start=-1), None)
            self._empty_record_count += is_query.false_count
        if self._encoder.encoded_columns:
            self._unseen_counts[self._feature_positions] += self._encoder.count_unseen(queries)
        if self._reader.delimiter is not None:
            trimmed_columns = map(pc.utf8_trim_whitespace, kept_columns)
            kept_columns = [pc.if_else(pc.equal(cells, ""), None, cells) for cells in trimmed_columns]
        return QueryBatch(queries, kept_columns, query_indices)


def _get_options(arguments: Namespace, model: BaseNeighbors) -> InputOptions:
    """Return the flags, combined with the input format in the model."""
    options = get_input_options(arguments)
    document = None if arguments.no_saved_format else get_input_format(model)
    if document is None:
        return options
    try:
        saved = InputFormat.from_document(document)
    except (KeyError, TypeError, AttributeError) as error:
        message = f"{arguments.model} has an invalid input_format ({error}). Pass --no-saved-format to ignore it."
        raise ValueError(message) from error
    options = options.with_saved_format(saved)
    return replace(options, no_header=True) if not saved.has_header and options.header_line is None else options


def _compute_date_formats(state: FittedState) -> dict[str, ColumnFormat]:
    """Return the range of years of each date column, which resolves two-digit years without a saved input format."""
    if not any(schema.value_type == "date" for schema in state.encoder.schemas):
        return {}
    formats = {}
    for column in describe_columns(state):
        if column.type == "date" and column.minimum is not None and column.maximum is not None:
            seconds = np.array([round(column.minimum), round(column.maximum)], "datetime64[s]")
            min_year, max_year = pc.year(pa.array(seconds)).to_pylist()
            formats[str(column.name)] = ColumnFormat(min_year=min_year, max_year=max_year)
    return formats


def _has_names(options: InputOptions) -> bool:
    """Whether a text file and the training file both have a header, so that their columns match by name."""
    return not options.no_header and (options.saved is None or options.saved.has_header)


def _get_value_type(schema: ColumnSchema) -> ValueType:
    """Large integers are passed as text, which the model parses without rounding."""
    values = schema.categories or schema.large_integers
    if schema.value_type == "number" and any(abs(float(value)) >= EXACT_INTEGER_LIMIT for value in values):
        return "text"
    return schema.value_type


def _make_constraint_schema(column: ConstraintColumn) -> ColumnSchema:
    """Return the schema by which the cells of a constraint column are read."""
    is_numeric = (
        column.value_type == "number" and column.values.dtype.kind != "O" and not has_large_values(column.values)
    )
    has_categories = column.value_type in ("number", "text") and not is_numeric
    return ColumnSchema(column.value_type, categories=tuple(column.values.tolist()) if has_categories else None)


def _list_required_inputs(layout: InputLayout) -> Sequence[int]:
    """Return the input indices of the features and the constraint columns."""
    return list_other_indices(layout.input_count, dict.fromkeys(layout.ignored_indices))


def _get_required_names(layout: InputLayout) -> tuple[str, ...] | None:
    names = layout.input_names
    return None if names is None else tuple(names[index] for index in _list_required_inputs(layout))


def _find_required_columns(reader: TableReader, layout: InputLayout, kept_indices: Sequence[int]) -> list[int]:
    """Return the index in the file of each of the model's columns."""
    names, saved = _get_required_names(layout), reader.options.saved
    if names is not None and (reader.delimiter is None or _has_names(reader.options)):
        indices = reader.find_columns(names)
        use_counts = Counter(indices)
        if shared := [name for name, index in zip(names, indices, strict=True) if use_counts[index] > 1]:
            raise ValueError(f"{reader.path} has one column where the model has several: {format_names(shared)}.")
        return indices
    if names is not None and saved is not None:
        # The columns of the training file, with or without its target.
        for header in (saved.header, [name for name in saved.header if name != saved.target]):
            if len(header) == len(reader.header):
                index_by_name = {name: index for index, name in enumerate(header)}
                return [index_by_name[name] for name in names]
    input_indices = _list_required_inputs(layout)
    if layout.ignored_indices and layout.input_count in (len(reader.header), len(reader.header) - len(kept_indices)):
        indices = _find_columns_by_position(reader, layout.input_count, kept_indices)
        return [indices[input_index] for input_index in input_indices]
    return _find_columns_by_position(reader, len(input_indices), kept_indices)


def _find_columns_by_position(reader: TableReader, column_count: int, kept_indices: Sequence[int]) -> list[int]:
    indices = list(range(len(reader.header)))
    if len(indices) != column_count:
        indices = [index for index in indices if index not in kept_indices]
    if len(indices) > column_count:
        indices = [index for index in indices if reader.header[index]]
    if len(indices) != column_count:
        raise ValueError(
            f"The model's {format_count(column_count, 'column')} cannot be matched by name, so {reader.path} must "
            f"have as many, beside those in --keep. It has {len(indices)}."
        )
    if reader.delimiter is not None and not reader.options.no_header and reader.options.header_line is None:
        names = [reader.header[index] for index in indices]
        if any(re.fullmatch(NUMBER_PATTERN, name) for name in names) and names != list(map(str, range(column_count))):
            raise ValueError(f"{reader.path} begins with numbers. Pass --no-header if they are data, or --header-line.")
    return indices


def _prefetch_batches(batches: Iterator[QueryBatch]) -> Generator[QueryBatch]:
    """Yield `batches`, each read in another thread while the previous one is in use."""
    with ThreadPoolExecutor(1) as executor:
        pending_read = executor.submit(next, batches, None)
        while (batch := pending_read.result()) is not None:
            pending_read = executor.submit(next, batches, None)
            yield batch
