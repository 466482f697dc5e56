"""A rough solution of (I - M) x = b, from blocks of the Neumann series.

The blocks are combined to minimise the residual (Orthomin(1)), which pays from the first few sweeps
and cannot break down. For an accurate solution, see `converge`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from jaxmdp.core.lanes import while_each
from jaxmdp.core.numerics import extremes, row_sums
from jaxmdp.linear.chain import Chain
from jaxmdp.linear.series import block_length, series_block

# The span that rounding alone leaves in a vector, in units of its dtype's epsilon times its size.
_NOISE = 8
# A step that would remove less than this share of the squared residual is a stall.
_STALL = 0.003


class Approximation(NamedTuple):
    """An approximate solution."""

    x: Float[Array, " S"]
    residual: Float[Array, " S"]
    size: Float[Array, ""]
    """The span of the residual: a constant in it changes no bound."""
    sweeps: Int[Array, ""]


class _Direction(NamedTuple):
    change: Float[Array, " S"]
    effect: Float[Array, " S"]
    """(I - M) change."""


def approximate(
    chain: Chain,
    b: Float[Array, " S"],
    goal: Float[Array, ""],
    budget: Int[Array, ""] | int,
) -> Approximation:
    """Improve x until the residual's size is within `goal`, or about `budget` sweeps are spent."""
    block = block_length(chain, len(b))

    def unfinished(carry: tuple[Approximation, _Direction]) -> Array:
        return (carry[0].size > goal) & (carry[0].sweeps < budget)

    def improve(carry: tuple[Approximation, _Direction]) -> tuple[Approximation, _Direction]:
        (x, residual, _, sweeps), last = carry
        new = _Direction(*series_block(chain, residual, block))
        overlap, length = _weights(residual, new.effect, last.effect)
        new = _Direction(new.change - overlap * last.change, new.effect - overlap * last.effect)
        x, residual = x + length * new.change, residual - length * new.effect
        return Approximation(x, residual, _size(residual), sweeps + block), new

    zeros = jnp.zeros_like(b)
    start = Approximation(zeros, b, jnp.array(jnp.inf, b.dtype), jnp.int32(0))
    return while_each(unfinished, improve, (start, _Direction(zeros, zeros)))[0]


def _weights(residual: Array, new: Array, last: Array) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """How much of `last` is in `new`, and the multiple of the rest that is nearest `residual`."""
    # Taking out one entry first keeps the sums from cancelling.
    vectors = [vector - vector[0] for vector in (residual, new, last)]
    pairs = (0, 1), (1, 1), (1, 2), (2, 2), (0, 2), (0, 0)
    sums = row_sums(*vectors, *(vectors[i] * vectors[j] for i, j in pairs))
    centre = 1 / len(new)
    gain, square, shared, last_square, left, length = (
        (product - centre * sums[i] * sums[j])
        for product, (i, j) in zip(sums[3:], pairs, strict=True)
    )
    overlap = jnp.where(last_square > 0, shared / last_square, 0)
    gain, rest = gain - overlap * left, square - overlap * shared
    # If the new direction is mere rounding, or leads nowhere, take the plain block.
    usable = rest > 2**10 * jnp.finfo(new.dtype).eps * square
    usable &= gain * (gain / rest) > _STALL * length
    return jnp.where(usable, overlap, 0), jnp.where(usable, gain / rest, 1)


def _size(residual: Array) -> Float[Array, ""]:
    lowest, highest = extremes(residual)
    return jnp.maximum(
        highest - lowest - _NOISE * jnp.finfo(residual.dtype).eps * jnp.abs(highest), 0
    )
