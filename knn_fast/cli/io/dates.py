"""Text to timestamps, times of day and durations.

Arrow casts ISO 8601. Any other cell is split into a day and a time, and Python parses the distinct values of each.
"""

import datetime
import re
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from knn_fast.cli.io.cells import CellError, clean_cells, try_cast
from knn_fast.cli.io.options import ColumnFormat, DateOrder, InputOptions

_MONTH_NAMES = (
    "january february march april may june july august september october november december",
    "januar februar märz april mai juni juli august september oktober november dezember",
    "janvier février mars avril mai juin juillet août septembre octobre novembre décembre",
    "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre",
)
_MONTH_NUMBERS = {"mrz": 3} | {
    name[:length]: number
    for names in _MONTH_NAMES
    for number, name in enumerate(names.split(), 1)
    for length in (3, 4, None)
}
_MONTH_COUNT = 12
_MAX_DAY = 31

_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_MONTH_NAME = f"(?P<month>{'|'.join(_MONTH_NUMBERS)})\\.?"
_YEAR = r"(?P<year>\d\d|\d{4})"
_RECENT_YEAR = r"(?P<year>(?:1[6-9]|2[01])\d\d)"
_SEPARATOR = r"(?:[-/]|\. ?)"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DAY_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"(?P<year>\d{{4}}){_SEPARATOR}(?P<month>\d\d?){_SEPARATOR}(?P<day>\d\d?)\.?",
        rf"{_WEEKDAY}(?P<first>\d\d?){_SEPARATOR}(?P<second>\d\d?){_SEPARATOR}{_YEAR}",
        r"(?P<year>\d{4})[年년] ?(?P<month>\d\d?)[月월](?: ?(?P<day>\d\d?)[日일])?",
        rf"{_RECENT_YEAR}[-/ ]?Q(?P<quarter>[1-4])",
        rf"Q(?P<quarter>[1-4])[-/ ]{_RECENT_YEAR}",
        rf"{_WEEKDAY}{_DAY}[-./ ]*{_MONTH_NAME}[-./, ]*{_YEAR}",
        rf"{_WEEKDAY}{_MONTH_NAME}[-./ ]+{_DAY}[-./, ]+{_YEAR}",
        rf"(?P<year>\d{{4}})[-./ ]{_MONTH_NAME}(?:[-./ ]{_DAY})?",
        rf"{_RECENT_YEAR}[-/M](?P<month>0?[1-9]|1[0-2])",
        rf"(?P<month>0?[1-9]|1[0-2])[-/]{_RECENT_YEAR}",
        rf"{_MONTH_NAME}(?:[-/]| ?'|[.,]? ?(?=\d{{4}})){_YEAR}",
    )
]
# `select_date_like` does not use these, because they also match numbers.
_DOTTED_MONTHS = (
    re.compile(rf"(?P<month>0?[1-9]|1[0-2])\.{_RECENT_YEAR}"),
    re.compile(rf"{_RECENT_YEAR}\.(?P<month>0[1-9]|1[0-2])"),
)
_COMPACT_DAY = re.compile(r"(?P<year>\d{4}) ?(?P<month>\d\d) ?(?P<day>\d\d)")
_SHORT_YEAR_FIRST_DAY = re.compile(r"(?P<year>\d\d)[-./](?P<month>\d\d?)[-./](?P<day>\d\d?)")
_SHORT_YEAR_FIRST_MONTH = re.compile(r"(?P<year>\d\d)[-/](?P<month>\d\d)")
_SHORT_YEAR_LAST_MONTH = re.compile(r"(?P<month>\d\d?)[-/](?P<year>\d\d)")
# This excludes ratings such as 7/10, and ranges such as 10-19.
_AMBIGUOUS_NUMERIC_MONTH = re.compile(r"(?!\d/10)(0?[1-9]|1[0-2])/\d\d|0[1-9]-\d\d|\d\d[-/]0[1-9]")
_AMBIGUOUS_MONTH = re.compile(rf"(?i)(?:{'|'.join(_MONTH_NUMBERS)})\.? \d\d?|\d\d?[- ]{_MONTH_NAME}")
# C's ctime puts the year after the time: Mon Jan  7 13:14:18 2019.
_YEAR_AFTER_TIME_PATTERN = r"( \d\d?:\d\d:\d\d(?: [-+A-Z]\w+)?)( \d{4})\b"
_DAY_AND_TIME_PATTERN = r"^(?P<day>.*?)(?:(?:T|:|,? +)(?P<time>\d\d?:\d\d.*))?$"
_TIME = re.compile(
    r"(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:\.(?P<fraction>\d+))?)?\s?(?P<half>[ap]m)?"
    r" ?(?P<zone>Z|UTC|GMT|(?P<sign>[-+])(?P<zone_hour>\d\d)(?::?(?P<zone_minute>\d\d))?)?",
    re.IGNORECASE,
)
_DURATION_TERM = re.compile(
    r"\s*(?P<count>[-+]?\d+(?:\.\d+)?)\s*(?P<unit>[a-z]+),?"
    r"|\s*(?P<sign>[-+]?)(?P<hours>\d+):(?P<minutes>\d\d)(?::(?P<seconds>\d\d(?:\.\d+)?))?"
)
_SECONDS_BY_UNIT = {
    name: seconds
    for names, seconds in {
        "us usec microsecond": 1e-6,
        "ms msec millisecond": 1e-3,
        "s sec second": 1,
        "m min minute": 60,
        "h hr hour": 3600,
        "d day": 86400,
        "w week": 7 * 86400,
        "mon month": 30 * 86400,
        "y yr year": 365.25 * 86400,
    }.items()
    for name in names.split()
}

