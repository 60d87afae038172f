"""knn_fast as a user calls it: the public estimators, default parameters, and unconverted input."""

import knn_fast

from .case import BenchmarkCase, PreparedBenchmark, predict_row_by_row


def prepare_search(case: BenchmarkCase) -> PreparedBenchmark:
    def fit():
        return knn_fast.NearestNeighbors(n_neighbors=case.k, metric=case.metric, **case.params).fit(case.X)

    def query(model, queries):
        return model.radius_neighbors(queries, case.radius) if case.radius else model.kneighbors(queries)

    return PreparedBenchmark(fit, query, case.queries)


def prepare_single_search(case: BenchmarkCase) -> PreparedBenchmark:
    def query(X, queries):
        return knn_fast.find_neighbors(X, queries, case.k, metric=case.metric)

    return PreparedBenchmark(lambda: case.X, query, case.queries)


def prepare_classification(case: BenchmarkCase) -> PreparedBenchmark:
    def fit():
        return knn_fast.KNeighborsClassifier(case.k, metric=case.metric, **case.params).fit(case.X, case.y)

    return PreparedBenchmark(fit, lambda model, queries: model.predict(queries), case.queries)


def prepare_grid_search(case: BenchmarkCase) -> PreparedBenchmark:
    """Search only the grid that the baselines search."""

    def fit():
        fixed_params = {"metric": "minkowski", "scale": None, "feature_weights": None}
        return knn_fast.KNeighborsRegressorCV(**case.params, **fixed_params).fit(case.X, case.y)

    return PreparedBenchmark(fit, lambda model, _: model.best_params_, None)


IMPLEMENTATIONS = {
    "search": prepare_search,
    "find_neighbors": prepare_single_search,
    "classification": prepare_classification,
    "grid search": prepare_grid_search,
    "row by row": predict_row_by_row(prepare_classification),
}
