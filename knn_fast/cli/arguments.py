"""The commands and their flags."""

import os
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO, TextIOWrapper
from pathlib import Path

from knn_fast._preprocessing.distributions import MISSING_RULES
from knn_fast._preprocessing.params import SCALE_NAMES
from knn_fast._version import __version__
from knn_fast.cli.io.options import InputOptions

_DEFAULT_K = 5
_DEFAULT_OUTLIER_K = 20
_YEAR_DIGITS = 4


def parse_arguments(argv: Sequence[str] | None) -> Namespace:
    parser = ArgumentParser(
        "knn-fast", description="Exact k-nearest-neighbor prediction on CSV, TSV and Parquet files."
    )
    parser.add_argument("--version", action="version", version=f"knn-fast {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary, add_arguments in (
        ("fit", "fit a model to a table, and save it", _add_fit_arguments),
        ("predict", "predict each row of a table of any size", _add_predict_arguments),
        ("evaluate", "print cross-validated scores by k", _add_evaluate_arguments),
        ("impute", "fill the missing values of a table from its nearest rows", _add_impute_arguments),
        ("outliers", "compute the local outlier factor of each row of a table", _add_outliers_arguments),
    ):
        command = commands.add_parser(name, help=summary, description=summary.capitalize() + ".")
        add_arguments(command)
        command.add_argument("--jobs", metavar="N", type=_parse_count, help="search threads (default: every core)")
        _add_input_arguments(command)
    return parser.parse_args(argv)


def get_input_options(arguments: Namespace) -> InputOptions:
    return InputOptions(
        path=arguments.input,
        is_training=arguments.command != "predict",
        encoding=arguments.encoding,
        delimiter=arguments.delimiter,
        quoting=arguments.quoting,
        no_header=arguments.no_header,
        header_line=arguments.header_line,
        skip_rows=arguments.skip_rows,
        decimal=arguments.decimal,
        date_order=arguments.date_order,
        century_start=arguments.century_start,
        null_tokens=arguments.missing,
        stripped_units=arguments.strip_unit,
        literal_na=arguments.literal_na,
        match_case=arguments.match_case,
    )


def _add_fit_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="MODEL", type=_parse_file_path, required=True, help="the model file to write")
    add("-k", metavar="N|sqrt|cv", type=_parse_k, help="cv chooses only k (default: tune k and the distance)")
    _add_training_arguments(parser)
    add = parser.add_argument_group("which rows may be neighbors (needs -k N; saved in the model)").add_argument
    add("--max-distance", metavar="D", type=_parse_distance, help="none farther than D, after scaling")
    for flag, condition in (("equal", "equals"), ("different", "differs from"), ("earlier", "is less than")):
        description = f"a neighbor's COL {condition} the query's (repeatable)"
        add(f"--require-{flag}", metavar="COL", action="append", default=[], help=description)


def _add_predict_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="a file from `knn-fast fit` or model.save")
    add("input", metavar="INPUT", type=Path, help="the rows to predict")
    _add_table_output_arguments(parser)
    add("--proba", action="store_true", help="add the probability of each class")
    add("--neighbors", action="store_true", help="add each neighbor's training row index and distance")
    add("--keep", metavar="COL", action="append", default=[], help="copy this column to the output (repeatable)")
    add("--no-saved-format", action="store_true", help="ignore the input format that fit saved in the model")


def _add_evaluate_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-k", metavar="N,N,...", type=_parse_counts, help="score only these (default: tune k and the distance)")
    add("--plot", metavar="FILE", type=Path, help="plot score against k, as .png, .svg or .pdf")
    _add_training_arguments(parser)


def _add_impute_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="INPUT", type=Path, help="the table to fill")
    _add_table_output_arguments(parser)
    add("-k", metavar="N", type=_parse_count, default=_DEFAULT_K, help="rows that fill each value (default: 5)")
    add("--weights", default="uniform", help="uniform (default), distance, inverse_square, softmax, ...")
    _add_temperature_argument(parser)
    add("--indicator", action="store_true", help="add a column that marks the filled cells of each incomplete column")
    _add_feature_arguments(parser)
    parser.set_defaults(metric="nan_euclidean")


def _add_outliers_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="INPUT", type=Path, help="the table to score")
    _add_table_output_arguments(parser)
    add("-k", metavar="N", type=_parse_count, default=_DEFAULT_OUTLIER_K, help="neighbors of each row (default: 20)")
    add("--contamination", metavar="FRACTION", type=float, help="of rows to flag (default: those with a factor > 1.5)")
    add("--keep", metavar="COL", action="append", default=[], help="copy this column to the output (repeatable)")
    add("--metric", default="euclidean", help="euclidean (default), manhattan, gower, cosine, hamming, ...")
    _add_missing_rule_argument(parser)
    _add_feature_arguments(parser)


def _add_temperature_argument(parser: ArgumentParser) -> None:
    parser.add_argument("--temperature", metavar="T", type=float, default=1.0, help="of softmax weights (default: 1)")


def _add_table_output_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=_parse_file_path, required=True, help=".csv, .tsv (also .gz or .zst) or .parquet")
    add("--raw", action="store_true", help="in CSV output, do not escape text that a spreadsheet would evaluate")


