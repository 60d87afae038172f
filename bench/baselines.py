"""The baseline libraries, each with all cores and the settings that measured fastest for fit + query.

Each library is imported on first use, so a worker process loads only the one that it times.
"""

import os
from functools import cache
from importlib import import_module

import numpy as np
from threadpoolctl import threadpool_info

from .case import THREAD_COUNT, BenchmarkCase, Implementation, PreparedBenchmark, predict_row_by_row

MINKOWSKI_POWERS = {"euclidean": 2, "manhattan": 1}


def choose_leaf_size(case: BenchmarkCase) -> int:
    """All three trees are fastest near 32, twice their default or more, and at 64 where the build dominates."""
    is_build_dominant = len(case.queries) * case.k < len(case.X) and not case.radius
    return 64 if is_build_dominant else 32


def prepare_scipy(case: BenchmarkCase) -> PreparedBenchmark:
    tree_class = import_module("scipy.spatial").cKDTree
    X, queries = case.convert_inputs(np.float64)

    def fit():
        return tree_class(X, choose_leaf_size(case), balanced_tree=False, compact_nodes=False)

    def query(tree, queries):
        if case.radius:
            return tree.query_ball_point(queries, case.radius, workers=THREAD_COUNT, return_sorted=False)
        return tree.query(queries, case.k, p=MINKOWSKI_POWERS[case.metric], workers=THREAD_COUNT)

    return PreparedBenchmark(fit, query, queries)


def prepare_pykdtree(case: BenchmarkCase) -> PreparedBenchmark:
    tree_class = import_module("pykdtree.kdtree").KDTree
    X, queries = case.convert_inputs()

    def query(tree, queries):
        return tree.query(queries, case.k, sqr_dists=True)

    return PreparedBenchmark(lambda: tree_class(X, choose_leaf_size(case)), query, queries)


def prepare_napf(case: BenchmarkCase) -> PreparedBenchmark:
    tree_class = import_module("napf").KDT
    X, queries = case.convert_inputs()

    def fit():
        return tree_class(X, MINKOWSKI_POWERS[case.metric], choose_leaf_size(case), THREAD_COUNT)

    def query(tree, queries):
        return tree.radius_search(queries, case.radius**2, False) if case.radius else tree.knn_search(queries, case.k)

    return PreparedBenchmark(fit, query, queries)


def get_blas_kernels() -> set[str]:
    return {info["architecture"] for info in threadpool_info() if info["internal_api"] == "openblas"}


@cache
def import_faiss():
    """The wheel's old OpenBLAS misidentifies recent CPUs and runs up to 4x slower. Select the kernel of NumPy's."""
    if numpy_kernels := get_blas_kernels():
        os.environ.setdefault("OPENBLAS_CORETYPE", min(numpy_kernels))
    return import_module("faiss")


def prepare_faiss(case: BenchmarkCase) -> PreparedBenchmark:
    """`faiss.knn` scans the array in place, which saves the copy into an index. Cosine rows are unit vectors."""
    faiss = import_faiss()
    metric = {"euclidean": faiss.METRIC_L2, "manhattan": faiss.METRIC_L1, "cosine": faiss.METRIC_INNER_PRODUCT}
    X, queries = case.convert_inputs(np.float32)
    return PreparedBenchmark(lambda: X, lambda X, queries: faiss.knn(queries, X, case.k, metric[case.metric]), queries)


def make_faiss_binary(variant: str) -> Implementation:
    """Hamming on packed bits, with selection by a heap ("hc") or by counting ("mc")."""

    def prepare(case: BenchmarkCase) -> PreparedBenchmark:
        search = import_faiss().knn_hamming
        X, queries = np.packbits(case.X, axis=1), np.packbits(case.queries, axis=1)
        return PreparedBenchmark(lambda: X, lambda X, queries: search(queries, X, case.k, variant), queries)

    return prepare


def make_estimator(library: str, algorithm: str, is_parallel: bool = True) -> Implementation:
    """The neighbors module of scikit-learn or of its Intel extension, with input validation turned off."""

    def prepare(case: BenchmarkCase) -> PreparedBenchmark:
        module = import_module(f"{library}.neighbors")
        config_context = import_module("sklearn").config_context
        X, queries = (case.X, case.queries) if case.metric == "jaccard" else case.convert_inputs()
        params = case.params | {
            "n_neighbors": case.k,
            "metric": case.metric,
            "algorithm": algorithm,
            "leaf_size": 30 if X.shape[1] <= 8 else 300,
            "n_jobs": THREAD_COUNT if is_parallel and not callable(case.metric) else None,  # a callable holds the GIL
        }
        model_class = module.NearestNeighbors if case.y is None else module.KNeighborsClassifier

        def fit():
            with config_context(assume_finite=True):
                return model_class(**params).fit(X, case.y)

        def query(model, queries):
            with config_context(assume_finite=True):
                if case.y is not None:
                    return model.predict(queries)
                return model.radius_neighbors(queries, case.radius) if case.radius else model.kneighbors(queries)

        return PreparedBenchmark(fit, query, queries)

    return prepare


def make_sparse_product(library: str) -> Implementation:
    """The k largest dot products of unit vectors. The fit is the transposition of `X`."""

    def prepare(case: BenchmarkCase) -> PreparedBenchmark:
        multiply_top_k = import_module(library).sp_matmul_topn
        X, queries = case.convert_inputs()

        def query(transposed, queries):
            return multiply_top_k(queries, transposed, case.k, sort=True, n_threads=THREAD_COUNT)

        return PreparedBenchmark(lambda: X.T.tocsr(), query, queries)

    return prepare


