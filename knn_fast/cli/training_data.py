"""A training file as features and a target, with a report of how each column was read."""

import re
from argparse import Namespace
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from knn_fast._preprocessing.column_data import EXACT_INTEGER_LIMIT, VALUE_TYPE_NAMES, ValueType, has_large_values
from knn_fast._preprocessing.constraint_columns import RELATION_BY_PARAM
from knn_fast._preprocessing.table import read_table
from knn_fast._preprocessing.uninformative_columns import find_uninformative_columns, is_row_index_name
from knn_fast._typing import Array
from knn_fast._utils.text import escape_unprintable
from knn_fast.cli.arguments import get_input_options
from knn_fast.cli.io.cells import cast_to_text, clean_cells, find_missing, is_text_type, try_cast
from knn_fast.cli.io.convert import TableConverter, get_stored_type, infer_value_type, validate_not_missing
from knn_fast.cli.io.dates import has_dotted_months, is_month
from knn_fast.cli.io.normalize import canonicalize_categories, encode_categories
from knn_fast.cli.io.numbers import parse_quantities
from knn_fast.cli.io.open_reader import open_reader
from knn_fast.cli.io.options import ColumnFormat, InputFormat
from knn_fast.cli.io.readers import TableReader
from knn_fast.cli.messages import format_count, format_names

type Task = Literal["classification", "regression"]

_MAX_CLASS_COUNT = 20
_TYPE_SAMPLE_SIZE = 500
_MAX_LISTED_CATEGORIES = 4
_MIN_UNLABELED_TERM_COUNT = 4
_TOTAL_TOLERANCE = 1e-3  # A spreadsheet shows rounded values.
_USE_ADVICE = "(--use keeps it)"


class TrainingData(NamedTuple):
    features: pa.Table
    target: Array
    task: Task
    input_format: InputFormat
    report: str
    constraint_params: dict[str, list[str]]
    """The columns of `features` that each constraint parameter names."""
    groups: Array | None
    """A code for each row's value in the --groups column."""


class FeatureData(NamedTuple):
    reader: TableReader
    features: pa.Table
    """Without the empty records."""
    formats: dict[int, ColumnFormat]
    """The format of each feature, in order, by its index in the file."""
    is_record: pa.BooleanArray
    """For each row of the file, false if it is an empty record."""
    report: str

    def align_values(self, values: pa.Array) -> pa.Array:
        """Return one value for each row of the file, given one for each row of `features`."""
        row_indices = pc.cumulative_sum(self.is_record.cast(pa.int64()), start=-1)
        return values.take(pc.if_else(self.is_record, row_indices, None))

    def read_cells(self, indices: list[int]) -> list[pa.Array]:
        """Return columns as they are written in the file, with null for an empty cell."""
        if not indices:
            return []
        arrays, _ = _read_whole_file(self.reader, indices)
        if self.reader.delimiter is None:
            return arrays
        return [pc.if_else(pc.equal(cells, ""), None, cells) for cells in arrays]


@dataclass(slots=True)
class _Column:
    value_type: ValueType
    values: pa.Array
    format: ColumnFormat
    remark: str = ""


def read_training_data(arguments: Namespace) -> TrainingData:
    reader = open_reader(get_input_options(arguments), [arguments.target])
    [target_index] = reader.find_columns([arguments.target])
    group_index = None if arguments.groups is None else reader.find_columns([arguments.groups])[0]
    if group_index == target_index:
        raise ValueError("--groups cannot be the target: no row would have a neighbor with its own value.")
    columns, notes, is_record = _select_columns(reader, arguments, target_index, group_index)
    _validate_missing_values(reader, arguments, columns, target_index, is_record)
    has_target = pc.invert(find_missing(columns[target_index].values))
    if group_index is not None:
        lacks_group = pc.and_(find_missing(columns[group_index].values), has_target)
        validate_not_missing(reader, group_index, lacks_group, 0, "With --groups every row needs a group.")
    notes |= _finalize_columns(reader, columns, has_target)
    groups = None
    if group_index is not None:
        groups = columns.pop(group_index).values.dictionary_encode().indices.to_numpy()
        notes[group_index] = f"groups, not a feature: {notes[group_index]}"
    notes[target_index] = f"target: {notes[target_index]}"
    constraint_indices = _find_constraint_columns(reader, arguments)
    for param_name, indices in constraint_indices.items():
        if target_index in indices:
            raise ValueError(f"The target {arguments.target!r} cannot be in --{param_name.replace('_', '-')}.")
        notes |= {index: f"{param_name.replace('_', ' ')}: {notes[index]}" for index in indices}
    target, task = _get_target(columns.pop(target_index).values, arguments.task)

    target_name = escape_unprintable(reader.header[target_index] or f"(column {target_index + 1})")
    heading = f"Task: {task} of {target_name}, from {format_count(len(target), 'row')}"
    if dropped_count := is_record.true_count - len(target):
        heading += f", after dropping {dropped_count:,} with no target"
    features = pa.table({reader.header[index]: column.values for index, column in columns.items()})
    input_format = _get_input_format(reader, columns, target_index)
    constraint_params = {name: [reader.header[i] for i in indices] for name, indices in constraint_indices.items()}
    report = _format_report(heading, reader, notes)
    return TrainingData(features, target, task, input_format, report, constraint_params, groups)


