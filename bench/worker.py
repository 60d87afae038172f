"""Run one implementation in a subprocess, under any interpreter that has its library.

That keeps thread pools and BLAS libraries apart, and admits baselines that have no build for knn_fast's Python. So this
module, case.py, timing.py, baselines.py, synthetic.py and real_data.py must also run on Python 3.13.
"""

import os
import pickle
import platform
import subprocess
import sys
from importlib import import_module
from importlib.metadata import packages_distributions, version
from pathlib import Path

from .baselines import BASELINES, get_blas_kernels
from .timing import estimate_seconds, time_turn, wait_for_idle_threads

# The checkout is on the path only while `bench` is imported: the worker must use its interpreter's own knn_fast.
BOOTSTRAP = """
import sys
checkout_index = len(sys.path)
sys.path.append(sys.argv[1])
import bench.worker
del sys.path[checkout_index]
bench.worker.serve()
"""
REPORTED_MODULES = "numpy scipy sklearn sklearnex faiss napf pykdtree sp_matmul_rs sparse_dot_topn".split()  # noqa: SIM905


class Server:
    """The subprocess's side. Each method is a remote procedure."""

    def prepare(self, name: str, case_path: Path, params: dict) -> None:
        """`name` is a key of BASELINES or of knn_fast_runner.IMPLEMENTATIONS."""
        self.implementation = BASELINES.get(name) or import_module("bench.knn_fast_runner").IMPLEMENTATIONS[name]
        case = pickle.loads(case_path.read_bytes())
        self.case = case._replace(params=case.params | params)
        self.benchmark = self.implementation(self.case)

    def estimate_seconds(self, query_count: int, timeout: float) -> float:
        self.implementation(self.case.truncate(1000, 8))()  # the first call loads code
        seconds = estimate_seconds(self.benchmark, query_count, timeout)
        wait_for_idle_threads()
        return seconds

    def time_turn(self) -> float:
        return time_turn(self.benchmark)

    def get_package_path(self) -> str:
        return import_module("knn_fast").__file__

    def release(self) -> None:
        vars(self).clear()

    def describe_environment(self) -> set[str]:
        distributions = packages_distributions()
        names = {distributions[module][0] for module in REPORTED_MODULES if module in sys.modules}
        libraries = {f"{name} {version(name)}" for name in names}
        blas_kernels = {f"OpenBLAS kernel {kernel}" for kernel in get_blas_kernels()}
        return {f"Python {platform.python_version()}"} | libraries | blas_kernels


def serve() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library that prints must not corrupt the replies
    server = Server()
    while sys.stdin.buffer.peek(1):
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = getattr(server, method)(*arguments)
        except ModuleNotFoundError as error:
            reply = error
        pickle.dump(reply, replies)
        replies.flush()


class Worker:
    """The parent's side."""

    def __init__(self, interpreter: str) -> None:
        command = [interpreter, "-P", "-c", BOOTSTRAP, Path(__file__).parents[1]]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def call(self, method: str, *arguments):
        """Call a method of Server. Raises ModuleNotFoundError if the interpreter lacks the library."""
        pickle.dump((method, arguments), self.process.stdin)
        self.process.stdin.flush()
        if not self.process.stdout.peek(1):
            raise ChildProcessError(f"The worker exited with status {self.process.wait()} in {method}{arguments}")
        reply = pickle.load(self.process.stdout)
        if isinstance(reply, ModuleNotFoundError):
            raise reply
        return reply

    def close(self) -> None:
        self.process.communicate()
