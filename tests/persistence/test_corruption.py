"""Truncated, corrupted and malformed files. KNN_FAST_CORRUPTION_ROUNDS multiplies the number of random cases."""

import copy
import io
import json
import os
import pickle
import random
import tracemalloc
import warnings
import zipfile
from contextlib import contextmanager, suppress
from itertools import product

import numpy as np
import pytest
from support.saved_models import MODEL_NAMES, make_fitted_model, run_query_methods

import knn_fast
from knn_fast._metrics import METRIC_NAMES
from knn_fast._persistence import archive as archive_module

ROUNDS = int(os.environ.get("KNN_FAST_CORRUPTION_ROUNDS", "1"))
HEADER = "knn_fast.json"
MAX_ALLOCATED_BYTES = 4 << 20
UNEXPECTED_VALUES = [
    *[None, True, 0, 1, -1, 2, 39, 41, 2**31, 10**12, 10**400, 0.5, -0.0, 1e308, float("nan"), float("inf")],
    *["", "text", "cosine", "precomputed", "hamming", "kd_tree", "minmax", "KDTree", "KNeighborsClassifier", "load"],
    *[[], [[]], [0, 0], ["a"], {}, {"$": []}, {"$": ["array", "rows.npy"]}, {"$": ["objects", [10**12, 0]]}],
]


class SavedModel:
    """The members of a model's file, from which to build malformed archives with valid checksums."""

    def __init__(self, name, directory):
        self.model, self.queries = make_fitted_model(name)
        self.path = directory / "model.knn"
        self.model.save(self.path)
        self.data = self.path.read_bytes()
        with zipfile.ZipFile(self.path) as archive:
            self.members = {member: archive.read(member) for member in archive.namelist()}
        self.header = json.loads(self.members[HEADER])

    def read_array(self, member):
        return np.load(io.BytesIO(self.members[member]))

    def rebuild_archive(self, changes, compression=zipfile.ZIP_STORED):
        data = io.BytesIO()
        with zipfile.ZipFile(data, "w", compression) as archive:
            for member, content in (self.members | changes).items():
                if content is not None:
                    archive.writestr(member, to_bytes(content))
        return data.getvalue()

    def load(self, data):
        self.path.write_bytes(data)
        return knn_fast.load(self.path)


def to_bytes(content):
    if isinstance(content, np.ndarray):
        np.save(data := io.BytesIO(), content)
        return data.getvalue()
    return content if isinstance(content, bytes) else json.dumps(content).encode()


def make_array_header(dtype, shape):
    np.lib.format.write_array_header_1_0(data := io.BytesIO(), {"descr": dtype, "fortran_order": False, "shape": shape})
    return data.getvalue()


