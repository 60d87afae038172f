"""Replicated and sharded models on worker processes."""

import gc
import os
import time

import dask
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from support.dask_cases import assert_lazy_equal, assert_query_methods_equal, make_dask_frame, partition_rows
from support.saved_models import make_mixed_table

import knn_fast
import knn_fast.dask

RNG = np.random.default_rng(0)
X, QUERIES = make_mixed_table(120, 1), make_mixed_table(30, 2)
LABELS = pd.Series(["rare", *RNG.choice(["ant", "bee", "wasp"], 119)])
WEIGHTS = np.r_[0, 0, 0, RNG.random(117) * RNG.integers(0, 4, 117)]


@pytest.fixture(scope="module")
def client():
    # Without a dashboard the scheduler still opens a port for health checks. Port 0 selects a free one.
    loopback = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    # When this timeout expires after a worker died, the cluster closes its nanny if it is absent, even in a restart.
    with (
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **loopback) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.fixture(params=["replicated", "sharded"])
def fit_arguments(request, client, small_shards):
    """Some partitions are empty, some have fewer than k rows, and one has only rows of weight 0."""
    if request.param == "replicated":
        return X, LABELS, WEIGHTS
    return partition_rows(X, 0, 3, 1, 0, 2, 50), partition_rows(LABELS, 60, 0), partition_rows(WEIGHTS, 7)


@pytest.mark.parametrize(
    "options",
    [
        {"n_neighbors": "sqrt", "weights": "distance", "scale": "standard", "class_weight": "balanced"},
        {"n_neighbors": 8, "metric": "hamming", "include_ties": True, "tie_break": "nearest"},
        {"weights": lambda distances: np.exp(-distances), "metric": "gower", "class_weight": {"bee": 0.3}},
    ],
)
def test_classifier_matches_local_on_mixed_table(fit_arguments, options):
    model = knn_fast.dask.KNeighborsClassifier(**options).fit(*fit_arguments)
    local_model = knn_fast.KNeighborsClassifier(**options).fit(X, LABELS, WEIGHTS)
    assert_query_methods_equal(model, local_model, partition_rows(QUERIES, 11, 0), QUERIES)
    assert_lazy_equal(model.predict(None), local_model.predict(None))


def test_regressor_matches_local_on_mixed_table(fit_arguments):
    values, options = RNG.normal(size=(120, 2)), {"weights": "gaussian", "feature_weights": {"island": 0.3}}
    model = knn_fast.dask.KNeighborsRegressor(**options).fit(
        fit_arguments[0], partition_rows(values, 5), fit_arguments[2]
    )
    local_model = knn_fast.KNeighborsRegressor(**options).fit(X, values, WEIGHTS)
    assert_query_methods_equal(model, local_model, partition_rows(QUERIES, 11), QUERIES)


def test_search_matches_local_on_mixed_table(fit_arguments):
    model = knn_fast.dask.NearestNeighbors(n_neighbors=120, radius=0.8).fit(fit_arguments[0])
    assert_query_methods_equal(
        model, knn_fast.NearestNeighbors(n_neighbors=120, radius=0.8).fit(X), partition_rows(QUERIES, 1), QUERIES
    )


@pytest.mark.parametrize("missing_index", [0, 1])
def test_partition_with_all_missing_text_column_matches_local(client, small_shards, missing_index):
    partitions = [X[:40], X[40:80], X[80:]]
    concatenated = X.assign(island=X["island"].mask(X.index.isin(partitions[missing_index].index)))
    partitions[missing_index] = partitions[missing_index].assign(island=np.nan)  # the dtype that a CSV reader infers
    model = knn_fast.dask.KNeighborsClassifier().fit(make_dask_frame(partitions), LABELS)
    assert_query_methods_equal(
        model, knn_fast.KNeighborsClassifier().fit(concatenated, LABELS), make_dask_frame(partitions), concatenated
    )


@pytest.mark.parametrize("sharded", [False, True])
def test_each_worker_builds_its_index_once(client, sharded):
    def start_counting_builds(dask_worker):
        from knn_fast._search import Index

        original_init, dask_worker.indexed_row_counts = Index.__init__, []
        dask_worker.stop_counting = lambda: setattr(Index, "__init__", original_init)
        Index.__init__ = lambda self, rows, *args, **options: (
            dask_worker.indexed_row_counts.append(len(rows)) or original_init(self, rows, *args, **options)
        )

    rows, queries = RNG.random((40_000, 3)), RNG.random((80, 3))
    client.run(start_counting_builds)
    try:
        model = knn_fast.dask.NearestNeighbors().fit(partition_rows(rows, *[5000] * 7) if sharded else rows)
        after_fit = client.run(lambda dask_worker: dask_worker.indexed_row_counts)
        for _ in range(2):
            assert_lazy_equal(
                model.kneighbors(partition_rows(queries, *[10] * 7)), model.to_local().kneighbors(queries)
            )
            client.amm.run_once()  # the memory manager drops unused replicas of task results
        after_queries = client.run(lambda dask_worker: dask_worker.indexed_row_counts)
    finally:
        client.run(lambda dask_worker: dask_worker.stop_counting())
    assert list(after_fit.values()) == [[20_000] if sharded else []] * 2
    assert list(after_queries.values()) == [[20_000 if sharded else 40_000]] * 2


