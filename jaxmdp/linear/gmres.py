"""One cycle of GMRES, which solves (I - M) x = b in r + 1 products if M has rank r."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxmdp.core.numerics import finite, magnitude, row_sums
from jaxmdp.linear.chain import Chain

BASIS_SIZE = 32
# The basis loses as many digits as the residual gains, so a restart is more accurate after this.
_MAX_REDUCTION = 2.0**-20


class _Arnoldi(NamedTuple):
    basis: Float[Array, "n+1 S"]
    """The right-hand side, followed by orthonormal vectors."""
    triangle: Float[Array, "n+1 n+1"]
    """Row i holds the coordinates of (I - M) basis[i - 1]."""
    coordinates: Float[Array, " n+1"]
    """The projection of the right-hand side on the orthonormal vectors."""
    residual: Float[Array, " S"]
    vector_count: Int[Array, ""]


def run_gmres_cycle(
    chain: Chain, b: Float[Array, " S"], target_residual: Float[Array, ""]
) -> tuple[Float[Array, " S"], Float[Array, ""]]:
    """Return x and the max-norm of its recursive residual, by Walker and Zhou's simpler GMRES."""
    size, indices = magnitude(b), jnp.arange(BASIS_SIZE + 1, dtype=jnp.int32)
    target_residual = jnp.maximum(target_residual, _MAX_REDUCTION * size)

    def read_row(table: Array, index: Array) -> Array:
        return lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)

    def should_continue(state: _Arnoldi) -> Array:
        return (state.vector_count < BASIS_SIZE) & (magnitude(state.residual) > target_residual)

    def extend_basis(state: _Arnoldi) -> _Arnoldi:
        def orthogonalize(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            overlaps = jnp.where(indices > 0, row_sums(state.basis * carry[0][None])[0], 0)
            return carry[0] - row_sums(state.basis.T * overlaps[None])[0], carry[1] + overlaps

        direction, count = read_row(state.basis, state.vector_count), state.vector_count + 1
        start = direction - chain.apply(direction), jnp.zeros(len(indices))
        vector, overlaps = lax.fori_loop(0, 2, orthogonalize, start)
        norm = jnp.sqrt(row_sums(vector * vector)[0])
        vector = finite(vector / norm)
        (coordinate,) = row_sums(vector * state.residual)
        row = jnp.where(indices == count, norm, overlaps)
        return _Arnoldi(
            lax.dynamic_update_index_in_dim(state.basis, vector, count, 0),
            lax.dynamic_update_index_in_dim(state.triangle, row, count, 0),
            jnp.where(indices == count, coordinate, state.coordinates),
            state.residual - coordinate * vector,
            count,
        )

    basis = jnp.pad(b[None], ((0, BASIS_SIZE), (0, 0)))
    zeros = jnp.zeros((len(indices), len(indices)))
    last = lax.while_loop(
        should_continue, extend_basis, _Arnoldi(basis, zeros, zeros[0], b, jnp.int32(0))
    )

    def substitute(i: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (x, coordinates), index = carry, last.vector_count - i
        row = read_row(last.triangle, index)
        weight = finite(read_row(coordinates, index) / read_row(row, index))
        return x + weight * read_row(last.basis, index - 1), coordinates - weight * row

    x, _ = lax.fori_loop(jnp.int32(0), last.vector_count, substitute, (0 * b, last.coordinates))
    return x, magnitude(last.residual)
