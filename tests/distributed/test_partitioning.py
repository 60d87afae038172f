"""Arbitrary partitionings and invalid input, on Dask's local scheduler."""

import pickle
import re
import subprocess
import sys

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.base import clone
from support.dask_cases import assert_lazy_equal, assert_query_methods_equal, make_dask_frame, partition_rows
from support.saved_models import make_mixed_table, run_query_methods

import knn_fast
from knn_fast._search import Index
from knn_fast._search.reduction import INITIAL_MAX_TIES
from knn_fast.dask import KNeighborsClassifier, KNeighborsRegressor, NearestNeighbors
from knn_fast.dask._shard_result import merge_shard_results

pytestmark = pytest.mark.usefixtures("small_shards")

ROWS = np.arange(24.0).reshape(12, 2) % 7
LABELS = np.arange(12) % 3


@pytest.fixture(autouse=True)
def synchronous_scheduler():
    with dask.config.set(scheduler="synchronous"):
        yield


@pytest.mark.parametrize("seed", range(60))
def test_random_partitioning_is_bit_identical_to_local(seed):
    rng = np.random.default_rng(seed)

    def choose_randomly(*choices):
        return choices[rng.integers(len(choices))]

    def partition_randomly(data, max_partition_count=4):
        boundaries = sorted(rng.integers(0, len(data) + 1, rng.integers(max_partition_count)))
        return partition_rows(data, *np.diff([0, *boundaries]).tolist())

    options = {
        "n_neighbors": choose_randomly(1, 4, 11, "sqrt"),
        "scale": choose_randomly("auto", "standard", "minmax_symmetric"),
    }
    if seed % 2:
        X, queries = make_mixed_table(50, seed), make_mixed_table(12, seed + 1)
        options["metric"] = choose_randomly("euclidean", "manhattan", "gower", "hamming")
    else:
        X, queries = np.split(rng.integers(0, 3, (62, 3)).astype(choose_randomly("u1", "f4", "i8")), [50])  # many ties
        options["metric"] = choose_randomly("euclidean", "chebyshev", "cosine", "canberra")
    name, target_arguments = choose_randomly("KNeighborsClassifier", "KNeighborsRegressor", "NearestNeighbors"), []
    if name != "NearestNeighbors":
        options |= {
            "weights": choose_randomly("uniform", "inverse_square", "triangular"),
            "include_ties": choose_randomly(False, True),
        }
        target_arguments = [rng.integers(0, 5, choose_randomly(50, (50, 2)))]
        target_arguments += choose_randomly([], [rng.random(50) * (rng.random(50) < 0.8)])
    if name == "KNeighborsClassifier":
        options |= {
            "tie_break": choose_randomly("label", "nearest"),
            "class_weight": choose_randomly(None, "balanced", {1: 0, 2: 0.1}),
        }

    local_model = getattr(knn_fast, name)(**options).fit(X, *target_arguments)
    model = getattr(knn_fast.dask, name)(**options)
    with dask.config.set({"array.chunk-size": choose_randomly("1B", "1B", "600B")}):
        model.fit(
            partition_randomly(X, 14),
            *(choose_randomly(array, partition_randomly(array)) for array in target_arguments),
        )
    assert_query_methods_equal(
        model, local_model, *choose_randomly((partition_randomly(queries), queries), (queries, queries), (None, None))
    )
    assert run_query_methods(model.to_local(), queries) == run_query_methods(local_model, queries)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("model_class", [KNeighborsClassifier, KNeighborsRegressor])