_CENTURY = 100
_POSIX_CENTURY_START = 1969
_MAX_INFERRED_YEAR = 2049
_MIN_CENTURY_DISTANCE_RATIO = 1.5
_MIN_YEAR_FIRST_DAY_COUNT = 8
_MIN_DOTTED_MONTH_FRACTION = 0.8
_DOTTED_MONTH_PREFIX_LENGTH = 4
_ORDER_ADVICE = "Pass --date-order dmy or --date-order mdy."
_YEAR_FIRST_ADVICE = "Pass --date-order ymd if the year is first."
_CENTURY_ADVICE = "has a two-digit year whose century is unclear. Pass --century-start with the earliest possible year."


class DayFields(NamedTuple):
    year: int
    month: int
    day: int
    has_short_year: bool
    needs_order: bool
    """The day and month are both numbers before the year, and were read with the month first."""
    has_day: bool


def select_date_like(texts: Collection[str]) -> list[str]:
    """Return those of `texts` that look like dates or months."""
    if len(texts) > 1 and all(map(_is_year_span, texts)):
        return []
    return [
        text
        for text in texts
        if _match_cell(text) or _AMBIGUOUS_MONTH.fullmatch(text) or _AMBIGUOUS_NUMERIC_MONTH.fullmatch(text)
    ]


def has_dotted_months(cells: pa.Array, name: str, options: InputOptions) -> bool:
    """Whether the `cells` of the column `name` are months such as 10.2019 or 2019.10, and not decimal numbers."""
    if not any(_match_day(text, _DOTTED_MONTHS) for text in cells[:_DOTTED_MONTH_PREFIX_LENGTH].to_pylist()):
        return False  # decides most columns of a wide file
    texts = cells.unique().to_pylist()
    months = [text for text in texts if _match_day(text, _DOTTED_MONTHS)]
    if len(months) <= _MIN_DOTTED_MONTH_FRACTION * len(texts):
        return False
    if options.decimal == "," or any(text.startswith("0") for text in months):
        return True
    if options.decimal == ".":
        return False
    # Measurements in a narrow range, such as longitudes, may all match, but they share one integer part.
    integer_parts, fractions = zip(*(map(int, text.split(".")) for text in months), strict=True)
    if len(set(integer_parts)) > 1:
        return True
    is_consecutive = max(fractions) - min(fractions) + 1 == len(fractions) > 1
    if is_consecutive and options.date_order is None:
        raise ValueError(
            f"{options.path}, column {name!r}: {months[0]!r} could be a month or a number. "
            "Pass --decimal . for numbers, or any --date-order for months."
        )
    return is_consecutive


