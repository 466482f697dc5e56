"""Deciding where and how a task is mapped over its batch."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxmdp.core.machine import find_device
from jaxmdp.core.pytrees import batch_shape
from jaxmdp.engine.accelerator import map_on_accelerator, run_on_accelerator
from jaxmdp.engine.cpu import map_on_cpu, run_on_cpu
from jaxmdp.engine.derivatives import Task
from jaxmdp.engine.strategies import ValueStrategy, select_strategy
from jaxmdp.engine.target import Target

# A GPU loop takes tens of microseconds per iteration, in which a core reads this many probabilities
# or takes one step for this many members that go state by state.
_MAX_HOST_WORK, _MAX_SEQUENTIAL_HOST_MEMBERS = 2**18, 512


def map_task(task: Task, target: Target) -> Any:
    """Trace a task for its whole batch. Needs 64-bit types enabled."""
    shape = batch_shape(task)
    if math.prod(shape) == 0:
        return jax.tree.map(lambda x: jnp.zeros(shape + x.shape, x.dtype), task.result_shapes())
    return map_on_cpu(task) if target.is_cpu else map_on_accelerator(task, target)


_compiled_batch = jax.jit(map_task, static_argnums=1)


def run_task(
    task: Task, device: Any, sharding: jax.sharding.Sharding | None, forced: Target | None
) -> Any:
    """Run a task on the concrete arrays of one device. The results get `sharding`, if it is set."""
    target = forced or Target.for_platform(device.platform)
    if math.prod(batch_shape(task)) == 0:
        with jax.enable_x64(True):
            return _compiled_batch(task, target)
    if device.platform != "cpu" and (target.is_cpu if forced else prefers_host(task, target)):
        host = find_device("cpu")
        if host is not None:
            return run_on_host(task, host, sharding)
    if target.is_cpu:
        return task.supervise(functools.partial(run_on_cpu, sharding=sharding))
    return task.supervise(functools.partial(run_on_accelerator, target=target))


def prefers_host(task: Task, target: Target) -> bool:
    """Return whether an accelerator would spend this task's time on launching small operations."""
    member_count = math.prod(batch_shape(task))
    if getattr(task, "is_sequential", False):
        return member_count <= _MAX_SEQUENTIAL_HOST_MEMBERS
    if member_count * task.model.transitions.size > _MAX_HOST_WORK:
        return False
    strategy = select_strategy(task, target)
    return strategy is None or not strategy.uses_kernel


def run_on_host(task: Task, host: Any, sharding: jax.sharding.Sharding | None) -> Any:
    """Copy a task to the CPU device `host`, run it there, and copy the results back."""
    with jax.enable_x64(True):
        task = jax.device_put(task, host)
    run = functools.partial(run_on_cpu, sharding=jax.tree.leaves(task)[0].sharding)
    results = jax.device_get(task.supervise(run))
    with jax.enable_x64(True):
        return jax.device_put(results, sharding)


def describe_method(task: Task, device: Any) -> str:
    """Name the method with which `run_task` starts a task that has the default solver."""
    target = Target.for_platform(device.platform)
    if target.is_cpu or prefers_host(task, target):
        return "inexact policy iteration, one member at a time on each CPU core"
    strategy = select_strategy(task, target)
    if isinstance(strategy, ValueStrategy):
        return f"{strategy.proposer.description}, certified in float64"
    return "inexact policy iteration on all members at once"
