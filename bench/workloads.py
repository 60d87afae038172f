"""Every workload, as data. A name is ``suite/workload``.

To profile one::

    from bench.workloads import WORKLOADS

    case = WORKLOADS["headline/fashion-uint8"].make_case()  # case.X, case.queries, case.k, case.metric, case.params
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import numpy as np
from numpy import float32, float64
lazy import pandas as pd
lazy from scipy import sparse
lazy from scipy.spatial.distance import cdist
lazy from sklearn.feature_extraction.text import TfidfVectorizer
lazy from sklearn.model_selection import KFold

from . import real_data, synthetic
from .case import BenchmarkCase
from .synthetic import draw_case, make_gaussian, make_uniform


class Workload(NamedTuple):
    title: str
    make_case: Callable[[], BenchmarkCase]
    baselines: tuple[str, ...]
    """The keys of `baselines.BASELINES` that may be the fastest."""
    target: float | None = None
    """The goal for the fastest baseline's time over knn_fast's."""
    slow_baselines: tuple[str, ...] = ()
    """Several times slower than the fastest by design, so timed only on request."""
    task: str = "search"
    """A key of `knn_fast_runner.IMPLEMENTATIONS`."""
    estimates_first: bool = False
    """Try each implementation on a few queries first, and omit those that are far from the fastest."""
    forced_algorithms: tuple[str, ...] = ()
    """The values of `algorithm` to time against "auto"."""
    control: str | None = None
    """Another workload with which knn_fast's time is compared."""
    group: str = ""
    """The report gives each group of a suite its own mean."""


ALGORITHMS = ("brute", "kd_tree", "ball_tree")
TREES = ("napf", "pykdtree", "SciPy", "intelex kd_tree")
SLOW_TREES = ("scikit-learn kd_tree",)
SCANS = ("faiss", "intelex")
K, M = 1000, 1_000_000


