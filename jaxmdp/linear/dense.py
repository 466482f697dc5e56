"""A chain held as a full matrix."""

import functools

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmdp.core.context import on_one_cpu
from jaxmdp.core.numerics import matmul
from jaxmdp.core.pytrees import pytree, static

# Up to here, calling LAPACK for one member costs more than the elimination itself.
ELIMINATION_LIMIT = 80
_STAGES, _SHORTEST_STAGE = 3, 10
# A shorter loop is unrolled, and then compiled without vector instructions.
_VECTOR_LOOP = 24


@pytree
class DenseChain:
    """A `Chain` whose M is `matrix` with each row times its `scale`, or the transpose of that."""

    matrix: Float[Array, "S S"]
    scale: Float[Array, " S"] | None
    transposed: bool = static()

    margin = 0
    misfit = None

    def apply(self, x: Float[Array, "*K S"]) -> Float[Array, "*K S"]:
        """M x."""
        if self.transposed:
            return matmul(self._scaled(x), self.matrix)
        return self._scaled(matmul(self.matrix, x.T).T)

    def solve(self, b: Float[Array, "*K S"]) -> Float[Array, "*K S"]:
        """The x with (I - M) x = b."""
        size = len(self.matrix)
        system = jnp.eye(size, dtype=b.dtype) - self.to_matrix()
        solve = _eliminate if size <= ELIMINATION_LIMIT and on_one_cpu() else jnp.linalg.solve
        return solve(system, b.reshape(-1, size).T).T.reshape(b.shape)

    def to_matrix(self) -> Float[Array, "S S"]:
        """Form M."""
        flipped = self._scaled(self.matrix.T)
        return flipped if self.transposed else flipped.T

    def transpose(self) -> "DenseChain":
        """The chain with M transposed."""
        return DenseChain(self.matrix, self.scale, not self.transposed)

    @property
    def row_length(self) -> int:
        """S."""
        return len(self.matrix)

    @property
    def solve_cost(self) -> int:
        """About how many calls of `apply` take as long as one `solve`."""
        size = len(self.matrix)
        return size if size <= _VECTOR_LOOP else min(4 * size, 200 + size // 8)

    def _scaled(self, x: Float[Array, "*K S"]) -> Float[Array, "*K S"]:
        return x if self.scale is None else x * jnp.broadcast_to(self.scale, x.shape)


def _eliminate(system: Float[Array, "S S"], right: Float[Array, "S K"]) -> Float[Array, "S K"]:
    """Gauss-Jordan elimination. I - M is diagonally dominant, so it needs no pivoting."""
    size = len(system)
    padding = _VECTOR_LOOP - size if _VECTOR_LOOP // 2 < size < _VECTOR_LOOP else 0
    # The table holds a column in each row, so that finished ones can be dropped between stages.
    table = jnp.pad(jnp.concatenate([system.T, right.T]), ((0, 0), (0, padding)))
    stage = max(-(-size // _STAGES), _SHORTEST_STAGE)
    for first in range(0, size, stage):
        table = _clear_columns(table, first, min(stage, size - first))
    return table[:, :size].T


def _clear_columns(table: Float[Array, "n S"], first: int, count: int) -> Float[Array, "n-count S"]:
    """Clear the leading columns, whose pivots start at `first`, and return the others."""
    equations = jnp.arange(table.shape[1], dtype=jnp.int32)[None]
    entry = functools.partial(lax.dynamic_index_in_dim, allow_negative_indices=False)

    def pivot_parts(table: Array, i: Array) -> tuple[Array, Array]:
        column, pivot = entry(table, i, 0), first + i
        return (column - (equations == pivot)) / entry(column, pivot, 1), entry(table, pivot, 1)

    # Carrying the pivot's column and row lets XLA update the table in place.
    def clear(i: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        table = carry[0] - carry[1] * carry[2]
        return table, *pivot_parts(table, jnp.minimum(i + 1, count - 1))

    start = table, *pivot_parts(table, jnp.int32(0))
    return lax.fori_loop(jnp.int32(0), jnp.int32(count), clear, start)[0][count:]