@pytest.mark.parametrize("weights", ["uniform", "gaussian", np.ones_like])
def test_large_ties_are_bit_identical_to_local(container, model_class, weights, monkeypatch):
    monkeypatch.setattr("knn_fast.dask._distinct_queries.MAX_BLOCK_NEIGHBORS", 20_000)
    rng = np.random.default_rng(0)
    rows = container(rng.geometric(0.7, (700, 2)) - 1.0)
    queries = container(np.vstack([rng.integers(3, size=(50, 2)) / 2, rng.random((50, 2))]))
    y = rng.integers(3, size=700) if model_class is KNeighborsClassifier else rng.random(700)
    local_model = getattr(knn_fast, model_class.__name__)(weights=weights).fit(rows, y)
    model = model_class(weights=weights).fit(da.from_array(rows, (250, 2)), y)
    method = "predict_proba" if model_class is KNeighborsClassifier else "predict"
    for X in queries, None:
        assert_lazy_equal(getattr(model, method)(X), getattr(local_model, method)(X))


def test_shards_exchange_sums_in_place_of_large_ties(monkeypatch):
    neighbor_counts = []

    def count_neighbors(*results, **options):
        neighbor_counts.extend(np.diff(result.query_offsets).max() for result in results)
        return merge_shard_results(*results, **options)

    monkeypatch.setattr("knn_fast.dask._sharded.merge_shard_results", count_neighbors)
    rng = np.random.default_rng(0)
    rows, y, row_weights = rng.normal(size=(1000, 2)), rng.normal(size=1000), rng.random(1000)
    rows[::100] = 0  # under the cosine metric, these tie with every row
    local_model = knn_fast.KNeighborsRegressor(metric="cosine").fit(rows, y, row_weights)
    model = KNeighborsRegressor(metric="cosine").fit(partition_rows(rows, 500, 10), y, row_weights)
    for X in rows[:3], None:
        assert_lazy_equal(model.predict(X, return_std=True), local_model.predict(X, return_std=True))
    assert max(neighbor_counts) == 5 + INITIAL_MAX_TIES


def test_three_level_merge_matches_local():
    rows = np.random.default_rng(0).integers(0, 4, (70, 2))
    model = NearestNeighbors(n_neighbors=9).fit(da.from_array(rows, (1, 2)))
    assert_query_methods_equal(model, knn_fast.NearestNeighbors(n_neighbors=9).fit(rows), rows[:5], rows[:5])


@pytest.mark.parametrize(("chunk_size", "shard_count"), [("128MiB", 1), ("100B", 2), ("1B", 12)])
def test_partitions_are_merged_up_to_chunk_size(chunk_size, shard_count):
    with dask.config.set({"array.chunk-size": chunk_size}):
        assert len(NearestNeighbors().fit(da.from_array(ROWS, (1, 2)))._source.shards) == shard_count


@pytest.fixture(params=[np.asarray, lambda rows: partition_rows(rows, 5)], ids=["replicated", "sharded"])
def model(request):
    return KNeighborsClassifier("sqrt").fit(request.param(ROWS), LABELS)


@pytest.fixture
def local_model():
    return knn_fast.KNeighborsClassifier("sqrt").fit(ROWS, LABELS)


def test_attributes_and_score_match_local(model, local_model):
    for name in [*(name for name in vars(local_model) if not name.startswith("_")), "n_neighbors_"]:
        np.testing.assert_equal(getattr(model, name), getattr(local_model, name))
    assert repr(clone(model)) == repr(local_model)
    assert model.score(partition_rows(ROWS, 3), partition_rows(pd.Series(LABELS), 4)) == local_model.score(ROWS, LABELS)


def test_results_are_lazy_and_capture_parameters_at_call(model, local_model):
    reads = []
    queries = da.from_delayed(dask.delayed(lambda: reads.append(1) or ROWS)(), ROWS.shape, float)
    lazy = model.predict_proba(queries)
    model.set_params(n_neighbors=1, weights="distance").fit(ROWS[:3], LABELS[:3])
    assert not reads
    assert_lazy_equal(lazy, local_model.predict_proba(ROWS))


