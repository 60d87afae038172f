"""Differential testing of `add_rows` and `remove_rows`: seeded sequences of updates against an exhaustive search.

The test suite runs a few seeds. For a long run: python tests/differential_updates.py FIRST_SEED COUNT
The number and order of the random draws define each seed's case.
"""

import pickle
import sys
import warnings
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from scipy import sparse
from support import oracle
from support.datasets import choose_option

import knn_fast
from knn_fast._estimators.access import get_fitted_state
from knn_fast._kernels import kernels
from knn_fast._preprocessing.distributions import ColumnDistributions
from knn_fast._search import reduction, segmented_executor, segments

METRICS = ["euclidean", "euclidean", "manhattan", "cosine", "hamming"]
MIXED_METRICS = ["euclidean", "manhattan"]
ALGORITHMS = ["auto", "brute", "kd_tree", "ball_tree"]
RELATIONS = {"require_equal": np.equal, "require_different": np.not_equal, "require_earlier": np.less}
CATEGORY_COUNT = 12
CLASS_COUNT = 6
OUTLIER_LABEL = -1
MAX_SELF_QUERY_ROWS = 60

# Small data reaches the code for many segments, blocks and ties only with other thresholds. The last is the default.
THRESHOLD_OPTIONS = [
    (segments, "MIN_SEGMENT_ROWS", [0, 0, 0, 8, segments.MIN_SEGMENT_ROWS]),
    (segments, "MERGE_RATIO", [1, 1, 2, segments.MERGE_RATIO]),
    (segmented_executor, "MIN_BOUNDED_QUERIES", [1, segmented_executor.MIN_BOUNDED_QUERIES]),
    (segmented_executor, "TARGET_BLOCK_NEIGHBORS", [40, segmented_executor.TARGET_BLOCK_NEIGHBORS]),
    (reduction, "INITIAL_MAX_TIES", [1, 3, reduction.INITIAL_MAX_TIES]),
    (reduction, "MAX_COUNT_GROWTH", [2, reduction.MAX_COUNT_GROWTH]),
]


