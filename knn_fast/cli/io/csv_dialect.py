"""The dialect of a text file, and the location of its header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

from knn_fast._preprocessing.numeric_text import NUMBER_PATTERN
from knn_fast._preprocessing.uninformative_columns import is_identifier_name
from knn_fast.cli.io.cells import VALUE_NULL_TOKENS
from knn_fast.cli.io.dates import select_date_like
from knn_fast.cli.io.normalize import normalize_name
from knn_fast.cli.io.options import InputOptions
from knn_fast.cli.io.readers import find_columns
from knn_fast.cli.messages import quote_text

WHITESPACE = "whitespace"
"""The delimiter of aligned columns: a run of spaces and tabs."""
HEAD_RECORD_COUNT = 100

_DELIMITERS = ("\t", ";", "|", ",")  # A comma is the most likely to occur within a cell, so it loses a tie.
_WIDE_WHITESPACE = "  "  # Two or more spaces, or a tab: aligned columns whose cells contain single spaces.
_UNIT_SEPARATOR = "\x1f"  # Substituted for a delimiter of several characters, which the csv module does not take.
_MAX_CELL_LENGTH = 1 << 26  # Bounds the memory that an unclosed quote consumes.
_MIN_YEAR_NAME = 1000
_MIN_REPRESENTATIVE_ROW_COUNT = 20  # With fewer rows, the values of a data row may not recur.
_HEADER_UNDERLINE = re.compile(r"(?=.*---)[-+|:,;\s]+")  # As in Markdown tables and the output of SQL clients.


class Record(NamedTuple):
    cells: list[str]
    text: str
    """The source lines, with their line ends."""
    line_index: int

    @property
    def filled_count(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


class Dialect:
    """A delimiter and a quoting style."""

    def __init__(self, delimiter: str, quoting: str | None) -> None:
        self.delimiter = delimiter
        self.quoting = quoting
        self._character = " " if delimiter == WHITESPACE else delimiter if len(delimiter) == 1 else _UNIT_SEPARATOR
        separator = re.escape(self._character)
        padding = "" if self._character == " " else " *+"
        content = r'(?:[^"\\]++|\\.|"")*+' if quoting == "backslash" else r'(?:[^"]++|"")*+'
        cell = rf'{padding}(?:"{content}"{padding}|(?!")[^{separator}\n]*+)'
        self._record_pattern = re.compile(rf"{cell}(?:{separator}{cell})*+\n?", re.DOTALL)

    def read_records(self, lines: Iterable[str]) -> Iterator[Record]:
        """Parse leniently, reading no line beyond the record that is yielded. See `has_valid_quotes`."""
        record_lines: list[str] = []

        def read_lines() -> Iterator[str]:
            for line in lines:
                record_lines.append(line)
                yield self._prepare_line(line)

        csv.field_size_limit(_MAX_CELL_LENGTH)
        reader = csv.reader(
            read_lines(),
            delimiter=self._character,
            skipinitialspace=self.delimiter != " ",
            quoting=csv.QUOTE_NONE if self.quoting == "none" else csv.QUOTE_MINIMAL,
            escapechar="\\" if self.quoting == "backslash" else None,
        )
        for cells in reader:
            if self._character == _UNIT_SEPARATOR:
                cells = [cell.replace(_UNIT_SEPARATOR, self.delimiter) for cell in cells]
            yield Record(cells, "".join(record_lines), reader.line_num - len(record_lines))
            record_lines.clear()

    def has_valid_quotes(self, text: str) -> bool:
        """Whether every quoted cell of a record is closed, and ends at its closing quote."""
        if self.quoting == "none" or '"' not in text:
            return True
        return self._record_pattern.fullmatch(self._prepare_line(text)) is not None

    def _prepare_line(self, line: str) -> str:
        if self.delimiter == WHITESPACE:
            line = line.replace("\t", " ").strip(" \n") + "\n"
        elif self.delimiter == _WIDE_WHITESPACE:
            line = re.sub(r"[ \t]{2,}|\t", _UNIT_SEPARATOR, line.strip()) + "\n"
        elif self._character == _UNIT_SEPARATOR:
            line = line.replace(self.delimiter, _UNIT_SEPARATOR)
        if self.quoting == "backslash":
            # A backslash that escapes nothing, as in \N, is kept.
            line = re.sub(rf'(\\["\\{re.escape(self._character)}])|\\', lambda match: match[1] or "\\\\", line)
        return line


@dataclass(frozen=True, slots=True)
class Layout:
    dialect: Dialect
    header: list[str]
    """With "" for a column that has no name."""
    min_cell_count: int
    """A record may omit the unnamed columns at the end."""
    data_line_index: int


class _Candidate(NamedTuple):
    dialect: Dialect
    records: list[Record]
    header_index: int
    match_count: int

    @property
    def is_consistent(self) -> bool:
        """Whether the header has several cells, and most records have as many or, with row names, one more."""
        cell_count = len(self.records[self.header_index].cells)
        records = self.records[self.header_index :]
        consistent_count = sum(len(record.cells) - cell_count in (0, 1) for record in records)
        return cell_count > 1 and 2 * consistent_count > len(records)

    @property
    def is_complete(self) -> bool:
        """Whether every record has values in exactly the columns that the header names."""
        records = self.records[self.header_index :]
        return len({tuple(bool(cell.strip()) for cell in record.cells) for record in records}) == 1


def detect_layout(head: str, options: InputOptions, names: Sequence[str]) -> Layout:
    """Find the delimiter and the header, which must contain `names`, in the first lines of a file."""
    if not head.strip():
        raise ValueError(f"{options.path} is empty.")
    candidate = _choose_candidate(head, options, names)
    records, header_index = candidate.records, candidate.header_index
    if options.no_header:
        first_record = records[header_index]
        header = [str(number) for number in range(1, len(first_record.cells) + 1)]
        return Layout(candidate.dialect, header, len(header), first_record.line_index)

    header_record = records[header_index]
    header = [name.strip() for name in header_record.cells]
    if options.header_line is None and _is_data_record(records, header_index, names, options):
        qualifier = f" with {quote_text(names[0])}" if names else ""
        raise ValueError(
            f"{options.path} has no header{qualifier}: line {header_record.line_index + 1:,}, "
            f"{quote_text(header_record.text.strip())}, looks like data. Pass --no-header to number the columns "
            f"from 1, or --header-line {header_record.line_index + 1} if that line is the header."
        )
    try:
        find_columns(names, header, options)
    except ValueError as error:
        if any(map(_is_value, [*header, *names])):
            raise ValueError(f"{error} If the file has no header, pass --no-header.") from None
        raise
    if not candidate.dialect.has_valid_quotes(header_record.text):
        raise ValueError(
            f"{options.path}: the header has a stray quote: {quote_text(header_record.text.strip())}. "
            "Pass --quoting none if quotes are ordinary characters."
        )

    data_index = header_index + 1 + options.skip_rows
    if data_index < len(records) and _HEADER_UNDERLINE.fullmatch(records[data_index].text):
        data_index += 1
    if _has_row_names(header, records[data_index:], candidate.dialect, options):
        header.insert(0, "")
    named_count = max((number for number, name in enumerate(header, 1) if name), default=len(header))
    last_record = records[min(data_index, len(records)) - 1]
    return Layout(candidate.dialect, header, named_count, last_record.line_index + last_record.text.count("\n"))


def _choose_candidate(head: str, options: InputOptions, names: Sequence[str]) -> _Candidate:
    """Return the delimiter whose header matches the most names, and then has the most cells."""
    if options.delimiter is not None:
        return _find_header(head, options.delimiter, options, names)

    def get_score(candidate: _Candidate) -> tuple[int, bool, int]:
        filled_count = 0 if options.no_header else candidate.records[candidate.header_index].filled_count
        return candidate.match_count, candidate.is_consistent, filled_count

    saved_delimiters = [options.saved.delimiter] if options.saved and options.saved.delimiter else []
    delimiters = [delimiter for delimiter in dict.fromkeys([*saved_delimiters, *_DELIMITERS]) if delimiter in head]
    candidates = [_find_header(head, delimiter, options, names) for delimiter in delimiters]
    single_column = _find_header(head, ";" if options.expected_decimal == "," else ",", options, names)
    if options.no_header and options.expected_decimal == ",":
        candidates = [candidate for candidate in candidates if candidate.dialect.delimiter != ","]
    best = max([*candidates, single_column], key=get_score)
    is_tab_padded = "\t\t" in best.records[best.header_index].text.strip()
    if best.is_consistent and best.match_count == len(names) and not is_tab_padded:
        return best
    aligned = _choose_aligned_candidate(head, options, names)
    if best.is_consistent:
        is_better = aligned.match_count > best.match_count or (is_tab_padded and not best.is_complete)
        return aligned if is_better and aligned.is_complete else best
    if aligned.is_consistent and get_score(aligned) > get_score(best):
        return aligned
    return best if len(best.records[best.header_index].cells) > 1 else max([single_column, best], key=get_score)


def _choose_aligned_candidate(head: str, options: InputOptions, names: Sequence[str]) -> _Candidate:
    """Split at every space, unless only wider gaps give each record the header's cell count."""
    narrow = _find_header(head, WHITESPACE, options, names)
    wide = _find_header(head, _WIDE_WHITESPACE, options, names)
    if not (wide.is_consistent and wide.is_complete) or wide.match_count < narrow.match_count:
        return narrow
    header_record, *records = narrow.records[narrow.header_index :]
    # A word before a single space is part of the first cell, as in "Apollo 11".
    starts_with_number = all(record.cells[0].isdecimal() for record in records)
    has_row_names = starts_with_number and _has_row_names(header_record.cells, records, narrow.dialect, options)
    is_regular = narrow.is_complete or has_row_names
    return narrow if is_regular and narrow.match_count == wide.match_count else wide