def test_results_computed_together_share_one_search(model, monkeypatch):
    searches, search = [], Index.search
    monkeypatch.setattr(Index, "search", lambda *args, **kwargs: searches.append(1) or search(*args, **kwargs))
    distances, rows = model.kneighbors(partition_rows(ROWS, 5))
    rows.compute()
    searches_per_result = len(searches)
    dask.compute(distances, rows)
    assert len(searches) == 2 * searches_per_result > 0


def test_arbitrary_array_chunks_match_local(model, local_model):
    queries = da.from_array(ROWS, (5, 1))
    assert_query_methods_equal(model, local_model, queries, ROWS)
    assert_query_methods_equal(model, local_model, queries[queries[:, 0] > 2], ROWS[ROWS[:, 0] > 2])
    assert_query_methods_equal(model, local_model, queries[:0], ROWS[:0])
    assert_query_methods_equal(
        model.fit(queries[queries[:, 0] >= 0], LABELS.tolist()), local_model, ROWS.tolist(), ROWS
    )


def test_save_and_pickle_round_trip(model, local_model, tmp_path):
    model.save(tmp_path / "model.knn")
    loaded = KNeighborsClassifier.from_local(knn_fast.load(tmp_path / "model.knn"))
    assert_query_methods_equal(loaded, local_model, partition_rows(ROWS, 2), ROWS)
    assert_query_methods_equal(pickle.loads(pickle.dumps(model)), local_model, partition_rows(ROWS, 2), ROWS)
    with pytest.raises(TypeError, match="KNeighborsRegressor"):
        KNeighborsRegressor.from_local(local_model)


def test_pickle_of_replicated_model_names_no_private_module():
    pickled = pickle.dumps(KNeighborsClassifier().fit(ROWS, LABELS))
    assert set(re.findall(rb"knn_fast\.[a-z_.]+", pickled)) == {b"knn_fast.dask"}


def test_from_local_uses_best_estimator_of_cv_model():
    X = np.arange(20.0)[:, None]
    cv_model = knn_fast.KNeighborsRegressorCV().fit(X, X[:, 0])
    assert KNeighborsRegressor.from_local(cv_model).predict(X).compute().tolist() == cv_model.predict(X).tolist()


def test_predictions_align_with_parquet_frame(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).random((60, 9)), columns=list("abcdefghi"))
    for file_index in range(6):
        frame[10 * file_index : 10 * file_index + 10].to_parquet(tmp_path / f"{file_index}.parquet", index=False)
    lazy = dd.read_parquet(tmp_path)
    model = KNeighborsRegressor(1).fit(lazy[["a", "b"]].fillna(0), lazy["c"])
    result = lazy.assign(prediction=model.predict(lazy[["b", "a"]].fillna(0))).compute()
    assert result["prediction"].tolist() == frame["c"].tolist()


def test_categories_are_merged_across_partitions():
    partitions = [pd.DataFrame({"kind": pd.Categorical(kinds)}) for kinds in (["c", "b"], ["a"], ["b", "d"])]
    labels = make_dask_frame([partition["kind"] for partition in partitions])
    model = KNeighborsClassifier(1).fit(make_dask_frame(partitions), labels)
    assert model.classes_.tolist() == ["a", "b", "c", "d"]
    assert model.predict(make_dask_frame(partitions)).compute().tolist() == ["c", "b", "a", "b", "d"]


def test_sparse_chunks_match_local():
    with dask.config.set({"array.chunk-size": "600B"}):
        chunks = da.from_array(ROWS, (2, 2)).map_blocks(sparse.csr_matrix)
        model = KNeighborsClassifier(metric="cosine").fit(chunks, LABELS)
    local_model = knn_fast.KNeighborsClassifier(metric="cosine").fit(sparse.csr_matrix(ROWS), LABELS)
    assert_query_methods_equal(model, local_model, chunks, sparse.csr_matrix(ROWS))


