"""Running a batch on a CPU: one member at a time, which stays in cache and stops when done."""

import concurrent.futures
import functools
import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmdp.core.fusion import as_one_kernel
from jaxmdp.core.machine import bind_default_device, usable_cores
from jaxmdp.core.pytrees import batch_shape
from jaxmdp.engine.derivatives import Task
from jaxmdp.engine.members import run_member, select_member, to_offset_layout

# Below this many stored probabilities, starting threads costs more than it saves.
_THREADING_WORK = 2**17
# Up to this many, scheduling a member's operations costs as much as running them.
_ONE_KERNEL_WORK = 2**17


def map_on_cpu(task: Task) -> Any:
    """Trace a task for its whole batch. Needs 64-bit types enabled."""
    shape = batch_shape(task)
    results = _map_slice(task, 0, math.prod(shape))
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), results)


def run_on_cpu(task: Task, sharding: jax.sharding.Sharding | None) -> Any:
    """Run a task on concrete arrays, on every core if it is long enough."""
    shape = batch_shape(task)
    count = math.prod(shape)
    # A learner's work depends on its steps, however small its model.
    is_long = count * task.model.transitions.size >= _THREADING_WORK or getattr(
        task, "is_long", False
    )
    if count > 1 and is_long and usable_cores() > 1:
        return _on_threads(task, shape, sharding)
    with jax.enable_x64(True):
        return _compiled_batch(task)


def _run_member_at(task: Task, index: Array) -> Any:
    return run_member(select_member(task, index))


def _map_slice(task: Task, start: Array | int, count: int) -> Any:
    """The results of `count` members from `start` on, along one axis."""
    call = as_one_kernel if task.model.transitions.size <= _ONE_KERNEL_WORK else operator.call
    if math.prod(batch_shape(task)) == 1:
        return jax.tree.map(lambda x: x[None], call(run_member, select_member(task, jnp.uint32(0))))
    results = jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), task.result_shapes())
    task, first_index = to_offset_layout(task), jnp.uint32(start)

    # XLA rejects the whole loop as one kernel, but accepts each member's.
    def solve_member(i: Array, results: Any) -> Any:
        write_row = functools.partial(lax.dynamic_update_index_in_dim, index=i, axis=0)
        return jax.tree.map(write_row, results, call(_run_member_at, task, first_index + i))

    return lax.fori_loop(jnp.uint32(0), jnp.uint32(count), solve_member, results)


_compiled_batch = jax.jit(map_on_cpu)
_compiled_slice = jax.jit(_map_slice, static_argnums=2)
# Unrolling short loops makes them slower, and slower to compile.
_lightly_compiled_slice = jax.jit(
    _map_slice, static_argnums=2, compiler_options={"xla_backend_optimization_level": 1}
)


def _on_threads(task: Task, shape: tuple[int, ...], sharding: jax.sharding.Sharding | None) -> Any:
    """Share slices of the batch among threads, which all read the same arrays."""
    count, cores = math.prod(shape), usable_cores()
    # Several slices for each core even out members that take longer than others.
    width = -(-count // (cores * (4 if count * task.model.transitions.size > 2**24 else 1)))
    starts = [min(start, count - width) for start in range(0, count, width)]
    results = jax.tree.map(lambda x: np.empty((count, *x.shape), x.dtype), task.result_shapes())
    compiled = _lightly_compiled_slice if task.model.num_states <= 64 else _compiled_slice

    def run_slice(start: int) -> None:
        with jax.enable_x64(True):
            found = compiled(task, start, width)
        for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(found), strict=True):
            whole[start : start + width] = part

    pool = concurrent.futures.ThreadPoolExecutor(cores)
    try:
        list(pool.map(bind_default_device(run_slice), starts))
    finally:
        # After Ctrl-C, the slices under way end only once the interrupt has got out of here.
        pool.shutdown(wait=False, cancel_futures=True)
    with jax.enable_x64(True):
        shaped = jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), results)
        return jax.device_put(shaped, sharding)
