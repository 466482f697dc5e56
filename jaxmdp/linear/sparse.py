"""Products with a matrix held as lists: for each row, some columns and their weights."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxmdp.core.numerics import add_up, row_sums, take

# XLA's reduction over a short axis is several times slower than a sum written out.
_WRITTEN_OUT = 16
# One running sum waits on each addition, so a long list is summed in several.
_STREAMS = 4


def gather_sums(
    weights: Float[Array, "*rows K"], columns: Int[Array, "*rows K"], x: Float[Array, " S"]
) -> Float[Array, "*rows"]:
    """Σ weight × x[column] for each row, in the dtype of x."""

    def terms(part: Any) -> Array:
        return weights[..., part].astype(x.dtype) * take(x, columns[..., part])

    length = weights.shape[-1]
    if length <= _WRITTEN_OUT:
        return add_up([terms(k) for k in range(length)])
    run = -(-length // _STREAMS)
    streams = [terms(slice(i * run, (i + 1) * run)) for i in range(_STREAMS - 1)]
    # The last overlaps the one before, since a separate remainder would read every row again.
    last = terms(slice(length - run, length))
    is_new = lax.broadcasted_iota(jnp.int32, last.shape, last.ndim - 1) >= _STREAMS * run - length
    return add_up(row_sums(*streams, jnp.where(is_new, last, 0)))


def list_sums(*terms: Float[Array, "*rows K"]) -> tuple[Float[Array, "*rows"], ...]:
    """`row_sums`, written out for short lists so that no result need be held in memory."""
    if terms[0].shape[-1] > _WRITTEN_OUT // 2:
        return row_sums(*terms)
    return tuple(add_up([term[..., k] for k in range(term.shape[-1])]) for term in terms)


def scatter_add(
    total: Float[Array, " S"],
    weights: Float[Array, "rows K"],
    columns: Int[Array, "rows K"],
    x: Float[Array, " rows"],
) -> Float[Array, " S"]:
    """`total` plus the transposed product: each row's x, spread over its columns."""
    shares = jnp.asarray(weights, x.dtype) * x[:, None]
    return total.at[columns].add(shares, mode="clip", wrap_negative_indices=False)
