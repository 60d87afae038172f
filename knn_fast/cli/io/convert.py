"""Raw cells to typed Arrow arrays. A cell that is not of its column's type stops the run."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knn_fast._preprocessing.column_data import ValueType
from knn_fast._preprocessing.vectors import has_vector_text
from knn_fast.cli.io import dates, numbers, vectors
from knn_fast.cli.io.cells import (
    CellError,
    cast_to_text,
    clean_cells,
    find_first,
    is_text_type,
    try_cast,
)
from knn_fast.cli.io.options import ColumnFormat, DateOrder, DecimalSeparator
from knn_fast.cli.io.readers import TableReader
from knn_fast.cli.messages import quote_text

_TYPE_SELECTORS: dict[ValueType, Callable[[Collection[str]], list[str]]] = {
    "date": dates.select_date_like,
    "time": dates.select_time_like,
    "duration": dates.select_duration_like,
    "number": numbers.select_number_like,
}
_TYPE_NOUNS = {"number": "a finite number", "date": "a date", "time": "a time of day", "duration": "a duration"}
_MIN_VALUES_PER_TOKEN = 5
_DECIMAL_SAMPLE_CELLS = 1 << 16


def get_stored_type(data_type: pa.DataType) -> ValueType | None:
    """Return the value type of a typed Parquet column, or None for text, whose cells must show it."""
    types = pa.types
    if is_text_type(data_type) or types.is_null(data_type):
        return None
    if any(test(data_type) for test in (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean)):
        return "number"
    if types.is_date(data_type) or types.is_timestamp(data_type):
        return "date"
    if vectors.is_vector_type(data_type):
        return "vector"
    if types.is_time(data_type):
        return "time"
    return "duration" if types.is_duration(data_type) else "text"


def infer_value_type(texts: Sequence[str]) -> ValueType:
    """Return what most `texts` look like. Neither a stray cell nor a frequent token such as "ND" makes categories."""
    if has_vector_text(texts) and not dates.select_date_like(texts[:1]):  # "2024. 12. 25." is a date.
        return "vector"
    counts = Counter(texts)
    for value_type, select_matches in _TYPE_SELECTORS.items():
        matches = select_matches(counts)
        other_count = len(counts) - len(matches)
        has_most_cells = 2 * sum(counts[text] for text in matches) > len(texts)
        if has_most_cells or len(matches) >= _MIN_VALUES_PER_TOKEN * other_count > 0:
            return value_type
    return "text"


def validate_not_missing(reader: TableReader, column_index: int, is_missing: pa.Array, start: int, advice: str) -> None:
    """Raise for the first missing value of a batch whose first row has the index `start`."""
    if (row_index := find_first(is_missing)) is not None:
        location = reader.format_cell_location(column_index, start + row_index)
        raise ValueError(f"{location}: the value is missing. {advice}")


class TableConverter:
    """Converts the batches of a file, in order. In training, the whole file is one batch."""

    def __init__(
        self, reader: TableReader, value_types: dict[int, ValueType], saved_formats: dict[int, ColumnFormat]
    ) -> None:
        """Both arguments are keyed by column index."""
        self.reader = reader
        self.decimal = reader.options.expected_decimal
        self.columns = {
            index: ColumnConverter(self, index, value_type, saved_formats.get(index, ColumnFormat()))
            for index, value_type in value_types.items()
        }
        self._proven_orders: dict[int, DateOrder | None] = {}
        self._row_count = 0

    def convert_batch(self, arrays: list[pa.Array]) -> None:
        """Replace each array by its typed values, so that its text is freed at once."""
        if self._row_count == 0 and self.decimal is not None and self.reader.options.decimal is None:
            self._choose_decimal(arrays, self.decimal)
        errors = []
        for position, column in enumerate(self.columns.values()):
            try:
                arrays[position] = column.convert(arrays[position])
            except CellError as error:
                text = _get_cell_text(arrays[position], error.row_index)
                row_index = self._row_count + error.row_index
                location = self.reader.format_cell_location(column.index, row_index)
                errors.append((row_index, position, f"{location}: {quote_text(text)} {error.problem}"))
        if errors:
            _, _, message = min(errors)
            raise ValueError(message)
        self._row_count += len(arrays[0])

    def resolve_date_order(self, column: ColumnConverter, cells: pa.Array) -> DateOrder | None:
        """Return the order that the column proves, or else the model's, unless another column contradicts that."""
        order = dates.find_date_order(cells)
        if order is not None or self.reader.options.is_training:
            return order
        saved_order = column.saved.date_order
        similar_columns = [other for other in self.columns.values() if other.saved.date_order == saved_order]
        for other in [column, *similar_columns] if saved_order else [column]:
            if (order := self._scan_for_date_order(other.index)) is not None:
                return order
        return saved_order

    def _scan_for_date_order(self, column_index: int) -> DateOrder | None:
        if column_index not in self._proven_orders:
            batches = self.reader.read_batches([column_index])
            orders = (dates.find_date_order(cast_to_text(batch.columns[0])) for batch in batches)
            self._proven_orders[column_index] = next(filter(None, orders), None)
        return self._proven_orders[column_index]

    def _choose_decimal(self, arrays: Sequence[pa.Array], saved_decimal: DecimalSeparator) -> None:
        row_count = _DECIMAL_SAMPLE_CELLS // len(arrays) + 1
        samples = [
            cells[:row_count].cast(pa.string())
            for column, cells in zip(self.columns.values(), arrays, strict=True)
            if column.value_type == "number" and is_text_type(cells.type)
        ]
        if samples:
            sample = clean_cells(pa.concat_arrays(samples), self.reader.options.null_tokens)
            self.decimal = numbers.choose_decimal(sample, saved_decimal)


