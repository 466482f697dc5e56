"""(I - M) x = b for a deterministic chain, by squaring M."""

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxmdp.core.numerics import ROUNDOFF_64, any_of, take
from jaxmdp.linear.chain import Inverse

# About how many sweeps take as long as a solve.
DOUBLING_COST = 48


def invert_by_doubling(weights: Float[Array, " S"], columns: Int[Array, " S"]) -> Inverse:
    """(I - M)⁻¹ = (I + M)(I + M²)(I + M⁴)..., where each power has one entry a row."""

    def inverse(b: Float[Array, " S"], transposed: bool) -> Float[Array, " S"]:
        def double(carry: tuple[Array, ...]) -> tuple[Array, ...]:
            x, weights, columns, count = carry
            if transposed:
                x = x.at[columns].add(weights * x, mode="clip", wrap_negative_indices=False)
            else:
                x = x + weights * take(x, columns)
            return x, weights * take(weights, columns), take(columns, columns), count + 1

        def unfinished(carry: tuple[Array, ...]) -> Array:
            return any_of(carry[1] > ROUNDOFF_64) & (carry[3] < 64)

        start: tuple[Array, ...] = b, weights.astype(b.dtype), columns, jnp.int32(0)
        return lax.while_loop(unfinished, double, start)[0]

    return inverse
