"""The default accuracy of each state, which huge values elsewhere do not relax.

docs/bounds.md has the argument.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from jaxmdp.bellman.bounds import Certificate, Contraction
from jaxmdp.bellman.frame import Frame
from jaxmdp.bellman.problem import Problem
from jaxmdp.core.numerics import extremes, magnitude

# Below this ratio to the smallest scale, a value's rounding hinders no other state.
_LARGE_VALUE_RATIO = 2.0**20


class StateCheck(NamedTuple):
    """The outcome of testing a backup state by state."""

    certificate: Certificate
    """With the shift that suits every state."""
    is_accurate: Bool[Array, ""]
    min_scale: Float[Array, ""]


class StateAccuracy:
    """The relative tolerance of one member, and the reward scale of each of its states."""

    def __init__(self, problem: Problem, limits: Contraction, relative_tolerance: float) -> None:
        self.problem, self.limits, self.relative_tolerance = problem, limits, relative_tolerance
        sizes = jnp.abs(problem.rewards)
        smallest, _, smallest_nonzero, _ = extremes(sizes, jnp.where(sizes > 0, sizes, jnp.inf))
        self.min_rewards = smallest.astype(jnp.float64)
        # Infinite for a state without a nonzero reward.
        self.reward_scales = smallest_nonzero.astype(jnp.float64)

    def check(
        self,
        frame: Frame,
        values: Float[Array, " S"],
        improved: Float[Array, " S"],
        certificate: Certificate,
    ) -> StateCheck:
        """Test whether every state's estimate is accurate relative to that state's own scale."""
        limits, tolerance = self.limits, self.relative_tolerance
        sizes = jnp.abs(frame.anchor + improved + (frame.level + certificate.shift))
        min_scale, _ = extremes(jnp.maximum(sizes, self.reward_scales))
        underflow = (len(values) + 8) * jnp.finfo(values.dtype).tiny / (tolerance * limits.least)
        min_scale = jnp.maximum(jnp.minimum(min_scale, certificate.largest), 16 * underflow)
        error = certificate.iteration + certificate.rounding
        is_uniformly_accurate = error <= tolerance * min_scale

        # A state's error is the discounted sum of the residuals that its policy meets.
        reliable_sizes = jnp.maximum(sizes - error, min_scale - error)
        scales = jnp.maximum(
            limits.least * reliable_sizes, jnp.minimum(self.min_rewards, reliable_sizes)
        )
        allowances = tolerance / 2 * scales - limits.least * certificate.rounding
        residuals = (improved - values).astype(jnp.float64)
        _, low, high, _ = extremes(residuals - allowances, residuals + allowances)
        midpoint = (certificate.lowest + certificate.highest) / 2
        # Only if all rows have one mass does a constant in the values move every residual alike.
        center = jnp.where(limits.uniform, jnp.clip(midpoint, low, high), 0)
        is_locally_accurate = (low <= center) & (center <= high)

        shift = center * (1 / limits.least - 1)
        shift = jnp.where(is_locally_accurate & ~is_uniformly_accurate, shift, certificate.shift)
        is_accurate = is_uniformly_accurate | is_locally_accurate
        return StateCheck(certificate.with_shift(shift), is_accurate, min_scale)

    def settle_large_states(self, frame: Frame, min_scale: Float[Array, ""]) -> Frame:
        """Zero the residuals of huge values that are accurate enough, and count them as errors.

        What remains to be solved is then small, however large those values are.
        """
        sizes = jnp.abs(frame.anchor + frame.level)
        residuals = self.problem.choose(frame.rewards).values
        threshold = self.relative_tolerance / 8 * self.limits.least * sizes
        is_settled = (sizes > _LARGE_VALUE_RATIO * min_scale) & (jnp.abs(residuals) <= threshold)
        removed = jnp.where(is_settled, residuals, 0)
        rewards = frame.rewards - removed[:, None]
        if self.problem.temperature is not None:
            # The entropy term of a huge residual is lost in its rounding.
            entropy_terms = jnp.where(is_settled, self.problem.choose(rewards).values, 0)
            rewards -= entropy_terms[:, None]
            removed = jnp.abs(removed) + jnp.abs(entropy_terms)
        # The factor covers the rounding of the subtraction.
        error = frame.error + 1.01 * magnitude(removed).astype(jnp.float64)
        return dataclasses.replace(frame, rewards=rewards, error=error)
