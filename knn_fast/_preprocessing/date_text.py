"""Detection of dates in text columns. They are not parsed: the order of day and month may be ambiguous."""

import re
from collections.abc import Iterable

from knn_fast._preprocessing.column_data import CategoryValue

_YEAR = r"(?:1[6-9]|2[01])\d\d"
_MONTH = r"(?:0?[1-9]|1[0-2])"
_DAY = r"(?:0?[1-9]|[12]\d|3[01])(?:st|nd|rd|th)?"
_MONTH_NAME = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|(?:sept?|nov|dec)(?:ember)?|oct(?:ober)?)\.?"
)
_DATE_FORMS = (
    rf"{_YEAR}[-/.]{_MONTH}[-/.]{_DAY}",
    rf"{_DAY}[-/.]{_DAY}[-/.]{_YEAR}|{_DAY}/{_DAY}/\d\d",
    rf"(?:{_DAY}[-/. ]*)?{_MONTH_NAME}[-/, ]*(?:{_YEAR}|\d\d)",
    rf"{_MONTH_NAME}[- ]+{_DAY}[-, ]+{_YEAR}",
    rf"{_YEAR}[-/]{_MONTH}|{_MONTH}/{_YEAR}|{_YEAR}[- ]?Q[1-4]",
)
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? "
_DATE_PATTERN = rf"(?i)\s*(?:{_WEEKDAY})?(?:{'|'.join(_DATE_FORMS)})(?:[T, ]+\d\d?:\d\d.{{0,30}})?\s*"


def select_date_text(values: Iterable[CategoryValue]) -> list[str]:
    """Return those of `values` that are strings in a common format of dates or months."""
    match_date = re.compile(_DATE_PATTERN).fullmatch
    return [value for value in values if isinstance(value, str) and match_date(value)]
