"""Softmax weights, and every feature that meets the negative distances of the inner product."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import softmax

import knn_fast
from knn_fast import KNeighborsClassifier, KNeighborsClassifierCV, KNeighborsRegressor, NearestNeighbors

RNG = np.random.default_rng(0)
X = RNG.integers(-400, 400, (120, 6)) / 64  # every dot product is exact
Q = RNG.integers(-400, 400, (9, 6)) / 64
VALUES = RNG.normal(size=len(X))
LABELS = (X[:, 0] + RNG.normal(size=len(X)) > 0).astype(int)
DISTANCES = -Q @ X.T
ORDER = np.argsort(DISTANCES, axis=1, stable=True)
SORTED_DISTANCES = np.sort(DISTANCES, axis=1)
OPTIONS = {"metric": "inner_product", "weights": "softmax", "temperature": 7.0}


class TestSoftmax:
    @pytest.mark.parametrize("temperature", [1e-3, 7, np.float32(0.5), 1e300])
    def test_predictions_match_scipy(self, temperature):
        options = OPTIONS | {"temperature": temperature}
        shares = softmax(-SORTED_DISTANCES[:, :5] / temperature, axis=1)
        regressor = KNeighborsRegressor(**options).fit(X, VALUES)
        assert_allclose(regressor.predict(Q), (shares * VALUES[ORDER[:, :5]]).sum(axis=1))
        assert_allclose(regressor.explain(Q).vote_shares, shares.ravel())
        proba = KNeighborsClassifier(**options).fit(X, LABELS).predict_proba(Q)
        assert_allclose(proba[:, 1], (shares * LABELS[ORDER[:, :5]]).sum(axis=1))

    @pytest.mark.parametrize("metric", ["euclidean", "inner_product"])
    @pytest.mark.parametrize(("scale", "temperature"), [(1e140, 1), (1, 5e-324), (1e140, 1e-300)])
    def test_extreme_ratio_gives_nearest_row_all_weight(self, metric, scale, temperature):
        model = KNeighborsRegressor(metric=metric, weights="softmax", temperature=temperature).fit(X * scale, VALUES)
        assert_array_equal(model.predict(Q * scale), VALUES[model.kneighbors(Q * scale)[1][:, 0]])

    def test_radius_estimators_use_temperature(self):
        shares = softmax(np.where(DISTANCES <= -9, -DISTANCES / 7, -np.inf), axis=1)
        assert_allclose(knn_fast.RadiusNeighborsRegressor(-9, **OPTIONS).fit(X, VALUES).predict(Q), shares @ VALUES)
        proba = knn_fast.RadiusNeighborsClassifier(-9, **OPTIONS).fit(X, LABELS).predict_proba(Q)
        assert_allclose(proba[:, 1], shares @ LABELS)

    def test_imputer_uses_temperature(self):
        imputer = knn_fast.KNNImputer(n_neighbors=2, weights="softmax", temperature=2**0.5)
        filled = imputer.fit_transform([[0, np.nan], [1, 10], [3, 20]])
        assert_allclose(filled[0, 1], softmax([-1, -3]) @ [10, 20])

    @pytest.mark.parametrize("temperature", [0, -1.0, np.nan, np.inf, "1", None])
    def test_invalid_temperature_is_rejected(self, temperature):
        with pytest.raises(ValueError, match="temperature must be a finite number > 0"):
            KNeighborsRegressor(temperature=temperature).fit(X, VALUES)
        model = KNeighborsRegressor(weights="softmax").fit(X, VALUES).set_params(temperature=temperature)
        with pytest.raises(ValueError, match="temperature must be a finite number > 0"):
            model.predict(Q)

    def test_cross_validation_scores_match_self_query(self):
        model = knn_fast.KNeighborsRegressorCV([2, 9], scoring="neg_mean_squared_error", **OPTIONS).fit(X, VALUES)
        errors = [KNeighborsRegressor(k, **OPTIONS).fit(X, VALUES).predict(None) - VALUES for k in (2, 9)]
        assert_allclose(model.cv_results_["mean_test_score"], -np.square(errors).mean(axis=1))
        assert_array_equal(model.best_estimator_.predict(Q), model.predict(Q))


class TestInnerProduct:
    def test_distance_is_negated_dot_product(self):
        model = NearestNeighbors(n_neighbors=len(X), metric="inner_product").fit(pd.DataFrame({"vector": list(X)}))
        assert_array_equal(model.kneighbors(Q), (SORTED_DISTANCES, ORDER))

    def test_negative_max_distance(self):
        limit = np.median(SORTED_DISTANCES[:, 2])
        expected = np.where(SORTED_DISTANCES[:, :5] <= limit, ORDER[:, :5], -1)
        model = NearestNeighbors(metric="inner_product", max_distance=limit).fit(X)
        assert_array_equal(model.kneighbors(Q)[1], expected)
        assert_array_equal(model.kneighbors(Q, max_distance=SORTED_DISTANCES[:, 4])[1], ORDER[:, :5])
        assert (model.kneighbors(Q, max_distance=-np.inf)[1] == -1).all()
        with pytest.raises(ValueError, match="max_distance must be 0 or more"):
            NearestNeighbors().fit(X).kneighbors(Q, max_distance=limit)

    def test_added_rows_may_exceed_largest_norm(self):
        rows = np.vstack([X, 4 * X[:5]])
        model = NearestNeighbors(metric="inner_product").fit(X.astype(np.float16))
        model.add_rows(rows[len(X) :])
        model.remove_rows([ORDER[0, 0]])
        distances = -Q @ rows.T
        distances[:, ORDER[0, 0]] = np.inf
        assert_array_equal(model.kneighbors(Q), (np.sort(distances)[:, :5], np.argsort(distances, stable=True)[:, :5]))

    def test_graphs_hold_negative_distances(self):
        expected = np.where(-X @ X.T <= -30, -X @ X.T, 0)
        graph = knn_fast.radius_neighbors_graph(X, -30, mode="distance", metric="inner_product", include_self=True)
        assert_array_equal(graph.toarray(), expected)
        graph = knn_fast.KNeighborsTransformer(n_neighbors=4, metric="inner_product").fit(X).transform(Q)
        assert_array_equal(graph.data, SORTED_DISTANCES[:, :5].ravel())

    def test_tree_counts_pairs_within_negative_radii(self):
        counts = knn_fast.BallTree(X, metric="inner_product").two_point_correlation(Q, [-20, -3])
        assert counts.tolist() == [(DISTANCES <= -20).sum(), (DISTANCES <= -3).sum()]

    @pytest.mark.parametrize("weights", ["distance", "inverse_square", "triangular", "epanechnikov", "gaussian"])
    def test_weights_of_non_negative_distances_are_rejected(self, weights):
        for estimator_class in (KNeighborsClassifier, KNeighborsClassifierCV):
            with pytest.raises(ValueError, match="Use weights='softmax'"):
                estimator_class(metric="inner_product", weights=weights).fit(X, LABELS)
        model = KNeighborsClassifier(**OPTIONS).fit(X, LABELS).set_params(weights=weights)
        with pytest.raises(ValueError, match="must be 'softmax'"):
            model.predict(Q)

    def test_tuning_tries_softmax(self):
        model = KNeighborsClassifierCV(metric="inner_product").fit(X, LABELS)
        assert set(model.cv_results_["param_weights"]) == {"uniform", "softmax"}

    def test_unsupported_uses_are_rejected(self):
        with pytest.raises(ValueError, match="A density needs distances of 0 or more"):
            knn_fast.LocalOutlierFactor(metric="inner_product").fit(X)
        with pytest.raises(ValueError, match=r"inner_product.*sparse|sparse.*inner_product"):
            NearestNeighbors(metric="inner_product").fit(sparse.csr_array(X))
        with pytest.raises(ValueError, match="takes neither scaling nor feature_weights"):
            NearestNeighbors(metric="inner_product", scale="standard").fit(X)

    def test_saved_model_keeps_its_answers(self, tmp_path):
        model = KNeighborsRegressor(max_distance=-1, **OPTIONS).fit(X, VALUES)
        model.save(tmp_path / "model.knn")
        for copy in (knn_fast.load(tmp_path / "model.knn"), pickle.loads(pickle.dumps(model))):
            assert_array_equal(copy.predict(Q), model.predict(Q))
