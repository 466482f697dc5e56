"""The compiled part of building a model."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool

from jaxmdp.core.inputs import Pair, given_roundoff
from jaxmdp.core.numerics import row_sums
from jaxmdp.core.pytrees import PerTransition, Shape, vectorize
from jaxmdp.core.remainders import request_remainder
from jaxmdp.models.computed import Computed
from jaxmdp.models.dense import Dense
from jaxmdp.models.listed import Listed
from jaxmdp.models.model import Model
from jaxmdp.models.pattern import Pattern
from jaxmdp.models.rewards import TransitionRewards, average_rewards
from jaxmdp.models.step import Outcomes, Step
from jaxmdp.models.transitions import Transitions
from jaxmdp.models.validation import check_model

# Transitions, the reward of each state and action, its error, and the rewards that it averages.
Measured = tuple[Transitions, Pair, Array | None, TransitionRewards | None]


@dataclasses.dataclass(frozen=True)
class FromArrays:
    """Measures stored transitions."""

    reward_form: str
    given_roundoff: float
    differentiable: bool
    """False for concrete arrays, which spares the rewards a second average."""

    def __call__(
        self, pattern: Pattern | None, probs: Pair, rewards: Pair, *, substochastic: bool
    ) -> Measured:
        """Measure each row, and bring the rewards to one for each state and action."""
        stored: Dense | Listed
        if pattern is None:
            stored = Dense.measured(*probs, self.given_roundoff)
        else:
            stored = Listed.measured(pattern, *probs, self.given_roundoff)
        if self.reward_form == "transition_rewards":
            average = functools.partial(self._average, substochastic)
            table = PerTransition(*rewards)
            return stored, *vectorize(average, stored, table), TransitionRewards(table)
        if self.reward_form == "state_rewards":
            actions = stored.leak.shape[-1]
            rewards = jax.tree.map(lambda r: jnp.repeat(r[..., None], actions, -1), rewards)
        return stored, rewards, None, None

    def _average(
        self, substochastic: bool, stored: Dense | Listed, rewards: PerTransition
    ) -> tuple[Pair, Array]:
        sums = stored.pattern.row_sums if isinstance(stored, Listed) else row_sums
        probs, paid = (stored.probs, stored.remainder), (rewards.value, rewards.remainder)
        return average_rewards(probs, paid, stored.leak, substochastic, sums, self.differentiable)


@dataclasses.dataclass(frozen=True)
class FromStep:
    """Measures transitions that are not stored."""

    step: Step

    @property
    def given_roundoff(self) -> float:
        """The rounding of the probabilities."""
        return given_roundoff(self.step.prob_dtype)

    def __call__(self, operands: tuple[Array, ...], *, substochastic: bool) -> Measured:
        """Measure each row, and average its rewards."""
        return *Computed.measured(self.step, operands, substochastic), None


@functools.partial(jax.jit, static_argnums=0)
def store_outcomes(step: Step, operands: tuple[Array, ...]) -> Outcomes:
    """Every outcome of a step."""
    return step.map_states(
        lambda states: step(operands, states, step.every_action), step.num_actions
    )


@dataclasses.dataclass(frozen=True)
class Assembly:
    """Puts a model together from what its source measures."""

    source: FromArrays | FromStep
    batch: Shape
    minimize: bool
    substochastic: bool

    def __call__(
        self, arrays: tuple[Any, ...], discount: Pair, mask: Array | None, terminal: Array | None
    ) -> tuple[Model, Bool[Array, "*batch"]]:
        """The model, and which members are valid."""
        transitions, rewards, error, transition_rewards = self.source(
            *arrays, substochastic=self.substochastic
        )
        dtype = rewards[0].dtype
        if dtype == jnp.float32 and discount[1] is None:
            # One structure for every kind of discount, so that changing kind does not recompile.
            discount = discount[0], request_remainder(discount[0])
        # With a discount per member, `vmap` can map over the model itself.
        gamma, rest = jax.tree.map(lambda part: jnp.broadcast_to(part, self.batch), discount)
        model = Model(
            transitions,
            *rewards,
            error,
            gamma,
            rest,
            mask,
            terminal,
            leak_range=jnp.zeros(2, dtype),
            minimize=self.minimize,
            substochastic=self.substochastic,
            given_roundoff=self.source.given_roundoff,
            transition_rewards=transition_rewards,
        )
        leak_range = vectorize(check_model, model)
        return dataclasses.replace(model, leak_range=leak_range), ~jnp.isnan(leak_range[..., 0])
