"""Transitions computed whenever they are needed."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jaxmdp.core.blocks import blocks
from jaxmdp.core.inputs import Pair, given_roundoff
from jaxmdp.core.numerics import finite, row_sums, take
from jaxmdp.core.pytrees import array, pytree, static, vectorize
from jaxmdp.linear.band_search import guess_band
from jaxmdp.linear.chain import Chain
from jaxmdp.linear.implicit import ImplicitChain
from jaxmdp.linear.sparse import gather_sums, scatter_add
from jaxmdp.models.distributions import (
    apply_row_scale,
    measure_rows,
    scale_rows,
    support_range,
    unscale_tangent,
    widened_slack,
)
from jaxmdp.models.drift import Drift, DriftSums, grid_unit
from jaxmdp.models.listed import expect_lists
from jaxmdp.models.pattern import Pattern
from jaxmdp.models.policy import (
    Deterministic,
    Policy,
    Stochastic,
    exact_mass,
    mixed_rounding,
    rescaling,
)
from jaxmdp.models.rewards import average_rewards
from jaxmdp.models.rows import Rows, Successors
from jaxmdp.models.sparse import Sparse
from jaxmdp.models.step import Step
from jaxmdp.models.transitions import Skips, expect_lists_in_float64, skips_in_lists

# A policy's chain is swept many times, so it is stored if it takes no more than this.
_CHAIN_BYTES = 3 * 2**29


@pytree
class Computed:
    """`Transitions` from a `Step`."""

    operands: tuple[Array, ...] = array(rank=1)
    leak: Float[Array, "*batch S A"] = array(rank=2)
    slack: Float[Array, "*batch"] = array(rank=0)
    policy: Policy | None
    """If set, the only action is to follow it."""
    absorbing: Bool[Array, "*batch S"] | None = array(rank=1)
    rescaled: Bool[Array, "*batch S A"] | None = array(rank=2)
    """The rows to divide by their sums. With one column, those of the policy."""
    step: Step = static()
    row_scale: Float[Array, "*batch S A"] | None = array(rank=2, default=None)
    """For the rows of `step`, also where a policy is set."""

    kind = "function"

    @classmethod
    def measured(
        cls, step: Step, operands: tuple[Array, ...], substochastic: bool
    ) -> tuple["Computed", Pair, Array]:
        """In one pass: the transitions, the mean rewards, and the error of those."""

        def measure(states: Array) -> Any:
            probs, next_states, rewards = step(operands, states, step.every_action)
            exists = (next_states >= 0) & (next_states < step.num_states)
            leak, slack = measure_rows(
                probs, None, given_roundoff(step.prob_dtype), 1, True, usable=exists
            )
            return (
                leak,
                slack,
                *average_rewards((probs, None), (rewards, None), leak, substochastic),
            )

        leak, slack, rewards, error = step.map_states(measure, step.num_actions)
        return cls(operands, leak, slack.max(), None, None, None, step), rewards, error

    @property
    def size(self) -> int:
        """The number of probabilities in one member."""
        return self.step.num_states * self._actions_read * self.step.num_events

    @property
    def scratch(self) -> int:
        """At most as many as if the transitions were stored."""
        return 2 * self.size + 8 * self.step.num_states * (self.step.num_actions + 3)

    @property
    def skips(self) -> Skips:
        """Whole states."""
        return skips_in_lists(self)

    @property
    def step_cost(self) -> int:
        """The time of a step, in sweeps of a stored chain."""
        return 6 * (self._actions_read + 1)

    def as_given(self, with_actions: bool) -> Sparse:
        """A `Sparse` of every transition."""
        tables = vectorize(lambda member: member._map(lambda _, *lists: lists), self._unscaled)
        return Sparse(*(table if with_actions else table[..., 0, :] for table in tables[::-1]))

    def in_place(self) -> "Computed":
        """The same batch, which holds nothing large."""
        return self

    def condensed(self) -> "Computed":
        """The same transitions."""
        return self

    def expect(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        """Σ p v'."""
        return self._map(lambda _, probs, next_states: expect_lists(probs, values, next_states))

    def expect_where(
        self, values: Float[Array, " S"], wanted: Bool[Array, "S A"]
    ) -> Float[Array, "S A"]:
        """Σ p v' for every row, summed in float64."""
        return self.expect(values.astype(jnp.float64)).astype(values.dtype)

    expect_in_float64 = expect_lists_in_float64

    def drift(self, values: Float[Array, " S"]) -> Drift:
        """Σ p (v' - v)."""
        unit = grid_unit(values)

        def block(states: Array, probs: Array, next_states: Array) -> Drift:
            rises = take(values, next_states) - take(values, states)[:, None, None]
            sums = DriftSums.of(probs.astype(jnp.float64), rises, unit)
            return sums.drift(unit, take(self.leak, states))

        return self._unscaled._map(block)

    def successor_range(
        self, labels: Int[Array, " S"]
    ) -> tuple[Int[Array, "S A"], Int[Array, "S A"]]:
        """The least and the greatest label among the states that each row can lead to."""
        return self._map(lambda _, probs, to: support_range(probs, take(labels, to)))

    def widen(self) -> "Computed":
        """The transitions in float64, with remainders added and rounded rows rescaled."""
        return dataclasses.replace(
            self,
            slack=widened_slack(self._actions_read * self.step.num_events),
            rescaled=self.leak == 0,
            step=dataclasses.replace(self.step, dtype=np.dtype(np.float64)),
        )

    def follow(self, policy: Policy) -> "Computed":
        """The transitions under a policy, as those of a model with one action."""
        if self.policy is not None:
            return self
        leak, slack = mixed_rounding(policy, self.leak, self.slack)
        return dataclasses.replace(self, leak=leak, slack=slack, policy=policy)

    def absorb(self, states: Bool[Array, " S"]) -> "Computed":
        """The transitions with every action of these states leading back to them."""
        leak = jnp.where(states[:, None], 0, self.leak)
        return dataclasses.replace(self, leak=leak, absorbing=states)

    def chain(self, policy: Policy, scale: Float[Array, " S"], dtype: DTypeLike) -> Chain:
        """The chain of a policy, with each row times its scale."""
        return self.follow(policy)._chain(lambda states, _: take(scale, states), dtype)

    def exact_chain(self, policy: Policy, scale: Float[Array, " S"]) -> Chain:
        """The same in float64, with rounded rows rescaled."""
        policy = policy.exact()
        mass = exact_mass(policy, self.leak, self.step.dtype)

        def rescale(states: Array, probs: Array) -> Array:
            (sums,) = row_sums(probs.astype(jnp.float64))
            return take(scale, states) * rescaling(take(mass, states), sums)

        return self.follow(policy)._unscaled._chain(rescale, jnp.float64)

    def rows(self) -> Rows:
        """Lists that are computed when they are read."""

        def read(state: Array, action: Array | None = None) -> Successors:
            chosen = None if action is None or self.policy is not None else action[None, None]
            probs, next_states = (table[0] for table in self._lists(state[None], chosen))
            return (next_states, probs) if action is None else (next_states[0], probs[0])

        return Rows(read, len(self.leak), self.leak.shape[1])

    @property
    def _actions_read(self) -> int:
        return 1 if isinstance(self.policy, Deterministic) else self.step.num_actions

    @property
    def _unscaled(self) -> "Computed":
        """The rows without the rounding of `row_scale`, for a caller that normalizes them."""
        is_mixture = isinstance(self.policy, Stochastic)
        return self if is_mixture else dataclasses.replace(self, row_scale=None)

    def _map[T](self, function: Callable[[Array, Array, Array], T]) -> T:
        """`function(states, probs, next_states)` for all states."""
        return self.step.map_states(lambda s: function(s, *self._lists(s)), self._actions_read)

    def _lists(
        self, states: Int[Array, " n"], actions: Int[Array, "1 A"] | None = None
    ) -> tuple[Float[Array, "n A K"], Int[Array, "n A K"]]:
        policy, actions = self.policy, self.step.every_action if actions is None else actions
        if isinstance(policy, Deterministic):
            actions = take(policy.actions, states)[:, None]
        probs, next_states, _ = self.step(self.operands, states, actions)
        if self.rescaled is not None and self.rescaled.shape[1] > 1:
            probs = _rescale(probs, self.rescaled[states[:, None], actions])
        elif self.row_scale is not None:
            rows = states[:, None] * self.step.num_actions + actions
            row_scale = take(self.row_scale.ravel(), rows)
            probs = apply_row_scale(unscale_tangent(probs, row_scale), row_scale[..., None])
        if policy is not None and not isinstance(policy, Deterministic):
            dtype = jnp.promote_types(policy.probs.dtype, probs.dtype)
            weights = finite(take(policy.probs, states))[..., None].astype(dtype)
            probs = weights * finite(probs).astype(dtype)
            probs, next_states = (x.reshape(len(states), 1, -1) for x in (probs, next_states))
        if self.rescaled is not None and self.rescaled.shape[1] == 1:
            probs = _rescale(probs, take(self.rescaled, states))
        if self.absorbing is not None:
            stays = take(self.absorbing, states)[:, None, None]
            first = (jnp.arange(probs.shape[-1]) == 0).astype(probs.dtype)[None, None]
            probs = jnp.where(stays, first, probs)
            next_states = jnp.where(stays, states[:, None, None], next_states)
        return probs, next_states

    def _chain(self, scale: Callable[[Array, Array], Array], dtype: DTypeLike) -> Chain:
        """The chain of the only action, with each row times `scale(states, probs)`."""

        def entries(states: Array) -> tuple[Float[Array, "n K"], Int[Array, "n K"]]:
            probs, next_states = (table[:, 0] for table in self._lists(states))
            return scale_rows(probs, scale(states, probs)).astype(dtype), next_states

        step, actions = self.step, self._actions_read
        if self.size * (4 + np.dtype(dtype).itemsize) <= _CHAIN_BYTES:
            weights, columns = step.map_states(entries, actions)
            band = guess_band(step.num_states, step.num_events)
            return Pattern(columns[:, None], None, band, step.num_states).chain(weights[:, None])

        def product(x: Array, transposed: bool) -> Array:
            if not transposed:
                return step.map_states(lambda states: gather_sums(*entries(states), x), actions)
            firsts, offsets = blocks(step.num_states, actions * step.num_events)

            def add_block(i: Array, total: Array) -> Array:
                states = firsts[i] + offsets
                unseen = states >= i * len(offsets)
                return scatter_add(total, *entries(states), jnp.where(unseen, take(x, states), 0))

            return lax.fori_loop(0, len(firsts), add_block, jnp.zeros_like(x))

        return ImplicitChain(product, actions * step.num_events)


def _rescale(probs: Float[Array, "n A K"], rows: Bool[Array, "n A"]) -> Float[Array, "n A K"]:
    return probs / jnp.where(rows, row_sums(probs)[0], 1)[..., None]