def select_time_like(texts: Collection[str]) -> list[str]:
    return [text for text in texts if (match := _TIME.fullmatch(text)) and not match["zone"]]


def select_duration_like(texts: Collection[str]) -> list[str]:
    """Return those of `texts` that are durations as pandas writes them."""
    return [text for text in texts if re.fullmatch(r"-?\d+ days?,? \+?\d\d?:\d\d:\d\d(\.\d+)?", text)]


def is_month(text: str) -> bool:
    fields = _match_cell(text)
    return fields is not None and not fields.has_day


def find_date_order(cells: pa.Array) -> DateOrder | None:
    """Return the order of the first date, such as 25/12/2024, that is valid in only one."""
    pattern = rf"^\D*(?P<first>\d\d?){_SEPARATOR}(?P<second>\d\d?){_SEPARATOR}\d\d"
    first, second = pc.extract_regex(cells.unique(), pattern).flatten()
    first_is_day = pc.greater(first.cast(pa.int8()), _MONTH_COUNT)
    second_is_day = pc.greater(second.cast(pa.int8()), _MONTH_COUNT)
    proofs = first_is_day.filter(pc.xor(first_is_day, second_is_day))
    if len(proofs) == 0:
        return None
    return "dmy" if proofs[0].as_py() else "mdy"


class DateParser:
    """Parses the batches of one column. In training, the whole column is one batch."""

    def __init__(
        self, options: InputOptions, saved: ColumnFormat, resolve_order: Callable[[pa.Array], DateOrder | None]
    ) -> None:
        """`resolve_order` is called once, with the first batch that needs an order, unless a flag gives it."""
        self._options = options
        self._resolve_order = resolve_order
        self._min_year, self._max_year = saved.min_year, saved.max_year
        self._century_start = options.century_start
        self.order = options.date_order
        self._patterns = [*_DAY_PATTERNS, _COMPACT_DAY, *_DOTTED_MONTHS]
        if (self.order or saved.date_order) == "ymd":  # No cell can disprove this order.
            self.order = "ymd"
            self._patterns = [_SHORT_YEAR_FIRST_DAY, *self._patterns, _SHORT_YEAR_FIRST_MONTH]
        elif options.century_start is not None:
            self._patterns.append(_SHORT_YEAR_LAST_MONTH)
        self._is_order_resolved = self.order is not None
        self.has_inferred_century = False

    def parse(self, cells: pa.Array) -> pa.Array:
        """Return timestamps in UTC. A cell that is not a date is null: see `describe_invalid_date`."""
        if (values := _cast_iso(cells)) is not None:
            return values
        cells = clean_cells(cells, self._options.null_tokens)
        if (values := _cast_iso(cells)) is not None:
            return values
        encoded = cells.dictionary_encode()
        texts = pc.replace_substring_regex(encoded.dictionary, _YEAR_AFTER_TIME_PATTERN, r"\2\1")
        day_texts, time_texts = pc.extract_regex(texts, _DAY_AND_TIME_PATTERN).flatten()
        days = day_texts.dictionary_encode()
        fields = [_match_day(text, self._patterns) for text in days.dictionary.to_pylist()]
        valid_fields = [day for day in fields if day is not None]
        if not self._is_order_resolved and any(day.needs_order for day in valid_fields):
            if self._options.is_training and _is_year_first_likely(valid_fields):
                row_index = pc.index(cells.is_valid(), True).as_py()
                raise CellError(row_index, f"could have the year first or last. {_YEAR_FIRST_ADVICE} {_ORDER_ADVICE}")
            self.order, self._is_order_resolved = self._resolve_order(cells), True
        if self._options.is_training and self._century_start is None:
            self._infer_century(valid_fields)

        dates = []
        for code, day in enumerate(fields):
            year = day and self._expand_year(day)
            if day is not None and year is None:
                raise CellError(pc.index(days.indices.take(encoded.indices), code).as_py(), _CENTURY_ADVICE)
            dates.append(self._make_date(day, year) if day and year else None)
        midnights = pa.array(dates, pa.date32()).cast(pa.timestamp("us")).take(days.indices)
        offsets = _map_distinct(time_texts, _parse_time_offset, pa.duration("us"))
        return pc.add(midnights, offsets).take(encoded.indices)

    def describe_invalid_date(self, text: str) -> str | None:
        """Return the problem with `text` if it is ambiguous or has another order than the column."""
        if _AMBIGUOUS_MONTH.fullmatch(text):
            return "could be a month and a year, or a day without a year. Write the year with four digits."
        if _AMBIGUOUS_NUMERIC_MONTH.fullmatch(text) or _SHORT_YEAR_FIRST_MONTH.fullmatch(text):
            return (
                "could be a month and a year, or a day without a year. If the year is last, pass --century-start "
                f"with the earliest possible year. {_YEAR_FIRST_ADVICE}"
            )
        fields = _match_cell(text)
        if fields is None or not fields.needs_order:
            return None
        advice = f"{_ORDER_ADVICE} {_YEAR_FIRST_ADVICE}" if fields.has_short_year else _ORDER_ADVICE
        if self.order is None and max(fields.month, fields.day) <= _MONTH_COUNT:
            return f"could have the day or the month first. {advice}"
        return f"is not a date in the column's order of day and month. {advice}"

    def _make_date(self, fields: DayFields, year: int) -> datetime.date | None:
        month, day = fields.month, fields.day
        if fields.needs_order and self.order in (None, "ymd") and month != day:
            return None
        if fields.needs_order and self.order == "dmy":
            month, day = day, month
        try:
            return datetime.date(year, month, day)
        except ValueError:
            return None

    def _infer_century(self, fields: Collection[DayFields]) -> None:
        short_years = {day.year for day in fields if day.has_short_year}
        if full_years := [day.year for day in fields if not day.has_short_year]:
            self._min_year, self._max_year = min(full_years), max(full_years)
        elif short_years:
            self._century_start = _find_century_start(short_years)
        self.has_inferred_century = bool(short_years)

    def _expand_year(self, fields: DayFields) -> int | None:
        """Return the four-digit year, or None if the century is unclear."""
        if not fields.has_short_year:
            return fields.year
        if self._century_start is not None:
            return _get_next_year(self._century_start, fields.year)
        if self._min_year is None or self._max_year is None:
            return None if self._options.is_training else _get_next_year(_POSIX_CENTURY_START, fields.year)
        later_year = _get_next_year(self._min_year, fields.year)
        if later_year + _CENTURY <= self._max_year:
            return None
        later_distance = max(later_year - self._max_year, 0)
        earlier_distance = self._min_year - (later_year - _CENTURY)
        if later_distance * _MIN_CENTURY_DISTANCE_RATIO < earlier_distance:
            return later_year
        return later_year - _CENTURY if earlier_distance * _MIN_CENTURY_DISTANCE_RATIO < later_distance else None


