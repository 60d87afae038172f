"""Numbers and tables as Markdown."""


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def format_ratio(ratio: float | None, digits: int = 1) -> str:
    return "" if ratio is None else f"{ratio:.{digits}f}x"


def format_table(rows: list[dict[str, str]]) -> str:
    """Return an aligned table, without the columns that are empty."""
    headers = [header for header in rows[0] if any(row[header] for row in rows)]
    widths = {header: max(len(header), *(len(row[header]) for row in rows)) for header in headers}

    def format_row(row):
        return "| " + " | ".join(row[header].ljust(widths[header]) for header in headers) + " |"

    header_row = {header: header for header in headers}
    separator_row = {header: "-" * widths[header] for header in headers}
    return "\n".join(map(format_row, [header_row, separator_row, *rows]))