def split_train_test(X, y=None, **fields) -> BenchmarkCase:
    """A shuffled 80/20 split."""
    order = np.random.default_rng(0).permutation(len(X))
    train, test = np.split(order, [len(X) * 4 // 5])
    labels = {} if y is None else {"y": y[train], "query_labels": y[test]}
    return BenchmarkCase(X.take(train, axis=0), X.take(test, axis=0), **labels, **fields)


def make_cities_case(is_labeled=False) -> BenchmarkCase:
    angles, countries = real_data.load_cities()
    (sin_lat, sin_lon), (cos_lat, cos_lon) = np.sin(angles.T), np.cos(angles.T)
    return split_train_test(
        np.column_stack([cos_lat * cos_lon, cos_lat * sin_lon, sin_lat]), countries if is_labeled else None
    )


def make_fashion_case(dtype=np.uint8, query_count=10 * K, **fields) -> BenchmarkCase:
    X, queries, _, _ = real_data.load_fashion_mnist()
    return BenchmarkCase(X.astype(dtype, copy=False), queries[:query_count].astype(dtype, copy=False), **fields)


def make_labeled_fashion_case() -> BenchmarkCase:
    _, _, y, query_labels = real_data.load_fashion_mnist()
    return make_fashion_case(k=5, y=y, query_labels=query_labels)


def make_embeddings_case() -> BenchmarkCase:
    (vectors,) = real_data.load_sentence_embeddings()
    return BenchmarkCase(vectors[: 40 * K], vectors[40 * K :], metric="cosine")


@cache
def make_tf_idf_case(stop_words=None) -> BenchmarkCase:
    texts, vectorizer = real_data.load_reviews(), TfidfVectorizer(stop_words=stop_words, dtype=np.float32)
    X, queries = vectorizer.fit_transform(texts[: 20 * K]), vectorizer.transform(texts[20 * K :])
    return BenchmarkCase(X.sorted_indices(), queries.sorted_indices(), metric="cosine")


def make_adult_case() -> BenchmarkCase:
    X, y = real_data.load_adult()
    return split_train_test(X, y.to_numpy())


def make_grid_search_case() -> BenchmarkCase:
    X, y = real_data.load_flights()
    row_ids = np.random.default_rng(0).choice(len(X), 20 * K, replace=False)
    grid = {"n_neighbors": list(range(1, 31)), "weights": ["uniform", "distance"]}
    return BenchmarkCase(X[row_ids], None, y=y[row_ids], params=grid | {"cv": KFold(5, shuffle=True, random_state=0)})


def make_single_row_case() -> BenchmarkCase:
    case = draw_case(make_uniform, 100 * K, 3, K, k=5, baseline_dtype=np.float64)
    return case._replace(y=(case.X.sum(axis=1) * 3).astype(np.int64))


def make_tree_workload(title, make_case, target) -> Workload:
    return Workload(title, make_case, TREES, target, SLOW_TREES)


def make_scan_workload(title, make_case, target) -> Workload:
    return Workload(title, make_case, SCANS, target, ("scikit-learn",))


def make_text_workload(title, make_case) -> Workload:
    return Workload(title, make_case, ("sp-matmul-rs",), 3, ("sparse-dot-topn", "scikit-learn"))


def defer_case(*shape, **fields) -> Callable[[], BenchmarkCase]:
    return partial(draw_case, *shape, **fields)


BALL_TREE = {"algorithm": "ball_tree"}
RADIUS_OF_30 = (30 / M / (4 / 3 * np.pi)) ** (1 / 3)

HEADLINE = {
    "uniform-3-float64": make_tree_workload(
        "uniform 1M x 3 float64, 1M queries", defer_case(make_uniform, M, 3, M, baseline_dtype=float64), 8
    ),
    "uniform-3-float32": make_tree_workload(
        "uniform 1M x 3 float32, 1M queries", defer_case(make_uniform, M, 3, M, float32), 8
    ),
    "uniform-2-k1": make_tree_workload("uniform 1M x 2, 1M queries, k=1", defer_case(make_uniform, M, 2, M, k=1), 5),
    "uniform-small-tree": make_tree_workload(
        "uniform 10k x 3, 1M queries, k=5", defer_case(make_uniform, 10 * K, 3, M, k=5), 3
    ),
    "uniform-3-k100": make_tree_workload(
        "uniform 1M x 3, 100k queries, k=100", defer_case(make_uniform, M, 3, 100 * K, k=100), 4
    ),
    "cities": make_tree_workload("cities on the unit sphere, 188k x 3, 47k queries", make_cities_case, 4),
    "cities-classify": Workload(
        "cities, predict the country",
        partial(make_cities_case, is_labeled=True),
        ("napf + vote", "pykdtree + vote", "SciPy + vote", "intelex kd_tree"),
        3,
        SLOW_TREES,
        "classification",
    ),
    "uniform-8": make_tree_workload("uniform 200k x 8, 50k queries", defer_case(make_uniform, 200 * K, 8, 50 * K), 6),
    "flights": make_tree_workload(
        "flights 262k x 8, 65k queries", lambda: split_train_test(real_data.load_flights()[0]), 5
    ),
    "gaussian-32": make_scan_workload(
        "gaussian 100k x 32, 10k queries", defer_case(make_gaussian, 100 * K, 32, 10 * K, float32), 4
    ),
    "gaussian-128": make_scan_workload(
        "gaussian 100k x 128, 10k queries", defer_case(make_gaussian, 100 * K, 128, 10 * K, float32), 2.5
    ),
    "gaussian-768": make_scan_workload(
        "gaussian 50k x 768, 4k queries", defer_case(make_gaussian, 50 * K, 768, 4 * K, float32), 2
    ),
    "fashion-uint8": make_scan_workload("Fashion-MNIST 60k x 784 uint8, 10k queries", make_fashion_case, 6),
    "fashion-float32": make_scan_workload(
        "Fashion-MNIST 60k x 784 float32, 10k queries", partial(make_fashion_case, float32), 6
    ),
    "fashion-classify": Workload(
        "Fashion-MNIST, predict, k=5",
        make_labeled_fashion_case,
        ("intelex", "faiss + vote"),
        2,
        ("scikit-learn",),
        "classification",
    ),
    "embeddings": Workload(
        "sentence embeddings 40k x 384, 4k queries, cosine",
        make_embeddings_case,
        (*SCANS, "intelex, Euclidean"),
        2.5,
        ("scikit-learn", "scikit-learn, Euclidean"),
    ),
    "manhattan-gaussian": Workload(
        "Manhattan, gaussian 100k x 32, 10k queries",
        defer_case(make_gaussian, 100 * K, 32, 10 * K, float32, metric="manhattan"),
        SCANS,
        12,
        ("scikit-learn",),
    ),
    "manhattan-fashion": Workload(
        "Manhattan, Fashion-MNIST, 10k queries",
        partial(make_fashion_case, metric="manhattan"),
        SCANS,
        30,
        ("scikit-learn",),
    ),
    "hamming-bits": Workload(
        "Hamming, 200k x 256 bits, 5k queries",
        defer_case(synthetic.make_bits, 200 * K, 256, 5 * K, metric="hamming"),
        ("faiss binary", "faiss binary, counting"),
        2,
    ),
    "hamming-categories": Workload(
        "Hamming, 50k x 40 of 6 categories, 5k queries",
        defer_case(synthetic.make_six_categories, 50 * K, 40, 5 * K, metric="hamming"),
        ("intelex on one-hot", "faiss on one-hot"),
        3,
        ("scikit-learn",),
    ),
    "ball-gaussian": Workload(
        "ball tree, gaussian 100k x 16, 5k queries",
        defer_case(make_gaussian, 100 * K, 16, 5 * K, params=BALL_TREE, baseline_dtype=float64),
        ("scikit-learn ball_tree",),
        10,
    ),
    "ball-fashion": Workload(
        "ball tree, Fashion-MNIST, 500 queries",
        partial(make_fashion_case, query_count=500, params=BALL_TREE, baseline_dtype=float64),
        ("scikit-learn ball_tree",),
        10,
    ),
    "radius": Workload(
        "radius, uniform 1M x 3, 100k queries of about 30 rows",
        defer_case(make_uniform, M, 3, 100 * K, radius=RADIUS_OF_30),
        ("napf", "SciPy"),
        3,
        ("scikit-learn kd_tree",),
    ),
    "tfidf": make_text_workload("tf-idf, 20k reviews, 5k queries, cosine", make_tf_idf_case),
    "tfidf-no-stop-words": make_text_workload("tf-idf without stop words", partial(make_tf_idf_case, "english")),
    "adult": Workload(
        "adult 26k x 13, data frame to 6.5k labels",
        make_adult_case,
        ("intelex pipeline", "scikit-learn pipeline"),
        5,
        task="classification",
    ),
    "choose-k": Workload(
        "30 values of k x 2 weightings, 5 folds, 20k flights",
        make_grid_search_case,
        ("GridSearchCV on intelex", "GridSearchCV"),
        100,
        task="grid search",
    ),
    "one-row": Workload(
        "1,000 one-row predictions, 100k x 3, k=5, fit not timed",
        make_single_row_case,
        ("pykdtree + vote, by row",),
        1,
        ("scikit-learn, by row",),
        "row by row",
    ),
}


def make_pathological_workloads() -> dict[str, Workload]:
    """Data that is hard for quantization, splits or the planner, against Gaussian data of the same shape."""

    def draw_sorted_rows(*shape, **fields):
        case = draw_case(make_gaussian, *shape, **fields)
        return case._replace(X=case.X[np.argsort(case.X[:, 0])])

    def draw_distant_queries(*shape, **fields):
        case = draw_case(make_gaussian, *shape, **fields)
        return case._replace(queries=case.queries * 3 + 5)

    def draw_sentinel_queries(*shape):
        case = draw_case(make_gaussian, *shape, baseline_dtype=float64)
        case.queries[:, 0] = 99_999
        return case

    def draw_off_subspace_queries(*shape):
        case = draw_case(synthetic.make_low_rank, *shape)
        return case._replace(queries=case.X.std() * draw_case(make_gaussian, *shape, seed=1).queries)

    def draw_disjoint_sparse_rows(has_unit_norm):
        rng = np.random.default_rng(0)
        values = rng.uniform(0.5, 1.5, (100 * K + 300, 5)) if has_unit_norm else np.ones((100 * K + 300, 5))
        if has_unit_norm:
            values /= np.linalg.norm(values, axis=1, keepdims=True)
        coordinates = np.arange(values.size) // 5, rng.integers(1 << 22, size=values.size)
        rows = sparse.csr_array((values.ravel(), coordinates), shape=(len(values), 1 << 22))
        return BenchmarkCase(rows[: 100 * K], rows[100 * K :], baseline_dtype=float64)

    def draw_high_cardinality_table():
        rng = np.random.default_rng(0)
        table = pd.DataFrame(make_gaussian(rng, 20 * K, 3), columns=["a", "b", "c"])
        table["category"] = [f"shop {code}" for code in rng.integers(2 * K, size=len(table))]
        return split_train_test(table, (table["a"] > 0).to_numpy())

    def draw_duplicates_with_gaussian_queries(*shape, **fields):
        return draw_case(synthetic.make_duplicates, *shape, **fields)._replace(
            queries=draw_case(make_gaussian, *shape).queries
        )

    case_makers = {
        "gaussian": partial(draw_case, make_gaussian),
        "heavy-tails": partial(draw_case, synthetic.make_heavy_tailed),
        "outliers": partial(draw_case, synthetic.make_outliers),
        "unequal-scales": partial(draw_case, synthetic.make_unequal_scales),
        "offset": partial(draw_case, synthetic.make_offset, baseline_dtype=float64),
        "grid": partial(draw_case, synthetic.make_grid),
        "duplicates": partial(draw_case, synthetic.make_duplicates),
        "duplicates-other-queries": draw_duplicates_with_gaussian_queries,
        "sorted": draw_sorted_rows,
        "far-queries": draw_distant_queries,
        "sentinel-queries": draw_sentinel_queries,
    }
    workloads = {}
    for row_count, column_count, query_count in [(100 * K, 3, 50 * K), (100 * K, 64, 2 * K)]:
        for distribution, make_case in case_makers.items():
            workloads[f"{distribution}-{column_count}"] = Workload(
                f"{distribution}, {row_count:,} x {column_count}, {query_count:,} queries",
                partial(make_case, row_count, column_count, query_count),
                TREES + SCANS,
                2,
                estimates_first=True,
                control=f"pathological/gaussian-{column_count}",
            )
    shape = 100 * K, 64, 2 * K
    for name, make_case, baselines in [
        ("off-subspace-queries", partial(draw_off_subspace_queries, *shape), SCANS),
        ("chebyshev", defer_case(make_gaussian, *shape, metric="chebyshev"), ("scikit-learn",)),
    ]:
        title = f"{name}, 100,000 x 64, 2,000 queries"
        workloads[f"{name}-64"] = Workload(title, make_case, baselines, 2, control="pathological/gaussian-64")
    for name, has_unit_norm in [("sparse-disjoint-counts", False), ("sparse-disjoint-unit-rows", True)]:
        make_case = partial(draw_disjoint_sparse_rows, has_unit_norm)
        workloads[name] = Workload(f"{name}, 100,000 rows, 300 queries", make_case, ("scikit-learn",), 2)
    workloads["high-cardinality"] = Workload(
        "a category with 2,000 values, 16,000 x 4, 4,000 labels",
        draw_high_cardinality_table,
        ("scikit-learn pipeline",),
        2,
        task="classification",
    )
    for name, generator, column_count in [("random", make_uniform, 15), ("plane", synthetic.make_plane, 16)]:
        workloads[f"auto-{name}-{column_count}"] = Workload(
            f"{name}, 100,000 x {column_count}, 10,000 queries",
            defer_case(generator, 100 * K, column_count, 10 * K),
            TREES + SCANS,
            2,
            estimates_first=True,
            forced_algorithms=ALGORITHMS,
        )
    return workloads


def make_metric_workloads() -> dict[str, Workload]:
    """The remaining metrics, against the fastest of the scikit-learn algorithms that take them."""
    brute = ("scikit-learn",)
    ball = (*brute, "scikit-learn ball_tree")
    all_algorithms = (*ball, "scikit-learn kd_tree")

    def make_precomputed_case():
        case = draw_case(make_gaussian, 4 * K, 8, 4 * K)
        return BenchmarkCase(
            cdist(case.X, case.X), cdist(case.queries, case.X), metric="precomputed", baseline_dtype=float64
        )

    def make_sparse_case(metric):
        case = make_tf_idf_case("english")
        return BenchmarkCase(case.X, case.queries[:500], metric=metric)

    cases = {
        "haversine": (
            lambda: split_train_test(real_data.load_cities()[0][::4], metric="haversine", baseline_dtype=float64),
            ball,
        ),
        "jaccard": (defer_case(synthetic.make_bits, 20 * K, 128, K, metric="jaccard"), ball),
        "precomputed": (make_precomputed_case, brute),
        "callable": (
            defer_case(make_gaussian, 2 * K, 8, 100, metric=synthetic.compute_max_difference, baseline_dtype=float64),
            brute,
        ),
        "sparse-euclidean": (partial(make_sparse_case, "euclidean"), brute),
        "sparse-manhattan": (partial(make_sparse_case, "manhattan"), brute),
    }
    for column_count in (4, 48):
        weights = np.linspace(0.5, 2, column_count)
        for name, metric, params, baselines in [
            ("minkowski-p3", "minkowski", {"p": 3}, all_algorithms),
            ("minkowski-p1.5", "minkowski", {"p": 1.5}, all_algorithms),
            ("minkowski-weighted", "minkowski", {"metric_params": {"w": weights}}, ball),
            ("chebyshev", "chebyshev", {}, all_algorithms),
            ("sqeuclidean", "sqeuclidean", {}, brute),
            ("seuclidean", "seuclidean", {"metric_params": {"V": weights}}, ball),
            ("mahalanobis", "mahalanobis", {"metric_params": {"VI": np.diag(weights) + 0.1}}, ball),
            ("correlation", "correlation", {}, brute),
            ("nan_euclidean", "nan_euclidean", {}, brute),
            ("canberra", "canberra", {}, ball),
        ]:
            generator = synthetic.make_gaussian_with_missing if metric == "nan_euclidean" else make_gaussian
            shape = (20 * K, column_count, 2 * K) if column_count == 4 else (5 * K, column_count, 500)
            cases[f"{name}-{column_count}"] = (
                defer_case(generator, *shape, metric=metric, params=params, baseline_dtype=float64),
                baselines,
            )
    return {
        name: Workload(name, make_case, baselines, 1, estimates_first=len(baselines) > 1)
        for name, (make_case, baselines) in cases.items()
    }


def make_scaling_workloads() -> dict[str, Workload]:
    """The same queries against ten times the rows."""
    workloads = {}
    for generator, row_count, column_count, query_count in [
        (make_uniform, 500 * K, 3, 500 * K),
        (make_uniform, 100 * K, 8, 50 * K),
        (make_gaussian, 50 * K, 128, 5 * K),
    ]:
        for factor in (1, 10):
            workloads[f"{column_count}-columns-x{factor}"] = Workload(
                f"{generator.__name__} {row_count * factor:,} x {column_count} float32, {query_count:,} queries",
                defer_case(generator, row_count * factor, column_count, query_count, float32),
                baselines=(),
                control=f"scaling/{column_count}-columns-x1",
            )
    return workloads


SUITES = {
    "headline": HEADLINE,
    "pathological": make_pathological_workloads(),
    "metrics": make_metric_workloads(),
    "scaling": make_scaling_workloads(),
}
WORKLOADS = {f"{suite}/{name}": workload for suite, members in SUITES.items() for name, workload in members.items()}
