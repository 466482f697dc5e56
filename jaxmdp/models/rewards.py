"""Rewards on transitions, and their mean for each state and action."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxmdp.core.inputs import Pair
from jaxmdp.core.numerics import ROUNDOFF_64, extremes, finite, join, pair_error, row_sums
from jaxmdp.core.pytrees import PerTransition, array, pytree
from jaxmdp.models.distributions import RowSums, compute_row_scale, is_accepted


@pytree
class TransitionRewards:
    """R(s, a, s') of a stored model."""

    rewards: PerTransition
    """Laid out as the probabilities are. The last axis has length 1 if a list shares one reward."""
    exit_probs: PerTransition | None = None
    """`[..., S, A, E]`, the outcomes that make up a row's missing mass, if they pay a reward."""
    exit_rewards: PerTransition | None = None
    is_present: Bool[Array, "*batch"] | None = array(rank=0, default=None)
    """False for a member of a stack that has only expected rewards."""


def average_rewards(
    probs: Pair,
    rewards: Pair,
    leak: Float[Array, "S A"],
    substochastic: bool,
    sums: RowSums = row_sums,
    differentiable: bool = True,
) -> tuple[Pair, Float[Array, "S A"]]:
    """Σ p R(s, a, s') with its remainder, and its error. Rewards that cannot happen are ignored."""
    dtype = probs[0].dtype
    fixed, given = lax.stop_gradient((probs, rewards))
    with jax.enable_x64(True):
        chance, paid = join(*fixed), join(given[0], jax.tree.map(finite, given[1]))
        terms = jnp.where(chance == 0, 0, chance * paid)
        used = (chance != 0).astype(chance.dtype)
        total, size, mass, count = sums(terms, jnp.abs(terms), chance, used)
        total /= jnp.where(leak == 0 if substochastic else is_accepted(leak), mass, 1)
        # A row without mass still shows that its action is forbidden.
        lowest, highest = (end[: len(leak)] for end in extremes(paid))
        total = jnp.where((count == 0) & (lowest == highest) & jnp.isinf(lowest), lowest, total)
        error = finite(size) * (2 * (count + 1) * ROUNDOFF_64 + 3 * pair_error(dtype))
        value = total if dtype == total.dtype else lax.reduce_precision(total, 8, 23)
        remainder = None if dtype == total.dtype else finite(total - value).astype(dtype)
        value, error = value.astype(dtype), (1.02 * error).astype(dtype)
    if not differentiable:
        return (value, remainder), error

    def sum_tangents(weights: Float[Array, "S+T A K"]) -> Float[Array, "S A"]:
        """Compute zeros that have the derivative of the plain formula."""
        plain = (finite(weights) * finite(rewards[0])).sum(-1, keepdims=True)
        return sums(plain - lax.stop_gradient(plain))[0]

    value += sum_tangents(probs[0])
    if not substochastic:
        value += (compute_row_scale(leak, dtype) - 1) * sum_tangents(fixed[0])
    return (value, remainder), error