def parse_times(cells: pa.Array) -> pa.Array:
    """Return the times of day in trimmed `cells`, with null for an invalid cell."""

    def parse_time(text: str) -> datetime.time | None:
        offset = _parse_time_offset(text) if select_time_like([text]) else None
        return None if offset is None else (datetime.datetime.min + offset).time()

    return _map_distinct(cells, parse_time, pa.time64("us"))


def parse_durations(cells: pa.Array) -> pa.Array:
    """Return durations such as "3 days 04:00:00" and "90 min", with null for an invalid cell or a bare number."""
    return _map_distinct(cells, _parse_duration, pa.duration("us"))


def _cast_iso(cells: pa.Array) -> pa.Array | None:
    for data_type in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        if (values := try_cast(cells, data_type)) is not None:
            return values.cast(pa.timestamp("us"))
    return None


def _map_distinct(cells: pa.Array, parse_text: Callable[[str], object], data_type: pa.DataType) -> pa.Array:
    encoded = cells.dictionary_encode()
    return pa.array(list(map(parse_text, encoded.dictionary.to_pylist())), data_type).take(encoded.indices)


def _match_cell(text: str) -> DayFields | None:
    match = re.match(_DAY_AND_TIME_PATTERN, re.sub(_YEAR_AFTER_TIME_PATTERN, r"\2\1", text))
    return _match_day(match["day"], _DAY_PATTERNS) if match else None