def test_precomputed_queries_match_local():
    distances = cdist(ROWS, ROWS)
    local_model = knn_fast.NearestNeighbors(metric="precomputed").fit(distances)
    assert_query_methods_equal(
        NearestNeighbors(metric="precomputed").fit(distances), local_model, partition_rows(distances, 4), distances
    )


def copy_with_nan(values, row):
    values = values.astype(float)
    values[row] = np.nan
    return values


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        (
            {},
            (partition_rows(copy_with_nan(ROWS, 7), 5), LABELS),
            r"starts at training row 5: Input contains NaN .*\(row 2\)",
        ),
        ({}, (partition_rows(copy_with_nan(ROWS, 7), 5), LABELS, [1] * 5 + [0] * 7), "Input contains NaN"),
        (
            {},
            (partition_rows(ROWS, 5), partition_rows(copy_with_nan(LABELS, 7), 4)),
            "partition 1 of y: .* missing label in row 3",
        ),
        ({}, (partition_rows(ROWS, 5), partition_rows(LABELS[1:], 4)), "X has 12 rows and y has 11"),
        ({}, (partition_rows(ROWS, 5), None), "requires y"),
        (
            {},
            (partition_rows(ROWS, 5), LABELS, partition_rows(np.ones(13), 4)),
            "X has 12 rows and sample_weight has 13",
        ),
        ({}, (partition_rows(ROWS, 5), LABELS, partition_rows(-np.ones(12), 4)), "not negative"),
        ({}, (partition_rows(ROWS, 5), LABELS, partition_rows(np.zeros(12), 4)), "weight of zero"),
        ({}, (partition_rows(ROWS[:0], 0), LABELS[:0]), "at least one row"),
        ({}, (partition_rows(LABELS, 5), LABELS), "Expected 2D array"),
        ({}, (partition_rows(pd.DataFrame({"a": [*"12345678901", "1O"]}), 5), LABELS), "mostly numbers: row 11"),
        ({"metric": "precomputed"}, (partition_rows(np.eye(12), 5), LABELS), "cannot be sharded"),
        ({"class_weight": "even"}, (partition_rows(ROWS, 5), LABELS), "class_weight must be"),
        ({"class_weight": {9: 1}}, (partition_rows(ROWS, 5), LABELS), "not among the classes"),
        ({"n_neighbors": 0}, (partition_rows(ROWS, 5), LABELS), "n_neighbors must be"),
    ],
)
def test_invalid_fit_raises_and_leaves_model_unchanged(options, arguments, message, local_model):
    model = KNeighborsClassifier("sqrt").fit(partition_rows(ROWS, 5), LABELS)
    before = model.get_params()
    with pytest.raises(ValueError, match=message):
        model.set_params(**options).fit(*arguments)
    assert_lazy_equal(model.set_params(**before).predict(ROWS), local_model.predict(ROWS))


def test_invalid_queries_raise(model):
    with pytest.raises(ValueError, match="n_neighbors = 13, n_samples_fit = 12"):
        model.kneighbors(ROWS, 13)
    with pytest.raises(ValueError, match="n_neighbors < n_samples_fit"):
        model.kneighbors(None, 12)
    with pytest.raises(ValueError, match="n_neighbors must be"):
        model.kneighbors(ROWS, 2.5)
    with pytest.raises(ValueError, match=r"partition 1 of the queries: Input contains NaN .*\(row 2\)"):
        model.predict(partition_rows(copy_with_nan(ROWS, 7), 5)).compute()
    with pytest.raises(ValueError, match="X has 1 features"):
        model.predict(partition_rows(ROWS[:, :1], 5)).compute()
    with pytest.raises(TypeError, match="Dask array or data frame"):
        model.predict(db.from_sequence(ROWS))
    with pytest.raises(ValueError, match="not fitted"):
        clone(model).predict(ROWS)


def test_import_without_dask_names_the_extra():
    script = "import sys; sys.modules['dask'] = None; import knn_fast.dask"
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install "knn_fast[dask]"' in process.stderr