class ColumnConverter:
    """Converts the batches of one column, and records the format that it finds."""

    def __init__(self, table: TableConverter, index: int, value_type: ValueType, saved: ColumnFormat) -> None:
        self._table = table
        self._options = table.reader.options
        self.index = index
        self.value_type = value_type
        self.saved = saved
        self.vector_length: int | None = None
        """The model's, for a vector column. None in training."""

    @cached_property
    def number_parser(self) -> numbers.NumberParser:
        return numbers.NumberParser(self._options, self._table.decimal, self.saved.unit)

    @cached_property
    def date_parser(self) -> dates.DateParser:
        return dates.DateParser(self._options, self.saved, lambda cells: self._table.resolve_date_order(self, cells))

    def convert(self, cells: pa.Array) -> pa.Array:
        """Return the typed values, or text for a column of categories. Raise CellError for an invalid cell."""
        if self.value_type == "text":
            return cast_to_text(cells)
        if self.value_type == "vector":
            return self._convert_vectors(cells)
        if pa.types.is_duration(cells.type) and self.value_type == "number" and self._options.saved is None:
            cells = cells.cast(pa.int64())  # A count of the file's own unit.
        if get_stored_type(cells.type) == self.value_type:
            values = _convert_stored(cells)
        else:
            values = self._parse(cast_to_text(cells))
        # A user's null token may be a valid value, such as -999 or 1900-01-01.
        for null_value in self._null_values:
            if (typed_null := try_cast(null_value, values.type)) is not None:
                values = pc.if_else(pc.equal(values, typed_null[0]), None, values)
        if pa.types.is_floating(values.type) and (row_index := find_first(pc.is_inf(values))) is not None:
            raise CellError(row_index, "is not a finite number.")
        return values

    def get_format(self, values: pa.Array) -> ColumnFormat:
        """Return the format of a training column, given its converted values."""
        if self.value_type == "number":
            return ColumnFormat(unit=self.number_parser.unit)
        if self.value_type != "date":
            return ColumnFormat()
        years = pc.min_max(pc.year(values)).as_py()
        return ColumnFormat(date_order=self.date_parser.order, min_year=years["min"], max_year=years["max"])

    @cached_property
    def _null_values(self) -> list[pa.Array]:
        """The user's null tokens as text that Arrow may be able to cast."""
        if self.value_type not in ("number", "date"):
            return []
        tokens = [token.strip() for token in self._options.null_tokens]
        if self._options.expected_decimal == ",":
            tokens = [token.replace(",", ".") for token in tokens if not re.search(r"\.\d{3}", token)]
        return [pa.array([token]) for token in tokens]

    def _convert_vectors(self, cells: pa.Array) -> pa.Array:
        try:
            return vectors.convert_vectors(cells, self.vector_length, self._options.null_tokens)
        except CellError as error:
            if not self._options.is_training:
                raise
            advice = "If the column does not hold vectors, pass it to --ignore or --categorical."
            raise CellError(error.row_index, f"{error.problem} {advice}") from None

    def _parse(self, cells: pa.Array) -> pa.Array:
        match self.value_type:
            case "number":
                values = self.number_parser.parse(cells)
            case "date":
                values = self.date_parser.parse(cells)
            case "time":
                values = dates.parse_times(clean_cells(cells, self._options.null_tokens))
            case _:
                values = dates.parse_durations(clean_cells(cells, self._options.null_tokens))
        if values.null_count > cells.null_count:
            null_rows = pc.indices_nonzero(values.is_null())
            unparsed = clean_cells(cells.take(null_rows), self._options.null_tokens)
            if (position := find_first(unparsed.is_valid())) is not None:
                row_index = null_rows[position].as_py()
                raise CellError(row_index, self._describe_invalid_cell(unparsed[position].as_py(), row_index))
        return values

    def _describe_invalid_cell(self, text: str, row_index: int) -> str:
        """Return what is wrong with `text`, and the flags that can resolve it."""
        options = self._options
        problem = None
        if self.value_type == "number":
            problem = numbers.describe_invalid_number(text, self._table.decimal)
        elif self.value_type == "date":
            problem = self.date_parser.describe_invalid_date(text)
        sentences = [problem or f"is not {_TYPE_NOUNS[self.value_type]}."]
        if text == self._table.reader.header[self.index]:
            return "repeats the header, as in concatenated files. Remove that row."
        if text.startswith("#") or not re.search(r"\d", text):  # A spreadsheet error, such as #DIV/0!, has digits.
            sentences.append("If it marks a missing value, pass it to --missing.")
            if row_index == 0 and not options.skip_rows:
                sentences.append("If this row holds units or names, pass --skip-rows 1.")
        if options.is_training:
            sentences.append("If the column holds categories, pass it to --categorical.")
        return " ".join(sentences)


def _convert_stored(values: pa.Array) -> pa.Array:
    """Return a typed Parquet column in a type that the library reads."""
    data_type = values.type
    if pa.types.is_decimal(data_type):
        return values.cast(pa.string()).cast(pa.float64())  # Through text it is rounded once, as in a CSV file.
    if pa.types.is_float16(data_type):
        return values.cast(pa.float32())
    if pa.types.is_date(data_type) or pa.types.is_timestamp(data_type):
        # Some databases store an infinite date as the largest or smallest integer.
        integer_type = np.dtype(f"i{data_type.byte_width}")
        ticks = values.view(pa.from_numpy_dtype(integer_type))
        limit = np.iinfo(integer_type).max
        if (row_index := find_first(pc.or_(pc.greater_equal(ticks, limit), pc.less_equal(ticks, -limit)))) is not None:
            raise CellError(row_index, "is not a date.")
        if pa.types.is_timestamp(data_type):
            return values.cast(pa.timestamp(data_type.unit))
    return values


def _get_cell_text(cells: pa.Array, row_index: int) -> str:
    try:
        return str(cells[row_index].as_py()).strip()
    except OverflowError:
        return "infinity"