class UpdateCase:
    """A classifier, and plain arrays of every row that it was ever given. A table has its features first."""

    def __init__(self, rng):
        self.rng = rng
        self.input_kind = choose_option(rng, ["dense", "dense", "sparse", "mixed"])
        self.metric = choose_option(rng, MIXED_METRICS if self.input_kind == "mixed" else METRICS)
        self.feature_count = choose_option(rng, [1, 2, 3, 5, 20])
        self.level_count = choose_option(rng, [2, 3, 10, 1000])  # few levels give duplicates and ties
        self.relations = [name for name in RELATIONS if rng.random() < 0.15]
        self.has_weights = rng.random() < 0.3

        row_count = choose_option(rng, [1, 5, 40, 40, 150, 150, 1200])
        self.table, self.labels = self.make_table(row_count), rng.integers(CLASS_COUNT // 2, size=row_count) * 2
        sample_weight = self.make_weights(row_count)
        self.weights = np.ones(row_count) if sample_weight is None else sample_weight
        self.weights[0] = 1
        self.is_live = np.ones(row_count, bool)
        params = {name: self.feature_count + position for position, name in enumerate(self.relations)}
        if self.input_kind != "sparse":
            params["algorithm"] = choose_option(rng, ALGORITHMS)
        if self.input_kind == "mixed":
            self.table[0, : self.feature_count] = 0  # every column has a value
            params |= {"categorical_features": [0], "scale": choose_option(rng, ["minmax", "standard"])}
        self.model = knn_fast.KNeighborsClassifier(metric=self.metric, outlier_label=OUTLIER_LABEL, n_jobs=1, **params)
        self.model.fit(self.convert_table(self.table, is_fit=True), self.labels, sample_weight)
        self.scaling_options = self.get_scaling_options() if self.input_kind == "mixed" else {}

    def make_table(self, row_count):
        rng = self.rng
        features = rng.integers(self.level_count, size=(row_count, self.feature_count)) / 4
        if self.input_kind == "sparse":
            features *= rng.random(features.shape) < 0.4
        if self.input_kind == "mixed":
            features[:, 0] = rng.geometric(0.4, row_count).clip(max=CATEGORY_COUNT) - 1
            features[rng.random(features.shape) < 0.1] = np.nan
        keys = rng.integers(choose_option(rng, [2, 6]), size=(row_count, len(self.relations))).astype(float)
        if self.input_kind != "sparse":
            keys[rng.random(keys.shape) < 0.05] = np.nan
        return np.hstack([features, keys])

    def make_weights(self, row_count):
        """Integers, whose sums do not depend on their order."""
        if not self.has_weights or self.rng.random() < 0.3:
            return None
        return self.rng.integers(choose_option(self.rng, [1, 2, 4]), size=row_count).astype(float)

    def convert_table(self, table, is_fit=False):
        table = table.astype(choose_option(self.rng, [np.float64, np.float32]))  # both hold every value exactly
        if self.input_kind == "mixed":
            return table
        has_other_format = not is_fit and self.rng.random() < 0.1
        return sparse.csr_array(table) if (self.input_kind == "sparse") != has_other_format else table

    def get_scaling_options(self):
        """Return the scaling as fitted. The oracle uses each category as its own code."""
        scaling = get_fitted_state(self.model).encoder.scaling
        options = {"factor": scaling.factor, "categorical": scaling.categorical_mask}
        if scaling.distributions is None:
            return options | {"missing": scaling.missing_distance}
        categories = self.table[:, 0]
        counts = np.bincount(categories[categories >= 0].astype(int), minlength=2 * CATEGORY_COUNT)
        offsets = np.array([0] + [len(counts)] * self.feature_count)
        mean, std = scaling.distributions.mean, scaling.distributions.std
        return options | {"distributions": ColumnDistributions(mean, std, offsets, counts / counts.sum())}

    def add_rows(self):
        rng, first_id = self.rng, len(self.table)
        row_count = choose_option(rng, [1, 1, 3, 10, 30, 100])
        table = self.make_table(row_count)
        if rng.random() < 0.3:  # duplicates of live and removed rows
            table = self.table[rng.integers(first_id, size=row_count)]
        labels, weights = rng.integers(CLASS_COUNT, size=row_count), self.make_weights(row_count)
        row_ids = self.model.add_rows(self.convert_table(table), labels, weights)
        assert row_ids.tolist() == list(range(first_id, first_id + row_count)), "new row ids differ"
        self.table, self.labels = np.vstack([self.table, table]), np.append(self.labels, labels)
        self.weights = np.append(self.weights, np.ones(row_count) if weights is None else weights)
        self.is_live = np.append(self.is_live, np.ones(row_count, bool))

    def remove_rows(self):
        rng, id_count = self.rng, len(self.table)
        selections = [
            rng.random(id_count) < choose_option(rng, [0.02, 0.1, 0.5, 0.95]),
            np.arange(id_count) < rng.integers(id_count),
            np.arange(id_count) >= rng.integers(id_count),
            self.labels == rng.integers(CLASS_COUNT),
            self.table[:, 0] == choose_option(rng, self.table[:, 0]),
        ]
        is_removed = selections[rng.choice([0, 0, 0, 1, 2, 3, 4])] & self.is_live
        is_removed[rng.choice(np.flatnonzero(self.is_live & (self.weights > 0)))] = False
        self.model.remove_rows(rng.permutation(np.flatnonzero(is_removed)))
        self.is_live &= ~is_removed
        if distributions := self.scaling_options.get("distributions"):
            # A category without rows becomes unseen, and its frequency still counts for two missing values.
            frequencies = distributions.category_frequencies
            unused = np.setdiff1d(np.arange(CATEGORY_COUNT), self.table[self.is_live, 0])
            frequencies[unused + CATEGORY_COUNT] += frequencies[unused]
            frequencies[unused] = 0

    def reload_model(self):
        if self.rng.random() < 0.7:
            self.model = pickle.loads(pickle.dumps(self.model))
            return
        with TemporaryDirectory() as directory:
            self.model.save(Path(directory, "model.knn"))
            self.model = knn_fast.load(Path(directory, "model.knn"))

    def check_queries(self):
        rng, model = self.rng, self.model
        live_ids = np.flatnonzero(self.is_live)
        assert np.array_equal(model.row_ids_, live_ids), "row_ids_ differ"
        assert np.array_equal(model.classes_, np.unique(self.labels[live_ids])), "classes differ"

        is_self_query = len(live_ids) <= MAX_SELF_QUERY_ROWS and rng.random() < 0.4
        query_table = np.vstack([self.make_table(4), self.table[rng.integers(len(self.table), size=4)]])
        query_table = query_table[rng.integers(8, size=choose_option(rng, [1, 8, 20]))]
        if is_self_query:
            query_table = self.table[live_ids]
        X = None if is_self_query else self.convert_table(query_table)
        features = slice(self.feature_count)
        distances = oracle.compute_distance_matrix(
            self.table[:, features], query_table[:, features], self.metric, **self.scaling_options
        )
        row_mask = rng.random(len(self.table)) < choose_option(rng, [0, 0.1, 0.9]) if rng.random() < 0.3 else None
        qualifies = self.find_qualifying_rows(query_table, row_mask)
        if is_self_query:
            qualifies[np.arange(len(live_ids)), live_ids] = False
        radius = float(choose_option(rng, distances.ravel())) * choose_option(rng, [1, 1, 0.1])
        max_distance = radius if rng.random() < 0.25 else None
        k = choose_option(rng, [1, 2, 5, 30])
        if max_distance is None and row_mask is None and not self.relations:
            k = min(k, int(qualifies.sum(axis=1).min()))
        if k == 0:
            return

        model.set_params(n_neighbors=k, max_distance=max_distance, include_ties=bool(rng.random() < 0.7))
        self.check_kneighbors(X, row_mask, oracle.select_neighbors(distances, k, max_distance, eligible=qualifies))
        voters = oracle.select_neighbors(distances, k, max_distance, model.include_ties, qualifies)
        self.check_vote(X, row_mask, voters)
        self.check_radius(X, row_mask, radius, oracle.select_neighbors(distances, radius=radius, eligible=qualifies))

    def find_qualifying_rows(self, query_table, row_mask):
        qualifies = np.tile(self.is_live & (self.weights > 0), (len(query_table), 1))
        for column, name in enumerate(self.relations, self.feature_count):
            row_keys, query_keys = self.table[:, column], query_table[:, [column]]
            qualifies &= RELATIONS[name](row_keys, query_keys) & ~np.isnan(row_keys + query_keys)
        return qualifies if row_mask is None else qualifies & row_mask

    def check_kneighbors(self, X, row_mask, expected):
        distances, row_ids = self.model.kneighbors(X, row_mask=row_mask)
        assert row_ids.shape == (len(expected), self.model.n_neighbors), "kneighbors has the wrong shape"
        assert np.array_equal(row_ids < 0, np.isinf(distances)), "kneighbors has the wrong padding"
        assert_pairs_equal(np.nonzero(row_ids >= 0)[0], row_ids[row_ids >= 0], distances[row_ids >= 0], expected)

    def check_vote(self, X, row_mask, expected):
        model = self.model
        totals = [np.bincount(self.labels[ids], self.weights[ids], CLASS_COUNT) for ids in get_row_ids(expected)]
        labels = [total.argmax() if total.any() else OUTLIER_LABEL for total in totals]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Outlier label")
            assert model.predict(X, row_mask=row_mask).tolist() == labels, "predictions differ"
            if self.rng.random() < 0.2 and max(map(len, get_row_ids(expected))) < 100:
                explanation = model.explain(X, row_mask=row_mask)
                assert_pairs_equal(explanation.queries, explanation.rows, explanation.distances, expected)
                assert np.array_equal(explanation.labels, self.labels[explanation.rows]), "explained labels differ"

    def check_radius(self, X, row_mask, radius, expected):
        searcher = knn_fast.NearestNeighbors(n_jobs=1)._set_state(get_fitted_state(self.model))
        graph = searcher.radius_neighbors_graph(X, radius, "distance", row_mask=row_mask)
        assert graph.shape == (len(expected), len(self.table)), "the graph has the wrong shape"
        assert_pairs_equal(np.arange(len(expected)).repeat(np.diff(graph.indptr)), graph.indices, graph.data, expected)


def get_row_ids(expected):
    return [neighbors.row_ids for neighbors in expected]


def assert_pairs_equal(query_indices, row_ids, distances, expected):
    expected_counts = list(map(len, get_row_ids(expected)))
    assert np.array_equal(query_indices, np.arange(len(expected)).repeat(expected_counts)), "neighbor counts differ"
    assert np.array_equal(row_ids, np.concatenate(get_row_ids(expected))), "row ids differ"
    assert np.array_equal(distances, np.concatenate([item.distances for item in expected])), "distances differ"


def check_seed(seed):
    """Check one seed's sequence of updates. Return the number of updates."""
    rng = np.random.default_rng(seed)
    with ExitStack() as stack:
        for module, name, options in THRESHOLD_OPTIONS:
            stack.enter_context(patch.object(module, name, choose_option(rng, options)))
        case = UpdateCase(rng)
        update_count = int(rng.integers(1, 9))
        for update_index in range(update_count):
            choose_option(rng, [case.add_rows, case.add_rows, case.remove_rows])()
            if rng.random() < 0.1:
                case.reload_model()
            if update_index == update_count - 1 or rng.random() < 0.25:
                case.check_queries()
    return update_count


def main():
    first_seed, seed_count = map(int, sys.argv[1:])
    update_count = failure_count = 0
    for seed in range(first_seed, first_seed + seed_count):
        try:
            update_count += check_seed(seed)
        except Exception as error:
            failure_count += 1
            print(seed, type(error).__name__, " ".join(str(error).split())[:260], flush=True)
    print(f"{seed_count} sequences, {update_count} updates, {failure_count} failures ({kernels.__name__})")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
