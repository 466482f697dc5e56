"""A task whose arrays are spread over several devices."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.sharding import AbstractMesh, AxisType

from jaxmdp.core.context import in_wide_operations
from jaxmdp.core.pytrees import batch_shape, leaf_batches
from jaxmdp.core.sharding import with_automatic_axes
from jaxmdp.engine.derivatives import Task
from jaxmdp.engine.mapping import map_task
from jaxmdp.engine.target import Target


class Split(NamedTuple):
    """The mesh axes that each batch axis is split over. If none is, the states may be."""

    mesh: AbstractMesh
    axes: tuple[Any, ...]

    @classmethod
    def of(cls, task: Task, shardings: Sequence[Any], devices: int) -> "Split":
        """Follow the leaves' shardings. Under `jit`, automatic axes hide those, so then guess."""
        batch, parts = batch_shape(task), []
        mesh = AbstractMesh((devices,), ("devices",))
        for leaf, own, sharding in zip(
            jax.tree.leaves(task), leaf_batches(task), shardings, strict=True
        ):
            if isinstance(sharding, jax.NamedSharding) and not sharding.mesh.empty:
                mesh = sharding.mesh.abstract_mesh
                parts.append((leaf.size, len(own), tuple(sharding.spec) + (None,) * len(own)))
        mesh = AbstractMesh(mesh.axis_sizes, mesh.axis_names, (AxisType.Auto,) * len(mesh.shape))
        if split := [part for part in parts if any(part[2])]:
            _, depth, spec = max(split, key=lambda part: part[0])
            unsplit = (None,) * len(batch)
            return cls(mesh, unsplit if any(spec[depth:]) else unsplit[depth:] + spec[:depth])
        axes: list[tuple[str, ...]] = [()] * len(batch)
        for name, size in mesh.shape.items():
            for axis, members in enumerate(batch):
                if members and members % (size * math.prod(map(mesh.shape.get, axes[axis]))) == 0:
                    axes[axis] += (name,)
                    break
        return cls(mesh, tuple(names or None for names in axes))


def map_on_devices(task: Task, target: Target, split: Split) -> Any:
    """Trace a task so that each device solves its own members, or its own states of each."""
    if not any(split.axes):
        # A fused kernel cannot be partitioned by the compiler.
        with in_wide_operations():
            return map_task(task, dataclasses.replace(target, launcher=None))
    leaves, structure = jax.tree.flatten(task)

    def run(*leaves: Array) -> Any:
        return map_task(jax.tree.unflatten(structure, leaves), target)

    def spec(own: tuple[int, ...]) -> jax.P:
        names = split.axes[len(split.axes) - len(own) :]
        return jax.P(*(name if size > 1 else None for name, size in zip(names, own, strict=True)))

    specs: Any = {"in_specs": tuple(map(spec, leaf_batches(task))), "out_specs": jax.P(*split.axes)}
    with jax.sharding.use_abstract_mesh(split.mesh):
        return jax.shard_map(run, check_vma=False, **specs)(*leaves)


@functools.partial(jax.jit, static_argnums=(1, 2))
def run_on_devices(task: Task, target: Target, split: Split) -> Any:
    """`map_on_devices` for concrete arrays. Nothing watches it, as devices must stop together."""
    return with_automatic_axes(lambda task: map_on_devices(task, target, split), task)