def read_feature_data(arguments: Namespace) -> FeatureData:
    """Read a file that has no target."""
    reader = open_reader(get_input_options(arguments), [])
    columns, notes, is_record = _select_columns(reader, arguments, None)
    _validate_missing_values(reader, arguments, columns, None, is_record)
    notes |= _finalize_columns(reader, columns, is_record)
    features = pa.table({reader.header[index]: column.values for index, column in columns.items()})
    formats = {index: column.format for index, column in columns.items()}
    report = _format_report(f"Read {format_count(features.num_rows, 'row')}", reader, notes)
    return FeatureData(reader, features, formats, is_record, report)


def _select_columns(
    reader: TableReader, arguments: Namespace, target_index: int | None, group_index: int | None = None
) -> tuple[dict[int, _Column], dict[int, str], pa.BooleanArray]:
    """Return the columns in use, a note for each other column, and a mask that is false for empty records."""
    declared_types = _get_declared_types(reader, arguments, target_index)
    non_feature_indices = {index for index in (target_index, group_index) if index is not None}
    if group_index is not None:
        declared_types[group_index] = "text"
    required_indices = {*non_feature_indices, *declared_types, *reader.find_flag_columns(arguments.use)}
    constraint_indices = set[int]().union(*_find_constraint_columns(reader, arguments).values())
    required_indices |= constraint_indices
    notes = _find_unread_columns(reader, arguments, target_index, required_indices)
    notes = {index: note for index, note in notes.items() if index != group_index}  # it may also be in --ignore
    indices = [index for index in range(len(reader.header)) if index not in notes]
    if not indices:
        raise ValueError(f"{reader.path} has no feature column: all are ignored.")
    reader.find_columns([reader.header[index] for index in indices])  # Raises for a repeated name.
    columns, is_record = _read_columns(reader, indices, declared_types, target_index)
    for index in constraint_indices & columns.keys():
        _restore_large_integers(reader, index, columns[index])

    for index in [index for index, column in columns.items() if not find_missing(column.values).false_count]:
        if index == target_index:
            raise ValueError(f"The target column {arguments.target!r} has no values.")
        if index == group_index:
            raise ValueError(f"The --groups column {arguments.groups!r} has no values.")
        del columns[index]
        notes[index] = "ignored: it has no values"
    _validate_no_total_row(reader, columns)
    for index, kind in _find_uninformative(reader, columns, target_index, required_indices).items():
        del columns[index]
        notes[index] = f"ignored: {kind} {_USE_ADVICE}"
    if columns.keys() == non_feature_indices:
        reasons = [f" {reader.header[index]!r} is {note}." for index, note in notes.items() if _USE_ADVICE in note]
        qualifier = " beside the target" if non_feature_indices else ""
        raise ValueError(f"{reader.path} has no feature column{qualifier}.{''.join(reasons)}")
    return columns, notes, is_record


def _finalize_columns(reader: TableReader, columns: dict[int, _Column], is_kept: pa.BooleanArray) -> dict[int, str]:
    """Merge category variants and drop the rows outside `is_kept`, in place. Return a note for each column."""
    for column in columns.values():
        if column.value_type == "text" and not (reader.options.match_case or column.values.type.ordered):
            _merge_category_variants(column)
        if is_kept.false_count:
            column.values = column.values.filter(is_kept)
    return {index: _describe_column(column) for index, column in columns.items()}


def _format_report(heading: str, reader: TableReader, notes: dict[int, str]) -> str:
    names = [escape_unprintable(name or f"(column {index + 1})") for index, name in enumerate(reader.header)]
    name_width = max(map(len, names))
    return "\n".join([heading, *(f"  {name:{name_width}}  {notes[index]}" for index, name in enumerate(names))])


def _find_constraint_columns(reader: TableReader, arguments: Namespace) -> dict[str, list[int]]:
    """Return the column indices of each --require flag that was given. Only `fit` has those flags."""
    flags = vars(arguments)
    return {name: reader.find_flag_columns(flags[name]) for name in RELATION_BY_PARAM if flags.get(name)}


