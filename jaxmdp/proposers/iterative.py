"""A proposer in plain JAX: a few loops over the whole batch, in order of their cost per step."""

import abc
import dataclasses
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxmdp.bellman.problem import Problem
from jaxmdp.core.lockstep import any_in_batch
from jaxmdp.core.numerics import extremes, magnitude, roundoff
from jaxmdp.models.dense import Dense
from jaxmdp.models.model import Model
from jaxmdp.proposers.base import (
    Proposal,
    ResidualTarget,
    estimate_dense_scratch,
    estimate_table_scratch,
    to_dense,
)

# A soft policy is stable when no probability changes by more than this.
_STABLE_PROBABILITY_CHANGE = 1 / 16
# This many steps of sweeps cost about as much as one Krylov solve.
_MAX_SLOW_SWEEP_STEPS = 16


class _Iterate(NamedTuple):
    """Values and their backup."""

    values: Float[Array, " S"]
    residual: Float[Array, " S"]
    policy: Int[Array, " S"] | Float[Array, "S A"]
    center: Float[Array, ""]
    """The midpoint of the residual if a constant in it changes no bound, else 0."""
    span: Float[Array, ""]
    span_ratio: Float[Array, ""]
    """The span divided by that of the previous step."""
    slow_step_count: Int[Array, ""]
    """The consecutive steps that changed no action and left most of the span."""
    has_converged: Bool[Array, ""]
    step_count: Int[Array, ""]


@dataclasses.dataclass(frozen=True)
class Phase(abc.ABC):
    """One loop, which ends when every member has converged or the method has become too slow."""

    max_steps: int

    description: ClassVar[str]
    # Whether the span ratio also applies to the backup with which a proposal ends.
    predicts_last_step: ClassVar[bool] = False
    # The relative error of `compute_q_values`, if it exceeds that of the dtype.
    product_error: ClassVar[float] = 0.0

    @abc.abstractmethod
    def compute_direction(self, problem: Problem, iterate: _Iterate) -> Float[Array, " S"]:
        """Compute the change in the values."""

    def should_continue(self, problem: Problem, iterate: _Iterate, step: Array) -> Bool[Array, ""]:
        """Decide for the whole batch whether to take another step."""
        return any_in_batch(~iterate.has_converged)

    def compute_q_values(self, problem: Problem, values: Array) -> Float[Array, "S A"]:
        """Compute all action values. Skipping rows of a dense matrix gains nothing in lockstep."""
        if isinstance(problem.transitions, Dense):
            return problem.add_rewards(problem.transitions.expect(values))
        # Fused with the maximum, one thread would read all lists of a state, which is uncoalesced.
        return lax.optimization_barrier(problem.q_values(values))

    def estimate_scratch(self, model: Model) -> int:
        """Estimate the float64 numbers that one member's step needs."""
        return 0


@dataclasses.dataclass(frozen=True)
class ValueIterationPhase(Phase):
    """Backups, for as long as they shrink the span of every member quickly."""

    min_steps: int

    description = "value iteration"
    predicts_last_step = True

    def compute_direction(self, problem: Problem, iterate: _Iterate) -> Float[Array, " S"]:
        """Return the residual."""
        return iterate.residual

    def should_continue(self, problem: Problem, iterate: _Iterate, step: Array) -> Bool[Array, ""]:
        """Stop as soon as one member needs the next phase, which all members then pay for."""
        is_slow = ~iterate.has_converged & (iterate.span_ratio > 1 / 4) & (step >= self.min_steps)
        return any_in_batch(~iterate.has_converged) & ~any_in_batch(is_slow)


@dataclasses.dataclass(frozen=True)
class SharedValueIterationPhase(ValueIterationPhase):
    """Backups of members that share dense transitions, as one product on tensor cores."""

    description = "value iteration by matrix products"
    # TF32 keeps 11 bits. The engine recovers the others by recentering.
    product_error = 2.0**-9

    def compute_q_values(self, problem: Problem, values: Array) -> Float[Array, "S A"]:
        """Compute the action values at the device's default matrix precision."""
        matrix = to_dense(problem.transitions).probs.reshape(-1, len(values))
        scale = magnitude(values) + jnp.finfo(values.dtype).tiny
        operands = matrix.astype(jnp.float32), (values / scale).astype(jnp.float32)
        expected = jnp.matmul(*operands, precision="default").reshape(problem.rewards.shape)
        return problem.add_rewards(scale * expected.astype(values.dtype))


@dataclasses.dataclass(frozen=True)
class SweepPhase(Phase):
    """Modified policy iteration, with unrolled float32 sweeps on the change in the values."""

    sweep_count: int

    description = "modified policy iteration"

    def compute_direction(self, problem: Problem, iterate: _Iterate) -> Float[Array, " S"]:
        """Sum the first terms of the Neumann series of the greedy policy's chain."""
        chain = problem.chain(iterate.policy, jnp.float32)
        scale = iterate.span + jnp.finfo(iterate.span.dtype).tiny
        right_side = ((iterate.residual - iterate.center) / scale).astype(jnp.float32)

        def sweep(_: Array, direction: Array) -> Array:
            return lax.optimization_barrier(right_side + chain.apply(direction))

        # With two iterations left after unrolling, XLA builds the chain once, outside the loop.
        direction = lax.fori_loop(
            0, self.sweep_count, sweep, right_side, unroll=self.sweep_count // 2
        )
        return scale * direction.astype(scale.dtype)

    def should_continue(self, problem: Problem, iterate: _Iterate, step: Array) -> Bool[Array, ""]:
        """Leave to a linear solver the members whose chain is banded, or stable and slow to mix."""
        # The longer a policy took to spread over a grid, the longer its values take to follow.
        needs_solve = iterate.slow_step_count >= _MAX_SLOW_SWEEP_STEPS + step // 2
        if (exceeds_band := problem.chain(iterate.policy).misfit) is not None:
            needs_solve |= ~exceeds_band
        return any_in_batch(~iterate.has_converged & ~needs_solve)

    def estimate_scratch(self, model: Model) -> int:
        """Count one chain; that of a stochastic policy can have every action's entries."""
        is_hard = model.temperature is None
        return model.transitions.size // (model.num_actions if is_hard else 1)


