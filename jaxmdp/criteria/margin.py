"""The bound on an undiscounted value. docs/bounds.md has the proof.

If every step earned a small bonus, the values would be higher by a margin. One backup then shows
that the exact values lie within that margin of the estimate.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxmdp.bellman.choice import best_actions
from jaxmdp.core.numerics import any_of, extremes, magnitude, when
from jaxmdp.criteria.episodes import Episodes, Estimate
from jaxmdp.criteria.plateaus import Plateaus
from jaxmdp.criteria.rounds import Scalar, select_tree

# The bonus, in units of the residual.
BONUS = 4
# One solve is accurate for the states whose scale is at least this fraction of the largest.
_SCALE_WINDOW = 2.0**-20
_MAX_LIFTS = 16


class Search(NamedTuple):
    """The state of the iterative refinement of a local estimate's margin."""

    margin: Float[Array, " S"]
    previous_residual: Scalar
    """The residual that the previous round corrected."""
    is_lifting: Bool[Array, ""]
    """Whether the next round solves for the plateaus' levels, which other rounds hold fixed."""
    lift_count: Int[Array, ""]

    @classmethod
    def create_initial(cls, num_states: int) -> "Search":
        """Create the search that starts from a margin of 0."""
        return cls(jnp.zeros(num_states), jnp.float64(jnp.inf), jnp.array(False), jnp.int32(0))


class MarginProblem(NamedTuple):
    """One round of a search. The margin is `base` plus the values of `rewards`."""

    base: Float[Array, " S"]
    rewards: Float[Array, "S A"]
    fixed: Bool[Array, " S"]
    residual: Scalar
    goal: Scalar
    plateaus: Plateaus


class Proof(NamedTuple):
    """The outcome of checking a margin."""

    holds: Bool[Array, ""]
    holds_off_plateaus: Bool[Array, ""]
    """Whether the inequalities hold in every state that is not on a plateau."""
    is_exact: Bool[Array, ""]
    margin: Float[Array, " S"]
    """The margin without the constant that `widest` includes."""
    widest: Scalar
    decision: Int[Array, " S"] | Float[Array, "S A"]
    """The policy behind the lower bound, with -1 where it heads for its component's way out."""
    resting: Bool[Array, " S"]


