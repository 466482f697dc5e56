"""A task as one JAX operation.

JAX's transforms never see the loop. `vmap` adds a batch axis, each platform lowers the batch its
own way, and a derivative is another task.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxmdp.core.machine import get_default_device
from jaxmdp.core.programs import Program, operations_in
from jaxmdp.core.pytrees import batch_shape, member_ranks
from jaxmdp.core.sharding import lead_type, split_like
from jaxmdp.engine import mapping
from jaxmdp.engine.accelerator import map_vectorized
from jaxmdp.engine.derivatives import LinearTask, Task
from jaxmdp.engine.devices import Split, map_on_devices, run_on_devices
from jaxmdp.engine.target import Target, get_forced_target
from jaxmdp.engine.tasks import ValueTask

_fixed_point = Primitive("jaxmdp_fixed_point")
_fixed_point.multiple_results = True


def fixed_point(task: Task) -> Any:
    """The result of a task for its whole batch, under any JAX transform or none."""
    return _solve(task, get_forced_target())


def user_loops(program: Program) -> Iterator[tuple[Program, list[Any]]]:
    """The traced loop of each solve in a program that uses a solver of the user's own."""
    for operation in operations_in(program.jaxpr):
        if operation.primitive is not _fixed_point:
            continue
        operands: list[Any] = [x.aval for x in operation.invars]
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
        task = operation.params["structure"].unflatten(types)
        if isinstance(task, ValueTask) and not task.options.solver.__module__.startswith("jaxmdp."):
            with jax.enable_x64(True):
                traced = Program.trace(map_vectorized, task, origin=None)
            yield traced[:2]


def _solve(task: Task, forced: Target | None) -> Any:
    return jax.tree.unflatten(jax.tree.structure(task.result_shapes()), _bind(task, forced))


def _bind(task: Task, forced: Target | None) -> list[Array]:
    leaves, structure = jax.tree.flatten(task)
    return _fixed_point.bind(*leaves, structure=structure, forced=forced)


def _run(*leaves: Array, structure: Any, forced: Target | None) -> list[Array]:
    arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
    placed = next((array.sharding for array in arrays if array.committed), None)
    devices: set[Any] = {get_default_device()} if placed is None else placed.device_set
    device, task = next(iter(devices)), structure.unflatten(leaves)
    if len(devices) == 1:
        return jax.tree.leaves(mapping.run_task(task, device, placed, forced))
    target = forced or Target.for_platform(device.platform)
    split = Split.of(task, [getattr(leaf, "sharding", None) for leaf in leaves], len(devices))
    with jax.enable_x64(True):
        return jax.tree.leaves(run_on_devices(task, target, split))


def _result_types(*types: ShapedArray, structure: Any, forced: Target | None) -> list[ShapedArray]:
    task = structure.unflatten(types)
    batch, lead = batch_shape(task), lead_type(types)
    # Inside `shard_map`, the results vary over every mesh axis that an operand varies over.
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in types))
    manual = jax.sharding.ManualAxisType(varying=varying)
    mesh = next((aval.sharding.mesh for aval in types if not aval.sharding.mesh.empty), None)
    whole = None if mesh is None else jax.NamedSharding(mesh, jax.P())

    def result_type(result: Any) -> ShapedArray:
        shape = batch + result.shape
        sharding = whole if lead is None else split_like(lead, shape)
        return ShapedArray(shape, result.dtype, sharding=sharding, manual_axis_type=manual)

    return list(map(result_type, jax.tree.leaves(task.result_shapes())))


def _lower(
    platform: str, context: Any, *operands: Any, structure: Any, forced: Target | None
) -> Any:
    # An exported program may contain only the custom calls that JAX keeps stable.
    is_export = context.module_context.lowering_parameters.for_export
    target = forced or (Target(platform) if is_export else Target.for_platform(platform))
    types = context.avals_in
    # Inside `shard_map` there is no count, and each device has its own whole arrays.
    devices = getattr(context.module_context.axis_context, "num_devices", 1)

    def run(*leaves: Array) -> list[Array]:
        task = structure.unflatten(leaves)
        if devices == 1:
            return jax.tree.leaves(mapping.map_task(task, target))
        split = Split.of(task, [aval.sharding for aval in types], devices)
        return jax.tree.leaves(map_on_devices(task, target, split))

    # The loop is the same on every device of a mesh, so it is traced on plain types.
    plain = [ShapedArray(aval.shape, aval.dtype) for aval in types]
    with jax.enable_x64(True):
        return mlir.lower_fun(run)(context.replace(avals_in=plain), *operands)


def _batch(
    leaves: Sequence[Array], axes: Sequence[int | None], *, structure: Any, forced: Target | None
) -> tuple[list[Array], list[int]]:
    task = structure.unflatten(leaves)
    if isinstance(task, LinearTask) and all(axis is None for axis in axes[:-1]):
        # The columns of a Jacobian share one chain, and one factorisation of it.
        rhs = jnp.moveaxis(task.rhs, axes[-1] or 0, -3)
        *batch, columns, rows, size = rhs.shape
        (x,) = _bind(LinearTask(task.operator, rhs.reshape(*batch, columns * rows, size)), forced)
        return [x.reshape(*x.shape[:-2], columns, rows, size)], [x.ndim - 2]

    depths = [
        leaf.ndim - rank - (axis is not None)
        for leaf, rank, axis in zip(leaves, member_ranks(task), axes, strict=True)
    ]
    moved = []
    for leaf, depth, axis in zip(leaves, depths, axes, strict=True):
        if axis is not None:
            leaf = jnp.expand_dims(jnp.moveaxis(leaf, axis, 0), range(1, 1 + max(depths) - depth))
        moved.append(leaf)
    results = _bind(structure.unflatten(moved), forced)
    return results, [0] * len(results)


def _jvp(
    leaves: Sequence[Array], tangents: Sequence[Any], *, structure: Any, forced: Target | None
) -> tuple[list[Array], list[Any]]:
    task = structure.unflatten(leaves)
    moving = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}
    found = task.differentiate(functools.partial(_solve, forced=forced), moving)
    results, changes = map(jax.tree.leaves, found)
    return results, [
        ad.Zero(jax.typeof(result).to_tangent_aval()) if change is result else change
        for result, change in zip(results, changes, strict=True)
    ]


def _transpose(
    cotangents: Sequence[Any], *leaves: Any, structure: Any, forced: Target | None
) -> list[Array | None]:
    task = structure.unflatten(leaves)
    flipped = dataclasses.replace(task.operator, transposed=not task.operator.transposed)
    (x,) = _bind(LinearTask(flipped, ad.instantiate_zeros(cotangents[0])), forced)
    shape = task.rhs.aval.shape
    if x.shape != shape:
        extra = x.ndim - len(shape)
        shared = [axis for axis in range(x.ndim) if axis < extra or shape[axis - extra] == 1]
        x = x.sum(shared).reshape(shape)
    return [None] * (len(leaves) - 1) + [x]


_fixed_point.def_impl(_run)
_fixed_point.def_abstract_eval(_result_types)
mlir.register_lowering(_fixed_point, functools.partial(_lower, "cpu"), platform="cpu")
mlir.register_lowering(_fixed_point, functools.partial(_lower, "cuda"), platform="cuda")
mlir.register_lowering(_fixed_point, functools.partial(_lower, "accelerator"))
batching.primitive_batchers[_fixed_point] = _batch
ad.primitive_jvps[_fixed_point] = _jvp
ad.primitive_transposes[_fixed_point] = _transpose
