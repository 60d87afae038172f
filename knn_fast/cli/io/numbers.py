"""Text to float64: decimal separators, digit grouping and units."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from knn_fast._preprocessing.numeric_text import NUMBER_PATTERN
from knn_fast.cli.io.cells import CellError, clean_cells, find_first, try_cast
from knn_fast.cli.io.options import DecimalSeparator, InputOptions
from knn_fast.cli.messages import quote_text

_GROUP_SEPARATORS = "' \u2019\u00a0\u202f"
_MINUS_SIGN = "\u2212"
_SPACES = "[ \u00a0\u202f]*"
_CURRENCY_SYMBOLS = "$£¥฿\u20a0-\u20c0"
_CURRENCY_CODES = "USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|HUF|BRL|MXN|ZAR|SGD|HKD|AED"
_LETTERS = "A-Za-zµ°\u00c0-\u1fff\u3040-\ud7a3"  # Explicit ranges mean the same to Python and to Arrow.
# Other letters before digits make a code, such as "A1" or "Zone 3".
_PREFIX = rf"[A-Z]{{0,2}}\$|[{_CURRENCY_SYMBOLS}]|(?:Rs|Rp|kr)\.?|{_CURRENCY_CODES}"
_PHRASE = "[a-z]+(?: [a-z]+){1,2}"  # "years old", "miles per hour"
_SUFFIX = rf"(?:sq\.? |/)?[%‰℃℉{_CURRENCY_SYMBOLS}{_LETTERS}](?:[{_LETTERS}²³/.]|/100 ?){{0,11}}[23]?|{_PHRASE}|\""
_QUANTITY_PATTERN = (
    rf"^(?P<sign>[-+{_MINUS_SIGN}]?)(?P<prefix>{_PREFIX}|){_SPACES}"
    rf"(?P<number>-?[.,]?\d(?:[\d.,{_GROUP_SEPARATORS}]*[\d.])?(?:[eE][-+]?\d+)?){_SPACES}(?P<suffix>{_SUFFIX}|)$"
)
_QUANTITY = re.compile(_QUANTITY_PATTERN)

_COMMON_UNITS = re.compile(
    rf"[%‰°℃℉{_CURRENCY_SYMBOLS}].*|[gmshkKM]|(?i:[kmµ]g|lbs?|oz|[kcmµn]m|mi|ft|in|ml|cc|b?hp|kwh?|[kmgt]b|min|ms)"
)
_MULTIPLIERS = re.compile(rf"(?i)[%‰]|(?:{_PREFIX})?(?:k|(?-i:[MB])|mn|bn|thousand|[mb]illion|lakh|crore|cr)")
"""Beside these, a number without a unit has an unknown scale: 0.1 may be 0.1% or 10%."""
_MIN_PLURAL_LENGTH = 3  # "lbs" is a plural, and "ms" is not.
_THOUSANDS_SAMPLE_ROWS = 100


class Quantities(NamedTuple):
    values: pa.Array
    """Null for a cell that is null or invalid."""
    units: pa.Array
    """The prefix and suffix of each valid cell, or "" if it has neither."""


def select_number_like(texts: Collection[str]) -> list[str]:
    """Return those of the distinct `texts` that look like numbers, valid or not, with or without a unit."""
    number_like = []
    texts_by_unit = defaultdict(list)
    for text in texts:
        if re.fullmatch(NUMBER_PATTERN, text):
            number_like.append(text)
        elif match := _QUANTITY.match(text):
            texts_by_unit[_normalize_unit(match["prefix"] + match["suffix"])].append(match)
    for matches in texts_by_unit.values():
        # Codes such as "1st", "3B" and "2 Fair" also consist of a number and a suffix.
        is_only_form = len(texts_by_unit) == 1 and len(matches) + len(number_like) == len(texts)
        for match in matches:
            if re.fullmatch(_PHRASE, match["suffix"]) and not is_only_form and not match["suffix"].startswith("sq "):
                continue  # "2 bedroom flat" beside "3 bedroom house"
            is_separated = match.end("number") < match.start("suffix")
            is_unit = match["prefix"] or _COMMON_UNITS.fullmatch(match["suffix"]) or not match["number"].isdecimal()
            if is_unit or (len(matches) > 1 and (is_only_form or is_separated)):
                number_like.append(match.string)
    return number_like


def parse_quantities(cells: pa.Array, decimal: DecimalSeparator | None) -> Quantities:
    """Parse trimmed cells in any supported form. A point or comma groups digits only if `decimal` is the other."""
    encoded = cells.dictionary_encode()
    texts = encoded.dictionary.cast(pa.string())
    texts = pc.replace_substring_regex(pc.replace_substring_regex(texts, "(?i)^true$", "1"), "(?i)^false$", "0")
    texts = pc.replace_substring_regex(texts, r"^([^\d(]*)\(([^()]+)\)$", r"-\1\2")  # An accounting negative.
    parts = pc.extract_regex(texts, _QUANTITY_PATTERN)
    sign, prefix, number, suffix = parts.flatten()

    separators = _GROUP_SEPARATORS + {None: "", ".": ",", ",": "."}[decimal]
    point = re.escape(decimal or ".")
    groups = rf"\d{{0,2}}([{separators}]\d{{3}})+|\d?(,\d\d)+,\d{{3}}"  # The second is Indian: 1,20,000.
    is_grouped = pc.match_substring_regex(number, rf"^-?[1-9]({groups})({point}\d*)?$")
    if is_grouped.true_count:
        number = pc.if_else(is_grouped, pc.replace_substring_regex(number, f"[{separators}]", ""), number)
    number = pc.binary_join_element_wise(pc.replace_substring(sign, _MINUS_SIGN, "-"), number, "")
    is_valid = pc.match_substring_regex(number, rf"^[-+]?(\d+{point}?\d*|{point}\d+)([eE][-+]?\d+)?$")
    values = pc.replace_substring(pc.if_else(is_valid, number, None), ",", ".").cast(pa.float64())
    units = pc.if_else(is_valid, pc.binary_join_element_wise(prefix, suffix, ""), None)
    return Quantities(values.take(encoded.indices), units.take(encoded.indices))


def choose_decimal(cells: pa.Array, saved_decimal: DecimalSeparator) -> DecimalSeparator:
    """Return the other separator if only it reads some of the trimmed `cells` and it reads all that this one does."""
    other_decimal: DecimalSeparator = "." if saved_decimal == "," else ","
    is_valid = parse_quantities(cells, saved_decimal).values.is_valid()
    is_valid_with_other = parse_quantities(cells, other_decimal).values.is_valid()
    proves_other = pc.and_not(is_valid_with_other, is_valid).true_count > 0
    proves_saved = pc.and_not(is_valid, is_valid_with_other).true_count > 0
    return other_decimal if proves_other and not proves_saved else saved_decimal


class NumberParser:
    """Parses the batches of one column, in order."""

    def __init__(self, options: InputOptions, decimal: DecimalSeparator | None, saved_unit: str | None) -> None:
        self._options = options
        self._decimal = decimal
        self._stripped_units = set(map(_normalize_unit, options.stripped_units))
        self._is_first_batch = True
        self.unit = saved_unit
        """The unit of the model's column, or else that of most cells in the first batch."""

    def parse(self, cells: pa.Array) -> pa.Array:
        """Return float64 values. A cell that is not a number is null: see `describe_invalid_number`."""
        is_first_batch, self._is_first_batch = self._is_first_batch, False
        if is_first_batch and self._decimal is None:
            _validate_thousands(cells[:_THOUSANDS_SAMPLE_ROWS].to_pylist())
        if self.unit is None and (values := self._cast_plain(cells)) is not None:
            return values
        cells = clean_cells(cells, self._options.null_tokens)
        if self.unit is None and (values := self._cast_plain(cells)) is not None:
            return values
        quantities = parse_quantities(cells, self._decimal)
        self._validate_units(quantities, is_first_batch)
        return quantities.values

    def _cast_plain(self, cells: pa.Array) -> pa.Array | None:
        """The fast path: no digit grouping and no unit."""
        if self._decimal == ",":
            if pc.match_substring(cells, ".").true_count:
                return None
            cells = pc.replace_substring(cells, ",", ".")
        return try_cast(cells, pa.float64())

    def _validate_units(self, quantities: Quantities, is_first_batch: bool) -> None:
        counts = {entry["values"]: entry["counts"] for entry in quantities.units.drop_null().value_counts().to_pylist()}
        keys = {unit: _normalize_unit(unit) for unit in counts}
        key_counts = Counter[str]()
        for unit, count in counts.items():
            if keys[unit] not in self._stripped_units:
                key_counts[keys[unit]] += count
        if self.unit is None and is_first_batch and key_counts:
            common_key = max(key_counts, key=lambda key: (key_counts[key], key == ""))
            common_unit = next(unit for unit in counts if keys[unit] == common_key)
            # Training without a unit says nothing about the scale of "10%".
            if self._options.is_training or not _MULTIPLIERS.fullmatch(common_unit):
                self.unit = common_unit or None

        expected_key = _normalize_unit(self.unit or "")
        other_units = [unit for unit in counts if unit and keys[unit] in key_counts and keys[unit] != expected_key]
        is_conflict = pc.is_in(quantities.units, pa.array(other_units, pa.string()))
        if self.unit and _MULTIPLIERS.fullmatch(self.unit) and expected_key not in self._stripped_units:
            is_bare = pc.and_(pc.equal(quantities.units, ""), pc.not_equal(quantities.values, 0))
            is_conflict = pc.or_(is_conflict, is_bare.fill_null(False))
        if (row_index := find_first(is_conflict)) is not None:
            raise CellError(row_index, self._describe_unit_conflict(quantities.units[row_index].as_py()))

    def _describe_unit_conflict(self, unit: str) -> str:
        flag = f"--strip-unit {quote_text(unit or self.unit or '')}"
        if self.unit is None:
            problem = f"is not a finite number. If {quote_text(unit)} is the unit of the whole column, pass {flag}."
        else:
            problem = f"is not in the column's unit, {quote_text(self.unit)}. If the scale is the same, pass {flag}."
        if self._options.is_training:
            problem += " Otherwise correct it, or pass the column to --categorical or --ignore."
        return problem