class Margin(NamedTuple):
    """The construction and the check of one estimate's margin."""

    episodes: Episodes
    estimate: Estimate
    unit: Scalar
    """At least the residual."""
    tol: Scalar

    def build_problem(self, search: Search, flatness: Scalar, is_needed: Array) -> MarginProblem:
        """Build the next round. Values within `flatness` of each other can form a plateau."""
        episodes, estimate = self.episodes, self.estimate
        rewards = estimate.advantages + BONUS * self.unit + 2 * estimate.row_errors
        problem = MarginProblem(
            base=jnp.zeros_like(search.margin),
            rewards=jnp.where(episodes.internal, 0, rewards),
            fixed=~episodes.live,
            residual=self.unit,
            goal=self.unit,
            plateaus=Plateaus.create_empty(episodes),
        )
        is_local = is_needed & estimate.is_local
        return when(is_local, lambda _: self._build_local_problem(search, flatness), problem)

    def _build_local_problem(self, search: Search, flatness: Scalar) -> MarginProblem:
        episodes, estimate, weights = self.episodes, self.estimate, self.estimate.norm.weights
        plateaus = when(
            estimate.cautious,
            lambda _: Plateaus.from_estimate(episodes, estimate, flatness),
            Plateaus.create_empty(episodes),
        )
        base, units = plateaus.raise_margin(search.margin), self.unit * weights
        change, change_errors = self._compute_change(base, plateaus)
        violations = estimate.advantages + change + 2 * (estimate.advantage_errors + change_errors)
        rewards = violations + BONUS * units[:, None]
        residuals = episodes.best_of(episodes.choose(rewards).values, jnp.float64(0))
        residuals = jnp.where(episodes.live & ~plateaus.members, residuals, 0)
        # The rounding noise of states with large scales would hide the residuals of the others.
        noise = jnp.where(jnp.abs(residuals) <= units / 2, residuals, 0)
        remaining = jnp.abs(residuals - noise)
        _, residual, _, weighted_residual = extremes(remaining, remaining / weights)
        is_deferred = weighted_residual * weights < _SCALE_WINDOW * residual
        fixed = ~episodes.live | (~search.is_lifting & (plateaus.members | is_deferred))
        rewards = jnp.where(
            search.is_lifting,
            plateaus.compute_lift_rewards(episodes, violations, rewards),
            jnp.where(episodes.internal, 0, rewards - noise[:, None]),
        )
        rewards = jnp.where(fixed[:, None] & (rewards > -jnp.inf), 0, rewards)
        goal = extremes(jnp.where(fixed, self.unit, units))[0] / 4
        return MarginProblem(base, rewards, fixed, residual, goal, plateaus)

    def guess(self) -> Float[Array, " S"]:
        """Where every good action costs, or every one pays, the values measure the steps left."""
        episodes, estimate = self.episodes, self.estimate
        bonus, rewards = 2 * BONUS * (self.unit + estimate.error), episodes.rounds.frame.rewards
        good = (estimate.advantages > -bonus) & ~episodes.internal & episodes.live[:, None]
        ends = jnp.where(good, rewards, jnp.inf), jnp.where(good, rewards, -jnp.inf)
        least, _, _, most = extremes(*ends, axes=2)
        factor = jnp.where(most < 0, bonus / most, jnp.where(least > 0, bonus / least, 0))
        usable = (jnp.abs(factor) * estimate.size < self.tol / 2) & ~estimate.is_local
        return jnp.where(usable, factor, 0) * estimate.values

    def check(self, problem: MarginProblem, correction: Float[Array, " S"]) -> Proof:
        """Whether the exact values lie within about this margin of the estimate."""
        episodes, estimate, values = self.episodes, self.estimate, self.estimate.values
        plateaus, norm = problem.plateaus, estimate.norm
        unpadded = episodes.components.level(jnp.maximum(problem.base + correction, 0))
        unpadded = when(any_of(plateaus.members), plateaus.raise_margin, unpadded)
        # Values that are exactly zero need no margin, and any greedy policy earns them.
        is_exact = when(estimate.size == 0, lambda _: estimate.exactly_zero, jnp.array(False))
        unpadded = jnp.where(episodes.live & ~is_exact, unpadded, 0)
        pad = jnp.where(is_exact, 0, 2 * estimate.residual * norm.min_weight)
        margin = jnp.where(episodes.live, unpadded + pad, 0)
        change, change_errors = self._compute_change(margin, plateaus)
        errors = estimate.advantage_errors
        rest_errors = episodes.rounds.rounding(jnp.abs(estimate.offset) + margin) + plateaus.error

        high = estimate.advantages + change + (errors + change_errors)
        high = episodes.choose(jnp.where(plateaus.flat_rows, -jnp.inf, high)).values
        above = episodes.best_of(high, rest_errors - values - margin)

        # A cautious estimate needs no margin beneath it.
        fall = jnp.where(estimate.cautious, pad, margin)
        loss = jnp.where(estimate.cautious, 0, change + change_errors)
        low = episodes.choose(estimate.advantages - loss - errors)
        exits = episodes.components.level(low.values)
        rest = fall - values - episodes.rounds.rounding(jnp.abs(estimate.offset) + fall)
        resting = episodes.may_rest & ~(exits > rest)
        below = jnp.where(resting, rest, exits)

        fails = episodes.live & ~((above < 0) & (below > 0)) & ~is_exact
        holds, holds_off_plateaus = ~any_of(fails), ~any_of(fails & ~plateaus.members)
        outcome = holds, holds_off_plateaus, is_exact, unpadded, magnitude(margin)
        if low.logs is not None:
            return Proof(*outcome, low.logs, resting)
        stay = best_actions(episodes.internal.astype(jnp.float32)).policy
        decision = jnp.where(resting, stay, jnp.where(low.values == exits, low.policy, -1))
        return Proof(*outcome, decision, resting)

    def update_search(
        self, search: Search, problem: MarginProblem, proof: Proof, width: Scalar, finished: Array
    ) -> tuple[Search, Bool[Array, ""]]:
        """Return the search after a round, and whether it continues instead of starting over.

        `width` is the norm of the margin, and `finished` is whether the solver met its goal.
        """
        estimate = self.estimate
        diverges = estimate.cautious & ~(width < jnp.maximum(self.tol, 2**-20 * estimate.size))
        lifts = proof.holds_off_plateaus & ~search.is_lifting
        makes_progress = search.is_lifting | (problem.residual < search.previous_residual / 4)
        continues = jnp.where(lifts, search.lift_count < _MAX_LIFTS, makes_progress) & ~diverges
        # Any lift is of use, but another unfinished round is repeated with more steps.
        repeats = ~finished & ~search.is_lifting & ~lifts
        continues = estimate.is_local & ~proof.holds & (continues | repeats)
        refined = Search(
            margin=proof.margin,
            previous_residual=jnp.where(search.is_lifting, jnp.inf, problem.residual),
            is_lifting=lifts,
            lift_count=search.lift_count + lifts,
        )
        initial = Search.create_initial(len(search.margin))
        return select_tree(continues, select_tree(repeats, search, refined), initial), continues

    def _compute_change(
        self, margin: Float[Array, " S"], plateaus: Plateaus
    ) -> tuple[Float[Array, "S A"], Float[Array, "S A"]]:
        """Compute P x - x for a non-negative margin x, and its error."""
        episodes = self.episodes
        expected = episodes.compute_expected_magnitudes(margin)
        errors = episodes.rounds.rounding(expected + margin[:, None]) + plateaus.error
        # The advantages' errors allow for underflow with a margin of up to |values|.
        excess = magnitude(jnp.maximum(margin - jnp.abs(self.estimate.values), 0))
        return expected - margin[:, None], errors + episodes.underflow_error * excess