def _add_feature_arguments(parser: ArgumentParser, default_scale: str | None = "minmax") -> None:
    add = parser.add_argument
    add("--ignore", metavar="COL", action="append", default=[], help="do not use this column (repeatable)")
    add("--use", metavar="COL", action="append", default=[], help="keep an identifier or free text (repeatable)")
    add("--categorical", metavar="COL", action="append", default=[], help="read this column as categories (repeatable)")
    scale_help = f"default: {default_scale or 'tuned, or minmax with -k'}"
    add("--scale", choices=[*SCALE_NAMES, "none"], default=default_scale, help=scale_help)


def _add_missing_rule_argument(parser: ArgumentParser) -> None:
    help_text = "the distance of a missing value (default: expected)"
    parser.add_argument("--missing-rule", choices=MISSING_RULES, default="expected", help=help_text)


def _add_training_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("input", metavar="TRAIN", type=Path, help="the training table")
    add("--target", metavar="COL", required=True, help="the column to predict")
    add("--task", choices=["classification", "regression"], help="default: inferred from the target's values")
    _add_feature_arguments(parser, default_scale=None)
    add("--drop-missing-target", action="store_true", help="drop rows that have no target")
    add("--metric", help="euclidean, manhattan, gower, cosine, hamming, ... (default: tuned, or euclidean with -k)")
    add("--weights", help="uniform, distance, inverse_square, softmax, ... (default: tuned, or uniform with -k)")
    _add_temperature_argument(parser)
    add("--class-weight", metavar="balanced|CLASS=W,...", type=_parse_class_weight, help="factors on the votes")
    add("--scoring", metavar="NAME", help="balanced_accuracy, f1, roc_auc, neg_mean_absolute_error, ...")
    add("--groups", metavar="COL", help="hold out the rows with one value in this column together")
    _add_missing_rule_argument(parser)
    add("--no-include-ties", action="store_true", help="exactly k rows vote: the earliest win a tie for the k-th")
    add("--folds", metavar="N", type=_parse_count, help="folds of cross-validation (default: leave-one-out)")


def _add_input_arguments(parser: ArgumentParser) -> None:
    layout = parser.add_argument_group("layout of a text file")
    add = layout.add_argument
    add("--encoding", type=_parse_encoding, default="utf-8", help="a Python codec, such as cp1252 (default: utf-8)")
    add("--delimiter", metavar="CHAR", type=_parse_delimiter, help="a character, tab or whitespace (default: detected)")
    add(
        "--quoting", choices=["double", "backslash", "none"], help='a quote within quotes is "" or \\", or none applies'
    )
    add("--skip-rows", metavar="N", type=_parse_count, default=0, help="skip N rows below the header, such as units")
    add = layout.add_mutually_exclusive_group().add_argument
    add("--no-header", action="store_true", help="the file has no header: number the columns from 1")
    add("--header-line", metavar="N", type=_parse_count, help="the header is line N (default: detected)")

    add = parser.add_argument_group("format of values (fit saves these in the model)").add_argument
    add("--decimal", metavar="CHAR", choices=[".", ","], help=". or , and the other may then group thousands")
    add("--date-order", choices=["dmy", "mdy", "ymd"], help="the order of day, month and year in 01/02/24")
    add("--century-start", metavar="YEAR", type=_parse_year, help="the earliest year that two digits can mean")
    add("--missing", metavar="TEXT", action="append", default=[], help="also read TEXT as missing (repeatable)")
    add("--strip-unit", metavar="TEXT", action="append", default=[], help="ignore this unit of numbers (repeatable)")
    add("--literal-na", action=BooleanOptionalAction, help="among categories, NA, null and the like are real values")
    add("--match-case", action=BooleanOptionalAction, help="categories that differ in letter case are different")


def _parse_file_path(text: str) -> Path:
    if not os.path.basename(text):
        raise ArgumentTypeError(f"{text!r} names a directory, not a file")
    return Path(text)


def _parse_encoding(text: str) -> str:
    try:
        TextIOWrapper(BytesIO(), text)
    except LookupError:
        raise ArgumentTypeError(f"{text!r} is not a text encoding that Python knows") from None
    return text


def _parse_delimiter(text: str) -> str:
    if not text or not set(text).isdisjoint('"\r\n'):
        raise ArgumentTypeError(f"{text!r} cannot be a delimiter")
    return "\t" if text in ("\\t", "tab") else text


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parse_distance(text: str) -> float:
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number >= 0")


def _parse_counts(text: str) -> list[int]:
    return [_parse_count(item.strip()) for item in text.split(",")]


def _parse_class_weight(text: str) -> str | dict[str, float]:
    if text == "balanced":
        return text
    weights = {}
    for item in text.split(","):
        label, separator, weight = item.rpartition("=")
        if not separator or not weight.strip().replace(".", "", 1).isdecimal():
            raise ArgumentTypeError(f"{text!r} is neither balanced nor a list such as yes=5,no=1")
        weights[label.strip()] = float(weight)
    return weights


def _parse_year(text: str) -> int:
    if len(text) != _YEAR_DIGITS:
        raise ArgumentTypeError(f"{text!r} is not a four-digit year")
    return _parse_count(text)


def _parse_k(text: str) -> int | str:
    return text if text in ("sqrt", "cv") else _parse_count(text)
