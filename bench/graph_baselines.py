"""The approximate graph builders that graph.py times: python -m bench.graph_baselines LIBRARY

The standard input is a JSON object that maps the path of each job file to the library's settings. A job file holds
`X`, the row ids `sample` and their `exact` neighbors. The output is a JSON list of results.
This module must also run on Python 3.13.
"""

import json
import sys
from functools import partial
from importlib import import_module

import numpy as np

from .baselines import import_faiss
from .case import THREAD_COUNT
from .timing import time_call

NEIGHBOR_COUNT = 15
MIN_RECALL = 0.95
EFFORT_GROWTH = 1.1  # of the parameter that is raised until the recall suffices
WARM_UP_ROWS = 20_000


def compute_recall(sample_neighbors: np.ndarray, exact: np.ndarray) -> float:
    """Both libraries return each row as its own first neighbor, so one more column counts."""
    found = sample_neighbors[:, : NEIGHBOR_COUNT + 1, None] == exact[:, None, :]
    return float(found.any(axis=1).mean())


def increase_effort(value: int) -> int:
    return int(value * EFFORT_GROWTH) + 1


def time_pynndescent(X, sample, exact, settings: dict) -> dict:
    """Raise `n_neighbors`, the degree of the graph that it refines, until the recall suffices."""
    build = partial(import_module("pynndescent").NNDescent, n_jobs=THREAD_COUNT, random_state=0)
    build(X[:WARM_UP_ROWS], **settings)  # compiles the kernels that this input takes
    while True:
        seconds, graph = time_call(lambda settings=settings: build(X, **settings).neighbor_graph[0])
        recall = compute_recall(graph[sample], exact)
        if recall >= MIN_RECALL:
            return {"seconds": seconds, "recall": recall, "settings": settings}
        settings = settings | {"n_neighbors": increase_effort(settings["n_neighbors"])}


def time_hnsw(X, sample, exact, settings: dict) -> dict:
    """The smallest sufficient `efSearch` is found on the sample, outside the timed region."""
    index = import_faiss().IndexHNSWFlat(X.shape[1], settings["M"])
    index.hnsw.efConstruction = settings["efConstruction"]
    build_seconds, _ = time_call(partial(index.add, X))
    index.hnsw.efSearch = NEIGHBOR_COUNT + 1
    while (recall := compute_recall(index.search(X[sample], NEIGHBOR_COUNT + 1)[1], exact)) < MIN_RECALL:
        index.hnsw.efSearch = increase_effort(index.hnsw.efSearch)
    search_seconds, _ = time_call(partial(index.search, X, NEIGHBOR_COUNT + 1))
    settings = settings | {"efSearch": index.hnsw.efSearch}
    return {"seconds": build_seconds + search_seconds, "recall": recall, "settings": settings}


BUILDERS = {"pynndescent": time_pynndescent, "hnsw": time_hnsw}

if __name__ == "__main__":
    results = []
    for path, settings in json.load(sys.stdin).items():
        with np.load(path) as job:
            results.append(BUILDERS[sys.argv[1]](job["X"], job["sample"], job["exact"], settings))
    print(json.dumps(results))
