"""Floating-point facts and small numerical helpers."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jaxmdp.core.context import on_one_cpu

ROUNDOFF_64 = 2.0**-53
# On a GPU, XLA gives each row of a reduction with several operands a whole warp, however short the
# row is. Separate reductions pack several rows into a warp, and still fuse into one pass.
_WARP_SIZE = 32


@contextlib.contextmanager
def lenient_promotion() -> Iterator[None]:
    """JAX's default rules for mixing ranks and dtypes, whatever the user has set."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def roundoff(dtype: DTypeLike) -> float:
    """The largest relative error of one rounding."""
    return float(jnp.finfo(dtype).eps) / 2


def pair_error(dtype: DTypeLike) -> float:
    """The relative error of a float64 number that is stored as a value and a remainder."""
    return 0.0 if dtype == jnp.float64 else 2 * roundoff(dtype) ** 2


def join(value: Float[Array, "*shape"], remainder: Array | None) -> Float[Array, "*shape"]:
    """The float64 number that a value and its remainder stand for."""
    wide = value.astype(jnp.float64)
    return wide if remainder is None else wide + remainder.astype(jnp.float64)


def is_stale_remainder(
    value: Float[Array, "*shape"], remainder: Float[Array, "*shape"]
) -> Bool[Array, "*shape"]:
    """Whether `remainder` is too large to come from the rounding of `value`."""
    limit = 2 * roundoff(value.dtype) * jnp.abs(value) + jnp.finfo(value.dtype).tiny
    return ~(jnp.abs(remainder).astype(value.dtype) <= limit) & jnp.isfinite(value)


def drop_stale_remainder(
    value: Float[Array, "*shape"], remainder: Float[Array, "*shape"] | None
) -> Float[Array, "*shape"] | None:
    """Zero the entries of `remainder` that belong to an earlier `value`."""
    if remainder is None:
        return None
    value, remainder = jnp.broadcast_arrays(*lax.stop_gradient((value, remainder)))
    return jnp.where(is_stale_remainder(value, remainder), 0, remainder)


def matmul(a: Float[Array, "*rows n"], b: Float[Array, "n *columns"]) -> Array:
    """`a @ b` at full precision. By default a GPU keeps three digits of a float32 product."""
    # A CPU has no lower precision, and there "highest" selects a loop that is eight times slower.
    on_cpu = functools.partial(jnp.matmul, precision="default")
    elsewhere = functools.partial(jnp.matmul, precision="highest")
    return lax.platform_dependent(a, b, cpu=on_cpu, default=elsewhere)


def take(table: Float[Array, "n *rest"], rows: Int[Array, "..."]) -> Array:
    """`table[rows]` for rows known to be in range, without the cost of allowing for others."""
    return table.at[rows].get(mode="clip", wrap_negative_indices=False)


def add_up(terms: Sequence[Array]) -> Array:
    """The sum of some arrays, written out so that XLA takes it in one loop."""
    return functools.reduce(jnp.add, terms)


def row_sums(*terms: Float[Array, "*rows n"]) -> tuple[Float[Array, "*rows"], ...]:
    """Several sums over the last axis in one pass, with none of the terms held in memory."""
    if terms[0].shape[-1] == 1:
        return tuple(term[..., 0] for term in terms)
    zeros = tuple(term.dtype.type(0) for term in terms)
    return lax.reduce(terms, zeros, lambda a, b: tuple(map(lax.add, a, b)), (terms[0].ndim - 1,))


def sum_dense_rows(*terms: Float[Array, "*rows n"]) -> tuple[Float[Array, "*rows"], ...]:
    """Compute `row_sums` over a large array, in the form that suits the platform."""
    row_length = terms[0].shape[-1]
    if row_length not in (2, 4, 8, 16, 32, 64, 128):
        return row_sums(*terms)

    # With four entries per thread, the GPU kernel is limited by memory and not by shuffles.
    def sum_separately(*terms: Array) -> tuple[Array, ...]:
        return tuple(add_up(jnp.split(term, min(row_length, 4), -1)).sum(-1) for term in terms)

    return lax.platform_dependent(*terms, cpu=row_sums, default=sum_separately)