def get_model_names(client):
    """Return the names of the replicas and shards on each worker."""
    return client.run(
        lambda dask_worker: {name for name in [*dask_worker.plugins, *dask_worker.data] if "knn_fast" in name}
    ).values()


def wait_until_models_freed(client, ignored_names):
    for _ in range(600):
        gc.collect()
        if not any(names - ignored_names for names in get_model_names(client)):
            return
        time.sleep(0.05)
    pytest.fail("the workers still hold the model")


def test_replicas_are_freed_with_last_result(client):
    before = set().union(*get_model_names(client))
    result = knn_fast.dask.NearestNeighbors().fit(X).kneighbors(QUERIES)[1].persist()
    gc.collect()
    assert result.compute().shape == (30, 5)
    assert [len(names - before) for names in get_model_names(client)] == [1, 1]
    del result
    wait_until_models_freed(client, before)


def test_assigned_predictions_outlive_model_and_then_free_it(client, fit_arguments):
    before = set().union(*get_model_names(client))
    frame = partition_rows(QUERIES, 11)
    frame = frame.assign(prediction=knn_fast.dask.KNeighborsClassifier().fit(*fit_arguments).predict(frame))
    gc.collect()
    expected = knn_fast.KNeighborsClassifier().fit(X, LABELS, WEIGHTS).predict(QUERIES)
    assert frame.compute()["prediction"].tolist() == expected.tolist()
    del frame
    wait_until_models_freed(client, before)


def test_query_survives_worker_death(client, fit_arguments, tmp_path):
    """The worker exits inside a vote, so it holds a replica or a shard when it dies."""
    model, pid_file = knn_fast.dask.KNeighborsClassifier().fit(*fit_arguments), tmp_path / "killed"
    expected = knn_fast.KNeighborsClassifier(weights=np.exp).fit(X, LABELS, WEIGHTS).predict_proba(QUERIES)
    test_pid, call_log = os.getpid(), tmp_path / "log"

    def compute_weights_or_exit(distances):
        with call_log.open("a") as log:
            log.write(".")
        if os.getpid() != test_pid and call_log.stat().st_size > 2 and not pid_file.exists():
            pid_file.write_text(str(os.getpid()))
            os._exit(1)
        return np.exp(distances)

    before = set(client.run(os.getpid).values())
    assert_lazy_equal(
        model.set_params(weights=compute_weights_or_exit).predict_proba(partition_rows(QUERIES, *[5] * 5)), expected
    )
    client.wait_for_workers(2, timeout=120)
    assert int(pid_file.read_text()) in before - set(client.run(os.getpid).values())


def test_lazy_result_outlives_model(fit_arguments):
    lazy = knn_fast.dask.KNeighborsClassifier().fit(*fit_arguments).predict(partition_rows(QUERIES, 9))
    gc.collect()
    assert_lazy_equal(lazy, knn_fast.KNeighborsClassifier().fit(X, LABELS, WEIGHTS).predict(QUERIES))


def test_model_survives_restart_of_all_workers(client, fit_arguments):
    model = knn_fast.dask.KNeighborsClassifier().fit(*fit_arguments)
    expected = knn_fast.KNeighborsClassifier().fit(X, LABELS, WEIGHTS).predict_proba(QUERIES)
    assert_lazy_equal(model.predict_proba(QUERIES), expected)
    client.restart_workers(list(client.nthreads()))
    assert_lazy_equal(model.predict_proba(QUERIES), expected)


def test_cluster_restart_resends_replicas_and_invalidates_shards(client):
    client.wait_for_workers(2, timeout=120)
    sharded = knn_fast.dask.NearestNeighbors().fit(partition_rows(X, 50))
    model, expected = knn_fast.dask.NearestNeighbors().fit(X), knn_fast.NearestNeighbors().fit(X).kneighbors(QUERIES)
    assert_lazy_equal(model.kneighbors(QUERIES), expected)
    client.restart()
    assert_lazy_equal(model.kneighbors(QUERIES), expected)
    for method in (sharded.kneighbors, sharded.to_local):
        with pytest.raises(ValueError, match="closed or restarted"):
            method()