def describe_invalid_number(text: str, decimal: DecimalSeparator | None) -> str | None:
    """Return the problem with `text` if --decimal can resolve it."""
    match = _QUANTITY.match(text)
    if match is None:
        return None
    if decimal is not None:
        return f"is not a number with the decimal separator {decimal!r}. Check --decimal."
    if "," in match["number"]:
        return "has a comma. Pass --decimal , if that is the decimal separator, or --decimal . if it groups thousands."
    if match["number"].count(".") > 1:
        return "has several points. Pass --decimal , if they group thousands."
    return None


def _normalize_unit(unit: str) -> str:
    """Return a key that ignores a plural and letter case, except that of a leading m or M (milli or mega)."""
    key = unit.strip().rstrip(".").casefold()
    if len(key) >= _MIN_PLURAL_LENGTH:
        key = key.removesuffix("s")
    return unit[0] + key[1:] if len(key) < _MIN_PLURAL_LENGTH and unit.startswith("M") else key


def _validate_thousands(texts: Sequence[str | None]) -> None:
    """No program writes the decimals 1.200 and 900 in one column, so there the point probably groups thousands."""
    zero_padded_index, has_integer = None, False
    if not any(text and "." in text for text in texts):
        return
    for index, text in enumerate(texts):
        if (match := _QUANTITY.match((text or "").strip())) is None:
            continue
        number = match["number"]
        if "." not in number:
            has_integer |= bool(re.fullmatch(r"-?[1-9]\d{0,2}", number))
        elif not re.fullmatch(r"-?[1-9]\d{0,2}(\.\d{3})+", number):
            return
        elif number.endswith("0") and zero_padded_index is None:
            zero_padded_index = index
    if has_integer and zero_padded_index is not None:
        advice = "Pass --decimal , if it does, or --decimal . if it is the decimal separator."
        raise CellError(zero_padded_index, f"has a point that may group thousands. {advice}")
