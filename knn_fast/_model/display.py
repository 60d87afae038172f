"""Tables as aligned text and as HTML. Every input is plain text, which the HTML escapes."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

# Colors are inherited or translucent, so that they suit light and dark themes.
_RULE = "1px solid rgba(128,128,128,.35)"
_BAR_COLOR = "rgba(66,133,244,.65)"
_BAR_WIDTH_EM = 6
_CSS_ALIGNMENTS = {"<": "left", ">": "right"}


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    alignments: str
    """For each column "<" or ">", as in a format specification."""
    bars: Mapping[int, Sequence[float]] = {}
    """For some column indices, a non-negative value for each row, which HTML shows as a bar."""

    def format_lines(self, indentation: str = "") -> list[str]:
        rows = [self.header, *self.rows]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = []
        for row in rows:
            cells = zip(row, self.alignments, widths, strict=True)
            lines.append(indentation + "  ".join(f"{text:{alignment}{width}}" for text, alignment, width in cells))
        return [line.rstrip() for line in lines]

    def format_html(self) -> str:
        header = "".join(self._format_cell("th", column, escape(text)) for column, text in enumerate(self.header))
        max_values = {column: max(values) or 1 for column, values in self.bars.items()}
        rows = []
        for row_index, row in enumerate(self.rows):
            cells = []
            for column, text in enumerate(row):
                bar = _format_bar(self.bars[column][row_index] / max_values[column]) if column in self.bars else ""
                cells.append(self._format_cell("td", column, escape(text) + bar))
            rows.append(f"<tr>{''.join(cells)}</tr>")
        return (
            '<table style="border-collapse:collapse;margin:.3em 0 .8em">'
            f"<thead><tr>{header}</tr></thead><tbody>{''.join(rows)}</tbody></table>"
        )

    def _format_cell(self, tag: str, column: int, content: str) -> str:
        style = f"text-align:{_CSS_ALIGNMENTS[self.alignments[column]]};padding:.15em .6em"
        if tag == "th":
            style += f";border-bottom:{_RULE}"
        if column in self.bars:
            style += ";white-space:nowrap"
            if tag == "th":  # aligns the heading with the numbers, not with their bars
                content += _format_bar(0)
        return f'<{tag} style="{style}">{content}</{tag}>'


class Heading(NamedTuple):
    text: str


type Block = Heading | Table | str


def format_html(blocks: Sequence[Block]) -> str:
    """Return a notebook view of headings, tables and paragraphs."""
    parts = []
    for block in blocks:
        if isinstance(block, Table):
            parts.append(block.format_html())
        elif isinstance(block, Heading):
            parts.append(f'<div style="font-weight:bold;margin:.3em 0">{escape(block.text)}</div>')
        else:
            parts.append(f'<div style="margin:.2em 0">{escape(block)}</div>')
    # The classes stop Jupyter from typesetting the text between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore" style="font-family:sans-serif">{"".join(parts)}</div>'


def _format_bar(fraction: float) -> str:
    style = "display:inline-block;height:.7em"
    return (
        f'<span style="{style};margin-left:.5em;width:{_BAR_WIDTH_EM}em;text-align:left">'
        f'<span style="{style};background:{_BAR_COLOR};width:{fraction:.0%}"></span></span>'
    )
