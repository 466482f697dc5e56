"""One member's Bellman equation, as a solver sees it."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jaxmdp.bellman.bounds import Contraction, contraction
from jaxmdp.bellman.choice import Choice, best_actions, soft_actions
from jaxmdp.bellman.frame import Frame, first_frame
from jaxmdp.core.numerics import extremes, finite, magnitude, roundoff
from jaxmdp.core.pytrees import pytree
from jaxmdp.linear.chain import Chain
from jaxmdp.models.model import Model
from jaxmdp.models.policy import Deterministic, Policy, Stochastic
from jaxmdp.models.transitions import Transitions


@pytree
class Problem:
    """The equation v = `choose(q_values(v)).values`, for one member.

    Costs, masks and terminal states are already folded in, and a policy to evaluate arrives as a
    problem with one action. The rewards need not be the model's own: see `Frame`.
    """

    transitions: Transitions
    rewards: Float[Array, "S A"]
    """To be maximised; `-inf` for a forbidden action."""
    discount: Float[Array, ""]
    terminal: Bool[Array, " S"] | None
    gap: Float[Array, ""]
    """One minus the discount, to full precision."""
    shift_invariant: Bool[Array, ""]
    """Whether all rows lose alike, so that adding a constant to the values changes no bound."""
    temperature: Float[Array, ""] | None

    @property
    def discounts(self) -> Float[Array, " S"]:
        """The discount, or 0 in a terminal state."""
        discounts = jnp.broadcast_to(self.discount, self.rewards.shape[:1])
        return discounts if self.terminal is None else jnp.where(self.terminal, 0, discounts)

    def q_values(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        """The reward of each action plus the discounted value of where it leads."""
        everywhere = jnp.ones(self.rewards.shape, bool)
        return self.add_rewards(self.transitions.expect_where(values, everywhere))

    def add_rewards(self, expected: Float[Array, "S A"]) -> Float[Array, "S A"]:
        """`q_values`, given the expected value of the next state."""
        discounts = self.discounts[:, None]
        unused = (discounts == 0) | (self.rewards == -jnp.inf)
        return self.rewards + jnp.where(unused, 0, discounts * expected)

    def choose(self, q: Float[Array, "S A"]) -> Choice:
        """The maximum over actions, or the soft maximum if there is a temperature."""
        if self.temperature is None:
            return best_actions(q)
        return soft_actions(q, self.temperature, self.terminal)

    def chain(
        self, policy: Int[Array, " S"] | Float[Array, "S A"], dtype: DTypeLike | None = None
    ) -> Chain:
        """The discounted transitions M of a policy, with `apply(x)` = M x and `solve(b)`."""
        dtype = self.discount.dtype if dtype is None else dtype
        return self.transitions.chain(_as_policy(policy), self.discounts, dtype)

    def following(self, policy: Deterministic) -> "Problem":
        """The problem whose only action is the policy's."""
        transitions, rewards = self.transitions.follow(policy), policy.average(self.rewards)
        return dataclasses.replace(self, transitions=transitions, rewards=rewards[:, None])

    def restricted(self, pick: Callable[[Array], Array]) -> "Problem":
        """The problem with only some states' rewards, fit only for `add_rewards` and `choose`."""
        rewards, terminal = jax.tree.map(pick, (self.rewards, self.terminal))
        return dataclasses.replace(self, rewards=rewards, terminal=terminal)

    def most_caught_up(self, change: Float[Array, " S"]) -> Float[Array, ""]:
        """The most that one action can gain on another when the values change by this much."""
        low, high = extremes(change)
        size = jnp.maximum(-low, high)
        span = jnp.where(
            self.shift_invariant, high - low, jnp.maximum(high, 0) - jnp.minimum(low, 0)
        )
        # Rows may sum to a little more than 1, and the change is rounded.
        return 1.001 * span + 4 * roundoff(change.dtype) * size

    def remove_constant(self, backup: "Backup") -> tuple[Float[Array, " S"], Float[Array, ""]]:
        """The residual after a shift of all values, which sweeps are slowest to find; the shift."""
        leak = _as_policy(backup.policy).average(self.transitions.leak)
        losses = jnp.where(self.discounts == 0, 1, self.gap + self.discounts * leak)
        shift = jnp.clip(0, backup.lowest, backup.highest) / magnitude(losses)
        # Where the bound does not need the shift, leaving it out keeps the values' rounding small.
        return backup.residual - shift * losses, jnp.where(self.shift_invariant, 0, shift)


@pytree
class Backup:
    """One application of the Bellman operator to a solver's latest values."""

    values: Float[Array, " S"]
    """The values that were backed up."""
    q: Float[Array, "S A"]
    """Their action values. An action that cannot be the best may show only an upper bound."""
    improved: Float[Array, " S"]
    """The best `q` of each state, or the soft maximum."""
    policy: Int[Array, " S"] | Float[Array, "S A"]
    """The first action that attains it, or the probabilities that do."""
    lowest: Float[Array, ""]
    """The smallest residual."""
    highest: Float[Array, ""]
    """The largest residual."""
    bound: Float[Array, ""]
    """The error bound that this backup proves."""
    goal: Float[Array, ""]
    """The span of the residual below which more accuracy is wasted."""

    @property
    def residual(self) -> Float[Array, " S"]:
        """`improved - values`."""
        return self.improved - self.values

    def accuracy(self, b: Float[Array, " S"]) -> Float[Array, ""]:
        """The residual, relative to `b`, at which a solve of (I - M) x = b meets `goal`."""
        return finite(self.goal / 4 / magnitude(b))


def pose(
    model: Model, policy: Policy | None, by_row: bool = False
) -> tuple[Problem, Frame, Contraction]:
    """The equation of a model's optimal values, or of a policy's, in the model's own frame."""
    transitions = model.transitions.condensed()
    transitions = transitions if policy is None else transitions.follow(policy)
    frame = first_frame(model, policy, by_row)
    limits = contraction(model, policy, transitions.slack)
    soft = policy is None and model.temperature is not None
    problem = Problem(
        transitions,
        frame.rewards,
        model.discount,
        model.terminal,
        model.gap,
        shift_invariant=limits.uniform,
        temperature=model.exact_temperature if soft else None,
    )
    return problem, frame, limits


def _as_policy(policy: Int[Array, " S"] | Float[Array, "S A"]) -> Policy:
    return Deterministic(policy) if policy.ndim == 1 else Stochastic.whole(policy)