def extremes(*vectors: Float[Array, "*rows n"], axes: int = 1) -> tuple[Float[Array, "*rows"], ...]:
    """The minimum and maximum of each in turn, over its last axes, in one pass. NaN spreads."""
    if not on_one_cpu() and axes == 1 and 0 < vectors[0].shape[-1] <= _WARP_SIZE:
        return tuple(end for vector in vectors for end in (vector.min(-1), vector.max(-1)))
    operands = tuple(vector for vector in vectors for _ in range(2))
    starts = tuple(v.dtype.type(start) for v in vectors for start in _beyond(v.dtype))
    picks = (lax.min, lax.max) * len(vectors)

    def combine(a: tuple[Array, ...], b: tuple[Array, ...]) -> tuple[Array, ...]:
        return tuple(pick(x, y) for pick, x, y in zip(picks, a, b, strict=True))

    return lax.reduce(operands, starts, combine, tuple(range(vectors[0].ndim))[-axes:])


def _beyond(dtype: DTypeLike) -> tuple[float, float]:
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).max, jnp.iinfo(dtype).min
    return jnp.inf, -jnp.inf


def magnitude(x: Float[Array, "*rows n"], axes: int = 1) -> Float[Array, "*rows"]:
    """max |x| over the last `axes` axes. For a plain `max`, XLA holds the operands in memory."""
    lowest, highest = extremes(x, axes=axes)
    return jnp.maximum(-lowest, highest)


def any_of(flags: Bool[Array, "..."], axes: int | None = None) -> Bool[Array, "..."]:
    """`flags.any()`, over the last `axes` axes if given, in a form that fits in a kernel."""
    return lax.reduce(
        flags, np.False_, lambda a, b: a | b, tuple(range(flags.ndim))[-(axes or 0) :]
    )


def lone_row_sums(terms: Float[Array, "*rows n"]) -> Float[Array, "*rows"]:
    """`terms.sum(-1)`. XLA holds the terms of a lone sum in memory, but not those of a pair."""
    return jnp.subtract(*row_sums(2 * terms, terms))


def count_of(flags: Bool[Array, "..."]) -> Int[Array, ""]:
    """`flags.sum()`."""
    return lone_row_sums(flags.ravel().astype(jnp.int32))


@jax.custom_jvp
def finite(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Zero in place of NaN and infinity, which would spread through `0 * x`; derivative one."""
    return jnp.where(jnp.isfinite(x), x, 0)


finite.defjvp(lambda primals, tangents: (finite(*primals), tangents[0]))


def with_product_rule(
    contract: Callable[..., Array], plain: Callable[..., Array] | None = None
) -> Callable[..., Array]:
    """A bilinear `contract(weights, x, *indices)`, with derivatives blind to NaN in the weights.

    Derivatives use `plain`, if given: the same function in a form that JAX can transpose.
    """
    product, linear = jax.custom_jvp(contract), plain or contract

    def rule(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Array]:
        (weights, x, *indices), (d_weights, dx, *_) = primals, tangents
        terms = []
        if not isinstance(d_weights, SymbolicZero):
            terms.append(linear(d_weights, x, *indices))
        if not isinstance(dx, SymbolicZero):
            terms.append(linear(finite(weights), dx, *indices))
        return product(*primals), add_up(terms)

    product.defjvp(rule, symbolic_zeros=True)
    return product


def when[T](
    condition: Bool[Array, ""], update: Callable[[T], T], value: T, loop: Any = lax.while_loop
) -> T:
    """`update(value)` if the condition holds, else `value`.

    Under `vmap`, `lax.cond` always runs its branch and copies shared operands for every member.
    A loop of at most one turn does neither.
    """

    def turn(carry: tuple[Array, T]) -> tuple[Array, T]:
        return jnp.zeros_like(condition), update(carry[1])

    return loop(lambda carry: carry[0], turn, (condition, value))[1]


def scrambled(size: int) -> Float[Array, " size"]:
    """A fixed float64 vector in [0, 1) with no pattern that a model could share."""
    bits = (jnp.arange(size, dtype=jnp.uint32) + 1) * jnp.uint32(2654435761)
    bits = (bits ^ (bits >> 15)) * jnp.uint32(2246822519)
    return bits.astype(jnp.float64) / 2**32