def _find_header(head: str, delimiter: str, options: InputOptions, names: Sequence[str]) -> _Candidate:
    """Return the first record that matches the most names. A title fills few cells compared with the data."""
    dialect = Dialect(delimiter, options.quoting)
    all_records = dialect.read_records(io.StringIO(head))
    start_line_index = (options.header_line or 1) - 1
    nonblank = (record for record in all_records if record.line_index >= start_line_index and record.filled_count)
    records = list(islice(nonblank, HEAD_RECORD_COUNT + options.skip_rows)) or [Record([""], "", 0)]
    if options.no_header:
        if options.skip_rows >= len(records):
            raise ValueError(f"{options.path} has no rows after --skip-rows {options.skip_rows}.")
        return _Candidate(dialect, records, options.skip_rows, 0)

    median_filled_count = sorted(record.filled_count for record in records)[len(records) // 2]
    keys = set(map(normalize_name, names))
    scores = []
    for record in records[:1] if options.header_line else records:
        match_count = len(keys.intersection(map(normalize_name, record.cells)))
        scores.append((match_count, 2 * record.filled_count > median_filled_count))
        if scores[-1] == (len(keys), True):
            break
    best_score = max(scores)
    return _Candidate(dialect, records, scores.index(best_score), best_score[0])


def _is_value(text: str) -> bool:
    """Whether `text` looks like a number or a date."""
    return bool(re.fullmatch(NUMBER_PATTERN, text) or select_date_like([text]))


def _is_data_record(records: Sequence[Record], index: int, names: Sequence[str], options: InputOptions) -> bool:
    """Whether the record that matches `names` resembles the other records too much to be their header."""
    cells = [cell.strip() for cell in records[index].cells]
    other_rows = [[cell.strip() for cell in record.cells] for record in records if len(record.cells) == len(cells)]
    other_rows = [row for row in other_rows if row != cells]
    keys = set(map(normalize_name, cells if options.is_training and not names else names))
    if not other_rows or keys.isdisjoint(map(normalize_name, cells)) or (index == 0 and _is_sequence(cells)):
        return False
    typical_cells = []
    has_recurring_word = False
    named_cells = [(column, cell) for column, cell in enumerate(cells) if cell.lower() not in VALUE_NULL_TOKENS]
    for column, cell in named_cells:
        values = Counter(row[column] for row in other_rows if row[column].lower() not in VALUE_NULL_TOKENS)
        holds_values = 2 * sum(count for text, count in values.items() if _is_value(text)) > values.total()
        if holds_values and not _is_value(cell):
            return False  # Text above numbers is a name.
        if holds_values or cell in values:
            typical_cells.append(cell)
        has_recurring_word |= not holds_values and cell in values and len(cell) > 1  # A column y may hold y and n.
    if index > 0 and records[index - 1].filled_count >= len(named_cells) and typical_cells:
        return True
    if options.is_training:
        # No column has a name above numbers, so a title is distinguished from a data row only by its empty cells.
        earlier_records = [record for record in records[:index] if len(record.cells) == len(cells)]
        if any(2 * record.filled_count > len(cells) > 1 for record in earlier_records):
            return True
        # A name such as spam may recur among its own values, so one such word does not refute a named target.
        if has_recurring_word and (len(other_rows) < _MIN_REPRESENTATIVE_ROW_COUNT or not names):
            return True
    # In predict, a first record that holds the model's names is the header, whatever they look like.
    is_name_typical = not keys.isdisjoint(map(normalize_name, typical_cells))
    return options.is_training and is_name_typical and 2 * len(typical_cells) > len(named_cells)


def _is_sequence(cells: Sequence[str]) -> bool:
    """Whether `cells` are the default column names of pandas (0, 1, ...) or consecutive years."""
    if not cells[0].isdecimal() or 0 < int(cells[0]) < _MIN_YEAR_NAME:
        return False
    return all(cell == str(number) for number, cell in enumerate(cells, int(cells[0])))


def _has_row_names(header: Sequence[str], records: Sequence[Record], dialect: Dialect, options: InputOptions) -> bool:
    """Whether each record starts with a row name that has no cell in the header, as R's write.table writes."""
    if not records or any(len(record.cells) != len(header) + 1 for record in records):
        return False
    row_names = [record.cells[0].strip() for record in records]
    has_last_column = any(record.cells[-1].strip() for record in records)
    if not has_last_column or len(set(row_names)) < len(row_names):
        return False
    if all(record.text.startswith('"') for record in records):
        return True
    # An extra cell may also be an unnamed last column, or half of a number with a decimal comma.
    if is_identifier_name(header[0]):
        return False
    is_counter = row_names == [str(number) for number in range(1, len(row_names) + 1)]
    if all(name.isdecimal() for name in row_names) and dialect.delimiter == ",":
        return len(header) > 1 and is_counter
    if dialect.delimiter == WHITESPACE and options.delimiter is None and not is_counter:
        has_single_space = all(re.match(r'\s*\S+ [^\s"]', record.text) for record in records)
        if has_single_space and not any(_is_value(record.cells[1]) for record in records):
            return False  # The first cell may have two words, such as New York.
    return all(name.isdecimal() or not _is_value(name) for name in row_names)
