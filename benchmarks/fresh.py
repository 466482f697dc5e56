"""What only a new process can measure: the first call, and peak memory."""

import gc
import json
import os
import pathlib
import re
import subprocess
import sys
import time
from typing import Any

import jax

from benchmarks.contenders import ours
from benchmarks.timing import timed
from benchmarks.workloads import LARGE, OTHERS, WORKLOADS, Workload

_STATUS = pathlib.Path("/proc/self/status")


def in_new_process(name: str, seed: int) -> dict[str, Any]:
    """A workload's first and second calls, and its memory."""
    command = [sys.executable, "-m", __name__, name, str(seed)]
    # With this setting glibc returns freed arrays at once, so none hides in its cache.
    settings = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    return json.loads(subprocess.check_output(command, env=settings))


def _measure(workload: Workload, data: Any) -> dict[str, Any]:
    contender, found = ours(workload), {}
    size = sum(array.nbytes for array in jax.tree.leaves(data))
    for call in "first", "second":
        before = _reset_peak()
        mdp, found[f"{call}_build_s"] = timed(contender.build, *data, workload.discount)
        found[f"{call}_solve_s"] = timed(contender.solve, mdp)[1]
        del mdp
    # The peak is the most that building and solving use beyond the inputs, once compiled.
    if device := jax.devices()[0].memory_stats():
        found["peak_mb"] = (device["peak_bytes_in_use"] - size) / 1e6
    elif before is not None:
        found["peak_mb"] = _high_water_mb() - before
    return found | {"input_mb": size / 1e6}


def _reset_peak() -> float | None:
    if not _STATUS.exists():
        return None
    # XLA frees the last call's memory in the background.
    gc.collect()
    time.sleep(1)
    pathlib.Path("/proc/self/clear_refs").write_text("5")
    return _high_water_mb()


def _high_water_mb() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", _STATUS.read_text())[0]) * 1024 / 1e6


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    chosen = (WORKLOADS | OTHERS | LARGE)[sys.argv[1]]
    arrays = jax.block_until_ready(jax.device_put(chosen.data(int(sys.argv[2]))))
    print(json.dumps(_measure(chosen, arrays)))