def use_euclidean(implementation: Implementation) -> Implementation:
    """Unit vectors have the same neighbors under Euclidean distance as under cosine."""
    return lambda case: implementation(case._replace(metric="euclidean"))


def use_one_hot(implementation: Implementation) -> Implementation:
    """One-hot columns have the same neighbors under Euclidean distance as their codes under Hamming."""

    def prepare(case: BenchmarkCase) -> PreparedBenchmark:
        one_hot = np.eye(case.X.max() + 1, dtype=np.float32)
        X, queries = (one_hot[codes].reshape(len(codes), -1) for codes in (case.X, case.queries))
        return implementation(case._replace(X=X, queries=queries, metric="euclidean"))

    return prepare


def add_vote(implementation: Implementation) -> Implementation:
    """Use a search library as a classifier. Labels are encoded outside the timed region."""

    def prepare(case: BenchmarkCase) -> PreparedBenchmark:
        search = implementation(case)
        classes, codes = np.unique(case.y, return_inverse=True)
        codes = codes.astype(np.min_scalar_type(len(classes)))

        def predict(index, queries):
            _, row_ids = search.query(index, queries)
            neighbor_codes = codes[row_ids.reshape(len(queries), -1).T]  # the trees drop the axis of k=1
            vote_counts = sum((neighbor_codes == column).view(np.uint8) for column in neighbor_codes)
            return classes[neighbor_codes[vote_counts.argmax(axis=0), np.arange(len(queries))]]

        return search._replace(query=predict)

    return prepare


def make_table_pipeline(library: str) -> Implementation:
    """What scikit-learn needs for a table with text columns: scale the numbers and one-hot encode the rest."""

    def prepare(case: BenchmarkCase) -> PreparedBenchmark:
        from sklearn.compose import make_column_transformer
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import FunctionTransformer, MinMaxScaler, OneHotEncoder

        classifier_class = import_module(f"{library}.neighbors").KNeighborsClassifier
        numeric_columns = list(case.X.select_dtypes("number"))

        def fit():
            one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False, dtype=np.float32)
            return make_pipeline(
                make_column_transformer((MinMaxScaler(), numeric_columns), remainder=one_hot),
                FunctionTransformer(lambda matrix: np.ascontiguousarray(matrix, np.float32)),
                classifier_class(case.k, algorithm="brute", n_jobs=THREAD_COUNT),
            ).fit(case.X, case.y)

        return PreparedBenchmark(fit, lambda model, queries: model.predict(queries), case.queries)

    return prepare


def make_grid_search(library: str) -> Implementation:
    """Candidates run in worker processes, which stay alive between rounds."""

    def prepare(case: BenchmarkCase) -> PreparedBenchmark:
        from sklearn.model_selection import GridSearchCV

        regressor_class = import_module(f"{library}.neighbors").KNeighborsRegressor
        grid = {name: case.params[name] for name in ("n_neighbors", "weights")}
        search = GridSearchCV(regressor_class(), grid, cv=case.params["cv"], n_jobs=THREAD_COUNT)
        return PreparedBenchmark(lambda: search.fit(case.X, case.y), lambda model, _: model.best_params_, None)

    return prepare


def prepare_pykdtree_row_by_row(case: BenchmarkCase) -> PreparedBenchmark:
    tree = import_module("pykdtree.kdtree").KDTree(case.X)

    def predict(tree, rows):
        return [np.bincount(case.y[tree.query(row, case.k)[1][0]]).argmax() for row in rows]

    return PreparedBenchmark(lambda: tree, predict, list(case.queries[:, None]))


BASELINES: dict[str, Implementation] = {
    "SciPy": prepare_scipy,
    "pykdtree": prepare_pykdtree,
    "napf": prepare_napf,
    "faiss": prepare_faiss,
    "intelex": make_estimator("sklearnex", "brute"),
    "intelex kd_tree": make_estimator("sklearnex", "kd_tree"),
    "scikit-learn": make_estimator("sklearn", "brute"),
    "scikit-learn kd_tree": make_estimator("sklearn", "kd_tree"),
    "scikit-learn ball_tree": make_estimator("sklearn", "ball_tree"),
    "faiss binary": make_faiss_binary("hc"),
    "faiss binary, counting": make_faiss_binary("mc"),
    "faiss on one-hot": use_one_hot(prepare_faiss),
    "intelex on one-hot": use_one_hot(make_estimator("sklearnex", "brute")),
    "intelex, Euclidean": use_euclidean(make_estimator("sklearnex", "brute")),
    "scikit-learn, Euclidean": use_euclidean(make_estimator("sklearn", "brute")),
    "sp-matmul-rs": make_sparse_product("sp_matmul_rs"),
    "sparse-dot-topn": make_sparse_product("sparse_dot_topn"),
    "SciPy + vote": add_vote(prepare_scipy),
    "pykdtree + vote": add_vote(prepare_pykdtree),
    "napf + vote": add_vote(prepare_napf),
    "faiss + vote": add_vote(prepare_faiss),
    "intelex pipeline": make_table_pipeline("sklearnex"),
    "scikit-learn pipeline": make_table_pipeline("sklearn"),
    "GridSearchCV": make_grid_search("sklearn"),
    "GridSearchCV on intelex": make_grid_search("sklearnex"),
    "pykdtree + vote, by row": prepare_pykdtree_row_by_row,
    "scikit-learn, by row": predict_row_by_row(make_estimator("sklearn", "kd_tree", is_parallel=False)),
}
