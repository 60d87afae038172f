"""How an input file is written: the flags of one run, and the input format that a model keeps."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

type DecimalSeparator = Literal[".", ","]
type DateOrder = Literal["dmy", "mdy", "ymd"]


@dataclass(frozen=True, slots=True)
class ColumnFormat:
    """What training found in one feature column."""

    unit: str | None = None
    date_order: DateOrder | None = None
    min_year: int | None = None
    max_year: int | None = None


@dataclass(frozen=True, slots=True)
class InputFormat:
    """How the training file was written. It is the "input_format" entry of a saved model."""

    header: list[str]
    target: str
    has_header: bool
    delimiter: str | None
    decimal: DecimalSeparator | None
    null_tokens: list[str]
    stripped_units: list[str]
    literal_na: bool
    match_case: bool
    century_start: int | None
    columns: dict[str, ColumnFormat]
    """By feature name. A column with the default format is omitted."""

    def to_document(self) -> dict[str, object]:
        return asdict(self)

    @classmethod
    def from_document(cls, document: Mapping[str, Any]) -> Self:
        """Raise KeyError, TypeError or AttributeError if `document` is malformed."""
        columns = {name: ColumnFormat(**entry) for name, entry in document["columns"].items()}
        result = cls(**{**document, "columns": columns})
        texts = [*result.header, result.target, *result.null_tokens, *result.stripped_units, result.delimiter or ""]
        if not all(isinstance(text, str) for text in texts) or result.decimal not in (None, ".", ","):
            raise TypeError("a name, token or separator is invalid")
        if any(column.date_order not in (None, "dmy", "mdy", "ymd") for column in columns.values()):
            raise TypeError("a date_order is invalid")
        return result


@dataclass(frozen=True, slots=True)
class InputOptions:
    """The flags that describe one input file. None means that a flag was not given."""

    path: Path
    is_training: bool = True
    encoding: str = "utf-8"
    delimiter: str | None = None
    quoting: Literal["double", "backslash", "none"] | None = None
    no_header: bool = False
    header_line: int | None = None
    skip_rows: int = 0
    decimal: DecimalSeparator | None = None
    date_order: DateOrder | None = None
    century_start: int | None = None
    null_tokens: list[str] = field(default_factory=list)
    stripped_units: list[str] = field(default_factory=list)
    literal_na: bool | None = None
    match_case: bool | None = None
    saved: InputFormat | None = None
    """Its decimal separator, delimiter and date orders apply only where the file does not prove others."""

    def with_saved_format(self, saved: InputFormat) -> Self:
        """Return these options with the model's in place of absent flags. Repeatable flags are combined."""
        return replace(
            self,
            century_start=self.century_start or saved.century_start,
            null_tokens=[*saved.null_tokens, *self.null_tokens],
            stripped_units=[*saved.stripped_units, *self.stripped_units],
            literal_na=saved.literal_na if self.literal_na is None else self.literal_na,
            match_case=saved.match_case if self.match_case is None else self.match_case,
            saved=saved,
        )

    @property
    def expected_decimal(self) -> DecimalSeparator | None:
        """The decimal separator of the flag, or else of the model."""
        return self.decimal or (self.saved.decimal if self.saved else None)
