"""The interface between a proposer and the engine."""

from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxmdp.bellman.problem import Problem
from jaxmdp.models.dense import Dense
from jaxmdp.models.model import Model
from jaxmdp.models.transitions import Transitions


class ResidualTarget(NamedTuple):
    """A proposal is accurate enough when its residual's span is within either limit."""

    span: Float[Array, ""]
    """Infinite for a member that needs no proposal."""
    relative_span: Float[Array, ""]
    """Per unit of the largest absolute value."""


class Proposal(NamedTuple):
    """Unverified values of one member."""

    values: Float[Array, " S"]
    """In float64."""
    step_count: Int[Array, ""]
    has_converged: Bool[Array, ""]
    """Whether the method reached the target or its own rounding error, so that refining helps."""


class Proposer(Protocol):
    """A hashable method that is chosen for a batch and runs all its members in lockstep."""

    @property
    def description(self) -> str:
        """The method's name, for users."""
        ...

    def estimate_scratch(self, model: Model) -> int:
        """Estimate the float64 numbers that one member needs in addition to its model."""
        ...

    def propose_values(self, problem: Problem, target: ResidualTarget) -> Proposal:
        """Solve one member's equation approximately, starting from zero. Runs under `vmap`."""
        ...


def estimate_table_scratch(model: Model) -> int:
    """Estimate the numbers in the [S, A] tables and vectors that every certified solve holds."""
    return 4 * model.num_states * (model.num_actions + 3)


def estimate_dense_scratch(model: Model) -> int:
    """Return the numbers that `to_dense` allocates."""
    is_dense = isinstance(model.transitions, Dense)
    return 0 if is_dense else model.num_states**2 * model.num_actions


def to_dense(transitions: Transitions) -> Dense:
    """Convert one member's transitions to dense storage, without their remainder."""
    if isinstance(transitions, Dense):
        return transitions
    identity = jnp.eye(len(transitions.leak), dtype=transitions.slack.dtype)
    probs = jax.vmap(transitions.expect, out_axes=-1)(identity)
    return Dense(probs, None, transitions.leak, transitions.slack, None)
