"""Working through many states a block at a time, so that intermediate values stay small."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from jaxmdp.core.context import on_one_cpu

# The entries in a block. Their intermediate values stay in cache.
_BLOCK = 2**17
# An accelerator needs this many times as much to be kept busy.
_WIDER = 32


def block_size(entries: int) -> int:
    """The items in a block, for items of so many entries."""
    is_narrow = on_one_cpu() and jax.default_backend() == "cpu"
    return max(_BLOCK * (1 if is_narrow else _WIDER) // entries, 1)


def blocks(count: int, entries: int) -> tuple[Int[Array, " blocks"], Int[Array, " n"]]:
    """The first of each block of `count` items, and the offsets in one. The last may overlap."""
    size = -(-count // -(-count // block_size(entries)))
    firsts = jnp.arange(0, count, size, dtype=jnp.int32)
    return jnp.minimum(firsts, count - size), jnp.arange(size, dtype=jnp.int32)


def map_blocks[T](function: Callable[[Int[Array, " n"]], T], count: int, entries: int) -> T:
    """`function(arange(count))`, for items of so many entries. Derivatives go by blocks too."""
    firsts, offsets = blocks(count, entries)
    if len(firsts) == 1:
        return function(offsets)
    block = jax.checkpoint(lambda first: function(first + offsets))
    shapes = jax.eval_shape(block, firsts[0])
    start = jax.tree.map(lambda x: jnp.zeros((count, *x.shape[1:]), x.dtype), shapes)

    def fill(results: T, first: Array) -> tuple[T, None]:
        def put(whole: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, part, first, 0)

        return jax.tree.map(put, results, block(first)), None

    return lax.scan(fill, start, firsts)[0]


def map_flagged[T](
    function: Callable[[Int[Array, " block"]], T], flags: Bool[Array, " n"], block: int, rest: T
) -> T:
    """`function` of the flagged places, a block at a time, with `rest` in the other places."""
    count = len(flags)
    slots = jnp.cumsum(flags, dtype=jnp.int32)
    # A place beyond the end is read as the last, and is never written.
    places = jnp.full(count + block, count, jnp.int32)
    places = _put(places, jnp.where(flags, slots - 1, -1), jnp.arange(count, dtype=jnp.int32))

    def fill(i: Array, results: T) -> T:
        some = lax.dynamic_slice_in_dim(places, i * block, block)
        found = function(jnp.minimum(some, count - 1))
        return jax.tree.map(lambda whole, part: _put(whole, some, part), results, found)

    return lax.fori_loop(0, (slots[-1] + block - 1) // block, fill, rest)


def _put(table: Array, places: Int[Array, " n"], entries: Array) -> Array:
    return table.at[places].set(entries, mode="drop", wrap_negative_indices=False)
