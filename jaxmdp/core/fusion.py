"""Asking XLA to compile a whole loop as one CPU kernel.

XLA's CPU runtime schedules each operation apart, which on small arrays costs more than the
arithmetic. It has a mark for loops to compile whole, but sets it sparingly. This module sets it,
for programs and releases where that is known to compile. It changes speed and nothing else.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from jaxmdp.core.context import on_one_cpu, setting

# Other releases run unmarked. Earlier ones abort on some marked calls; later ones are untested.
_SUPPORTS_FUSION = jax.__version_info__[:2] == (0, 12)

_CONTROL = """
    cond custom_jvp_call jit optimization_barrier platform_index remat2 scan while xla_metadata_call
"""
_ARITHMETIC = """
    abs add and clamp convert_element_type div eq exp ge gt is_finite le log lt lt_to max min mul ne
    neg not or rem round select_n shift_right_logical sign sqrt stop_gradient sub xor
"""
_LAYOUT = """
    bitcast_convert_type broadcast_in_dim concatenate dynamic_slice dynamic_update_slice gather iota
    pad reshape slice split squeeze stack transpose unstack
"""
_ALWAYS = frozenset(f"{_CONTROL} {_ARITHMETIC} {_LAYOUT} reduce".split())
_REDUCTIONS = frozenset({"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"})
# XLA hands larger reductions, and products of two matrices, to libraries that a kernel cannot call.
_LIBRARY_REDUCTION = 4096
_LARGE_BYTES = 2**16

_in_kernel = contextvars.ContextVar("in_kernel", default=False)


def as_one_kernel[T](function: Callable[..., T], *args: Any) -> T:
    """Call a function while tracing for a CPU, as one kernel if all its operations allow that."""
    # A kernel cannot exchange data between devices, or scatter as `vmap` does.
    if not (_SUPPORTS_FUSION and on_one_cpu()):
        return function(*args)
    # What the function closes over becomes operands too.
    with setting(_in_kernel, True):
        traced, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    operands = list(traced.consts), jax.tree.leaves(args)

    def run(closure: list[Any], leaves: list[Any]) -> T:
        found = jax.core.eval_jaxpr(traced.jaxpr, closure, *leaves)
        return jax.tree.unflatten(jax.tree.structure(shapes), found)

    is_empty = any(jax.numpy.size(leaf) == 0 for leaf in jax.tree.leaves(operands))
    if is_empty or not _is_plain(traced.jaxpr):
        return run(*operands)
    marked = _as_call(jax.jit(run), xla_cpu_small_call="true")
    # The barriers keep constants from replacing operands.
    return jax.lax.optimization_barrier(marked(*jax.lax.optimization_barrier(operands)))


def as_one_kernel_on_cpu[T](function: Callable[..., T], *args: Any) -> T:
    """`as_one_kernel`, while tracing for any platform."""
    marked = functools.partial(as_one_kernel, function)
    return jax.lax.platform_dependent(*args, cpu=marked, default=function)


def touch[T](function: Callable[..., T], table: Any, *args: Any) -> T:
    """Call a function that reads or writes a little of a table, perhaps inside a kernel.

    XLA turns a kernel down if two of its operations could run at once on large
    arrays, however little they touch. It does not compare operations in separate calls.
    """
    is_large = table.nbytes >= _LARGE_BYTES
    if is_large and _in_kernel.get() and on_one_cpu():
        return _as_call(function)(table, *args)
    return function(table, *args)


def _as_call[T](function: Callable[..., T], **marks: str) -> Callable[..., T]:
    from jax.experimental.scheduling_groups import xla_metadata_call  # type: ignore[attr-defined]

    return xla_metadata_call(function, inlineable="false", **marks)


def _is_plain(jaxpr: core.Jaxpr) -> bool:
    return all(
        _is_plain_operation(operation)
        and all(map(_is_plain, core.jaxprs_in_params(operation.params)))
        for operation in jaxpr.eqns
    )


def _is_plain_operation(operation: Any) -> bool:
    name = operation.primitive.name
    if name == "dot_general":
        return operation.outvars[0].aval.ndim <= 1
    if name in _REDUCTIONS:
        return operation.invars[0].aval.size < _LIBRARY_REDUCTION
    return name in _ALWAYS