def _restore_large_integers(reader: TableReader, index: int, column: _Column) -> None:
    """Read a constraint column again if float64 may have rounded it, because its values are compared exactly."""
    if not pa.types.is_floating(column.values.type) or column.value_type != "number":
        return
    if not has_large_values(column.values.to_numpy(zero_copy_only=False)):
        return
    [cells], _ = _read_whole_file(reader, [index])
    integers = try_cast(clean_cells(cast_to_text(cells), reader.options.null_tokens), pa.int64())
    if integers is None:
        raise ValueError(
            f"Column {reader.header[index]!r} has numbers that are too large to compare exactly, and are not 64-bit "
            "integers. Pass it to --categorical too."
        )
    column.values = integers


def _get_declared_types(reader: TableReader, arguments: Namespace, target_index: int | None) -> dict[int, ValueType]:
    """Return the value types that flags set, by column index."""
    types: dict[int, ValueType] = dict.fromkeys(reader.find_flag_columns(arguments.categorical), "text")
    if target_index is not None and arguments.task is not None:
        types[target_index] = "text" if arguments.task == "classification" else "number"
    return types


def _find_unread_columns(
    reader: TableReader, arguments: Namespace, target_index: int | None, required_indices: set[int]
) -> dict[int, str]:
    """Return a note for each column that is ignored whatever its values."""
    ignored_indices = reader.find_flag_columns(arguments.ignore)
    if target_index in ignored_indices:
        raise ValueError(f"The target {arguments.target!r} cannot be ignored.")
    notes = dict.fromkeys(ignored_indices, "ignored")
    optional_indices = set(range(len(reader.header))) - required_indices - notes.keys()
    for index in optional_indices:
        if not reader.header[index]:
            notes[index] = "ignored: it has no name"
        elif is_row_index_name(reader.header[index]):
            notes[index] = f"ignored: a row index {_USE_ADVICE}"
    # A named index, such as a date, is kept if it is the only feature.
    frame_indices = [index for index in optional_indices if reader.header[index] in reader.index_names]
    if len((notes.keys() | {target_index, *frame_indices}) - {None}) < len(reader.header):
        notes |= dict.fromkeys(frame_indices, f"ignored: a row index {_USE_ADVICE}")
    for index, data_type in enumerate(reader.types):
        if index not in notes and pa.types.is_nested(data_type) and get_stored_type(data_type) != "vector":
            raise ValueError(f"Column {reader.header[index]!r} has the nested type {data_type}. Pass it to --ignore.")
    return notes


def _read_columns(
    reader: TableReader, indices: list[int], declared_types: dict[int, ValueType], target_index: int | None
) -> tuple[dict[int, _Column], pa.BooleanArray]:
    """Return the typed columns, and a mask that is false for empty records. Those are null in every column."""
    arrays, is_record = _read_whole_file(reader, indices)
    if not is_record.true_count:
        raise ValueError(f"{reader.path} has no rows below its header.")
    ordered_categories = {
        index: categories
        for index in indices
        if index != target_index
        and index not in declared_types
        and (categories := reader.read_ordered_categories(index))
    }
    declared_types = declared_types | dict.fromkeys(ordered_categories, "text")
    value_types = {
        index: declared_types.get(index) or _infer_column_type(reader, index, cells, index == target_index)
        for index, cells in zip(indices, arrays, strict=True)
    }
    if target_index is not None and value_types[target_index] not in ("number", "text"):
        type_name = VALUE_TYPE_NAMES[value_types[target_index]]
        raise ValueError(f"The target holds {type_name}. Pass --task classification if they are classes.")
    converter = TableConverter(reader, value_types, {})
    converter.convert_batch(arrays)

    columns = {}
    for (index, column_converter), values in zip(converter.columns.items(), arrays, strict=True):
        column = _Column(value_types[index], values, column_converter.get_format(values))
        if index in ordered_categories:
            column.values = _encode_ranks(values, ordered_categories[index], reader.category_null_tokens)
        elif column.value_type == "text":
            column.values = encode_categories(values, reader.category_null_tokens)
        elif column.value_type == "date" and column_converter.date_parser.has_inferred_century:
            column.remark = "; century inferred (--century-start sets it)"
        columns[index] = column
    return columns, is_record


def _encode_ranks(cells: pa.Array, categories: list[str], null_tokens: list[str]) -> pa.DictionaryArray:
    dictionary = pa.array([category for category in categories if category.strip() not in null_tokens], pa.string())
    return pa.DictionaryArray.from_arrays(pc.index_in(cells, dictionary), dictionary, ordered=True)


