"""The undiscounted Bellman equation, with each free component merged into one state.

A free component is a set of states that the process can roam for ever on rewards of exactly zero.
Roaming changes nothing, so the set acts as one state. Its actions are all the other actions of its
members, and resting there for ever.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxmdp.bellman.choice import Choice, best_actions
from jaxmdp.bellman.components import end_components, has_closed_set
from jaxmdp.bellman.frame import Frame
from jaxmdp.bellman.support import Support
from jaxmdp.core.numerics import any_of, extremes, finite, magnitude, when
from jaxmdp.criteria.loop import Options
from jaxmdp.criteria.rounds import Rounds, Scalar
from jaxmdp.models.model import Model
from jaxmdp.models.policy import Policy

# Far below any reward, and far above underflow.
_SPECK = 1e-200
# A model whose nonzero rewards are within this factor of each other has a single scale.
SINGLE_SCALE_RATIO = 2.0**7
_RESOLUTION = 2.0**-88
_MIN_WEIGHT = 2.0**-1020


class Norm(NamedTuple):
    """The weighted maximum norm max |x| / `weights`, and error terms measured in it."""

    weights: Float[Array, " S"]
    """Each state's scale over the largest. All are 1 unless the estimate `is_local`."""
    min_weight: Scalar
    rounding_errors: Float[Array, "S A"]
    """The errors of the advantages that a new frame reduces. They are not weighted."""
    rounding: Scalar
    frame_error: Scalar
    resolution: Scalar
    """The smallest change that the sum of the frame's origin and an offset resolves."""
    unweighted_frame_error: Scalar


class Estimate(NamedTuple):
    """Values that are level on each component, and how far they are from the equation."""

    frame: Frame
    offset: Float[Array, " S"]
    """The values as seen from the frame's origin."""
    advantages: Float[Array, "S A"]
    cautious: Bool[Array, ""]
    """Whether each step pays a toll, so that the values sought are themselves a lower bound."""
    is_local: Bool[Array, ""]
    """Whether each state's errors come from its greedy actions and are relative to its scale."""
    norm: Norm
    residuals: Float[Array, " S"]
    residual: Scalar
    """The norm of `residuals`, with its rounding."""
    size: Scalar

    @property
    def values(self) -> Float[Array, " S"]:
        """The values, rounded."""
        return self.frame.anchor + self.frame.level + self.offset

    @property
    def row_errors(self) -> Float[Array, "S A"]:
        """The errors of the advantages that no new frame removes."""
        return jnp.asarray(self.frame.row_errors)

    @property
    def advantage_errors(self) -> Float[Array, "S A"]:
        """The total error of each advantage."""
        return self.row_errors + self.norm.rounding_errors

    @property
    def error(self) -> Scalar:
        """The norm of the errors of the advantages that are near zero."""
        return self.norm.rounding + self.norm.frame_error

    @property
    def floor(self) -> Scalar:
        """The least residual to aim for. The largest errors may lie where few visits do."""
        # Plateaus are detected by comparing values, so the tolls must hardly change those.
        fraction = jnp.where(self.cautious, 2.0**-36, 2.0**-20)
        return fraction * self.norm.frame_error + self.norm.resolution + _SPECK

    @property
    def at_floor(self) -> Bool[Array, ""]:
        """Whether better values would be of no use."""
        return self.residual <= 4 * self.floor

    @property
    def tolls(self) -> Float[Array, "S A"]:
        """What each step pays."""
        tolls = 16 * self.floor * self.norm.weights[:, None] + 2 * self.row_errors
        return jnp.where(self.cautious, tolls, 0)

    @property
    def exactly_zero(self) -> Bool[Array, ""]:
        """Whether values of zero solve the equation, with no rounding at all."""
        best = extremes(self.advantages + self.row_errors)[1]
        return (self.size == 0) & ~any_of((best != 0) | (self.residuals != 0) | (self.offset != 0))

    def find_converged_states(self, goal: Scalar) -> Bool[Array, " S"]:
        """Find the states of a local estimate whose residuals are too small to correct."""
        threshold = jnp.maximum(goal / 4, self.norm.rounding) * self.norm.weights
        return self.is_local & (jnp.abs(self.residuals) <= threshold)

    def compute_remaining_residual(self, goal: Scalar) -> Scalar:
        """Compute the largest unweighted residual among the states that have not converged."""
        remaining = magnitude(jnp.where(self.find_converged_states(goal), 0, self.residuals))
        return jnp.where(self.is_local, remaining, self.residual)


