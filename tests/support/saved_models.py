"""Small fitted models of every kind, and the results of their query methods."""

import datetime

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.spatial.distance import cdist

import knn_fast


def make_mixed_table(row_count, seed):
    """A mixed table with missing values."""
    rng = np.random.default_rng(seed)
    sizes = pd.CategoricalDtype(["S", "M", "L"], ordered=True)
    return pd.DataFrame(
        {
            "mass": np.where(rng.random(row_count) < 0.1, np.nan, rng.normal(50, 9, row_count)),
            "island": rng.choice(np.array(["Biscoe", "Dream", "Tørgersen", None]), row_count),
            "size": pd.Series(rng.choice(sizes.categories, row_count), dtype=sizes),
            "seen": np.datetime64("2020-01-01") + rng.integers(0, 900, row_count).astype("m8[D]"),
            "eggs": rng.integers(0, 4, row_count),
        }
    )


def make_fitted_model(name):
    """A fitted model, and queries for it."""
    rng = np.random.default_rng(0)
    X, queries = rng.normal(size=(40, 3)), rng.normal(size=(9, 3))
    codes, values, weights = rng.integers(0, 3, 40), rng.normal(size=40), rng.integers(0, 4, 40)
    words, days = np.array(["ant", "bee", "wasp"])[codes], [datetime.date(2020, 1, 1 + code) for code in codes]
    match name:
        case "classifier":
            model = knn_fast.KNeighborsClassifier(
                "sqrt", weights="gaussian", class_weight={"bee": 2.5}, tie_break="nearest", feature_weights={"eggs": 2}
            )
            return model.fit(make_mixed_table(40, 1), words, weights), make_mixed_table(9, 2)
        case "multi-output":
            model = knn_fast.KNeighborsClassifier(metric="hamming", include_ties=True, class_weight="balanced")
            return model.fit((X > 0) + 2**60, np.c_[codes, weights]), (queries > 0) + 2**60
        case "regressor":
            model = knn_fast.KNeighborsRegressor(p=3, scale="standard", metric_params={"w": [1, 2, 0.5]})
            return model.fit(X.astype(np.float32), np.c_[values, codes], weights), queries
        case "radius classifier":
            model = knn_fast.RadiusNeighborsClassifier(0.7, outlier_label=days[0], weights="triangular")
            return model.fit(X, days), queries
        case "radius regressor":
            model = knn_fast.RadiusNeighborsRegressor(np.inf, metric="cosine", scale="minmax", weights="distance")
            return model.fit(X, values), queries
        case "cv classifier":
            model = knn_fast.KNeighborsClassifierCV(weights=["distance", "gaussian"], metric=["l1", "l2"])
            return model.fit(make_mixed_table(40, 1), words), make_mixed_table(9, 2)
        case "cv regressor":
            model = knn_fast.KNeighborsRegressorCV([1, 3, "sqrt"], cv=3, scale=[None, "standard"])
            return model.fit(X, values), queries
        case "search":
            model = knn_fast.NearestNeighbors(metric="mahalanobis", metric_params={"V": np.cov(X.T)})
            return model.fit(X), queries
        case "transformer":
            model = knn_fast.KNeighborsTransformer(n_neighbors=np.int64(3), categorical_features=(0, 2))
            return model.fit((X * 2).astype(np.int8)), (queries * 2).astype(np.int8)
        case "radius transformer":
            return knn_fast.RadiusNeighborsTransformer(mode="connectivity", metric="canberra", radius=2).fit(X), queries
        case "outlier factor":
            model = knn_fast.LocalOutlierFactor(4, novelty=True, contamination=0.2)
            return model.fit(make_mixed_table(40, 1)), make_mixed_table(9, 2)
        case "imputer":
            model = knn_fast.KNNImputer(n_neighbors=3, weights="distance", scale="standard", add_indicator=True)
            return model.fit(np.where(X > 1, np.nan, X)), np.where(queries > 0.5, np.nan, queries)
        case "kd tree":
            return knn_fast.KDTree(X, metric="chebyshev", n_jobs=1), queries
        case "ball tree":
            return knn_fast.BallTree(X[:, :2] / 3, metric="haversine"), queries[:, :2] / 3
        case "precomputed":
            model = knn_fast.KNeighborsRegressor(metric="precomputed")
            return model.fit(cdist(X, X), values), cdist(queries, X)
        case "precomputed graph":
            graphs = knn_fast.KNeighborsTransformer(n_neighbors=6).fit(X)
            model = knn_fast.KNeighborsClassifier(metric="precomputed")
            return model.fit(graphs.transform(X), codes), graphs.transform(queries)
        case "sparse":
            model = knn_fast.KNeighborsClassifier(metric="cosine")
            return model.fit(sparse.csr_array(X * (X > 0)), codes > 0), sparse.csr_array(queries)


MODEL_NAMES = [
    "classifier",
    "multi-output",
    "regressor",
    "radius classifier",
    "radius regressor",
    "cv classifier",
    "cv regressor",
    "search",
    "transformer",
    "radius transformer",
    "outlier factor",
    "imputer",
    "kd tree",
    "ball tree",
    "precomputed",
    "precomputed graph",
    "sparse",
]


def run_query_methods(model, queries):
    """What each of the model's query methods returns, as nested lists."""
    methods = ["predict", "predict_proba", "kneighbors", "radius_neighbors", "transform", "query"]
    return {name: to_nested_lists(getattr(model, name)(queries)) for name in methods if hasattr(model, name)}


def to_nested_lists(result):
    if sparse.issparse(result):
        return to_nested_lists([result.data, result.indices, result.indptr])
    if isinstance(result, np.ndarray):
        result = result.tolist()
    return [to_nested_lists(item) for item in result] if isinstance(result, list | tuple) else result
