"""Measuring rows of probabilities, and telling rounding from mass that is really missing."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jaxmdp.core.numerics import ROUNDOFF_64, extremes, join, pair_error, roundoff, row_sums

# How far from 1 a row may sum. The margin lets 0.99999 through, however it was rounded.
ROW_TOLERANCE = 1.01e-5

# Like `row_sums`, for rows that are stored in some other way.
RowSums = Callable[..., tuple[Array, ...]]


def summing_slack(terms: Array | int, summed_in: DTypeLike, stored_in: DTypeLike) -> Any:
    """The relative rounding error of a sum of products."""
    growth = terms * roundoff(summed_in) + 2 * roundoff(stored_in)
    return growth / (1 - growth)


def measure_rows(
    probs: Float[Array, "*rows n"],
    remainder: Float[Array, "*rows n"] | None,
    given: float,
    axes: int,
    wide_sums: bool = False,
    sums: RowSums = row_sums,
    usable: Bool[Array, "*rows n"] | bool = True,
) -> tuple[Float[Array, "*rows"], Float[Array, "*batch"]]:
    """In one pass: the leak of each row, and the slack over the last `axes` axes of rows.

    The leak is 1 minus the row's sum. It is exactly 0 where rounding (of size `given`) explains the
    difference, and such a row stands for itself rescaled to sum to 1. It is NaN for a row with a
    negative entry, or one that is not `usable`. The slack bounds the rounding of `row @ v`, per
    unit of max |v|, when the sum is taken in the row's dtype or, with `wide_sums`, in float64.
    To save memory the leak is held in float32, so what needs all its digits measures it again.
    """
    dtype = probs.dtype
    # The barrier keeps XLA from evaluating a constant model in its slow interpreter.
    probs, remainder = lax.optimization_barrier(lax.stop_gradient((probs, remainder)))
    with jax.enable_x64(True):
        wide = join(probs, remainder)
        wide, usable = jnp.broadcast_arrays(wide, usable)
        checked = jnp.where((wide >= 0) & usable, wide, jnp.nan)
        total, count = sums(checked, (wide > 0).astype(wide.dtype))
        miss = 1 - total
        unsure = 2 * count * ROUNDOFF_64 + pair_error(dtype)
        rounding = jnp.minimum(2 * given * (4 + jnp.sqrt(count)), max(1e-4, 2 * given))
        forgiven = jnp.abs(miss) <= rounding + unsure
        _, longest, _, rescaled = extremes(
            count, jnp.where(forgiven, jnp.abs(miss) + unsure, 0), axes=axes
        )
        slack = summing_slack(longest, jnp.float64 if wide_sums else dtype, dtype) + rescaled
        return jnp.where(forgiven, 0, miss).astype(jnp.float32), (1.02 * slack).astype(dtype)


def is_accepted(leak: Float[Array, "*rows"]) -> Bool[Array, "*rows"]:
    """Whether each row is a distribution, within `ROW_TOLERANCE`."""
    return jnp.abs(leak) <= ROW_TOLERANCE


def compute_row_scale(leak: Float[Array, "*rows"], dtype: DTypeLike) -> Float[Array, "*rows"]:
    """Compute the constant factor that normalizes each accepted row; 1 for any other row."""
    return 1 / (1 - jnp.where(is_accepted(leak), lax.stop_gradient(leak), 0).astype(dtype))


def apply_row_scale(table: Float[Array, "*rows"], row_scale: Array | None) -> Float[Array, "*rows"]:
    """Multiply by `row_scale`, if there is one, in the dtype of `table`."""
    return table if row_scale is None else table * row_scale.astype(table.dtype)


@jax.custom_jvp
def unscale_tangent(probs: Float[Array, "*rows n"], row_scale: Float[Array, "*rows"]) -> Array:
    """Return `probs`, with its tangent divided by `row_scale`.

    After multiplication by `row_scale`, derivatives of every order are those with respect to the
    normalized entries.
    """
    return probs


@unscale_tangent.defjvp
def _divide_tangent(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> Any:
    probs, row_scale = primals
    inverse = 1 / lax.stop_gradient(row_scale).astype(probs.dtype)
    return unscale_tangent(probs, row_scale), tangents[0] * inverse[..., None]


def scale_rows(rows: Float[Array, "*rows n"], scale: Float[Array, "*rows"]) -> Array:
    """Each row times its scale. A scale of 0 also clears the NaN that an unused row may hold."""
    return jnp.where(scale[..., None] == 0, 0, rows * scale[..., None])


def widened_slack(terms: int) -> Float[Array, ""]:
    """The slack of rows of this length, once they are joined in float64 and rescaled."""
    return jnp.array(
        3 * summing_slack(terms, jnp.float64, jnp.float64) + 4 * pair_error(jnp.float32)
    )


def support_range(
    probs: Float[Array, "*rows n"], labels: Int[Array, "*rows n"]
) -> tuple[Int[Array, "*rows"], Int[Array, "*rows"]]:
    """The least and the greatest label with a positive probability, for labels of at least 0."""
    possible = probs > 0
    found = extremes(jnp.where(possible, labels, 2**31 - 1), jnp.where(possible, labels, -1))
    return found[0], found[3]
