"""What this machine has to offer."""

import os
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

_PROCESS_DIRECTORY = pathlib.Path("/proc/self")
# For each file system type: the limit files, the usage file, and the prefix in memory.stat.
_CGROUP_FILES = {
    "cgroup2": (("memory.max", "memory.high"), "memory.current", ""),
    "cgroup": (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
}


def usable_cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def free_memory() -> int:
    """The bytes that this process can still allocate, within the host's and its cgroups' limits."""
    import psutil

    headrooms = [_read_cgroup_headroom(*cgroup) for cgroup in _iterate_memory_cgroups()]
    return min([psutil.virtual_memory().available, *(x for x in headrooms if x is not None)])


def _iterate_memory_cgroups() -> Iterator[tuple[pathlib.Path, str]]:
    """Yield the directory and file system type of this process's cgroups and their ancestors."""
    try:
        memberships, mounts = (
            os.fsdecode((_PROCESS_DIRECTORY / name).read_bytes()).splitlines()
            for name in ("cgroup", "mountinfo")
        )
    except OSError:
        return
    paths = {}
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = pathlib.Path(path)
    for mount in mounts:
        location, _, description = (part.split() for part in mount.partition(" - "))
        if not description or (file_system := description[0]) not in paths:
            continue
        if file_system == "cgroup" and "memory" not in description[-1].split(","):
            continue
        root, mount_point = location[3:5]
        # In a container, the mount's root is the container's own cgroup.
        is_visible = paths[file_system].is_relative_to(root)
        relative = paths[file_system].relative_to(root) if is_visible else pathlib.Path()
        for ancestor in relative, *relative.parents:
            yield pathlib.Path(mount_point, ancestor), file_system


def _read_cgroup_headroom(directory: pathlib.Path, file_system: str) -> int | None:
    """Return the bytes left under a cgroup's limit, or None if it has no readable limit."""
    limit_names, usage_name, prefix = _CGROUP_FILES[file_system]
    limits = [_read_optional_file(directory / name).strip() for name in limit_names]
    limit = min((int(text) for text in limits if text.isdecimal()), default=None)
    if limit is None:
        return None
    usage = int(_read_optional_file(directory / usage_name) or 0)
    statistics = dict(map(str.split, _read_optional_file(directory / "memory.stat").splitlines()))
    # Usage includes the page cache, which the kernel reclaims before it enforces the limit.
    cached = sum(int(statistics.get(f"{prefix}{key}_file", 0)) for key in ("active", "inactive"))
    return max(limit - max(usage - cached, 0), 0)


def _read_optional_file(path: pathlib.Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def find_device(backend: str) -> Any:
    """Return the first local device of a backend, or None if JAX does not have that backend."""
    try:
        return jax.local_devices(backend=backend)[0]
    except RuntimeError:
        return None


def get_default_device() -> Any:
    """Return the device on which this thread runs a computation of uncommitted arrays."""
    device = jax.default_device.value
    return jax.local_devices(backend=device)[0] if isinstance(device, str | None) else device


def bind_default_device[T](function: Callable[..., T]) -> Callable[..., T]:
    """Make a function keep this thread's `jax.default_device` when another thread calls it."""
    device = jax.default_device.value

    def call(*args: Any) -> T:
        with jax.default_device(device):
            return function(*args)

    return call


def device_memory() -> int:
    """The bytes that JAX may use on an accelerator here, or 0 if there is none or it won't say."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
