"""Fitted scaling, which must be bit-identical across memory layouts, shards, folds and serialization."""

import copy
import json
import statistics
from functools import reduce

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

from knn_fast._persistence.encoder_format import deserialize_encoder, serialize_encoder
from knn_fast._preprocessing import TableEncoder, TableProfile, fit_encoder, profile_table
from knn_fast._preprocessing.distributions import ColumnDistributions

SCALE_NAMES = ["minmax", "minmax_symmetric", "standard"]
SCALE_VALUES = ["auto", None, *SCALE_NAMES]


def make_encoder(X, metric_name="euclidean", **params):
    encoder, _ = fit_encoder(X, metric_name=metric_name, **params)
    return encoder


def make_sharded_encoder(shards, metric_name="euclidean", **params):
    profiles = [profile_table(shard, metric_name=metric_name, **params) for shard in shards]
    return TableEncoder.from_profile(reduce(TableProfile.merge, profiles))


def drop_unused_categories(scaling):
    """A refitted encoder keeps the codes of categories that its rows lack, with a frequency of 0."""
    distributions = scaling.distributions
    is_used = distributions.category_frequencies > 0
    offsets = np.append(0, is_used.cumsum())[distributions.category_offsets]
    frequencies = distributions.category_frequencies[is_used]
    return scaling._replace(
        distributions=distributions._replace(category_offsets=offsets, category_frequencies=frequencies)
    )


def assert_identical_scaling(actual, expected):
    for name in expected._fields:
        actual_value, expected_value = getattr(actual, name), getattr(expected, name)
        if isinstance(actual_value, np.ndarray):
            assert actual_value.tobytes() == expected_value.tobytes(), name
        elif isinstance(actual_value, ColumnDistributions):
            assert_identical_scaling(actual_value, expected_value)
        else:
            assert actual_value == expected_value, name


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    row_count = 400
    frame = pd.DataFrame(
        {
            "offset": 1.7e9 + rng.random(row_count),
            "heavy_tailed": rng.standard_cauchy(row_count),
            "signed_zero": np.where(np.arange(row_count) < 200, -0.0, 0.0),
            "id": np.where(np.arange(row_count) < 300, 0, 2**60) + rng.integers(0, 5, row_count),
            "code": rng.integers(0, 9, row_count),
            "word": rng.choice(list("abcdefg"), row_count),
            "rank": pd.Categorical(rng.choice(list("zyx"), row_count), list("wzyx"), ordered=True),
            "day": rng.integers(0, 20_000, row_count).astype("datetime64[D]"),
        }
    )
    frame.loc[:59, ["heavy_tailed", "word", "rank", "day"]] = None
    return frame


@pytest.mark.parametrize(
    ("scale", "factor", "origin", "missing_distance"),
    [
        ("minmax", [2 / 4, 1, 3], [-4, 7, 0], [2, 1, 3]),
        ("minmax_symmetric", [2 / 2, 2, 3], [-2, 7.5, 0], [4, 2, 3]),
        ("standard", [2 / 2, 1, 3], [-2, 7, 0], [4, 1, 3]),
    ],
)
def test_scaling_combines_scale_and_feature_weights(scale, factor, origin, missing_distance):
    frame = pd.DataFrame({"non_positive": [-4, None, 0], "constant": 7, "word": list("abc")})
    scaling = make_encoder(frame, scale=scale, feature_weights={"word": 3, "non_positive": 2}).scaling
    assert_array_equal(scaling.factor, factor)
    assert_array_equal(scaling.origin, origin)
    assert_array_equal(scaling.missing_distance, missing_distance)


def test_auto_scale_depends_on_metric_and_column_types():
    assert make_encoder([[1, 2]]).scale is None
    assert make_encoder([[1, 2]], "gower").scale == "minmax"
    assert make_encoder([[1, "a"]]).scale == "minmax"
    assert make_encoder([[1, "a"]], "callable").scale is None
    assert make_encoder([[1, "a"]], scale=None).scaling.missing_distance is None


@pytest.mark.parametrize("magnitude", [1, 1e-300, 1e300])
def test_standard_scaling_is_exact(magnitude):
    rng = np.random.default_rng(1)
    X = np.column_stack([1e6 + rng.random(17_000), rng.normal(size=17_000) ** 9]) * magnitude
    scaling = make_encoder(X, scale="standard").scaling
    assert_array_equal(scaling.origin, [statistics.mean(column) for column in X.T.tolist()])
    assert_allclose(scaling.factor, [1 / statistics.pstdev(column) for column in X.T.tolist()], rtol=3e-16)