def _read_whole_file(reader: TableReader, indices: list[int]) -> tuple[list[pa.Array], pa.BooleanArray]:
    chunks_by_column: list[list[pa.Array]] = [[] for _ in indices]
    masks = []
    for batch in reader.read_batches(indices):
        for chunks, cells in zip(chunks_by_column, batch.columns, strict=True):
            chunks.append(cells)
        is_empty = batch.is_empty_record
        masks.append(pa.repeat(True, len(batch.columns[0])) if is_empty is None else pc.invert(is_empty))
    arrays = []
    for chunks in chunks_by_column:
        if is_text_type(chunks[0].type):  # The offsets of Arrow's plain strings end at 2 GB.
            chunks[:] = [chunk.cast(pa.large_string()) for chunk in chunks]
        arrays.append(pa.concat_arrays(chunks))
        chunks.clear()
    return arrays, pa.concat_arrays(masks)


def _infer_column_type(reader: TableReader, column_index: int, cells: pa.Array, is_target: bool) -> ValueType:
    """Return the stored type, or else that of a sample from the whole column."""
    if stored_type := get_stored_type(cells.type):
        return "number" if is_target and stored_type == "duration" else stored_type
    cells = cast_to_text(cells)
    if is_target and pc.match_substring_regex(cells, r"^\s*0\d+\s*$").true_count:
        return "text"  # As a number, the label 007 would be predicted as 7.
    name = reader.header[column_index]
    raw_sample = _sample_cells(cells)
    numbers = try_cast(raw_sample, pa.float64())
    if numbers is not None and not find_missing(numbers).true_count:
        return "date" if has_dotted_months(raw_sample, name, reader.options) else "number"
    sample = _sample_cells(clean_cells(cells, reader.options.null_tokens).drop_null())
    if has_dotted_months(sample, name, reader.options):
        return "date"
    value_type = infer_value_type(sample.to_pylist())
    if is_target and value_type == "date" and all(map(is_month, sample.to_pylist())):
        return "text"
    if is_target and value_type == "number":
        quantities = parse_quantities(sample, reader.options.decimal)
        has_units = pc.not_equal(quantities.units, "").true_count > 0
        if has_units and _is_class_like(quantities.values.drop_null().to_numpy()):
            return "text"  # Labels such as "2 stars" keep their text.
    return value_type


def _sample_cells(cells: pa.Array) -> pa.Array:
    return cells.take(_sample_row_indices(len(cells)))


@lru_cache(1)
def _sample_row_indices(row_count: int) -> pa.Array:
    return pa.array(np.random.default_rng(0).choice(row_count, min(row_count, _TYPE_SAMPLE_SIZE), replace=False))


def _find_uninformative(
    reader: TableReader, columns: dict[int, _Column], target_index: int | None, required_indices: set[int]
) -> dict[int, str]:
    feature_indices = [index for index in columns if index != target_index]
    if not feature_indices:
        return {}
    table = pa.table({reader.header[index]: columns[index].values for index in feature_indices})
    exempt = {position for position, index in enumerate(feature_indices) if index in required_indices}
    kinds = find_uninformative_columns(read_table(table), exempt)
    return {feature_indices[position]: kind for position, kind in kinds.items()}


def _validate_no_total_row(reader: TableReader, columns: dict[int, _Column]) -> None:
    """A spreadsheet's last row of sums would set the range of every column, and compress all the real rows."""
    labels = [column.values[-1].as_py() or "" for column in columns.values() if column.value_type == "text"]
    has_total_label = any(re.fullmatch(r"(grand )?(totals?|sum):?", label, re.IGNORECASE) for label in labels)
    numeric_columns = [column.values for column in columns.values() if column.value_type == "number"]
    # Without that label, a sum of two values, or in one column, could be a coincidence.
    min_term_count = 2 if has_total_label else _MIN_UNLABELED_TERM_COUNT
    total_count = sum(_ends_with_total(values, min_term_count) for values in numeric_columns)
    if total_count >= (1 if has_total_label else max(2, len(numeric_columns) / 2)):
        row_number = len(numeric_columns[0])
        raise ValueError(f"{reader.path}, row {row_number:,}: it holds the totals of the rows above. Remove it.")


def _ends_with_total(column: pa.Array, min_term_count: int) -> bool:
    values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if values[-1] == 0 or np.count_nonzero(values) <= min_term_count:
        return False
    return bool(np.isclose(values[-1], np.nansum(values[:-1]), rtol=_TOTAL_TOLERANCE, atol=0))


