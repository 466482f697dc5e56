"""Selecting and running one member of a task's batch."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jaxtyping import Int

from jaxmdp.core.pytrees import batch_shape, member
from jaxmdp.engine.derivatives import Task
from jaxmdp.models.model import Model


def select_member(task: Task, flat_index: Int[Array, ""]) -> Task:
    """Return the member at an index into the flattened batch."""
    index = []
    for size in reversed(batch_shape(task)[1:]):
        flat_index, remainder = divmod(flat_index, size)
        index.append(remainder)
    return member(task, [flat_index, *reversed(index)])


def call_with_promotion[T](function: Callable[..., T], *args: Any) -> T:
    """Call a function that mixes float32 data with float64 bounds, whatever the user has set."""
    with jax.numpy_dtype_promotion("standard"):
        return function(*args)


def run_member(task: Task) -> Any:
    """Run the general method on a task of one member."""
    return call_with_promotion(task.run)


def to_offset_layout(task: Task) -> Task:
    """Arrange a task so that selecting a member copies nothing large."""

    def arrange(node: Any) -> Any:
        if not isinstance(node, Model):
            return node
        return dataclasses.replace(node, transitions=node.transitions.in_place())

    return jax.tree.map(arrange, task, is_leaf=lambda node: isinstance(node, Model))
