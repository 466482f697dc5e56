"""Running a batch on an accelerator: a strategy's attempt, then the members that it leaves."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool

from jaxmdp.core.context import in_wide_operations
from jaxmdp.core.machine import device_memory
from jaxmdp.core.numerics import take
from jaxmdp.core.pytrees import batch_shape, vectorize, with_one_batch_axis
from jaxmdp.engine.derivatives import Task
from jaxmdp.engine.members import call_with_promotion, run_member, select_member, to_offset_layout
from jaxmdp.engine.strategies import Strategy, select_strategy
from jaxmdp.engine.target import Target
from jaxmdp.kernels.launcher import KernelError, warn_about_failure

# Members mapped side by side may use this fraction of a device's memory, or this much if unknown.
_GROUP_FRACTION, _GROUP_BYTES = 1 / 3, 2**30
# Uncertified members are finished in this many groups at most, so that a few cost little.
_FINISHING_GROUPS = 8
# A group with fewer probabilities than this is limited by launch latency.
_MIN_FINISHING_WORK = 2**22


def map_vectorized(task: Task) -> Any:
    """Trace the general method for all members side by side."""
    return _map_in_groups(run_member, task, task.model.transitions.scratch, to_offset_layout)


def map_on_accelerator(task: Task, target: Target) -> Any:
    """Trace a task for its whole batch. Needs 64-bit types enabled."""

    def solve(strategy: Strategy[Any] | None) -> Any:
        if strategy is None:
            return map_vectorized(task)
        return _finish_batch(task, strategy, *_attempt_batch(task, strategy))

    return _call_with_strategy(solve, task, target)


def run_on_accelerator(task: Task, target: Target) -> Any:
    """Run a task on concrete arrays. The general method is compiled only if a member needs it."""

    def solve(strategy: Strategy[Any] | None) -> Any:
        if strategy is None:
            return _compiled_general_method(task)
        results, is_certified, are_all_certified = _compiled_attempt(task, strategy)
        if are_all_certified:
            return results
        return _compiled_finish(task, strategy, results, is_certified)

    with jax.enable_x64(True):
        return _call_with_strategy(solve, task, target)


def _call_with_strategy(
    solve: Callable[[Strategy[Any] | None], Any], task: Task, target: Target
) -> Any:
    try:
        return solve(select_strategy(task, target))
    except KernelError as error:
        warn_about_failure(error)
    return solve(select_strategy(task, dataclasses.replace(target, launcher=None)))


def _attempt_batch(task: Task, strategy: Strategy[Any]) -> tuple[Any, Bool[Array, "*batch"]]:
    attempt = functools.partial(call_with_promotion, strategy.attempt)
    return _map_in_groups(attempt, task, strategy.estimate_scratch(task), lambda task: task)


@functools.partial(jax.jit, static_argnums=1)
def _compiled_attempt(task: Task, strategy: Strategy[Any]) -> tuple[Any, Array, Bool[Array, ""]]:
    results, is_certified = _attempt_batch(task, strategy)
    return results, is_certified, is_certified.all()


def _finish_batch(
    task: Task, strategy: Strategy[Any], results: Any, is_certified: Bool[Array, "*batch"]
) -> Any:
    """Replace the result of every uncertified member. If there is none, the loop does not run."""
    shape, transitions = is_certified.shape, task.model.transitions
    count, task = math.prod(shape), to_offset_layout(task)
    width = max(-(-count // _FINISHING_GROUPS), _MIN_FINISHING_WORK // transitions.size)
    width = min(width, count, _get_max_width(transitions.scratch))

    def finish_group(carry: tuple[Any, Array]) -> tuple[Any, Array]:
        results, is_pending = carry

        def finish_member(index: Array) -> Any:
            result = jax.tree.map(lambda x: take(x, index), results)
            return call_with_promotion(strategy.finish, select_member(task, index), result)

        # Spare slots repeat the first pending member, and their results are dropped.
        (indices,) = jnp.nonzero(is_pending, size=width, fill_value=count)
        finished = jax.vmap(finish_member)(jnp.where(indices < count, indices, indices[0]))
        return jax.tree.map(
            lambda x, rows: x.at[indices].set(rows, mode="drop"), carry, (finished, False)
        )

    flat = jax.tree.map(
        lambda x: x.reshape(count, *x.shape[len(shape) :]), (results, ~is_certified)
    )
    with in_wide_operations():
        results, _ = lax.while_loop(lambda carry: carry[1].any(), finish_group, flat)
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), results)


_compiled_finish = jax.jit(_finish_batch, static_argnums=1)
_compiled_general_method = jax.jit(map_vectorized)


def _get_max_width(scratch: int) -> int:
    """Return how many members fit in memory side by side, each with `scratch` float64 numbers."""
    memory_budget_bytes = int(_GROUP_FRACTION * device_memory()) or _GROUP_BYTES
    return max(memory_budget_bytes // (8 * scratch), 1)


def _map_in_groups(
    function: Callable[[Any], Any], task: Task, scratch: int, arrange: Callable[[Task], Task]
) -> Any:
    """Apply a function to every member. If they need several groups, `arrange` the task first."""
    shape = batch_shape(task)
    count = math.prod(shape)
    group_count = -(-count // _get_max_width(scratch))
    with in_wide_operations():
        if group_count == 1:
            # `while_each` compacts finished members along the last batch axis only.
            merged = with_one_batch_axis(task)
            results, batch_rank = vectorize(function, merged), len(batch_shape(merged))
            return jax.tree.map(lambda x: x.reshape(shape + x.shape[batch_rank:]), results)
        width, task = -(-count // group_count), arrange(task)
        indices = jnp.minimum(jnp.arange(group_count * width), count - 1).reshape(-1, width)
        results = lax.map(jax.vmap(lambda index: function(select_member(task, index))), indices)
    return jax.tree.map(
        lambda x: x.reshape(-1, *x.shape[2:])[:count].reshape(shape + x.shape[2:]), results
    )
