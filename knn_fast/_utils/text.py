"""Display of text that comes from the data."""


def escape_unprintable(value: object) -> str:
    """Return `value` as text, quoted and escaped if it holds a line break or a terminal control sequence."""
    text = str(value)
    return text if text.isprintable() else repr(text)