class Episodes:
    """One member's equation in float64, for its optimal values or for those of a policy."""

    def __init__(self, given: Model, given_policy: Policy | None, options: Options) -> None:
        model, policy = given.widen(), None if given_policy is None else given_policy.exact()
        transitions = model.transitions if policy is None else model.transitions.follow(policy)
        self.support = Support.from_model(given, given_policy)
        self.free = _pays_nothing(model, self.support.actions)
        self.free &= model.live[:, None] & (transitions.leak == 0)
        self.components = end_components(transitions, self.free)
        internal = self.components.internal
        exits = model.allowed & ~internal if policy is None else ~internal
        has_exit = self.components.level(any_of(exits, 1).astype(float)) > 0
        self.rounds = Rounds(model.ending_in(~has_exit), policy, options, by_row=True)
        self.transitions, self.live = self.rounds.problem.transitions, self.rounds.model.live
        self.internal = internal & self.live[:, None]
        self.may_rest = self.components.members & self.live
        # With a temperature, any choice in a component earns entropy without end.
        choices = self.components.members & (model.allowed.sum(-1) > 1)
        self.free_entropy = any_of(choices) & (policy is None and model.temperature is not None)

        def has_exit_row(_: Array) -> Array:
            return any_of(internal & ~self.support.find_closed_rows(self.components.labels))

        self.has_underflowed_exit = when(any_of(internal), has_exit_row, jnp.array(False))
        self.underflow_error = 4 * given.num_states * float(jnp.finfo(given.dtype).tiny)
        rewards = finite(self.rounds.frame.rewards)
        ends = extremes(jnp.where(rewards == 0, 1, jnp.abs(rewards)), rewards, axes=2)
        # The cap of 1 gives a scale to the zero values of a model whose only reward is a penalty.
        self.min_scale, self.max_reward = jnp.minimum(ends[0], 1), ends[3]
        self.has_single_scale = (
            jnp.maximum(-ends[2], ends[3]) <= SINGLE_SCALE_RATIO * self.min_scale
        )

    def choose(self, q: Float[Array, "S A"]) -> Choice:
        """The best action that is not internal."""
        return self.rounds.problem.choose(jnp.where(self.internal, -jnp.inf, q))

    def best_of(self, exits: Float[Array, " S"], resting: Array) -> Float[Array, " S"]:
        """The better of a component's best way out, and of resting in it."""
        best = self.components.level(exits)
        return jnp.where(self.may_rest, jnp.maximum(best, resting), best)

    def level(self, frame: Frame, offset: Float[Array, " S"]) -> Float[Array, " S"]:
        """Values raised to one level on each component, and to what resting there earns."""
        offset = jnp.where(self.live, self.components.level(offset), 0)
        return jnp.where(self.may_rest, jnp.maximum(offset, -frame.anchor - frame.level), offset)

    def measure(
        self,
        frame: Frame,
        offset: Float[Array, " S"] | None,
        cautious: Bool[Array, ""],
        is_local: Bool[Array, ""] | None = None,
    ) -> Estimate:
        """Back up values, or the frame's origin. Both must be level on each component."""
        advantages = self.rounds.advantages(frame.rewards, offset)
        offset = jnp.zeros_like(frame.anchor) if offset is None else offset
        values = frame.anchor + frame.level + offset
        ends = extremes(offset, values, frame.anchor)
        reach, size, anchor = (jnp.maximum(-ends[i], ends[i + 1]) for i in (0, 2, 4))
        rounding = self.rounds.rounding(reach) + self.underflow_error * size
        norm = Norm(
            weights=jnp.ones_like(offset),
            min_weight=jnp.float64(1),
            rounding_errors=jnp.full_like(advantages, rounding),
            rounding=rounding,
            frame_error=frame.error,
            resolution=_RESOLUTION * (anchor + jnp.abs(frame.level)),
            unweighted_frame_error=frame.error,
        )
        is_weighted = jnp.array(False) if is_local is None else is_local
        found = Estimate(frame, offset, advantages, cautious, is_weighted, norm, offset, size, size)
        if is_local is not None:
            norm = when(is_local, lambda _: self._compute_local_norm(found), norm)
            found = found._replace(norm=norm)
        best = self.best_of(self.choose(advantages - found.tolls).values, -values)
        residuals = jnp.where(self.live, best, 0)
        residual = magnitude(residuals / norm.weights)
        rounding = self.rounds.rounding(residual)
        norm = norm._replace(
            rounding=norm.rounding + rounding,
            rounding_errors=norm.rounding_errors + jnp.where(is_weighted, 0, rounding),
        )
        residual += norm.rounding + found.floor
        return found._replace(norm=norm, residuals=residuals, residual=residual)

    def compute_expected_magnitudes(self, vector: Float[Array, " S"]) -> Float[Array, "S A"]:
        """Compute P |vector|, which is 0 for forbidden actions and terminal states."""
        problem = self.rounds.problem
        everywhere = jnp.ones(problem.rewards.shape, bool)
        expected = self.transitions.expect_where(jnp.abs(vector), everywhere)
        return jnp.where(self.live[:, None] & (problem.rewards > -jnp.inf), expected, 0)

    def _compute_local_norm(self, estimate: Estimate) -> Norm:
        """Compute each state's scale and errors from its greedy actions alone."""
        offset, values, advantages = estimate.offset, estimate.values, estimate.advantages
        vectors = jnp.stack([offset, values])
        next_offsets, next_values = lax.map(self.compute_expected_magnitudes, vectors)
        terms = next_offsets + jnp.abs(offset)[:, None] + jnp.abs(finite(advantages))
        # Probabilities that underflow have absolute errors, which the largest successor multiplies.
        underflow = self.underflow_error * self.support.bound_max_magnitude(values)
        rounding_errors = jnp.where(self.live[:, None], self.rounds.rounding(terms) + underflow, 0)

        exits = jnp.where(self.internal, -jnp.inf, advantages)
        best = self.best_of(best_actions(exits).values, -values)
        tables = next_values, estimate.row_errors, rounding_errors
        greedy_tables = (jnp.where(exits >= best[:, None], table, 0) for table in tables)
        next_scales, errors, rounding = extremes(*greedy_tables)[1::2]
        rounding = jnp.maximum(rounding, self.rounds.rounding(jnp.abs(offset)))
        # Each numerator of the norm is part of the scale, so that no quotient overflows.
        scales = jnp.maximum(jnp.abs(values), next_scales)
        scales = jnp.maximum(scales, jnp.maximum(jnp.abs(best), rounding))
        # Rewards that cancel leave an error but no value.
        scales = jnp.maximum(scales, jnp.maximum(2.0**40 * errors, self.min_scale))
        weights = jnp.maximum(self.components.level(scales) / magnitude(scales), _MIN_WEIGHT)
        resolution = _RESOLUTION * (jnp.abs(estimate.frame.anchor) + jnp.abs(estimate.frame.level))
        maxima = extremes(rounding / weights, errors / weights, resolution / weights, errors)[1::2]
        return Norm(weights, extremes(weights)[0], rounding_errors, *maxima)

    def has_cycle(
        self, estimate: Estimate, gains: Float[Array, "S A"], limit: Int[Array, ""]
    ) -> Bool[Array, ""]:
        """Whether the process can go on for ever, with more than `gains` at each counted step."""

        def holds(staying: Array) -> Array:
            best = self.choose(jnp.where(staying, estimate.advantages - gains, -jnp.inf)).values
            return self.live & (self.components.level(best) > 0)

        return has_closed_set(self.transitions, holds, limit)

    def has_trap(self, estimate: Estimate, limit: Int[Array, ""]) -> Bool[Array, ""]:
        """Whether there are states that no action leaves, and where every action loses."""
        losing = self.choose(estimate.advantages + 2 * estimate.advantage_errors).values < 0
        losing &= self.live & ~self.may_rest

        def holds(staying: Array) -> Array:
            return losing & ~any_of((estimate.advantages > -jnp.inf) & ~staying, 1)

        return has_closed_set(self.transitions, holds, limit)


def _pays_nothing(model: Model, chosen: Bool[Array, "S A"] | None) -> Bool[Array, "S A"]:
    free = model.rewards == 0
    if model.reward_error is not None:
        free &= model.reward_error == 0
    if chosen is None:
        return free & model.allowed
    earns_entropy = (chosen.sum(-1) > 1) & (model.temperature is not None)
    return ~(any_of(chosen & ~free, 1) | earns_entropy)[:, None]
