"""Workloads drawn from a seed, to measure speed on inputs that the library was not tuned for."""

from functools import partial
from typing import NamedTuple

import numpy as np

from . import synthetic
from .case import BenchmarkCase
from .workloads import ALGORITHMS, SCANS, TREES, Workload

GENERATORS = {
    "uniform": synthetic.make_uniform,
    "clustered": synthetic.make_clustered,
    "heavy_tailed": synthetic.make_heavy_tailed,
    "low_rank": synthetic.make_low_rank,
}
MAX_CELLS = 60_000_000  # with more, a baseline scans for many seconds even with MIN_QUERIES
MIN_QUERIES, MAX_QUERIES = 1000, 1_000_000
MAX_NEIGHBORS = 20_000_000  # of all queries together
BASELINE_SECONDS = (0.01, 1.5)
PYKDTREE_MAX_COLUMNS = 127
MISSING_FRACTIONS = (0.01, 0.2)
SHIFTS = (1, 10)  # in interquartile ranges
LEVEL_COUNTS = (2, 10)

type Limits = tuple[float, float]


class Regime(NamedTuple):
    """The ranges from which shapes are drawn, uniformly in the logarithm."""

    shape_count: int
    rows: Limits
    columns: Limits
    k: Limits
    queries: Limits | None = None
    """None sizes the batch by a baseline's estimated time."""
    task: str = "search"


REGIMES = {
    "batch": Regime(20, (1000, 2_000_000), (0.75, 1024), (0.75, 500)),
    "tiny": Regime(4, (50, 1000), (0.75, 32), (0.75, 20), (5, 300), "find_neighbors"),
    "few_queries": Regime(4, (10_000, 1_000_000), (0.75, 1024), (0.75, 100), (0.75, 100), "find_neighbors"),
    "missing": Regime(4, (1000, 50_000), (3, 100), (0.75, 50), (300, 2000)),
    "ties": Regime(4, (1000, 500_000), (1.5, 64), (0.75, 15), task="classification"),
    "shifted": Regime(4, (1000, 500_000), (1.5, 512), (0.75, 100), (1000, 5000)),
}


class Shape(NamedTuple):
    regime_name: str
    distribution: str
    dtype: type
    row_count: int
    column_count: int
    query_count: int
    k: int


def sample_log_uniform(rng, limits: Limits, count: int) -> np.ndarray:
    """Draw one value from each of `count` equal intervals of the logarithm, in random order."""
    minimum, maximum = limits
    quantiles = (rng.permutation(count) + rng.random(count)) / count
    return minimum * (maximum / minimum) ** quantiles


def choose_query_count(seconds: float, row_count: int, column_count: int, rank: int, k: int) -> int:
    """Size a batch by a rough model of a baseline's scan or tree, identically on every machine."""
    scan_seconds = row_count * (column_count + 30) * 1e-11 + k * 1e-7
    tree_seconds = 2.5e-8 * (k + 4) * 1.55 ** min(rank, 40) * (column_count / rank) ** 0.7
    max_query_count = min(MAX_QUERIES, MAX_NEIGHBORS // k, MAX_CELLS // 2 // column_count)
    return int(np.clip(round(seconds / min(scan_seconds, tree_seconds), -2), MIN_QUERIES, max_query_count))


def draw_shapes(rng, regime_name: str) -> list[Shape]:
    regime = REGIMES[regime_name]
    ranges = (regime.rows, regime.columns, regime.k, regime.queries or BASELINE_SECONDS)
    *sizes, batch_sizes = (sample_log_uniform(rng, limits, regime.shape_count) for limits in ranges)
    shapes = []
    for index, (row_count, column_count, k) in enumerate(np.rint(sizes).astype(int).T.tolist()):
        distribution = list(GENERATORS)[index % len(GENERATORS)]
        dtype = (np.float32, np.float64)[rng.integers(2)]
        row_count = min(row_count, MAX_CELLS // column_count)
        if regime.queries:
            query_count = round(batch_sizes[index])
        else:
            rank = synthetic.get_low_rank(column_count) if distribution == "low_rank" else column_count
            query_count = choose_query_count(batch_sizes[index], row_count, column_count, rank, k)
        shapes.append(Shape(regime_name, distribution, dtype, row_count, column_count, query_count, k))
    return shapes


def make_case(shape: Shape, seed: tuple[int, int]) -> BenchmarkCase:
    rng = np.random.default_rng(seed)
    values = GENERATORS[shape.distribution](rng, shape.row_count + shape.query_count, shape.column_count)
    fields = {}
    match shape.regime_name:
        case "missing":
            # The first column stays complete, so that every distance is defined.
            is_missing = rng.random(values[:, 1:].shape) < sample_log_uniform(rng, MISSING_FRACTIONS, 1)
            values[:, 1:][is_missing] = np.nan
            fields = {"metric": "nan_euclidean"}
        case "ties":
            level_count = rng.integers(*LEVEL_COUNTS, endpoint=True)
            edges = np.quantile(values[:MIN_QUERIES], np.arange(1, level_count) / level_count)
            values = np.digitize(values, edges)
            fields = {"y": rng.integers(3, size=shape.row_count)}
        case "shifted":
            lower, upper = np.quantile(values[:MIN_QUERIES], [0.25, 0.75], axis=0)
            direction = rng.standard_normal(shape.column_count)
            values[shape.row_count :] += sample_log_uniform(rng, SHIFTS, 1) * (upper - lower) * direction
    values = values.astype(shape.dtype, copy=False)
    return BenchmarkCase(values[: shape.row_count], values[shape.row_count :], shape.k, **fields)


def select_baselines(shape: Shape) -> tuple[str, ...]:
    """Omit trees or scans where even their trial would take longer than the whole run of the fastest baseline."""
    if shape.regime_name == "missing":
        return ("scikit-learn",)  # no other accepts NaN
    trees = TREES if shape.column_count <= 32 or shape.distribution != "uniform" else ()
    if shape.column_count > PYKDTREE_MAX_COLUMNS:
        trees = tuple(name for name in trees if name != "pykdtree")
    is_tree_faster = shape.regime_name in ("batch", "ties") and shape.column_count <= 3 and shape.row_count >= 50_000
    scans = () if is_tree_faster else SCANS
    names = scans + trees if shape.column_count > 12 or shape.regime_name == "few_queries" else trees + scans
    if shape.regime_name == "ties":
        return tuple(name if name.startswith("intelex") else f"{name} + vote" for name in names)
    return names


def draw_random_workloads(seed: int) -> dict[str, Workload]:
    rng = np.random.default_rng(seed)
    shapes = [shape for regime_name in REGIMES for shape in draw_shapes(rng, regime_name)]
    workloads = {}
    for index, shape in enumerate(shapes):
        name = f"{shape.regime_name}-{shape.distribution}-{shape.row_count}x{shape.column_count}-k{shape.k}"
        size = f"{shape.row_count:,} x {shape.column_count} {shape.dtype.__name__}, {shape.query_count:,} queries"
        workloads[f"random/{seed}-{index:02}-{name}"] = Workload(
            f"{index:02} {shape.regime_name}: {shape.distribution} {size}, k={shape.k}",
            partial(make_case, shape, (seed, index)),
            select_baselines(shape),
            target=1,
            task=REGIMES[shape.regime_name].task,
            estimates_first=shape.regime_name not in ("tiny", "missing"),
            forced_algorithms=ALGORITHMS if shape.regime_name == "batch" else (),
            group=shape.regime_name,
        )
    return workloads
