"""The transition graph of a model as given, including probabilities that underflow.

XLA on a CPU flushes subnormal numbers to zero, even in comparisons. Without a discount, any
positive probability can determine the values, so this module tests the bits instead.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxmdp.core.numerics import extremes
from jaxmdp.models.dense import Dense
from jaxmdp.models.listed import Listed
from jaxmdp.models.model import Model
from jaxmdp.models.policy import Deterministic, Policy
from jaxmdp.models.transitions import Transitions


class Support(NamedTuple):
    """The successors of each row. Under a policy, each state has a single row."""

    transitions: Transitions
    actions: Bool[Array, "S A"] | None
    """The actions to which the policy gives a positive probability."""

    @classmethod
    def from_model(cls, model: Model, policy: Policy | None) -> "Support":
        """Create the support of a model and policy that have not been widened."""
        if policy is None:
            return cls(model.transitions, None)
        if isinstance(policy, Deterministic):
            return cls(model.transitions, policy.weights(model.num_actions, float) > 0)
        return cls(model.transitions, _is_positive(policy.probs, policy.remainder))

    def compute_range(
        self, labels: Int[Array, " S"]
    ) -> tuple[Int[Array, "S A"], Int[Array, "S A"]]:
        """Compute the minimum and maximum of non-negative `labels` over each row's successors."""
        transitions = self.transitions
        if isinstance(transitions, Dense | Listed):
            # The barrier keeps XLA from hoisting a copy of the probabilities out of a loop.
            tables = transitions.probs, transitions.remainder
            tables, labels = lax.optimization_barrier((tables, labels))
            indicators = _is_positive(*tables).astype(transitions.probs.dtype)
            transitions = dataclasses.replace(transitions, probs=indicators)
        lowest, highest = transitions.successor_range(labels)
        if self.actions is None:
            return lowest, highest
        ends = extremes(
            jnp.where(self.actions, lowest, 2**31 - 1), jnp.where(self.actions, highest, -1)
        )
        return ends[0][:, None], ends[3][:, None]

    def find_closed_rows(self, labels: Int[Array, " S"]) -> Bool[Array, "S A"]:
        """Find the rows whose successors all have the label of the row's own state."""
        lowest, highest = self.compute_range(labels)
        return (lowest == labels[:, None]) & (highest == labels[:, None])

    def bound_max_magnitude(self, values: Float[Array, " S"]) -> Float[Array, "S A"]:
        """Bound max |values| over each row's state and successors, for float64 `values`."""
        # The high 32 bits of a non-negative float64 are ordered like the number.
        bits = lax.bitcast_convert_type(jnp.abs(values), jnp.int64)
        labels = lax.shift_right_logical(bits, jnp.int64(32)).astype(jnp.int32)
        highest = jnp.maximum(self.compute_range(labels)[1], labels[:, None]).astype(jnp.int64)
        return lax.bitcast_convert_type((highest + 1) * 2**32 - 1, jnp.float64)


def _is_positive(
    probs: Float[Array, "*shape"], remainder: Float[Array, "*shape"] | None
) -> Bool[Array, "*shape"]:
    integer_dtype = jnp.dtype(f"int{8 * probs.dtype.itemsize}")
    is_positive = lax.bitcast_convert_type(probs, integer_dtype) > 0
    if remainder is None:
        return is_positive
    return is_positive | (lax.bitcast_convert_type(remainder, integer_dtype) > 0)
