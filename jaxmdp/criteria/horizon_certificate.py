"""The error bound of proposed finite-horizon values, from one backup of all stages at once."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmdp.bellman.problem import Problem
from jaxmdp.core.numerics import ROUNDOFF_64, magnitude
from jaxmdp.criteria.horizon import BackwardInduction, Stages, judge_stages, stack_stages
from jaxmdp.criteria.loop import RUNNING, Options, status_of
from jaxmdp.criteria.solution import Answer, Status

# XLA fuses the scalar error recurrence of this many stages into one GPU kernel.
_UNROLLED_STAGES = 16


def certify_stages(
    stages: Stages,
    first_only: bool,
    options: Options,
    propose: Callable[[Problem, Float[Array, " S"], int], Float[Array, "H+1 S"]],
) -> Answer:
    """Certify proposed values of a problem that does not vary in time, for all stages at once.

    `propose(problem, final_values, stage_count)` returns float64 values. The answer of a stage is
    the backup of the next stage's proposal, whose error is its distance from that stage's answer.
    """
    induction = BackwardInduction(stages, True, options)
    start, stage, model = induction.start(), induction.pose(0), induction.given
    problem, transitions = stage.problem, stage.problem.transitions
    proposed = propose(problem, start.offset, stages.count)
    # The final values are an input, so the proposal has no say in them.
    later_values = jnp.concatenate([proposed[1:-1], start.offset[None]])
    choices = jax.vmap(lambda v: problem.choose(problem.add_rewards(transitions.expect(v))))(
        later_values
    )
    reaches = magnitude(choices.values)

    def accumulate(errors: tuple[Array, Array], norms: Any) -> tuple[tuple[Array, Array], Array]:
        read, reach, mismatch = norms
        error, bound = induction.bound_error(stage, errors[0], 0.0, read, reach, reach)
        return (error + mismatch, stage.growth * errors[1] + stage.error), bound

    mismatches = (1 + 4 * ROUNDOFF_64) * magnitude(choices.values - proposed[:-1])
    norms = magnitude(later_values), reaches, mismatches
    (_, cancelled), bounds = lax.scan(
        accumulate, (start.error, start.cancelled), norms, reverse=True, unroll=_UNROLLED_STAGES
    )
    status = status_of(
        [
            (start.answer.status != RUNNING, start.answer.status),
            (~stage.valid, Status.INVALID_INPUT),
        ]
    )
    size = jnp.maximum(start.size, reaches.max())
    last = start._replace(
        stage=jnp.int32(0),
        # The default tolerance grows with the size, so a size that is itself wrong must fail.
        size=jnp.where(bounds.max() <= 2**-13 * size, size, jnp.nan),
        cancelled=cancelled,
        answer=start.answer._replace(status=status),
    )
    values = (model.sign * choices.values).astype(model.dtype)
    decisions = jax.tree.map(lambda x: choices.decision.astype(x.dtype), start.answer.decision)
    if first_only:
        values, decision, bound = jax.tree.map(lambda x: x[0], (values, decisions, bounds))
        answer = last.answer._replace(values=values, decision=decision, error_bound=bound)
    else:
        answer = stack_stages(start, last, values, decisions, bounds)
    return judge_stages(last._replace(answer=answer), options, stages)
