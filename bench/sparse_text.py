"""Workloads for the sparse index: text with a very large vocabulary, and very short texts."""

from functools import partial

import numpy as np
lazy from sklearn.feature_extraction.text import TfidfVectorizer

from . import real_data
from .case import BenchmarkCase
from .workloads import K, make_text_workload


def vectorize_texts(texts, row_count: int, **vectorizer_params) -> BenchmarkCase:
    """The first `row_count` texts are the training rows, and the others the queries."""
    vectorizer = TfidfVectorizer(dtype=np.float32, **vectorizer_params)
    X, queries = vectorizer.fit_transform(texts[:row_count]), vectorizer.transform(texts[row_count:])
    return BenchmarkCase(X.sorted_indices(), queries.sorted_indices(), metric="cosine")


def make_review_case(ngram_range: tuple[int, int]) -> BenchmarkCase:
    return vectorize_texts(real_data.load_reviews(), 20 * K, ngram_range=ngram_range)


def make_city_name_case() -> BenchmarkCase:
    names = np.random.default_rng(0).permutation(real_data.load_city_names())
    return vectorize_texts(names[: 220 * K], 200 * K, analyzer="char_wb", ngram_range=(3, 3))


SPARSE_TEXT_WORKLOADS = {
    "tfidf-words-and-pairs": make_text_workload(
        "tf-idf of words and word pairs, 20k reviews, 5k queries", partial(make_review_case, (1, 2))
    ),
    "tfidf-word-pairs": make_text_workload(
        "tf-idf of word pairs, 20k reviews, 5k queries", partial(make_review_case, (2, 2))
    ),
    "tfidf-city-trigrams": make_text_workload(
        "tf-idf of character 3-grams, 200k city names, 20k queries", make_city_name_case
    ),
}
