"""(I - M) x = b by whichever of the iterative and the direct method is faster."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxmdp.core.numerics import when
from jaxmdp.linear.chain import Chain
from jaxmdp.linear.krylov import converge

# Even a chain that mixes well needs about this many sweeps.
_FEWEST_SWEEPS = 48


def resolve(
    chain: Chain,
    b: Float[Array, "*K S"],
    accuracy: Float[Array, ""],
    start: Float[Array, "*K S"] | None = None,
) -> Float[Array, "*K S"]:
    """Iterate for up to half the time of a direct solve, and then solve directly.

    The arguments are those of `converge`.
    """
    if chain.solve_cost is None:
        return converge(chain, b, accuracy, start)
    limit = chain.solve_cost * b.shape[-1] // (2 * b.size)
    if limit < _FEWEST_SWEEPS:
        return chain.solve(b)
    x = converge(chain, b, accuracy, start, limit)
    return when(jnp.isnan(x).any(), lambda _: chain.solve(b), x)
