"""The thread pool, and the thread count under a container's CPU quota."""

import os
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

from knn_fast._utils import threads
from knn_fast._utils.cpu_quota import get_cpu_quota
from knn_fast._utils.thread_pool import ThreadPool

V2_MOUNT = "30 25 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
V1_MOUNT = "31 25 0:27 /docker/abc /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct\n"


@pytest.fixture
def empty_pool(monkeypatch):
    pool = ThreadPool()
    monkeypatch.setattr(threads, "_get_pool", lambda: pool)


def test_tasks_run_after_the_main_thread_exits():
    source = """if True:
        import atexit, threading
        from knn_fast._utils.threads import run_tasks
        def run_concurrently():
            barrier = threading.Barrier(2, timeout=20)
            run_tasks(lambda index: barrier.wait(), 2, n_jobs=2)
            print("finished")
        atexit.register(run_concurrently)
        threading.Thread(target=lambda: (threading.main_thread().join(), run_concurrently())).start()
    """
    assert subprocess.check_output([sys.executable, "-c", source], text=True, timeout=60).split() == ["finished"] * 2


@pytest.mark.usefixtures("empty_pool")
def test_pool_size_is_bounded_by_n_jobs():
    initial_threads = set(threading.enumerate())
    for _ in range(2000):
        threads.run_tasks(lambda index: None, 8, n_jobs=3)
    assert len(set(threading.enumerate()) - initial_threads) == 2


@pytest.mark.usefixtures("empty_pool")
def test_nested_calls_each_get_their_threads():
    barrier = threading.Barrier(4, timeout=20)
    arrivals = []

    def run_inner_tasks(index):
        threads.run_tasks(lambda index: arrivals.append(barrier.wait()), 2, n_jobs=2)

    threads.run_tasks(run_inner_tasks, 2, n_jobs=2)
    assert sorted(arrivals) == [0, 1, 2, 3]


@pytest.mark.usefixtures("empty_pool")
@pytest.mark.parametrize("thread_limit", [0, 1])
def test_tasks_finish_if_threads_cannot_start(monkeypatch, thread_limit):
    start_thread, started_threads, finished_indices = threading.Thread.start, [], []

    def start_within_limit(thread):
        if len(started_threads) == thread_limit:
            raise RuntimeError("can't start new thread")
        started_threads.append(thread)
        start_thread(thread)

    monkeypatch.setattr(threading.Thread, "start", start_within_limit)
    threads.run_tasks(finished_indices.append, 100, n_jobs=8)
    assert sorted(finished_indices) == list(range(100))


def test_idle_workers_hold_no_reference_to_a_task():
    output = np.zeros(64)
    reference = weakref.ref(output)
    threads.run_tasks(output.fill, 64, n_jobs=4)
    del output
    assert reference() is None


@pytest.mark.parametrize(
    ("cgroups", "mounts", "files", "expected"),
    [
        ("0::/\n", V2_MOUNT, {"cpu.max": "150000 100000\n"}, 2),
        ("0::/\n", V2_MOUNT, {"cpu.max": "10000 100000\n"}, 1),
        ("0::/\n", V2_MOUNT, {"cpu.max": "max 100000\n"}, None),
        ("0::/a/b\n", V2_MOUNT, {"a/cpu.max": "300000 100000\n", "a/b/cpu.max": "800000 100000\n"}, 3),
        ("0::/a/b\n", V2_MOUNT, {"a/b/cpu.max": "400000 100000\n", "other/cpu.max": "100000 100000\n"}, 4),
        (
            "5:memory:/other\n4:cpu,cpuacct:/docker/abc\n0::/\n",
            V1_MOUNT,
            {"cpu,cpuacct/cpu.cfs_quota_us": "250000\n", "cpu,cpuacct/cpu.cfs_period_us": "50000\n"},
            5,
        ),
        (
            "4:cpu,cpuacct:/docker/abc\n",
            V1_MOUNT,
            {"cpu,cpuacct/cpu.cfs_quota_us": "-1\n", "cpu,cpuacct/cpu.cfs_period_us": "100000\n"},
            None,
        ),
        ("", "", {}, None),
    ],
)
def test_cpu_quota_is_read_from_cgroups(tmp_path, cgroups, mounts, files, expected):
    texts = {"proc/self/cgroup": cgroups, "proc/self/mountinfo": mounts}
    for name, text in (texts | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert get_cpu_quota(str(tmp_path)) == expected


@pytest.mark.parametrize(
    ("quota", "n_jobs", "expected"), [(4, None, 4), (4, -1, 4), (4, -2, 3), (4, 9, 9), (99, None, 64), (None, -1, 64)]
)
def test_thread_count_follows_the_quota(monkeypatch, quota, n_jobs, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 64)
    monkeypatch.setattr(threads, "get_cpu_quota", lambda: quota)
    assert threads.get_thread_count(n_jobs) == expected
