"""Refining x = b + M x until each entry is accurate, however large the others are."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmdp.core.numerics import ROUNDOFF_64, extremes, magnitude
from jaxmdp.linear.chain import Chain

Rows = Float[Array, "K S"]


def find_excess_residuals(
    chain: Chain, b: Rows, x: Rows, gap: Float[Array, ""], tolerance: float
) -> Rows:
    """Return the residuals that exceed `tolerance` times their own entry's scale; 0 elsewhere.

    `gap` is 1 - γ. An entry with b = 0 needs no more accuracy than the smallest other entry.
    """
    residuals = b + (chain.apply(x) - x)
    scales = jnp.maximum(jnp.abs(b), gap * jnp.abs(x))
    smallest, _ = extremes(jnp.where(b == 0, jnp.inf, scales))
    allowances = tolerance * jnp.maximum(scales, smallest[:, None]) + 64 * ROUNDOFF_64 * jnp.abs(x)
    return jnp.where(jnp.abs(residuals) > allowances, residuals, 0)


def solve_componentwise(
    solve: Callable[[Rows], Rows], chain: Chain, b: Rows, gap: Float[Array, ""], tolerance: float
) -> Rows:
    """Apply `solve`, whose error is relative to the largest entry, to the excess residuals."""

    def refine(carry: tuple[Rows, Rows, Array]) -> tuple[Rows, Rows, Array]:
        x, previous, _ = carry
        x += solve(previous)
        excess = find_excess_residuals(chain, b, x, gap, tolerance)
        is_improving = (magnitude(excess) > 0) & (magnitude(excess) < magnitude(previous) / 2)
        return x, jnp.where(is_improving[:, None], excess, 0), is_improving.any()

    return lax.while_loop(lambda carry: carry[2], refine, (jnp.zeros_like(b), b, jnp.array(True)))[
        0
    ]
