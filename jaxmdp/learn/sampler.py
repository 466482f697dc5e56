"""Drawing starts, actions and transitions from one member, each at the cost of one row."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float

from jaxmdp.bellman.problem import pose
from jaxmdp.core.numerics import finite, when
from jaxmdp.core.tables import entry
from jaxmdp.linear.sparse import list_sums
from jaxmdp.models.model import Model
from jaxmdp.models.outcomes import make_reward_reader, read_joined_row
from jaxmdp.models.policy import Deterministic, Policy
from jaxmdp.models.rows import Index

Uniform = Float[Array, ""]
_FAN = 8


def pick(weights: Float[Array, " n"], target: Float[Array, ""]) -> Index:
    """The entry in which the running total passes `target`. It never has a weight of zero."""
    width = -(-len(weights) // _FAN)
    groups = jnp.pad(weights, (0, -len(weights) % width)).reshape(-1, width)
    chosen, passed, before = jnp.int32(0), jnp.zeros_like(target), jnp.zeros_like(target)
    for i, total in enumerate(jnp.unstack(list_sums(groups)[0])):
        reached = (total > 0) & (before <= target)
        chosen, passed = (
            jnp.where(reached, i, chosen),
            jnp.where(reached, before, passed),
        )
        before += total
    return chosen if width == 1 else chosen * width + pick(entry(groups, chosen), target - passed)


class Move(NamedTuple):
    """One transition."""

    reward: Float[Array, ""]
    """To be maximised."""
    discount: Float[Array, ""]
    """0 if the episode has ended."""
    state: Index
    ended: Bool[Array, ""]
    lost: Bool[Array, ""]
    """Whether it ended by a row's missing mass, and so in no state."""


class _Outcome(NamedTuple):
    """The state of a search through the lists of one row."""

    state: Index
    reward: Any
    """None if the model has only expected rewards."""
    left: Float[Array, ""]
    """The uniform number minus the mass of the lists searched."""


class Sampler:
    """A model to act in. Every draw is a function of a uniform number."""

    def __init__(self, model: Model, initial: Float[Array, " S"]) -> None:
        self.model, self.rows = model, model.transitions.rows().indexed()
        self.problem = dataclasses.replace(
            pose(model, None)[0], discount=1 - model.gap.astype(float)
        )
        self._totals = lax.associative_scan(jnp.add, initial.astype(float))
        self._total = self._totals[-1]

    def start(self, uniform: Uniform) -> Index:
        """A first state, by bisection."""
        totals, target = self._totals, uniform * self._total

        def halve(_: Array, ends: tuple[Index, Index]) -> tuple[Index, Index]:
            middle = ends[0] + lax.shift_right_logical(ends[1] - ends[0], jnp.int32(1))
            beyond = entry(totals, middle) <= target
            return jnp.where(beyond, middle + 1, ends[0]), jnp.where(beyond, ends[1], middle)

        ends = jnp.int32(0), jnp.int32(len(totals) - 1)
        return lax.fori_loop(0, (len(totals) - 1).bit_length(), halve, ends)[1]

    def restart(self, over: Bool[Array, ""], state: Index, uniform: Uniform) -> Index:
        """The state or, if the episode is over, a first one."""
        return when(over, lambda _: self.start(uniform), state)

    def proceed(
        self, move: Move, age: Index, length: Index, uniform: Uniform
    ) -> tuple[Index, Index]:
        """The next state and its episode's age. An episode restarts at its end, or at `length`."""
        over = move.ended | (age + 1 >= length)
        return self.restart(over, move.state, uniform), jnp.where(over, 0, age + 1)

    def act(self, policy: Policy | None, state: Index, uniform: Uniform) -> Index:
        """An action from a policy or, without one, any that is allowed."""
        if policy is None:
            allowed = self.allowed(state).astype(float)
            return pick(allowed, uniform * list_sums(allowed)[0])
        if isinstance(policy, Deterministic):
            return entry(policy.actions, state)
        return pick(entry(policy.probs, state).astype(float), uniform)

    def allowed(self, state: Index) -> Bool[Array, " A"]:
        """The actions that can be chosen."""
        return entry(self.problem.rewards, state) > -jnp.inf

    def is_terminal(self, state: Index) -> Bool[Array, ""]:
        """Whether a state ends the episode."""
        terminal = self.model.terminal
        return jnp.array(False) if terminal is None else entry(terminal, state)

    def move(self, state: Index, action: Index, uniform: Uniform) -> Move:
        """A transition. It pays its own reward if the model has one, or else the expected one."""
        read_rewards = make_reward_reader(self.model)

        def read_list(*index: Index) -> Any:
            return *self.rows.read(*index), None if read_rewards is None else read_rewards(*index)

        def search(previous: _Outcome, _: Index, row: Any) -> _Outcome:
            next_states, probs, rewards = row
            probs = finite(probs).astype(float)
            (total,) = list_sums(probs)
            index, is_reached = pick(probs, previous.left), (previous.left >= 0) & (total > 0)
            reward = previous.reward
            if rewards is not None:
                drawn = rewards[0] if len(rewards) == 1 else entry(rewards, index)
                reward = jnp.where(is_reached, drawn.astype(float), reward)
            next_state = jnp.where(is_reached, entry(next_states, index), previous.state)
            return _Outcome(next_state, reward, previous.left - total)

        start = _Outcome(state, None if read_rewards is None else jnp.zeros((), float), uniform)
        following, drawn_reward, left = dataclasses.replace(self.rows, read=read_list).fold_extra(
            state * self.model.num_actions + action,
            1,
            search,
            search(start, action, read_list(state, action)),
        )
        lost, stays = jnp.array(False), self.is_terminal(state)
        if self.model.substochastic:
            lost = (left >= 0) & (entry(self.model.transitions.leak, state, action) > 0) & ~stays
        following = jnp.where(stays, state, following)
        ended = lost | self.is_terminal(following)
        reward = entry(self.problem.rewards, state, action).astype(float)
        if drawn_reward is not None:
            exit_reward = self._draw_exit_reward(state, action, left)
            drawn_reward = self.model.sign * jnp.where(lost, exit_reward, drawn_reward)
            is_present = getattr(self.model.transition_rewards, "is_present", None)
            reward = (
                drawn_reward if is_present is None else jnp.where(is_present, drawn_reward, reward)
            )
        discount = jnp.where(ended, 0, self.problem.discount)
        return Move(jnp.where(stays, 0, reward), discount, following, ended, lost)

    def _draw_exit_reward(self, state: Index, action: Index, left: Uniform) -> Float[Array, ""]:
        """Draw the reward of ending by the missing mass, of which `left` is a uniform share."""
        kept = self.model.transition_rewards
        if kept is None or kept.exit_probs is None or kept.exit_rewards is None:
            return jnp.zeros((), float)
        probs = read_joined_row(kept.exit_probs, state, action)
        return entry(read_joined_row(kept.exit_rewards, state, action), pick(probs, left))
