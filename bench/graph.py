"""Time the exact 15-neighbor graph against approximate ones: python -m bench.graph [PATTERN] [--python INTERPRETER]

knn_fast's time is `fit` plus `kneighbors()`. Each baseline starts from the cheapest settings that were found for the
data, and raises its effort until it finds 95% of the exact neighbors of a sample of the rows.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from knn_fast import NearestNeighbors

from .formatting import format_ratio, format_seconds, format_table
from .graph_baselines import BUILDERS, NEIGHBOR_COUNT
from .real_data import MissingDatasetError, load_fashion_mnist, load_sentence_embeddings
from .synthetic import make_gaussian
from .timing import time_call

RECALL_SAMPLE_SIZE = 2000
VALIDATED_ROW_COUNT = 8


class Workload(NamedTuple):
    load: Callable[[], np.ndarray]
    pynndescent: dict
    hnsw: dict


def make_power_law(rng, row_count, column_count):
    """Unit vectors whose i-th principal component has a standard deviation of i ** -0.6."""
    values = make_gaussian(rng, row_count, column_count) * np.arange(1, column_count + 1) ** -0.6
    values = values @ np.linalg.qr(make_gaussian(rng, column_count, column_count)).Q
    return values / np.linalg.norm(values, axis=1, keepdims=True)


def make_subspace_clusters(rng, row_count, column_count):
    """Thirty overlapping clusters, each with eight own directions plus noise, like single-cell data after PCA."""
    clusters = rng.choice(30, row_count, p=rng.dirichlet(np.full(30, 2.0)))
    centers = 3 * make_gaussian(rng, 30, column_count) / np.sqrt(np.arange(1, column_count + 1))
    values = centers[clusters] + 0.3 * make_gaussian(rng, row_count, column_count)
    for cluster in range(30):
        members = np.flatnonzero(clusters == cluster)
        values[members] += 0.35 * make_gaussian(rng, len(members), 8) @ make_gaussian(rng, 8, column_count)
    return values


def make_manifold(rng, row_count, column_count):
    """Twelve latent variables through a random network with one hidden layer, plus noise."""
    hidden = np.tanh(0.4 * make_gaussian(rng, row_count, 12) @ make_gaussian(rng, 12, 128))
    return hidden @ make_gaussian(rng, 128, column_count) / 8 + 0.1 * make_gaussian(rng, row_count, column_count)


def draw_rows(generator, row_count, column_count):
    return generator(np.random.default_rng(1), row_count, column_count)


WORKLOADS = {
    "fashion_mnist": Workload(
        lambda: load_fashion_mnist()[0],
        {"n_neighbors": 16, "n_trees": 4, "n_iters": 2},
        {"M": 12, "efConstruction": 24},
    ),
    "sentence_embeddings": Workload(
        lambda: load_sentence_embeddings()[0],
        {"n_neighbors": 28, "n_trees": 8, "delta": 0.1},
        {"M": 24, "efConstruction": 40},
    ),
    "power_law": Workload(
        partial(draw_rows, make_power_law, 150_000, 192),
        {"n_neighbors": 30, "n_trees": 4, "delta": 0.05},
        {"M": 20, "efConstruction": 40},
    ),
    "subspace_clusters": Workload(
        partial(draw_rows, make_subspace_clusters, 200_000, 50),
        {"n_neighbors": 16, "n_trees": 2, "n_iters": 3},
        {"M": 12, "efConstruction": 48},
    ),
    "manifold": Workload(
        partial(draw_rows, make_manifold, 200_000, 64),
        {"n_neighbors": 16, "n_trees": 4, "delta": 0.15},
        {"M": 12, "efConstruction": 28},
    ),
}


def build_graph(X):
    return NearestNeighbors(n_neighbors=NEIGHBOR_COUNT).fit(X).kneighbors()


def time_exact_graph(name: str, X: np.ndarray, directory: Path) -> float:
    """Validate and time knn_fast, and write the baselines' job file to `directory`."""
    seconds, (distances, neighbors) = time_call(partial(build_graph, X))
    sample = np.linspace(0, len(X) - 1, RECALL_SAMPLE_SIZE).astype(int)
    validated = sample[:: RECALL_SAMPLE_SIZE // VALIDATED_ROW_COUNT]
    expected = np.sort(cdist(X[validated], X), axis=1)[:, 1 : NEIGHBOR_COUNT + 1]
    np.testing.assert_allclose(distances[validated], expected, rtol=1e-10)
    np.savez(directory / name, X=X, sample=sample, exact=neighbors[sample])
    return seconds


def time_baseline(library: str, interpreter: str, names: list[str], directory: Path) -> dict[str, dict]:
    """Return the result for each workload. One process runs them all, so that it compiles its kernels once."""
    jobs = {str(directory / f"{name}.npz"): getattr(WORKLOADS[name], library) for name in names}
    command = [interpreter, "-m", "bench.graph_baselines", library]
    process = subprocess.run(command, input=json.dumps(jobs), stdout=subprocess.PIPE, text=True, check=True)
    return dict(zip(names, json.loads(process.stdout), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression over workload names")
    parser.add_argument("--baselines", default="", help=f"a regular expression over {', '.join(BUILDERS)}")
    parser.add_argument("--python", default=sys.executable, help="the interpreter that has pynndescent")
    arguments = parser.parse_args()
    rows, own_seconds, best_seconds = {}, {}, {}
    with tempfile.TemporaryDirectory() as directory:
        for name in filter(partial(re.search, arguments.pattern), WORKLOADS):
            try:
                X = WORKLOADS[name].load().astype(np.float32)
            except MissingDatasetError as error:
                print(f"skipped {name}: {error}", file=sys.stderr)
                continue
            own_seconds[name] = time_exact_graph(name, X, Path(directory))
            shape = f"{len(X):,} x {X.shape[1]}"
            rows[name] = {"workload": name, "shape": shape, "knn_fast": format_seconds(own_seconds[name])}
        if not rows:
            parser.error(f"no available workload matches {arguments.pattern!r}")
        for library in filter(partial(re.search, arguments.baselines), BUILDERS):
            interpreter = arguments.python if library == "pynndescent" else sys.executable
            for name, result in time_baseline(library, interpreter, list(rows), Path(directory)).items():
                rows[name][library] = f"{format_seconds(result['seconds'])}, recall {result['recall']:.3f}"
                best_seconds[name] = min(result["seconds"], best_seconds.get(name, np.inf))
                print(f"{name}, {library}: {result['settings']}", file=sys.stderr)
    for name, seconds in best_seconds.items():
        rows[name]["ratio"] = format_ratio(seconds / own_seconds[name], 2)
    print(format_table(list(rows.values())))


if __name__ == "__main__":
    main()
