"""Column names and categories, matched in spite of letter case and spacing. Python sees only distinct values."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


class CanonicalCategories(NamedTuple):
    values: pa.DictionaryArray
    replacements: dict[str, str]
    """Each replaced variant, and the category that it became."""


def normalize_category(text: str) -> str:
    """Return a key that ignores letter case, Unicode form, spacing and the ".0" of an integer."""
    key = " ".join(unicodedata.normalize("NFKC", text).casefold().replace("\0", "").split())
    return re.sub(r"^(-?\d+)\.0+$", r"\1", key) if key.endswith("0") else key


def normalize_name(text: str) -> str:
    """Return a key that also ignores word separators, so that "Bill length" matches "bill_length"."""
    return re.sub(r"(?<=.)[ _-](?=.)|(?<=[^\W\d])\.(?=.)", "", normalize_category(text))  # R writes bill.length.


def match_names(names: Iterable[str], header: Sequence[str]) -> list[list[int]]:
    """Return the indices in `header` that match each name. An exact match excludes the others."""
    exact = _group_indices(str.strip, header)
    normalized = _group_indices(normalize_name, header)
    return [exact.get(name.strip()) or normalized.get(normalize_name(name), []) for name in names]


def encode_categories(cells: pa.Array, null_tokens: Collection[str]) -> pa.DictionaryArray:
    """Return the trimmed cells, dictionary-encoded, with null for each null token."""
    cells = pc.utf8_trim_whitespace(cells)
    is_null_token = pc.is_in(cells, pa.array(null_tokens, cells.type))
    return pc.if_else(is_null_token, None, cells).dictionary_encode()


def canonicalize_categories(values: pa.DictionaryArray) -> CanonicalCategories:
    """Replace the variants of each training category by the most frequent one."""
    variants = values.dictionary.to_pylist()
    counts = np.bincount(values.indices.drop_null().to_numpy(), minlength=len(variants))
    replacements: dict[str, str] = {}
    for indices in _group_indices(normalize_category, variants).values():
        if len(indices) > 1:
            canonical, *others = sorted(indices, key=lambda index: (-counts[index], variants[index]))
            replacements |= {variants[index]: variants[canonical] for index in others}
    return CanonicalCategories(_map_dictionary(values, lambda text: replacements.get(text, text)), replacements)


def make_category_matcher(
    categories: Sequence[str], null_tokens: Collection[str], match_case: bool
) -> Callable[[pa.Array], pa.Array]:
    """Return a function that maps each cell to a category of the model, if exactly one matches."""
    exact = {text.strip(): text for text in categories} | {text: text for text in categories}
    groups = {} if match_case else _group_indices(normalize_category, categories)
    normalized = {key: categories[indices[0]] for key, indices in groups.items() if len(indices) == 1}

    def match_category(text: str) -> str | None:
        if text not in exact:
            text = text.strip()
        if text in exact:
            return exact[text]
        return None if text in null_tokens else normalized.get(normalize_category(text), text)

    return lambda cells: _map_dictionary(cells.dictionary_encode(), match_category)


def _group_indices(get_key: Callable[[str], str], texts: Iterable[str]) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for index, text in enumerate(texts):
        groups[get_key(text)].append(index)
    return dict(groups)


def _map_dictionary(values: pa.DictionaryArray, map_text: Callable[[str], str | None]) -> pa.DictionaryArray:
    mapped = pa.array(map(map_text, values.dictionary.to_pylist()), pa.string()).dictionary_encode()
    return pa.DictionaryArray.from_arrays(mapped.indices.take(values.indices), mapped.dictionary, safe=False)