@pytest.mark.parametrize("scale", SCALE_NAMES)
def test_scaling_is_independent_of_layout_and_row_order(scale):
    X = np.random.default_rng(2).normal(size=(1000, 5)).clip(0) * [1, -1, 0, 2, 3] + [0, 0, 0, 0, 1]
    expected = make_encoder(X, scale=scale).scaling
    for equivalent in (np.asfortranarray(X), X.astype(object), X[::-1]):
        assert_identical_scaling(make_encoder(equivalent, scale=scale).scaling, expected)
    # Sparse rows have no missing values, so they need no distributions.
    sparse_scaling = make_encoder(sp.csr_array(X), scale=scale).scaling
    assert_identical_scaling(sparse_scaling._replace(distributions=None), expected._replace(distributions=None))


@pytest.mark.parametrize(
    ("values", "message"), [([0, np.inf], "infinity in column 1"), ([-1e308, 1e308], "Cannot scale column 1")]
)
@pytest.mark.parametrize("scale", SCALE_NAMES)
def test_non_finite_range_raises(values, message, scale):
    with pytest.raises(ValueError, match=message):
        make_encoder(np.column_stack([[0, 1], values]), scale=scale)


@pytest.mark.parametrize("metric_name", ["euclidean", "hamming"])
@pytest.mark.parametrize("scale", SCALE_VALUES)
def test_merged_profiles_give_the_same_encoder_as_one_fit(table, metric_name, scale):
    params = {"scale": scale, "categorical_features": ["code"], "feature_weights": {"heavy_tailed": 0.3}}
    expected_encoder, expected_matrix = fit_encoder(table, metric_name=metric_name, **params)
    missing_as_float = table[:50].astype({"word": float}).assign(day=np.nan)
    shards = [table[:0], missing_as_float, table[50:61], table[61:62], table[62:330], table[:0], table[330:]]
    encoder = make_sharded_encoder(shards, metric_name, **params)
    assert encoder.schemas == expected_encoder.schemas
    assert_identical_scaling(encoder.scaling, expected_encoder.scaling)
    assert_array_equal(np.vstack([encoder.encode(shard) for shard in shards]), expected_matrix)


def test_column_type_is_validated_across_shards():
    def fit_shards(*shards):
        return make_sharded_encoder([pd.DataFrame({"a": shard}) for shard in shards])

    assert fit_shards(["1"], ["x", "y"]).schemas[0].categories == ("1", "x", "y")
    with pytest.raises(ValueError, match="mostly numbers: row 2 holds '12OO'"):
        fit_shards(["1", "2"], ["12OO"])
    with pytest.raises(ValueError, match="column 'a' holds numbers, and in another text"):
        fit_shards([1], ["x"])


@pytest.mark.parametrize("scale", SCALE_VALUES)
def test_refit_scaling_matches_a_fit_on_the_same_rows(table, scale):
    encoder, matrix = fit_encoder(table, metric_name="euclidean", feature_weights={"day": 2})
    for row_ids in (np.arange(0, 400, 7), np.arange(40)):
        expected = make_encoder(table.iloc[row_ids], scale=scale, feature_weights={"day": 2})
        actual = encoder.refit_scaling(matrix[row_ids], scale)
        assert_identical_scaling(drop_unused_categories(actual.scaling), drop_unused_categories(expected.scaling))


@pytest.mark.parametrize("metric_name", ["euclidean", "hamming"])
@pytest.mark.parametrize("scale", SCALE_VALUES)
def test_serialization_round_trip_preserves_the_encoder(table, metric_name, scale):
    encoder, matrix = fit_encoder(
        table, metric_name=metric_name, scale=scale, categorical_features=["code"], feature_weights={"day": 2}
    )
    serialized = serialize_encoder(encoder)
    schema = json.loads(json.dumps(serialized.schema, allow_nan=False))
    loaded = deserialize_encoder(schema, serialized.arrays, encoder.column_count)
    assert_identical_scaling(loaded.scaling, encoder.scaling)
    assert_array_equal(loaded.encode(table), matrix)


def test_corrupt_serialized_encoder_raises(table):
    serialized = serialize_encoder(make_encoder(table))
    schema, arrays = serialized.schema, serialized.arrays
    column_count = table.shape[1]
    for invalid_value in (-1, 10**12, 0.5, [[]], ["a", "a"], {"a": 1}):
        for key in schema:
            with pytest.raises(ValueError, match="damaged"):
                deserialize_encoder(schema | {key: invalid_value}, arrays, column_count)
        for key in schema["fields"][0]:
            corrupt_schema = copy.deepcopy(schema)
            corrupt_schema["fields"][0][key] = invalid_value
            with pytest.raises(ValueError, match="damaged"):
                deserialize_encoder(corrupt_schema, arrays, column_count)
    ones = np.ones(column_count)
    for invalid_factor in (ones[1:], ones * np.nan, -ones, ones.astype(int)):
        with pytest.raises(ValueError, match="damaged"):
            deserialize_encoder(schema, arrays | {"factor": invalid_factor}, column_count)
