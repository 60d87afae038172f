"""`weights="adjusted"`: the additive model, and the vote that it corrects."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import knn_fast
from knn_fast import (
    KNeighborsClassifier,
    KNeighborsClassifierCV,
    KNeighborsRegressor,
    KNeighborsRegressorCV,
    RadiusNeighborsRegressor,
)
from knn_fast._learning import additive_model
from knn_fast._persistence.additive_model_format import deserialize_additive_model, serialize_additive_model


def make_table(row_count, seed=0):
    """Return a mixed table with missing values, a target value, and one of three labels."""
    generator = np.random.default_rng(seed)
    a, b, noise = generator.normal(size=(3, row_count))
    codes = generator.integers(4, size=row_count)
    values = 2 * a + np.abs(b) + codes % 3 + 0.2 * generator.normal(size=row_count)
    b[generator.random(row_count) < 0.1] = np.nan
    X = pd.DataFrame({"a": a, "b": b, "noise": noise, "color": np.array(["w", "x", "y", "z"])[codes]})
    return X, values, np.array(["low", "middle", "top"])[np.digitize(values, [0.5, 2.5])]


def compute_expected_effects(model, X):
    state = model._fitted
    terms, rows = state.adjustment.model, state.encoder.encode(X, "test")
    totals = np.zeros((len(rows), terms.effects.shape[1]))
    for (row, column), value in np.ndenumerate(rows):
        term = slice(*terms.knot_offsets[column : column + 2])
        knots, effects = terms.knots[term][:-1], terms.effects[term]
        if not len(knots):
            continue
        if np.isnan(value):
            totals[row] += effects[-1]
        elif terms.categorical_mask[column]:
            totals[row] += effects[:-1][knots == value].sum(axis=0)
        else:
            totals[row] += [np.interp(value, knots, output_effects) for output_effects in effects[:-1].T]
    return totals


def compute_expected_votes(model, X, targets, queries, row_weights=1):
    """Return the weight of each neighbor, and its adjusted targets. `targets` has a column for each class or output."""
    distances, row_ids = model.kneighbors(queries)
    weights = (1 - distances / (distances[:, -1:] * (1 + 1 / distances.shape[1]))) ** 2
    weights *= np.broadcast_to(row_weights, len(X))[row_ids]
    adjustments = compute_expected_effects(model, queries)[:, None] - compute_expected_effects(model, X)[row_ids]
    return weights[..., None] / weights.sum(axis=1)[:, None, None], targets[row_ids] + adjustments


def compute_expected_proba(model, X, labels, queries):
    weights, votes = compute_expected_votes(model, X, labels[:, None] == model.classes_, queries)
    proba = (weights * votes).sum(axis=1).clip(0)
    return proba / proba.sum(axis=1, keepdims=True)


X_TRAIN, VALUES, LABELS = make_table(200)
QUERIES = make_table(30, seed=1)[0].replace({"color": {"z": "unseen"}})


class TestAdditiveModel:
    @pytest.mark.parametrize("is_categorical", [False, True])
    def test_term_solves_normal_equations_of_most_likely_penalty(self, is_categorical):
        generator = np.random.default_rng(0)
        x = generator.integers(12, size=300) * 1.0 if is_categorical else generator.exponential(size=300)
        y, weights = np.sin(x) + generator.normal(size=300), generator.uniform(0.5, 2, 300)
        x[:20] = np.nan
        model = KNeighborsRegressor(weights="adjusted", scale="minmax", categorical_features=[is_categorical])
        state = model.fit(x[:, None], y, sample_weight=weights)._fitted
        terms, x = state.adjustment.model, state.index.get_rows()[:, 0]

        knots, identity = terms.knots[:-1], np.eye(len(terms.knots))
        basis = np.nan_to_num([np.interp(x, knots, unit) for unit in np.eye(len(knots))])
        basis = np.vstack([basis, np.isnan(x)]).T
        differences = identity if is_categorical else np.vstack([np.diff(identity[:-1], axis=0), identity[-1]])
        weights *= weights.sum() / np.square(weights).sum()
        effects = terms.effects[:, 0] / additive_model.SHRINKAGE
        residuals = y - basis @ effects
        intercept = np.average(residuals, weights=weights)
        variance = np.average((residuals - intercept) ** 2, weights=weights)
        right_side = basis.T @ (weights * (y - intercept))
        solutions = {}
        for penalty in weights.sum() * 4.0 ** np.arange(-8, 2):
            matrix = (basis.T * weights) @ basis + penalty * differences.T @ differences
            solution = np.linalg.solve(matrix, right_side)
            log_determinant = np.linalg.slogdet(matrix)[1] - len(differences) * np.log(penalty)
            solutions[solution @ right_side / variance - log_determinant] = solution
        assert_allclose(effects, solutions[max(solutions)], atol=0.01)

    @pytest.mark.parametrize("values", [[0, 1], range(9), [-1e300, 0, 1e-300, 1e300], 1e9 + np.arange(9) / 1000])
    def test_knots_enclose_the_values_and_equal_none(self, values):
        values = np.array(values, float)
        knots = additive_model._select_knots(values, False)[:-1]
        assert knots[0] < values[0] and values[-1] < knots[-1]
        assert len(knots) == len(values) and not np.isin(knots, values).any()

    def test_few_noise_columns_have_a_term(self):
        X = np.random.default_rng(0).normal(size=(500, 100))
        X[:, 1] = 1
        model = KNeighborsRegressor(weights="adjusted").fit(X[:, :-1], X[:, 0] ** 2 + X[:, -1])
        has_term = np.diff(model._fitted.adjustment.model.knot_offsets) > 0
        assert has_term[:2].tolist() == [True, False]
        assert has_term[2:].mean() < 0.1

    def test_rows_of_weight_zero_are_not_read(self):
        is_used = np.arange(200) % 2
        models = [KNeighborsRegressor(weights="adjusted").fit(X_TRAIN, y, is_used) for y in (VALUES, VALUES * is_used)]
        assert_array_equal(*(model.predict(QUERIES) for model in models))

    @pytest.mark.parametrize("y", [[1], [1, 1, 1], [0, 1e300, -1e300]])
    def test_degenerate_targets_are_reproduced(self, y):
        X = np.arange(len(y))[:, None]
        assert_allclose(KNeighborsRegressor(1, weights="adjusted").fit(X, y).predict(X), y, atol=1e-12 * max(y))
        assert_array_equal(KNeighborsClassifier(1, weights="adjusted").fit(X, np.sign(y)).predict(X), np.sign(y))


class TestVote:
    def test_regressor_averages_adjusted_targets(self):
        y, row_weights = np.column_stack([VALUES, -100 * VALUES**2]), np.linspace(1, 3, 200)
        model = KNeighborsRegressor(9, weights="adjusted", include_ties=False).fit(X_TRAIN, y, row_weights)
        weights, values = compute_expected_votes(model, X_TRAIN, y, QUERIES, row_weights)
        means, deviations = model.predict(QUERIES, return_std=True)
        assert_allclose(means, (weights * values).sum(axis=1))
        assert_allclose(deviations**2, (weights * (values - means[:, None]) ** 2).sum(axis=1))
        explanation = model.explain(QUERIES)
        assert_array_equal(explanation.predictions, means)
        assert_allclose(explanation.vote_shares, weights.ravel())
        assert_allclose(explanation.labels + explanation.adjustments, values.reshape(-1, 2))
        assert "adjustment_1" in explanation.to_frame()

    def test_classifier_averages_adjusted_indicators(self):
        model = KNeighborsClassifier(9, weights="adjusted", include_ties=False).fit(X_TRAIN, LABELS)
        proba = compute_expected_proba(model, X_TRAIN, LABELS, QUERIES)
        assert_allclose(model.predict_proba(QUERIES), proba, atol=1e-12)
        assert_array_equal(model.predict(QUERIES), model.classes_[proba.argmax(axis=1)])
        explanation = model.explain(QUERIES)
        assert_array_equal(explanation.predictions, model.predict(QUERIES))
        _, votes = compute_expected_votes(model, X_TRAIN, LABELS[:, None] == model.classes_, QUERIES)
        is_predicted = explanation.labels == explanation.predictions[explanation.queries]
        expected_votes = votes[np.arange(30), :, proba.argmax(axis=1)].ravel()
        assert_allclose(is_predicted + explanation.adjustments, expected_votes, atol=1e-12)
        assert f"{explanation.adjustments[0]:+.6g}" in repr(explanation)

    def test_each_output_has_its_own_probabilities(self):
        y = np.column_stack([LABELS, np.where(X_TRAIN["a"] > 0, "p", "q")])
        model = KNeighborsClassifier(9, weights="adjusted").fit(X_TRAIN, y)
        outputs = zip(model.predict_proba(QUERIES), model.classes_, model.predict(QUERIES).T, strict=True)
        for proba, classes, labels in outputs:
            assert_allclose(proba.sum(axis=1), 1)
            assert_array_equal(classes[proba.argmax(axis=1)], labels)
        assert model.explain(QUERIES).adjustments.shape[1] == 2

    def test_result_does_not_depend_on_batch_or_threads(self):
        X = np.random.default_rng(0).integers(3, size=(3000, 3))  # large ties
        labels = (X @ [1, 3, 5] + np.arange(3000) % 3) % 10
        model = KNeighborsClassifier(150, weights="adjusted", n_jobs=2).fit(X, labels)
        single_rows = [model.predict_proba(row[None]) for row in X[:20]]
        assert_array_equal(model.predict_proba(X)[:20], np.concatenate(single_rows))
        assert_array_equal(model.predict_proba(None), model.set_params(n_jobs=1).fit(X, labels).predict_proba(None))

    def test_self_query_and_sparse_query_match_masked_dense_query(self):
        X = np.random.default_rng(0).normal(size=(100, 3))
        model = KNeighborsRegressor(weights="adjusted").fit(X, X.sum(axis=1))
        expected = model.predict(X[:1], row_mask=np.arange(100) > 0)
        assert model.predict(None)[0] == expected[0]
        assert model.predict(sparse.csr_array(X[:1]), row_mask=np.arange(100) > 0) == expected

    def test_query_without_neighbors_gets_outlier_label_or_nan(self):
        model = KNeighborsClassifier(weights="adjusted", max_distance=1e-9, outlier_label="top").fit(X_TRAIN, LABELS)
        assert_array_equal(model.predict(QUERIES), "top")
        assert_array_equal(model.predict_proba(QUERIES), np.tile([0, 0, 1], (30, 1)))
        regressor = RadiusNeighborsRegressor(1e-9, weights="adjusted").fit(X_TRAIN, VALUES)
        with pytest.warns(UserWarning, match="no neighbors"):
            assert np.isnan(regressor.predict(QUERIES)).all()

    def test_unsupported_use_names_the_reason(self):
        with pytest.raises(ValueError, match="Call fit again"):
            KNeighborsRegressor().fit(X_TRAIN, VALUES).set_params(weights="adjusted").predict(QUERIES)
        with pytest.raises(ValueError, match="X is sparse"):
            KNeighborsRegressor(weights="adjusted").fit(sparse.eye_array(9, format="csr"), range(9))
        with pytest.raises(ValueError, match="cannot be 'precomputed'"):
            KNeighborsRegressor(weights="adjusted", metric="precomputed").fit(1 - np.eye(9), range(9))
        with pytest.raises(ValueError, match="needs y"):
            knn_fast.KNNImputer(weights="adjusted").fit(X_TRAIN)


class TestLifecycle:
    def test_updates_of_classes_and_categories_survive_saving(self, tmp_path):
        model = KNeighborsClassifier(9, weights="adjusted", include_ties=False).fit(X_TRAIN, LABELS)
        new_rows = make_table(20, seed=2)[0].replace({"color": {"y": "new"}})
        X, labels = pd.concat([X_TRAIN, new_rows]), np.append(LABELS, ["medium", "top"] * 10)

        def check_model():
            proba = model.predict_proba(QUERIES)
            assert_allclose(proba, compute_expected_proba(model, X, labels, QUERIES), atol=1e-12)
            model.save(tmp_path / "model.knn")
            for copy in knn_fast.load(tmp_path / "model.knn"), pickle.loads(pickle.dumps(model)):
                assert_array_equal(copy.predict_proba(QUERIES), proba)
            assert_array_equal(copy.predict(None), model.predict(None))

        model.add_rows(new_rows, labels[200:])
        check_model()
        model.remove_rows(np.flatnonzero((X["color"] == "x") | (labels == "low")))
        assert model.classes_.tolist() == ["medium", "middle", "top"]
        check_model()

    @pytest.mark.parametrize("scale", ["standard", "minmax"])
    def test_saved_bytes_have_no_value_of_a_removed_row(self, scale, tmp_path):
        X, y = X_TRAIN[:30].assign(code=np.arange(30) % 2 + 0.7), VALUES[:30].copy()  # every value is a quantile
        is_removed = (X["color"] == "x") | X.index.isin([X["a"].idxmin(), X["a"].idxmax()])
        X.loc[X["color"] == "x", ["color", "code"]] = ["removed color", 123.456]
        labels = np.where(X["color"] == "removed color", "removed class", LABELS[:30])
        removed_values = [*X["a"][is_removed], *y[is_removed], 123.456]
        removed_bytes = [np.float64(value).tobytes() for value in removed_values]
        removed_bytes += [repr(float(value)).encode() for value in removed_values]
        removed_bytes += [b"removed c", "removed c".encode("utf-32-le")]
        for estimator_class, targets in (KNeighborsRegressor, y), (KNeighborsClassifier, labels):
            model = estimator_class(weights="adjusted", scale=scale, categorical_features=["color", "code"])
            model.fit(X, targets).remove_rows(np.flatnonzero(is_removed))
            model.save(tmp_path / "model.knn")
            for contents in (tmp_path / "model.knn").read_bytes(), pickle.dumps(model):
                assert X["a"][~is_removed].iloc[0].tobytes() in contents
                assert [value for value in removed_bytes if value in contents] == []
            terms = knn_fast.load(tmp_path / "model.knn")._fitted.adjustment.model
            knot_counts = np.diff(terms.knot_offsets)
            assert knot_counts[0] == 31 and knot_counts[3] in (0, 4) and knot_counts[4] in (0, 3)
            assert terms.effects.shape[1] == (1 if targets is y else len(set(labels[~is_removed])))

    @pytest.mark.parametrize(
        ("key", "corrupt", "message"),
        [
            ("knots", lambda knots: knots.astype(np.float32), "wrong type"),
            ("knots", np.negative, "ascending order"),
            ("knots", np.nan_to_num, "ascending order"),
            ("knot_offsets", lambda offsets: offsets + 1, "out of range"),
            ("knot_offsets", lambda offsets: offsets[1:], "does not match"),
            ("effects", lambda effects: effects[1:], "does not match"),
            ("effects", lambda effects: effects + np.inf, "not finite"),
        ],
    )
    def test_invalid_entry_is_rejected(self, key, corrupt, message):
        state = KNeighborsRegressor(weights="adjusted").fit(X_TRAIN, VALUES)._fitted
        entry = serialize_additive_model(state.adjustment.model)
        with pytest.raises(ValueError, match=message):
            deserialize_additive_model(entry | {key: corrupt(entry[key])}, state.encoder, state.targets)


class TestTuning:
    FIXED_DISTANCE = frozendict(metric="euclidean", scale="standard", feature_weights=None)

    def test_default_selects_adjusted_for_additive_target(self):
        X, y, _ = make_table(400)
        model = KNeighborsRegressorCV().fit(X, y)
        assert model.best_params_["weights"] == "adjusted"
        assert_array_equal(model.predict(QUERIES), KNeighborsRegressor(**model.best_params_).fit(X, y).predict(QUERIES))

    @pytest.mark.parametrize("scoring", ["accuracy", "neg_log_loss", lambda model, X, y: model.score(X, y)])
    def test_fold_scores_match_separate_fits(self, scoring):
        X, train_ids, test_ids = X_TRAIN[["a", "noise"]], np.arange(150), np.arange(150, 200)
        grid = {"n_neighbors": [3, 8], "weights": ["adjusted", "distance"]}
        model = KNeighborsClassifierCV(**grid, **self.FIXED_DISTANCE, cv=[(train_ids, test_ids)], scoring=scoring)
        results = model.fit(X, LABELS).cv_results_
        assert [params["weights"] for params in results["params"]] == grid["weights"] * 2
        for params, score in zip(results["params"], results["mean_test_score"], strict=True):
            reference = KNeighborsClassifier(**params).fit(X[:150], LABELS[:150])
            expected = reference.score(X[150:], LABELS[150:])
            if scoring == "neg_log_loss":
                proba = reference.predict_proba(X[150:])[LABELS[150:, None] == reference.classes_]
                expected = np.log(proba.clip(np.finfo(float).eps)).mean()
            assert score == pytest.approx(expected)

    def test_no_row_is_scored_by_a_model_of_its_own_target(self, monkeypatch):
        monkeypatch.setattr(additive_model, "MIN_LR_STATISTIC", -np.inf)  # so that the model memorizes
        generator = np.random.default_rng(0)
        X, y = generator.normal(size=(150, 100)), generator.normal(size=150)
        model = KNeighborsRegressorCV([20], weights="adjusted", **self.FIXED_DISTANCE).fit(X, y)
        assert model.best_score_ < 0.05 < 0.2 < model.score(None, y)
