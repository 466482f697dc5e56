"""Loops for members that run side by side under `vmap`, as they do on an accelerator.

There a plain loop works on every member until the last is done, and the host waits for its
condition at every turn. On a CPU, where members run one by one, these are the plain loops.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool

from jaxmdp.core.context import on_one_cpu
from jaxmdp.core.numerics import count_of, take, when

# Once only one member in this many is unfinished, those go on by themselves.
_SHARE = 8
# With fewer bytes in a batch than this, a turn takes no longer than starting its kernels.
_WIDE_BYTES = 2**24


def while_each[T](
    unfinished: Callable[[T], Bool[Array, ""]], turn: Callable[[T], T], start: T, stride: int = 1
) -> T:
    """`lax.while_loop`. A `stride` is how many turns cost less than asking after each."""
    if on_one_cpu():
        return lax.while_loop(unfinished, turn, start)
    if any(jax.typeof(x).weak_type for x in jax.tree.leaves(start)):
        # As in JAX's own loops, a Python number takes the dtype that a turn gives it.
        turned = jax.eval_shape(turn, start)
        start = jax.tree.map(lambda x, found: jnp.asarray(x, found.dtype), start, turned)
    (test, test_closure), (body, closure) = _close(unfinished, start), _close(turn, start)
    loop = _Loop(test, body, stride)
    run = jax.custom_batching.custom_vmap(loop.run)
    run.def_vmap(loop.run_side_by_side)
    return run((test_closure, closure), start)


def when_each[T](condition: Bool[Array, ""], update: Callable[[T], T], value: T) -> T:
    """`when`, for a costly update that few members of a batch may need."""
    return when(condition, update, value, while_each)


class _Loop[T](NamedTuple):
    """A loop whose test and body each take their part of `closures` as an argument."""

    test: Callable[[Any, Any], Bool[Array, ""]]
    body: Callable[[Any, Any], Any]
    stride: int

    def run(self, closures: Any, carry: T) -> T:
        def several(carry: T) -> T:
            if self.stride == 1:
                return self.body(closures[1], carry)
            return lax.fori_loop(0, self.stride, lambda _, x: self.try_turn(closures, x), carry)

        return lax.while_loop(functools.partial(self.is_unfinished, closures), several, carry)

    def is_unfinished(self, closures: Any, carry: Any) -> Bool[Array, ""]:
        return self.test(closures[0], carry)

    def try_turn(self, closures: Any, carry: T) -> T:
        """One turn, which changes nothing if the loop has ended."""
        pick = functools.partial(jnp.where, self.is_unfinished(closures, carry))
        return jax.tree.map(pick, self.body(closures[1], carry), carry)

    def run_side_by_side(self, width: int, batched: Any, closures: Any, carry: T) -> tuple[T, Any]:
        """The rule for `vmap`. `batched` marks the leaves that have an axis of members."""

        def widen(has_axis: bool, x: Array) -> Array:
            return x if has_axis else jnp.broadcast_to(x, (width, *jnp.shape(x)))

        def each(function: Callable[[Any, T], Any]) -> Any:
            return jax.vmap(function, (jax.tree.map(lambda has: 0 if has else None, batched[0]), 0))

        carry = jax.tree.map(widen, batched[1], carry)
        all_batched = jax.tree.map(lambda _: True, carry)
        own = jax.tree.map(lambda has, x: x if has else None, batched[0], closures)
        if width < _SHARE or sum(x.nbytes for x in jax.tree.leaves((own, carry))) < _WIDE_BYTES:
            return each(self.run)(closures, carry), all_batched
        left, few = functools.partial(each(self.is_unfinished), closures), width // _SHARE

        def finish_apart(carry: T) -> T:
            # Spare slots repeat the first unfinished member, and their results are dropped.
            (indices,) = jnp.nonzero(left(carry), size=few, fill_value=width)
            pick = functools.partial(take, rows=jnp.where(indices < width, indices, indices[0]))
            picked = jax.tree.map(lambda has, x: pick(x) if has else x, batched[0], closures)
            found = each(self.run)(picked, jax.tree.map(pick, carry))
            return jax.tree.map(
                lambda whole, part: whole.at[indices].set(part, mode="drop"), carry, found
            )

        turn = functools.partial(each(self.try_turn), closures)
        carry = lax.while_loop(lambda carry: count_of(left(carry)) > few, turn, carry)
        return when(left(carry).any(), finish_apart, carry), all_batched


def _close[T](
    function: Callable[[T], Any], example: T
) -> tuple[Callable[[Any, T], Any], list[Any]]:
    """The function with what it closes over as its first argument, and that argument."""
    traced, shapes = jax.make_jaxpr(function, return_shape=True)(example)

    def call(closure: list[Any], argument: T) -> Any:
        found = jax.core.eval_jaxpr(traced.jaxpr, closure, *jax.tree.leaves(argument))
        return jax.tree.unflatten(jax.tree.structure(shapes), found)

    return call, list(traced.consts)
