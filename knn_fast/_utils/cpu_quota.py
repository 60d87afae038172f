"""The CPU quota of a Linux container, from control groups (cgroups) of version 1 or 2."""

import os
import posixpath
from collections.abc import Iterator
from functools import cache


@cache
def get_cpu_quota(root_directory: str = "") -> int | None:
    """Return the smallest quota of this process's cgroup and its ancestors, rounded up to whole CPUs, or None."""
    quotas = (_read_quota(root_directory + directory) for directory in _iterate_cgroup_directories(root_directory))
    return min((quota for quota in quotas if quota is not None), default=None)


def _iterate_cgroup_directories(root_directory: str) -> Iterator[str]:
    cgroup_by_filesystem = {}
    for line in _read_text(f"{root_directory}/proc/self/cgroup").splitlines():
        controllers, _, cgroup = line.partition(":")[2].partition(":")
        if not controllers:
            cgroup_by_filesystem["cgroup2"] = cgroup
        elif "cpu" in controllers.split(","):
            cgroup_by_filesystem["cgroup"] = cgroup
    for line in _read_text(f"{root_directory}/proc/self/mountinfo").splitlines():
        mount_fields, _, filesystem_fields = line.partition(" - ")
        filesystem = filesystem_fields.partition(" ")[0]
        if filesystem in cgroup_by_filesystem:  # the mounts of other controllers have no quota files
            mount_root, mount_point = mount_fields.split()[3:5]
            yield mount_point
            # In a container the mount's root is usually the cgroup itself, and its ancestors are not visible.
            relative_path = posixpath.relpath(cgroup_by_filesystem[filesystem], mount_root)
            while relative_path and not relative_path.startswith(".."):
                yield f"{mount_point}/{relative_path}"
                relative_path = posixpath.dirname(relative_path)


def _read_quota(directory: str) -> int | None:
    """Both versions give microseconds of CPU time in each period, with "max" or -1 for no limit."""
    fields = _read_text(f"{directory}/cpu.max").split()
    if not fields:
        fields = [_read_text(f"{directory}/cpu.cfs_{name}_us").strip() for name in ("quota", "period")]
    if len(fields) != 2 or not all(field.isdecimal() and int(field) > 0 for field in fields):
        return None
    quota, period = map(int, fields)
    return -(-quota // period)


def _read_text(path: str) -> str:
    """Return "" for a file that is absent or unreadable, as on other systems."""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
