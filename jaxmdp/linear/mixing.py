"""An estimate of how much a chain amplifies the residual of a bias."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from jaxmdp.core.numerics import extremes, row_sums, scrambled, when
from jaxmdp.linear.chain import Chain
from jaxmdp.linear.dense import DenseChain
from jaxmdp.linear.orthomin import approximate

_DISCOUNT = 1 - 2.0**-44
# A second recurrent class amplifies its part of the probe by 2**44, or by about 2**24 in float32.
_MAX_TIME, _MAX_FLOAT32_TIME = 2.0**26, 2.0**12
# A mode that spans all states has about 1 / √S of a random probe. This fraction of it is resolved.
_ACCURACY = 2.0**-9
_MAX_SWEEPS, _MIN_SWEEPS = 2**12, 8
# A banded chain whose solve costs fewer sweeps than this rarely mixes within a fraction of them.
_CHEAP_BAND_COST = 256
# Up to this size the bias comes from a direct solve, so a loose bound on the mixing time suffices.
_MAX_OVERLAP_STATES, _MIN_OVERLAP = 24, 2.0**-6


def estimate_mixing_time(
    build_chain: Callable[[float, DTypeLike], Chain], residual: Float[Array, " S"]
) -> Float[Array, ""]:
    """Estimate the span of the error in a bias, per unit of its residual.

    The result is infinite if the chain may have several recurrent classes.

    Args:
        build_chain: Takes a discount and a dtype, and returns the chain P times that discount.
        residual: The residual, scaled to a max-norm of 1. A random vector is added to it, to reveal
            the slow modes that it lacks.
    """
    probe, chain = residual + (scrambled(len(residual)) - 0.5), build_chain(_DISCOUNT, jnp.float32)

    def compute_span(x: Array, limit: float) -> Float[Array, ""]:
        lowest, highest = extremes(x)
        span = (highest - lowest).astype(jnp.float64)
        return jnp.where(span < limit, jnp.maximum(span, 1), jnp.inf)

    def solve_directly(_: Array) -> Float[Array, ""]:
        return compute_span(build_chain(_DISCOUNT, jnp.float64).solve(probe), _MAX_TIME)

    if isinstance(chain, DenseChain):
        if len(probe) <= _MAX_OVERLAP_STATES:
            # By Doeblin's condition, each step shrinks a span by the mass that all rows share.
            overlap = row_sums(extremes(chain.to_matrix().T)[0])[0].astype(jnp.float64)
            return when(~(overlap >= _MIN_OVERLAP), solve_directly, 2 / overlap)
    elif chain.misfit is None and (chain.solve_cost or jnp.inf) < _CHEAP_BAND_COST:
        return solve_directly(probe)
    budget = jnp.int32(_MAX_SWEEPS)
    if chain.solve_cost is not None:
        short_budget = jnp.int32(min(max(chain.solve_cost // 4, _MIN_SWEEPS), _MAX_SWEEPS))
        budget = (
            short_budget if chain.misfit is None else jnp.where(chain.misfit, budget, short_budget)
        )
    target = jnp.float32(_ACCURACY / len(probe) ** 0.5)
    rough = approximate(chain, probe.astype(jnp.float32), target, budget)
    time = jnp.where(rough.size <= target, compute_span(rough.x, _MAX_FLOAT32_TIME), jnp.inf)
    return time if chain.solve_cost is None else when(time == jnp.inf, solve_directly, time)
