"""(I - M)⁻¹ by Grassmann-Taksar-Heyman (GTH) elimination, which never subtracts.

The diagonal of M is ignored. Each pivot is the row's deficit, 1 - Σ M, plus its remaining
off-diagonal entries. Every entry of the inverse therefore has a small relative error, whatever the
condition number.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmdp.core.context import on_one_cpu
from jaxmdp.core.numerics import ROUNDOFF_64, matmul, row_sums
from jaxmdp.linear.chain import Chain
from jaxmdp.linear.dense import ELIMINATION_LIMIT, DenseChain
from jaxmdp.linear.implicit import ImplicitChain

Rows = Float[Array, "K S"]
# The product of each row with an inverse or, if the flag is set, with its transpose.
RowInverse = Callable[[Rows, bool], Rows]

# A sparse chain is expanded to a matrix up to this size. Accelerators hold one for every member.
_MAX_EXPANDED_STATES_CPU, _MAX_EXPANDED_STATES_ACCELERATOR = 2048, 64
# Matrix products are faster on a large matrix, but prevent the fusion of a small member's program.
_MAX_UNBLOCKED_STATES, _BLOCK_SIZE = 512, 128


def supports_gth(chain: Chain, state_count: int) -> bool:
    """Return whether `invert_by_gth` fits in memory."""
    limit = _MAX_EXPANDED_STATES_CPU if on_one_cpu() else _MAX_EXPANDED_STATES_ACCELERATOR
    return isinstance(chain, DenseChain) or _is_banded(chain) or state_count <= limit


def is_gth_cheap(chain: Chain, state_count: int) -> bool:
    """Return whether `invert_by_gth` costs about as much as `chain.solve`."""
    if isinstance(chain, DenseChain):
        return state_count <= ELIMINATION_LIMIT
    return _is_banded(chain) and on_one_cpu()


def bound_gth_error(chain: Chain, state_count: int) -> float:
    """Bound the relative error of each entry of a product with a non-negative vector.

    A step perturbs m rows by n + 4 roundings, where n is the length of a row. By the matrix-tree
    theorem, that changes the inverse 2 m times as much. Substitution adds 3 (m + n + 4) roundings.
    """
    if isinstance(chain, ImplicitChain) and chain.gth is not None:
        row_count, row_length = chain.gth.bandwidths
    elif state_count <= _MAX_UNBLOCKED_STATES:
        row_count = row_length = state_count
    else:
        return jnp.inf
    return 1.01 * state_count * (2 * row_count + 6) * (row_length + 6) * ROUNDOFF_64


def invert_by_gth(chain: Chain, deficits: Float[Array, " S"]) -> RowInverse:
    """Invert the matrix with the off-diagonal entries of -M whose row sums are `deficits`.

    `chain` must be in float64 and not transposed. A singular matrix gives infinity or NaN.
    """
    if isinstance(chain, ImplicitChain) and chain.gth is not None:
        inverse = ImplicitChain(chain.gth.invert(deficits), chain.row_length)
        return lambda b, transposed: (inverse.transpose() if transposed else inverse).apply(b)
    size = len(deficits)
    matrix = chain.to_matrix() if isinstance(chain, DenseChain) else chain.apply(jnp.eye(size)).T
    invert = _invert_unblocked if size <= _MAX_UNBLOCKED_STATES else _invert_blocked
    matrix = invert(matrix, deficits)

    # Separate sums keep a small member's program free of matrix products.
    def multiply(b: Rows, transposed: bool) -> Rows:
        if size > ELIMINATION_LIMIT and len(b) > 4:
            return matmul(b, matrix if transposed else matrix.T)
        return row_sums(b[:, None] * (matrix.T if transposed else matrix)[None])[0]

    return multiply


def _is_banded(chain: Chain) -> bool:
    return isinstance(chain, ImplicitChain) and chain.gth is not None


def _invert_unblocked(
    matrix: Float[Array, "S S"], deficits: Float[Array, " S"]
) -> Float[Array, "S S"]:
    """Run Gauss-Jordan elimination in place, with all signs positive."""
    indices = jnp.arange(len(matrix), dtype=jnp.int32)
    read = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)

    def eliminate(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        table, deficits = carry
        row, column, deficit = read(table, k, 0), read(table, k, 1), read(deficits, k)
        pivot = deficit + row_sums(jnp.where(indices > k, row, 0))[0]
        is_pivot = indices == k
        update = (
            jnp.where(is_pivot, 1, column)[:, None] * (jnp.where(is_pivot, 1, row) / pivot)[None]
        )
        table = jnp.where(is_pivot[:, None] | is_pivot[None], 0, table) + update
        return table, deficits + column * (deficit / pivot)

    return lax.fori_loop(jnp.int32(0), jnp.int32(len(matrix)), eliminate, (matrix, deficits))[0]


def _invert_blocked(
    matrix: Float[Array, "S S"], deficits: Float[Array, " S"]
) -> Float[Array, "S S"]:
    """Run `_invert_unblocked` with square blocks as the pivots."""
    size, padding = len(matrix), -len(matrix) % _BLOCK_SIZE
    indices = jnp.arange(size + padding, dtype=jnp.int32)

    def eliminate(block_index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (table, deficits), start = carry, block_index * _BLOCK_SIZE
        read = functools.partial(
            lax.dynamic_slice_in_dim, start_index=start, slice_size=_BLOCK_SIZE
        )
        rows, columns, block_deficits = read(table), read(table, axis=1), read(deficits)
        (outflow,) = row_sums(jnp.where((indices >= start + _BLOCK_SIZE)[None], rows, 0))
        inverse = _invert_unblocked(read(rows, axis=1), block_deficits + outflow)
        identity = read(indices)[:, None] == indices[None]
        is_pivot = identity.any(0)
        rows = matmul(inverse, jnp.where(is_pivot[None], identity.astype(rows.dtype), rows))
        left = jnp.where(is_pivot[:, None], identity.T.astype(rows.dtype), columns)
        table = jnp.where(is_pivot[:, None] | is_pivot[None], 0, table) + matmul(left, rows)
        return table, deficits + matmul(columns, matmul(inverse, block_deficits))

    padded = jnp.pad(matrix, (0, padding)), jnp.pad(deficits, (0, padding), constant_values=1)
    block_count = jnp.int32(len(indices) // _BLOCK_SIZE)
    return lax.fori_loop(jnp.int32(0), block_count, eliminate, padded)[0][:size, :size]
