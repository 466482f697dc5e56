"""Discounted reward by a proposer: propose, certify in one pass, recenter, and propose again."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Int

from jaxmdp.bellman.frame import Frame, move_frame_in_one_pass
from jaxmdp.bellman.screening import Screened
from jaxmdp.core.lockstep import any_in_batch
from jaxmdp.criteria.discounted import DiscountedLoop, Record
from jaxmdp.criteria.loop import RUNNING, Options, get_relative_tolerance
from jaxmdp.criteria.solution import Answer
from jaxmdp.models.model import Model
from jaxmdp.models.policy import Policy
from jaxmdp.proposers.base import Proposer, ResidualTarget

_MAX_ROUNDS = 16


class _Round(NamedTuple):
    frame: Frame
    record: Record
    target: ResidualTarget
    is_active: Bool[Array, ""]
    round_count: Int[Array, ""]


def refine_proposals(
    model: Model, policy: Policy | None, options: Options, proposer: Proposer
) -> Answer:
    """Certify a proposer's values for one member, in lockstep with the rest of its batch.

    Only the status `CONVERGED` is final. Any other member needs `solve_discounted`.
    """
    import chex  # Slow to import, and needed only on an accelerator.

    loop = DiscountedLoop(model, policy, dataclasses.replace(options, watch=None))
    zeros = jnp.zeros(model.num_states, model.dtype)

    def recenter(frame: Frame, correction: Array) -> Frame:
        return move_frame_in_one_pass(model, policy, frame, correction, loop.limits.uniform)

    def run_round(previous: _Round) -> _Round:
        is_active = previous.is_active
        problem = dataclasses.replace(loop.problem, rewards=previous.frame.rewards)
        target = previous.target._replace(span=jnp.where(is_active, previous.target.span, jnp.inf))
        proposal = proposer.propose_values(problem, target)
        chex.assert_equal_shape([proposal.values, zeros])
        frame = recenter(previous.frame, jnp.where(is_active, proposal.values, 0))
        # The recentered rewards are the backup of zero, so the certificate reads no transitions.
        backed_up = Screened(frame.rewards, problem.choose(frame.rewards), None)
        step_count = jnp.where(is_active, proposal.step_count + 1, 0)
        backup, record, _ = loop.judge(frame, zeros, backed_up, previous.record, step_count)
        is_active &= proposal.has_converged & (record.best.status == RUNNING)
        is_active &= record.reducible_error < previous.record.reducible_error / 2
        target = ResidualTarget(backup.goal.astype(jnp.float64) / 2, jnp.float64(0))
        return _Round(frame, record, target, is_active, previous.round_count + 1)

    def should_continue(current: _Round) -> Array:
        return any_in_batch(current.is_active) & (current.round_count < _MAX_ROUNDS)

    first = loop.first_round()
    frame = first.frame if first.start is None else recenter(first.frame, first.start)
    # A residual with the span (1 - γ) × tol proves half of tol, which leaves room for rounding.
    gap, zero = loop.limits.least, jnp.float64(0)
    if options.tol is None:
        target = ResidualTarget(zero, gap * get_relative_tolerance(model.dtype))
    else:
        target = ResidualTarget(gap * options.tol, zero)
    start = _Round(frame, first.record, target, first.record.best.status == RUNNING, jnp.int32(0))
    return loop.finish(lax.while_loop(should_continue, run_round, start).record)
