"""Formatting and printing of reports and error messages."""

import os
import sys
from collections.abc import Sequence

_MAX_QUOTED_LENGTH = 60


def format_names(names: Sequence[str], max_count: int = 12) -> str:
    """Return the first `max_count` names, quoted, and the number of omitted ones."""
    text = ", ".join(map(quote_text, names[:max_count]))
    if len(names) > max_count:
        text += f" and {len(names) - max_count:,} more"
    return text


def format_count(count: int, noun: str) -> str:
    """Return "1 row" or "2 rows"."""
    if count == 1:
        return f"1 {noun}"
    plural = noun.removesuffix("y") + "ies" if noun.endswith("y") else noun + "s"
    return f"{count:,} {plural}"


def quote_text(text: str) -> str:
    """Return the repr of `text`, truncated if it is long."""
    if len(text) > _MAX_QUOTED_LENGTH:
        text = text[: _MAX_QUOTED_LENGTH - len("...")] + "..."
    return repr(text)


def print_report(text: str) -> None:
    """Print to standard output. A closed pipe, as under `head`, does not stop the command."""
    try:
        print(text, flush=True)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
