"""The bias of a policy whose chain mixes slowly or has several recurrent classes."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxmdp.bellman.components import end_components
from jaxmdp.core.numerics import count_of, finite, magnitude, when
from jaxmdp.linear.gth import bound_gth_error, invert_by_gth, supports_gth
from jaxmdp.linear.relative import find_most_visited_state
from jaxmdp.linear.series import partial_sums
from jaxmdp.linear.verified import estimate_gth_roundoff, solve_with_error_bound
from jaxmdp.models.policy import Deterministic
from jaxmdp.models.transitions import Transitions

Vector = Float[Array, " S"]

# Without GTH elimination, reference states are chosen by their visits in this many steps.
_VISIT_STEPS = 1024
# Beyond this hitting time, probabilities that underflowed could change the gain.
_MAX_CERTIFIED_TIME = 2.0**900


class Evaluation(NamedTuple):
    """The solution h of g + h = r + P h whose long-run mean is 0 from every state."""

    bias: Vector
    bias_error: Float[Array, ""]
    """An estimate of the max-norm error."""
    gain: Float[Array, ""]
    """The gain of one recurrent class."""
    mean_deviation: Float[Array, ""]
    """The long-run mean of |r - g| in that class."""
    relative_error: Float[Array, ""]
    """A bound on the error of `gain`, in every state, per unit of `mean_deviation`; or infinity."""


class _Solutions(NamedTuple):
    """A⁻¹ times each right-hand side of an evaluation, in the order in which they are needed."""

    times: Vector
    rewards: Vector
    centered_rewards: Vector
    gain_offsets: Vector
    bias: Vector
    deviations: Vector
    summed_bias: Vector
    bias_offsets: Vector


class PolicyEvaluator:
    """Solves with A = I - P + E, where the diagonal E marks a state of each recurrent class.

    In a marked state, A⁻¹ f / A⁻¹ 1 is the long-run mean of f. A⁻¹ E extends it to all states.
    """

    def __init__(self, transitions: Transitions, policy: Deterministic) -> None:
        self.transitions, self.policy = transitions, policy
        self.state_count = len(policy.actions)
        self.chain = transitions.exact_chain(policy, jnp.ones(self.state_count))
        self.uses_gth = supports_gth(self.chain, self.state_count)
        self.is_reference = self._select_references()
        self.deficits = self.is_reference.astype(jnp.float64)
        self.has_several_classes = count_of(self.is_reference) > 1
        if self.uses_gth:
            self.inverse = invert_by_gth(self.chain, self.deficits)
        else:
            self.chain = transitions.exact_chain(policy, 1 / (1 + self.deficits))

    def evaluate(self, rewards: Vector) -> Evaluation:
        """Evaluate the policy for these rewards."""
        first_reference = jnp.argmax(self.is_reference)

        def compute_mean(totals: Vector, known: _Solutions) -> Float[Array, ""]:
            return totals[first_reference] / known.times[first_reference]

        def center(known: _Solutions) -> Vector:
            return rewards - compute_mean(known.rewards, known)

        # Centering twice removes the rounding of the gain, which hitting times would amplify.
        def subtract_gains(known: _Solutions) -> Vector:
            offset = compute_mean(known.centered_rewards, known)
            return center(known) - jnp.where(self.has_several_classes, known.gain_offsets, offset)

        right_sides = (
            lambda _: jnp.ones_like(rewards),
            lambda _: rewards,
            center,
            lambda known: self.deficits * known.centered_rewards / known.times,
            subtract_gains,
            lambda known: jnp.abs(subtract_gains(known)),
            lambda known: known.bias,
            lambda known: self.deficits * known.summed_bias / known.times,
        )
        index_of = _Solutions._fields.index

        # One loop for all right-hand sides, so that the program contains the solver once.
        def run_stage(stage: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            def solve(carry: tuple[Array, Array]) -> tuple[Array, Array]:
                b = lax.switch(stage, right_sides, _Solutions(*carry[0]))
                x, error = self._solve(b, needs_bound=stage == index_of("bias"))
                return lax.dynamic_update_index_in_dim(carry[0], x, stage, 0), carry[1] + error

            is_per_class = (stage == index_of("gain_offsets")) | (stage >= index_of("summed_bias"))
            return when(self.has_several_classes | ~is_per_class, solve, carry)

        start = jnp.zeros((len(right_sides), self.state_count)), jnp.float64(0)
        table, solve_error = lax.fori_loop(jnp.int32(0), jnp.int32(len(start[0])), run_stage, start)
        known, roundoff = _Solutions(*table), estimate_gth_roundoff(self.state_count)

        # The exact bias is 0 in a reference state, so its value there measures the gain's error.
        gain_errors = (roundoff * known.deviations + jnp.abs(known.bias)) / known.times
        longest_time = magnitude(known.times)
        bias_error = solve_error + roundoff * magnitude(known.deviations)
        bias_error += magnitude(self.deficits * gain_errors) * longest_time
        offset = compute_mean(known.centered_rewards, known)
        is_certified = ~self.has_several_classes & (longest_time < _MAX_CERTIFIED_TIME)
        entry_error = bound_gth_error(self.chain, self.state_count) if self.uses_gth else jnp.inf
        return Evaluation(
            known.bias - known.bias_offsets,
            bias_error,
            compute_mean(known.rewards, known) + offset,
            compute_mean(known.deviations, known) + jnp.abs(offset),
            jnp.where(is_certified, 3 * entry_error, jnp.inf),
        )

    def _solve(self, b: Vector, needs_bound: Bool[Array, ""]) -> tuple[Vector, Float[Array, ""]]:
        """Return A⁻¹ b, and the error that an iterative method leaves, if it is needed."""
        if self.uses_gth:
            return self.inverse(b[None], False)[0], jnp.float64(0)
        scaled = (b / (1 + self.deficits))[None]
        x, error = solve_with_error_bound(
            self.chain, scaled, jnp.float64(0), jnp.inf, skips_bound=~needs_bound
        )
        return x[0], error[0]

    def _select_references(self) -> Bool[Array, " S"]:
        """Mark the most visited state of each recurrent class, to keep hitting times short."""
        if self.uses_gth:
            visits, is_reference, is_unique = find_most_visited_state(self.chain, self.state_count)
            return when(~is_unique, lambda _: self._select_per_class(visits), is_reference)
        ones = jnp.ones(self.state_count)
        visits = partial_sums(self.chain.transpose(), ones, ones, _VISIT_STEPS // 2)[1]
        return self._select_per_class(visits)

    def _select_per_class(self, visits: Vector) -> Bool[Array, " S"]:
        followed = self.transitions.follow(self.policy)
        classes = end_components(followed, jnp.ones((self.state_count, 1), bool))
        visits = jnp.where(classes.members, finite(visits), -jnp.inf)
        states = jnp.arange(self.state_count, dtype=jnp.float64)
        candidates = jnp.where(visits == classes.level(visits), states, -1)
        return classes.members & (states == classes.level(candidates))
