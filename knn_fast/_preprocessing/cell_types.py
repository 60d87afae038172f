"""Detection of one value that occurs both as a number and as text, which would count as two categories."""

from collections.abc import Collection

from knn_fast._preprocessing.column_data import CategoryValue

_BOOLEAN_BY_TEXT = {"true": True, "false": False}


def validate_cell_types(
    values: Collection[CategoryValue], other_values: Collection[CategoryValue], location: str
) -> None:
    """Raise if a number in `values` equals a string in `other_values` after parsing."""
    if set(map(type, values)) <= {str}:
        return
    numbers = {value: value for value in values if not isinstance(value, str)}
    conflicts = [text for text in other_values if isinstance(text, str) and _parse_value(text) in numbers]
    if conflicts:
        text = min(conflicts)
        number = numbers[_parse_value(text)]
        raise ValueError(
            f"The cells of {location} include both the {type(number).__name__} {number!r} and the str {text!r}, which "
            "would be different categories. Convert the column to one type, as with astype(str), in the training data "
            "and the queries."
        )


def _parse_value(text: str) -> float:
    """Return the number or Boolean that `text` denotes, or else NaN, which equals nothing."""
    for parse in (int, float):  # int first, because float rounds a large integer
        try:
            return parse(text)
        except ValueError:
            continue
    return _BOOLEAN_BY_TEXT.get(text.strip().lower(), float("nan"))