def _match_day(text: str, patterns: Iterable[re.Pattern[str]]) -> DayFields | None:
    for pattern in patterns:
        if match := pattern.fullmatch(text):
            groups = match.groupdict()
            if "quarter" in groups:
                groups["month"] = str(3 * int(groups["quarter"]) - 2)
            month, day = groups.get("month") or groups["first"], groups.get("day") or groups.get("second")
            return DayFields(
                year=int(groups["year"]),
                month=_MONTH_NUMBERS.get(month.casefold()) or int(month),
                day=int(day or 1),
                has_short_year=len(groups["year"]) == len("yy"),
                needs_order="first" in groups,
                has_day=day is not None,
            )
    return None


def _is_year_first_likely(fields: Collection[DayFields]) -> bool:
    """Whether dates such as 24-03-15 have a last number that varies like a day, and a first that varies like a year."""
    if not all(day.needs_order and day.has_short_year and 1 <= day.year <= _MAX_DAY for day in fields):
        return False
    first_numbers, last_numbers = {day.month for day in fields}, {day.year for day in fields}
    if max(day.day for day in fields) > _MONTH_COUNT:
        return False  # The second number is not a month.
    return len(last_numbers) >= max(_MIN_YEAR_FIRST_DAY_COUNT, 2 * len(first_numbers))


def _is_year_span(text: str) -> bool:
    """Whether `text` is a season or a fiscal year, such as 2010-11."""
    match = re.fullmatch(r"(\d{4})[-/](\d\d)", text)
    return match is not None and (int(match[1]) + 1) % _CENTURY == int(match[2])


def _parse_time_offset(text: str) -> datetime.timedelta | None:
    """Return the time since midnight UTC."""
    if not text:
        return datetime.timedelta()
    if (match := _TIME.fullmatch(text)) is None:
        return None
    hour, minute, second = int(match["hour"]), int(match["minute"]), int(match["second"] or 0)
    if hour > (12 if match["half"] else 23) or max(minute, second) > 59:
        return None
    if match["half"]:
        hour = hour % 12 + (12 if match["half"].lower() == "pm" else 0)
    microsecond = int((match["fraction"] or "").ljust(6, "0")[:6])
    local = datetime.timedelta(hours=hour, minutes=minute, seconds=second, microseconds=microsecond)
    zone = datetime.timedelta(hours=int(match["zone_hour"] or 0), minutes=int(match["zone_minute"] or 0))
    return local + zone if match["sign"] == "-" else local - zone


def _parse_duration(text: str) -> datetime.timedelta | None:
    text = text.lower()
    if _DURATION_TERM.sub("", text):
        return None
    seconds = 0.0
    for term in _DURATION_TERM.finditer(text):
        if term["unit"] is None:
            clock_seconds = int(term["hours"]) * 3600 + int(term["minutes"]) * 60 + float(term["seconds"] or 0)
            seconds += -clock_seconds if term["sign"] == "-" else clock_seconds
        elif unit_seconds := _SECONDS_BY_UNIT.get(term["unit"]) or _SECONDS_BY_UNIT.get(term["unit"].removesuffix("s")):
            seconds += float(term["count"]) * unit_seconds
        else:
            return None
    return datetime.timedelta(seconds=seconds)


def _get_next_year(start_year: int, short_year: int) -> int:
    return start_year + (short_year - start_year) % _CENTURY


def _find_century_start(short_years: Collection[int]) -> int | None:
    """Return the first year of the shortest span that covers `short_years`, or None if another is nearly as short.

    On the circle of two-digit years, that span starts after the longest interval without a year.
    """
    years = sorted(short_years)
    intervals = {year: (year - years[index - 1]) % _CENTURY or _CENTURY for index, year in enumerate(years)}
    first_year = max(years, key=intervals.__getitem__)
    longest = intervals.pop(first_year)
    second_longest = max(intervals.values(), default=0)
    last_year = _get_next_year(_MAX_INFERRED_YEAR + 1 - _CENTURY, first_year - longest)
    start_year = last_year - (_CENTURY - longest)
    agrees_with_posix = start_year >= _POSIX_CENTURY_START and longest > second_longest
    is_clear = longest > _CENTURY / 2 or longest > 2 * second_longest + 1 or agrees_with_posix
    return start_year if is_clear else None
