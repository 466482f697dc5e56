"""Policies. Their methods are written for one member."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jaxmdp.core.inputs import (
    as_array,
    check_axes,
    given_roundoff,
    indices_on_device,
    is_float,
    is_traced,
    split,
)
from jaxmdp.core.numerics import finite, join, roundoff, sum_dense_rows, take
from jaxmdp.core.pytrees import array, pytree
from jaxmdp.models.distributions import is_accepted, measure_rows, widened_slack


@pytree
class Deterministic:
    """One action for each state."""

    actions: Int[Array, "*batch S"] = array(rank=1)

    def weights(self, num_actions: int, dtype: DTypeLike) -> Float[Array, "S A"]:
        """The probability of each action."""
        return jax.nn.one_hot(self.actions, num_actions, dtype=dtype)

    def rows(self, num_actions: int) -> Int[Array, " S"]:
        """Where each state's action lies in a flattened [S, A] table."""
        return jnp.arange(len(self.actions), dtype=jnp.int32) * num_actions + self.actions

    def average(self, table: Float[Array, "S A"]) -> Float[Array, " S"]:
        """The entry of each state's action."""
        return take(table.ravel(), self.rows(table.shape[1]))

    def entropy(self) -> float:
        """-Σ π log π."""
        return 0.0

    def malformed(self, num_actions: int) -> Bool[Array, " S"]:
        """The states whose action does not exist."""
        return (self.actions < 0) | (self.actions >= num_actions)

    def exact(self) -> "Deterministic":
        """The policy itself, which has no rounding."""
        return self


@pytree
class Stochastic:
    """A law over actions for each state. `measure_rows` explains the leak and the slack."""

    probs: Float[Array, "*batch S A"] = array(rank=2)
    remainder: Float[Array, "*batch S A"] | None = array(rank=2)
    leak: Float[Array, "*batch S"] = array(rank=1)
    slack: Float[Array, "*batch"] = array(rank=0)
    logs: Float[Array, "*batch S A"] | None = array(rank=2)
    """The logarithms of `probs`, where those came first."""

    @classmethod
    def from_logs(cls, logs: Float[Array, "*batch S A"]) -> "Stochastic":
        """The policy with these log-probabilities."""
        return dataclasses.replace(cls.whole(jnp.exp(logs)), logs=logs)

    @classmethod
    def whole(cls, probs: Float[Array, "*batch S A"]) -> "Stochastic":
        """A policy whose rows are taken to sum to 1."""
        leak = jnp.zeros(probs.shape[:-1], jnp.float32)
        return cls(probs, None, leak, jnp.zeros((), probs.dtype), None)

    def entropy(self) -> Float[Array, " S"]:
        """-Σ π log π."""
        probs = finite(self.probs)
        logs = jnp.log(jnp.where(probs > 0, probs, 1)) if self.logs is None else finite(self.logs)
        return -(probs * logs).sum(-1)

    def weights(self, num_actions: int, dtype: DTypeLike) -> Float[Array, "S A"]:
        """The probability of each action."""
        return finite(self.probs).astype(dtype)

    def average(self, table: Float[Array, "S A"]) -> Float[Array, " S"]:
        """The mean over each state's actions. Entries that are not finite count as zero."""
        return (finite(self.probs) * finite(table)).sum(-1)

    def malformed(self, num_actions: int) -> Bool[Array, " S"]:
        """The states whose row is not a probability law."""
        return ~is_accepted(self.leak)

    def exact(self) -> "Stochastic":
        """The policy in float64, with the rows that miss 1 by rounding rescaled."""
        probs = join(self.probs, self.remainder)
        total, whole = probs.sum(-1), self.leak == 0
        scaled = probs / jnp.where(whole, total, 1)[:, None]
        slack = widened_slack(probs.shape[-1])
        return Stochastic(scaled, None, jnp.where(whole, 0, 1 - total), slack, self.logs)


Policy = Deterministic | Stochastic


def mixed_rounding(
    policy: Policy, leak: Float[Array, "S A"], slack: Float[Array, ""]
) -> tuple[Float[Array, "S 1"], Float[Array, ""]]:
    """The leak and the slack of transitions under a policy, given those of the model."""
    if isinstance(policy, Deterministic):
        return policy.average(leak)[:, None], slack
    # A mixed row has the non-zeros of all its actions' rows.
    mixed = policy.average(leak.astype(slack.dtype)).astype(leak.dtype)
    mixed += finite(policy.leak).astype(leak.dtype)
    return mixed[:, None], slack * leak.shape[1] + policy.slack


def select_row_scale(
    policy: Policy, row_scale: Float[Array, "S A"] | None
) -> Float[Array, " S"] | None:
    """Select the factors of a deterministic policy's rows. A mixture has them in its weights."""
    if row_scale is None or not isinstance(policy, Deterministic):
        return None
    return policy.average(row_scale)


def exact_mass(policy: Policy, leak: Float[Array, "S A"], dtype: DTypeLike) -> Float[Array, " S"]:
    """What each row of a policy's chain sums to without rounding; NaN if best left as it is."""
    lost = policy.average(leak.astype(jnp.float64))
    # A float64 row's own sum is more accurate than its stored leak.
    as_given = (lost != 0) & (dtype == jnp.float64)
    return jnp.where(as_given, jnp.nan, policy.average(jnp.ones(leak.shape)) - lost)


def rescaling(mass: Float[Array, " n"], sums: Float[Array, " n"]) -> Float[Array, " n"]:
    """The factor that brings rows with these sums to their `exact_mass`."""
    return jnp.where(jnp.isnan(mass), 1, finite(mass / sums))


_measure = jax.jit(functools.partial(measure_rows, sums=sum_dense_rows), static_argnums=(2, 3))


@jax.jit
def _normalize_policy(policy: Stochastic) -> Stochastic:
    """Divide each accepted row that has a leak by its sum. The derivative is the identity."""
    dtype, needs_scaling = policy.probs.dtype, is_accepted(policy.leak) & (policy.leak != 0)
    probs, remainder = lax.stop_gradient((policy.probs, policy.remainder))
    with jax.enable_x64(True):
        exact = join(probs, remainder)
        exact /= jnp.where(needs_scaling, sum_dense_rows(exact)[0], 1)[..., None]
        normalized, remainder = split(exact, dtype)
    # The two are within a factor of 2, so their difference and this sum are exact.
    change = jnp.where(needs_scaling[..., None], normalized - probs, 0)
    slack = policy.slack + jnp.where(needs_scaling.any(-1), policy.slack + roundoff(dtype), 0)
    leak = jnp.where(needs_scaling, 0, policy.leak)
    return Stochastic(policy.probs + change, remainder, leak, slack, None)


def as_policy(policy: Any, num_states: int, num_actions: int, dtype: np.dtype) -> Policy:
    """Read integers as actions and floats as probabilities, which are normalized."""
    given = as_array(policy, "policy")
    hint = "Integers are read as actions, [..., S], and floats as probabilities, [..., S, A]."
    if is_float(given):
        check_axes(given, "a policy of floats", "S, A", (num_states, num_actions), hint)
        probs, remainder = split(given, dtype)
        leak, slack = _measure(probs, remainder, given_roundoff(given.dtype), 1)
        measured = Stochastic(probs, remainder, leak, slack, None)
        is_normalized = not is_traced(leak) and not np.asarray(leak).any()
        return measured if is_normalized else _normalize_policy(measured)
    check_axes(given, "a policy of integers", "S", (num_states,), hint)
    return Deterministic(indices_on_device(given))