def _validate_missing_values(
    reader: TableReader,
    arguments: Namespace,
    columns: dict[int, _Column],
    target_index: int | None,
    is_record: pa.Array,
) -> None:
    advice_by_index = {}
    if arguments.scale == "none" and arguments.metric != "nan_euclidean":
        other_indices = {target_index}.union(*_find_constraint_columns(reader, arguments).values())
        for index, column in columns.items():
            if column.value_type != "text" and index not in other_indices:
                advice_by_index[index] = "Under --scale none it has no distance."
    if target_index is not None and not arguments.drop_missing_target:
        advice = "Pass --drop-missing-target to drop such rows, or --literal-na if the text is a label."
        advice_by_index[target_index] = advice
    for index, advice in advice_by_index.items():
        validate_not_missing(reader, index, pc.and_(find_missing(columns[index].values), is_record), 0, advice)


def _merge_category_variants(column: _Column) -> None:
    canonical = canonicalize_categories(column.values)
    column.values = canonical.values
    if canonical.replacements:
        variant, category = next(iter(canonical.replacements.items()))
        column.remark = f"; {variant!r} read as {category!r}"
        if len(canonical.replacements) > 1:
            column.remark += f", and {len(canonical.replacements) - 1:,} more like it"
        column.remark += " (--match-case keeps them apart)"


def _get_target(target: pa.Array, task: Task | None) -> tuple[Array, Task]:
    """Return the target's values and the task. Integer classes stay numbers, so that 2 sorts before 10."""
    if pa.types.is_dictionary(target.type):
        labels = target.dictionary.to_pylist()
        if all(re.fullmatch(r"(0|-?[1-9]\d{0,17})(\.0+)?", label) for label in labels):
            classes = np.array([int(label.partition(".")[0]) for label in labels])
        else:
            classes = np.array(labels, object)
        return classes[target.indices.to_numpy()], "classification"
    values = target.to_numpy(zero_copy_only=False)
    if task == "regression" or not _is_class_like(values):
        return values, "regression"
    return values.astype(np.int64) if values.dtype.kind == "f" else values, "classification"


def _is_class_like(values: Array) -> bool:
    """Whether a numeric target has few distinct integers, which repeat."""
    distinct = np.unique(values).astype(np.float64)
    if len(distinct) > _MAX_CLASS_COUNT or (distinct % 1).any() or (np.abs(distinct) >= EXACT_INTEGER_LIMIT).any():
        return False
    if len(distinct) <= 2 or 2 * len(distinct) <= len(values):
        return True
    # In a very small table, even class codes such as 0, 1, 2 are mostly distinct.
    are_codes = distinct[0] in (0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1
    return bool(are_codes) and len(distinct) < len(values)


def _describe_column(column: _Column) -> str:
    values = column.values
    if column.value_type == "text" and values.type.ordered:
        text = f"ordered categories: {format_names(values.dictionary.to_pylist(), _MAX_LISTED_CATEGORIES)}"
    elif column.value_type == "text":
        categories = sorted(values.dictionary.take(values.indices.drop_null().unique()).to_pylist())
        text = f"{format_count(len(categories), 'category')}: {format_names(categories, _MAX_LISTED_CATEGORIES)}"
    elif column.value_type == "vector":
        text = f"vectors of length {pc.max(pc.list_value_length(values))}"
    else:
        text = VALUE_TYPE_NAMES[column.value_type]
        if column.format.unit:
            text += f" in {column.format.unit!r}"
        if column.value_type != "duration":
            extremes = pc.min_max(values)
            text += f", {_format_extreme(extremes['min'])} to {_format_extreme(extremes['max'])}"
    if missing_count := find_missing(values).true_count:
        text += f"; {missing_count:,} missing"
    return text + column.remark


def _format_extreme(value: pa.Scalar) -> str:
    if value.is_valid and pa.types.is_floating(value.type):
        return f"{value.as_py():.10g}"
    return str(cast_to_text(pa.repeat(value, 1))[0]).removesuffix(" 00:00:00")


def _get_input_format(reader: TableReader, features: dict[int, _Column], target_index: int) -> InputFormat:
    options, default_format = reader.options, ColumnFormat()
    return InputFormat(
        header=reader.header,
        target=reader.header[target_index],
        has_header=not options.no_header,
        delimiter=reader.delimiter,
        decimal=options.decimal,
        null_tokens=options.null_tokens,
        stripped_units=options.stripped_units,
        literal_na=bool(options.literal_na),
        match_case=bool(options.match_case),
        century_start=options.century_start,
        columns={
            reader.header[index]: column.format for index, column in features.items() if column.format != default_format
        },
    )
