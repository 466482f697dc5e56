"""The arrays behind an `MDP` or an `MRP`."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from jaxmdp.core.inputs import is_traced
from jaxmdp.core.numerics import ROUNDOFF_64, any_of, finite, join, pair_error
from jaxmdp.core.pytrees import array, pytree, static
from jaxmdp.models.rewards import TransitionRewards
from jaxmdp.models.transitions import Transitions, keeps_label


@pytree
class Model:
    """A batch of decision processes, with methods written for one member.

    A remainder holds what rounding to float32 left out of the number beside it.
    """

    transitions: Transitions
    rewards: Float[Array, "*batch S A"] = array(rank=2)
    reward_remainder: Float[Array, "*batch S A"] | None = array(rank=2)
    reward_error: Float[Array, "*batch S A"] | None = array(rank=2)
    """The rounding that came from averaging rewards over next states."""
    discount: Float[Array, "*batch"] = array(rank=0)
    discount_remainder: Float[Array, "*batch"] | None = array(rank=0)
    mask: Bool[Array, "*batch S A"] | None = array(rank=2)
    terminal: Bool[Array, "*batch S"] | None = array(rank=1)
    leak_range: Float[Array, "*batch 2"] = array(rank=1)
    """The least and the most mass that an active row lacks; NaN for an invalid member."""
    minimize: bool = static()
    substochastic: bool = static()
    """Whether a row may lack any share of its mass, which ends the episode."""
    given_roundoff: float = static()
    """The rounding that the probabilities had when they were given, which is forgiven."""
    temperature: Float[Array, "*batch"] | None = array(rank=0, default=None)
    temperature_remainder: Float[Array, "*batch"] | None = array(rank=0, default=None)
    blur: Float[Array, "*batch"] | None = array(rank=0, default=None)
    """After `widen`, the relative error of each probability."""
    transition_rewards: TransitionRewards | None = None
    """Those that `rewards` is the mean of. `unwrap` omits them, since no solve reads them."""

    @property
    def num_states(self) -> int:
        """S."""
        return self.rewards.shape[-2]

    @property
    def num_actions(self) -> int:
        """A."""
        return self.rewards.shape[-1]

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of every real number in the model."""
        return self.rewards.dtype

    @property
    def sign(self) -> int:
        """The factor that turns rewards or costs into something to maximise."""
        return -1 if self.minimize else 1

    @property
    def gap(self) -> Float[Array, ""]:
        """One minus the discount, to the dtype's full precision."""
        gap = 1 - self.discount
        return gap if self.discount_remainder is None else gap - self.discount_remainder

    @property
    def live(self) -> Bool[Array, " S"]:
        """The states that are not terminal."""
        return jnp.ones(self.num_states, bool) if self.terminal is None else ~self.terminal

    @property
    def allowed(self) -> Bool[Array, "S A"]:
        """The actions that can be chosen. A terminal state that has none gets them all."""
        allowed = self.rewards != -self.sign * jnp.inf
        if self.mask is not None:
            allowed &= self.mask
        if self.terminal is not None:
            allowed |= (self.terminal & ~allowed.any(-1))[:, None]
        return allowed

    @property
    def active(self) -> Bool[Array, "S A"]:
        """The rows whose transitions and rewards count. The others may hold anything."""
        return self.allowed & self.live[:, None]

    @property
    def idle(self) -> Bool[Array, " S"]:
        """The states that nothing leaves and that pay nothing, which are as good as terminal."""
        states = jnp.arange(self.num_states, dtype=jnp.int32)
        stays = keeps_label(self.transitions, states) & (self.rewards == 0)
        return ~any_of(self.allowed & ~stays, 1)

    def lookahead(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        """The discounted value of the next state, or 0 outside the active rows; always finite.

        The values of terminal states must be 0.
        """
        expected = self.transitions.expect(values)
        return jnp.where(self.active, finite(self.discount) * finite(expected), 0)

    def payoffs(self) -> Float[Array, "S A"]:
        """The rewards, or 0 outside the active rows; always finite."""
        return jnp.where(self.active, finite(self.rewards), 0)

    @property
    def needs_widening(self) -> bool:
        """Whether the probabilities are stored, or were given, with less than float64 precision."""
        return self.dtype != jnp.float64 or self.given_roundoff != ROUNDOFF_64

    def expect_in_float64(
        self, values: Float[Array, " S"]
    ) -> tuple[Float[Array, "S A"], Float[Array, ""]]:
        """Compute Σ p v' as the widened model does, and its error per unit of max |v|."""
        return self.transitions.expect_in_float64(values, self.needs_widening)

    def widen(self) -> "Model":
        """The model in float64. What that rounds away shows in its blur and its reward error."""
        if not self.needs_widening:
            return self
        rewards = join(self.rewards, jax.tree.map(finite, self.reward_remainder))
        error = 3 * pair_error(self.dtype) * jnp.abs(finite(rewards))
        soft, transitions = self.temperature is not None, self.transitions.widen()
        return dataclasses.replace(
            self,
            transitions=transitions,
            given_roundoff=ROUNDOFF_64,
            blur=transitions.slack,
            rewards=rewards,
            reward_remainder=None,
            reward_error=join(error, self.reward_error),
            discount=join(self.discount, self.discount_remainder),
            discount_remainder=None,
            temperature=self.exact_temperature if soft else None,
            temperature_remainder=None,
        )

    @property
    def exact_temperature(self) -> Float[Array, ""]:
        """The temperature in float64; 0 if there is none."""
        if self.temperature is None:
            return jnp.zeros((), jnp.float64)
        return join(self.temperature, self.temperature_remainder)

    def without_discount(self) -> "Model":
        """The model with a discount of 1, for the whole batch."""
        ones = jnp.ones(self.discount.shape, self.dtype)
        return dataclasses.replace(self, discount=ones, discount_remainder=None)

    def ending_in(self, states: Bool[Array, "*batch S"]) -> "Model":
        """The model with these states terminal too, for the whole batch."""
        if self.terminal is not None:
            states = jnp.logical_or(*jnp.broadcast_arrays(states, self.terminal))
        return dataclasses.replace(self, terminal=states)


class Discounts(NamedTuple):
    """Which kinds of discount a batch may have. Each kind has its own compiled loop."""

    below_one: bool = True
    one: bool = True

    @classmethod
    def of(cls, discount: Any, remainder: Any = None) -> "Discounts":
        """The kinds among these discounts, or both if those cannot be read."""
        if is_traced((discount, remainder)):
            return cls()
        ones = np.asarray(discount) == 1
        if remainder is not None and ones.any():
            ones &= np.asarray(remainder) == 0
        return cls(not (ones.size and ones.all()), bool(ones.any()))