def corrupt_bytes(data, rng):
    data, offset = bytearray(data), rng.randrange(len(data))
    match rng.randrange(4):
        case 0:
            data[offset] ^= 1 << rng.randrange(8)
        case 1:
            data[offset : offset + 4] = rng.choice(
                [b"\0\0\0\0", b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", rng.randbytes(4)]
            )
        case 2:
            del data[offset : offset + rng.randint(1, 64)]
        case 3:
            data[offset:offset] = rng.randbytes(rng.randint(1, 64))
    return bytes(data)


def iterate_entries(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from iterate_entries(node[key])


def mutate_header(header, rng):
    header = copy.deepcopy(header)
    entries = list(iterate_entries(header))
    (node, key), (other, other_key) = rng.choices(entries, k=2)
    if rng.random() < 0.15:
        del node[key]
    else:
        node[key] = copy.deepcopy(rng.choice(UNEXPECTED_VALUES) if rng.random() < 0.8 else other[other_key])
    return header


def mutate_array(array, rng):
    array = np.atleast_1d(array)
    if array.dtype.kind in "iuf" and rng.random() < 0.6:
        value = np.array(rng.choice([-1, 0, 3, 40, 127, 2**31 - 1, 0.5, 1e-320, 1e149, 1e308, -1e308, np.nan, np.inf]))
        array.flat[rng.choice([rng.randrange(array.size), -1, slice(None)])] = value.astype(array.dtype)
        return array
    retyped = np.zeros(array.shape) if array.dtype.kind in "SU" else array
    dtype = rng.choice(["?", "u1", "i8", ">i4", "f2", ">f8", "g", "c16", "U3", "m8[s]", "O"])
    reshaped = [array[:-1], array[:0], array[::-1], array.T, array[None], array.ravel(), array[..., :-1]]
    return rng.choice([*reshaped, np.concatenate([array, array]), retyped.astype(dtype), retyped.astype(dtype)])


def get_load_error(saved, data):
    with pytest.raises(ValueError, match=r"model\.knn ") as caught:
        saved.load(data)
    return str(caught.value)


@pytest.fixture(params=MODEL_NAMES)
def saved(request, tmp_path):
    return SavedModel(request.param, tmp_path)


@contextmanager
def assert_small_allocations():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < MAX_ALLOCATED_BYTES
    finally:
        tracemalloc.stop()


def test_truncated_file_is_reported(saved):
    size = len(saved.data)
    for length in [*range(50), *random.Random(0).choices(range(size), k=100 * ROUNDS), *range(size - 30, size)]:
        assert "is cut short" in get_load_error(saved, saved.data[:length])


def test_corrupted_file_raises_or_gives_same_results(saved):
    rng, expected, rejected_count = random.Random(1), run_query_methods(saved.model, saved.queries), 0
    for _ in range(200 * ROUNDS):
        try:
            model = saved.load(corrupt_bytes(saved.data, rng))
        except ValueError as error:
            assert str(error).startswith(f"{saved.path} is ")
            rejected_count += 1
        else:  # the change hit a field of the zip that has no meaning here, such as a date
            assert run_query_methods(model, saved.queries) == expected
    assert rejected_count > 150 * ROUNDS


def test_malformed_file_raises_or_gives_usable_model(saved):
    rng, rejected_count = random.Random(2), 0
    for _ in range(250 * ROUNDS):
        with warnings.catch_warnings(action="ignore"):
            member = rng.choice(list(saved.members)) if rng.random() < 0.6 else HEADER
            if rng.random() < 0.2:
                content = corrupt_bytes(saved.members[member], rng)
            elif member == HEADER:
                content = mutate_header(saved.header, rng)
            else:
                content = mutate_array(saved.read_array(member), rng)
            try:
                model = saved.load(saved.rebuild_archive({member: content}))
            except ValueError as error:
                assert str(error).startswith(str(saved.path))
                rejected_count += 1
                continue
            assert_model_is_usable(model, saved.queries)
    assert rejected_count > 100 * ROUNDS


def assert_model_is_usable(model, queries):
    """A query may raise as on any model, for instance if k is too large. Otherwise its row ids must be valid."""
    try:
        results = run_query_methods(model, queries)
    except ValueError:
        return
    except TypeError:
        assert model.n_neighbors is None
        return
    if "kneighbors" in results:
        distances, row_ids = map(np.array, results["kneighbors"])
        assert (distances >= 0).all() or model.effective_metric_ == "inner_product"
        is_padding = (row_ids == -1) & np.isinf(distances)  # a mutation can set max_distance or a constraint
        assert (is_padding | ((row_ids >= 0) & (row_ids < model.n_samples_fit_))).all()


@pytest.mark.parametrize(
    ("name", "member", "change", "cause"),
    [
        ("classifier", "labels/codes.npy", lambda codes: codes + 1, "labels that stand for no class"),
        ("classifier", "labels/codes.npy", lambda codes: codes - 1, "labels that stand for no class"),
        ("classifier", "labels/codes.npy", lambda codes: codes + np.int64(2**32) * np.ones(1, int), "no class"),
        ("classifier", "labels/codes.npy", lambda codes: codes[1:], "X has 40 rows and y has 39"),
        ("classifier", "labels/classes/0.npy", lambda classes: classes[[0, 1, 1]], "classes repeat"),
        ("classifier", "labels/classes/0.npy", lambda classes: np.full(3, 2**30, "u4").view("U1"), "invalid text"),
        ("classifier", "labels/classes/0.npy", lambda classes: classes.astype(object), "dtype object"),
        ("classifier", "row_weights.npy", lambda weights: weights[1:], "shape"),
        ("classifier", "row_weights.npy", lambda weights: -weights, "not negative"),
        ("classifier", "rows.npy", lambda row_ids: row_ids + 1, "'island' has codes that stand for no category"),
        ("classifier", "rows.npy", lambda row_ids: None, "'rows.npy' is missing"),
        ("classifier", "per_column/factor.npy", lambda factor: factor[1:], "factor"),
        ("regressor", "values.npy", lambda values: values * np.nan, "NaN"),
        ("kd tree", "rows.npy", lambda row_ids: row_ids * np.inf, "infinity"),
        ("precomputed graph", "rows/indices.npy", lambda indices: indices + 1, "out of range"),
        ("precomputed graph", "rows/indptr.npy", lambda indptr: np.r_[0, 9999, indptr[2:]], "out of range"),
    ],
)
def test_invalid_array_is_rejected(name, member, change, cause, tmp_path):
    saved = SavedModel(name, tmp_path)
    message = get_load_error(saved, saved.rebuild_archive({member: change(saved.read_array(member))}))
    assert "is damaged" in message
    assert cause in message


def test_other_file_type_is_reported(tmp_path):
    saved = SavedModel("search", tmp_path)
    np.savez(arrays := io.BytesIO(), X=np.eye(3))
    for data in [b"a,b\n1,2\n", pickle.dumps(saved.model), arrays.getvalue(), arrays.getvalue()[:99], bytes(999)]:
        assert "is not a knn_fast model" in get_load_error(saved, data)


def test_newer_version_is_reported_before_other_errors(tmp_path):
    saved = SavedModel("search", tmp_path)
    data = saved.rebuild_archive({HEADER: {"version": 3, "rows": {"$": ["future"]}}, "rows.npy": b"?"})
    assert "newer knn_fast, in format 3" in get_load_error(saved, data)


def test_file_cannot_name_code(tmp_path):
    saved = SavedModel("search", tmp_path)
    for name in ["show_config", "BaseNeighborsCV", "os.getcwd"]:
        assert "unknown estimator" in get_load_error(
            saved, saved.rebuild_archive({HEADER: saved.header | {"estimator": name}})
        )
        assert "unknown type" in get_load_error(
            saved, saved.rebuild_archive({HEADER: saved.header | {"rows": {"$": [name]}}})
        )


class TestAllocationIsBounded:
    @pytest.fixture
    def saved(self, tmp_path):
        return SavedModel("search", tmp_path)

    @pytest.mark.parametrize(
        ("dtype", "shape"),
        [("<f8", (10**9, 3)), ("<f8", (10**9, 0)), ("<f8", (99,) * 5), ("<U0", (99,) * 5), ("<U99999999", (1,))],
    )
    def test_huge_array_shape(self, saved, dtype, shape):
        with assert_small_allocations():
            assert "'rows.npy' has" in get_load_error(
                saved, saved.rebuild_archive({"rows.npy": make_array_header(dtype, shape)})
            )

    def test_compressed_member(self, saved):
        assert "compressed" in get_load_error(saved, saved.rebuild_archive({}, zipfile.ZIP_DEFLATED))

    def test_huge_member_size(self, saved):
        data = bytearray(saved.rebuild_archive({"rows.npy": make_array_header("|u1", (2**31 - 128, 1))}))
        sizes = data.rindex(b"rows.npy") - 26
        data[sizes : sizes + 8] = (2**31).to_bytes(4, "little") * 2
        with assert_small_allocations():
            assert "claim more bytes" in get_load_error(saved, data)

    @pytest.mark.parametrize("metric", sorted(METRIC_NAMES))
    def test_huge_sparse_column_count(self, metric, tmp_path):
        saved = SavedModel("sparse", tmp_path)
        saved.header["metric"]["name"] = saved.header["columns"]["metric"] = metric
        for column_count, params in product([2**24, 2**62], [{}, {"w": [1]}, {"V": [1]}]):
            saved.header["rows"]["width"] = saved.header["columns"]["width"] = column_count
            saved.header["metric"]["params"] = params
            data = saved.rebuild_archive({HEADER: saved.header})
            with assert_small_allocations(), suppress(ValueError):
                assert saved.load(data).n_features_in_ == column_count

    def test_array_referenced_many_times(self, saved):
        header = saved.header | {"more": [saved.header["rows"]] * 1000}
        assert "is damaged" in get_load_error(saved, saved.rebuild_archive({HEADER: header}))

    def test_deep_nesting(self, saved):
        assert "is damaged" in get_load_error(saved, saved.rebuild_archive({HEADER: b"[" * 100_000}))


def test_every_block_of_a_large_array_is_verified(tmp_path, monkeypatch):
    monkeypatch.setattr(archive_module, "_READ_BLOCK_BYTES", 5000)
    X, path = np.random.default_rng(0).random((900, 4)), tmp_path / "model.knn"
    model = knn_fast.NearestNeighbors(n_jobs=3).fit(X)
    model.save(path)
    np.testing.assert_array_equal(knn_fast.load(path).kneighbors(X), model.kneighbors(X))
    data = path.read_bytes()
    start = data.index(X.tobytes())
    for offset in [*range(0, X.nbytes, 5000), X.nbytes - 8]:
        corrupted = bytearray(data)
        corrupted[start + offset] ^= 1
        path.write_bytes(corrupted)
        with pytest.raises(ValueError, match=r"is damaged: .* bad CRC-32"):
            knn_fast.load(path)