@dataclasses.dataclass(frozen=True)
class NewtonPhase(Phase):
    """Policy iteration, with one batched LU factorization per step."""

    description = "policy iteration"

    def compute_direction(self, problem: Problem, iterate: _Iterate) -> Float[Array, " S"]:
        """Solve with the greedy policy's chain."""
        return problem.chain(iterate.policy).solve(iterate.residual - iterate.center)

    def estimate_scratch(self, model: Model) -> int:
        """Count the chain, the system and its factors."""
        return 3 * model.num_states**2


@dataclasses.dataclass(frozen=True)
class IterativeProposer:
    """A `Proposer` that runs each of its phases in turn."""

    phases: tuple[Phase, ...]
    converts_to_dense: bool

    @property
    def description(self) -> str:
        """The names of the phases."""
        return f"batched {', then '.join(phase.description for phase in self.phases)}"

    def estimate_scratch(self, model: Model) -> int:
        """Count the tables, the largest phase, and any dense copy."""
        scratch = max(phase.estimate_scratch(model) for phase in self.phases)
        scratch += estimate_dense_scratch(model) if self.converts_to_dense else 0
        return scratch + estimate_table_scratch(model)

    def propose_values(self, problem: Problem, target: ResidualTarget) -> Proposal:
        """Run the phases, and extrapolate the last backup by the midpoint of its residual."""
        if self.converts_to_dense:
            problem = dataclasses.replace(problem, transitions=to_dense(problem.transitions))
        zeros = jnp.zeros(len(problem.rewards), problem.discount.dtype)
        iterate = _evaluate(problem, target, self.phases[0], zeros, problem.rewards, None)
        for phase in self.phases:
            iterate = _run_phase(problem, target, phase, iterate)
        shift = iterate.center.astype(jnp.float64) * (1 / problem.gap.astype(jnp.float64) - 1)
        values = iterate.values.astype(jnp.float64) + iterate.residual + shift
        return Proposal(values, iterate.step_count, iterate.has_converged)


def _run_phase(problem: Problem, target: ResidualTarget, phase: Phase, first: _Iterate) -> _Iterate:
    def should_continue(carry: tuple[_Iterate, Array]) -> Array:
        return (carry[1] < phase.max_steps) & phase.should_continue(problem, *carry)

    def take_step(carry: tuple[_Iterate, Array]) -> tuple[_Iterate, Array]:
        previous, step = carry
        values = previous.values + phase.compute_direction(problem, previous)
        # Where a constant changes no bound, removing it keeps the rounding small.
        values -= jnp.where(problem.shift_invariant, values[0], 0)
        q_values = phase.compute_q_values(problem, values)
        return _evaluate(problem, target, phase, values, q_values, previous), step + 1

    return lax.while_loop(should_continue, take_step, (first, jnp.int32(0)))[0]


def _evaluate(
    problem: Problem,
    target: ResidualTarget,
    phase: Phase,
    values: Float[Array, " S"],
    q_values: Float[Array, "S A"],
    previous: _Iterate | None,
) -> _Iterate:
    """Build the iterate of `values`, and test it for convergence."""
    dtype, choice = values.dtype, problem.choose(q_values)
    residual = (choice.values - values).astype(dtype)
    policy = choice.policy if choice.logs is None else choice.policy.astype(dtype)
    low, high, min_value, max_value = extremes(residual, values)
    is_invariant = problem.shift_invariant
    center = jnp.where(is_invariant, (low + high) / 2, 0)
    span = jnp.where(is_invariant, high - low, jnp.maximum(high, 0) - jnp.minimum(low, 0))
    shift = center * (1 / problem.gap - 1)
    largest = jnp.maximum(jnp.abs(min_value + shift), jnp.abs(max_value + shift))
    target_span = jnp.maximum(target.span, target.relative_span * largest)
    if previous is None:
        ratio, slow_step_count, step_count = jnp.zeros_like(span), jnp.int32(0), jnp.int32(0)
        has_converged = ~(span > target_span)
    else:
        ratio = span / previous.span
        is_stable = ~(jnp.abs(policy - previous.policy) > _STABLE_PROBABILITY_CHANGE).any()
        slow_step_count = jnp.where(is_stable & (ratio > 1 / 2), previous.slow_step_count + 1, 0)
        step_count = previous.step_count + ~previous.has_converged
        final_span = span * jnp.minimum(2 * ratio, 1) if phase.predicts_last_step else span
        scale = jnp.maximum(-min_value, max_value) + jnp.abs(center)
        is_at_rounding = span <= max(phase.product_error, 4 * roundoff(dtype)) * scale
        is_at_rounding |= (span <= 256 * roundoff(dtype) * scale) & (ratio > 0.9)
        has_converged = previous.has_converged | ~(final_span > target_span) | is_at_rounding
    return _Iterate(
        values, residual, policy, center, span, ratio, slow_step_count, has_converged, step_count
    )
