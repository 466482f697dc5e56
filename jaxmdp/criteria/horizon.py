"""A finite horizon, by backward induction in float64."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxmdp.bellman.choice import Choice, leading_actions
from jaxmdp.bellman.frame import relative_error
from jaxmdp.bellman.problem import Problem, pose
from jaxmdp.core.context import on_one_cpu
from jaxmdp.core.lockstep import any_in_batch
from jaxmdp.core.numerics import (
    ROUNDOFF_64,
    any_of,
    extremes,
    join,
    magnitude,
    pair_error,
    roundoff,
    when,
)
from jaxmdp.core.pytrees import Staged, array, pytree, static
from jaxmdp.criteria.loop import RUNNING, Options, status_of
from jaxmdp.criteria.solution import Answer, Status, answer_shapes, blank_answer
from jaxmdp.models.model import Model
from jaxmdp.models.policy import Deterministic, Policy
from jaxmdp.models.validation import is_valid

# The stages before a first look at whether the policy has settled.
_PATIENCE = 8


@pytree
class Stages:
    """A model, and perhaps a policy, for each of a number of stages."""

    model: Staged[Model]
    policy: Staged[Policy | None]
    final: Float[Array, "*batch S"] | None = array(rank=1)
    """The values after the last stage."""
    final_remainder: Float[Array, "*batch S"] | None = array(rank=1)
    count: int = static()

    def last_values(self) -> Float[Array, " S"]:
        """The values after the last stage, which are 0 in its terminal states."""
        model = self.model.at(max(self.count - 1, 0))
        zeros = jnp.zeros(model.num_states, model.dtype)
        return zeros if self.final is None else jnp.where(model.live, self.final, zeros)


class _Stage(NamedTuple):
    problem: Problem
    error: Float[Array, ""]
    growth: Float[Array, ""]
    valid: Bool[Array, ""]


class _Induction(NamedTuple):
    stage: Int[Array, ""]
    """The stage whose values these are."""
    level: Float[Array, ""]
    """A constant kept apart from the values, so that their rounding does not grow with it."""
    offset: Float[Array, " S"]
    reach: Float[Array, ""]
    error: Float[Array, ""]
    size: Float[Array, ""]
    """The largest value of any stage so far."""
    cancelled: Float[Array, ""]
    """The part of the error that comes from the rewards."""
    next_try: Int[Array, ""]
    """The stage at which to see whether the policy has settled."""
    answer: Answer


def stage_shapes(stages: Stages, first_only: bool) -> Answer:
    """The shapes and dtypes of one member's answer."""
    shapes = answer_shapes(stages.model.whole, stages.policy.whole)
    if first_only:
        return shapes

    def stack(count: int, shape: Any) -> Any:
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), shape)

    values, decision = stack(stages.count + 1, shapes.values), stack(stages.count, shapes.decision)
    return shapes._replace(values=values, decision=decision)


def solve_stages(stages: Stages, first_only: bool, options: Options) -> Answer:
    """The values of one member at each stage, or at the first. Needs 64-bit types enabled."""
    if stages.count and not on_one_cpu():
        last = _scan_stages(stages, first_only, options)
    else:
        induction = BackwardInduction(stages, first_only, options)
        last = induction.start()
        if stages.count:
            last = lax.while_loop(_unfinished, induction.step, last)
    return judge_stages(last, options, stages)


def _scan_stages(stages: Stages, first_only: bool, options: Options) -> _Induction:
    """Run the induction as one loop of known length, which an accelerator runs without the host."""
    watch = options.watch if options.progress else None
    induction = BackwardInduction(stages, True, dataclasses.replace(options, watch=watch))

    def back_up(later: _Induction) -> _Induction:
        stage, model = induction.pose(later.stage - 1), stages.model.at(later.stage - 1)
        problem = stage.problem

        def choose(values: Array) -> Choice:
            if stages.policy.whole is not None:
                return problem.choose(problem.q_values(values))
            return problem.choose(problem.add_rewards(model.expect_in_float64(values)[0]))

        return induction.back_up(later, stage, choose)

    def step(later: _Induction, _: None) -> tuple[_Induction, Any]:
        if watch is None:
            now = back_up(later)
        else:
            now = lax.cond(any_in_batch(_unfinished(later)), back_up, lambda x: x, later)
        return now, None if first_only else now.answer[:3]

    start = induction.start()
    last, rows = lax.scan(step, start, length=stages.count, reverse=True)
    return last if first_only else last._replace(answer=stack_stages(start, last, *rows))


def stack_stages(
    start: _Induction,
    last: _Induction,
    values: Float[Array, "H S"],
    decisions: Array | None,
    bounds: Float[Array, " H"],
) -> Answer:
    """Combine the rows of all stages with the final values."""
    return last.answer._replace(
        values=jnp.concatenate([values, start.answer.values[None]]),
        decision=decisions,
        error_bound=jnp.maximum(start.answer.error_bound, bounds.max()),
    )


def _unfinished(now: _Induction) -> Bool[Array, ""]:
    return (now.stage > 0) & (now.answer.status == RUNNING)


class BackwardInduction:
    """The parts of an induction that stay the same from stage to stage."""

    def __init__(self, stages: Stages, first_only: bool, options: Options) -> None:
        self.stages, self.first_only, self.options = stages, first_only, options
        self.given = stages.model.at(max(stages.count - 1, 0))
        if stages.count:
            self.pose = _poser(stages)

    def start(self) -> _Induction:
        """The values after the last stage."""
        stages, given, count = self.stages, self.given, jnp.int32(self.stages.count)
        final = jnp.where(given.live, join(stages.last_values(), stages.final_remainder), 0)
        size, zero = jnp.abs(final).max(), jnp.float64(0)
        answer = blank_answer(stage_shapes(stages, self.first_only))
        valid = jnp.array(True) if stages.count else is_valid(given, None)
        answer = answer._replace(
            values=self.keep(answer.values, final, count),
            error_bound=roundoff(given.dtype) * size,
            status=self.options.first_status(valid & ~any_of(~jnp.isfinite(final))),
        )
        error, offset = pair_error(given.dtype) * size, given.sign * final
        return _Induction(count, zero, offset, size, error, size, zero, count - _PATIENCE, answer)

    def step(self, later: _Induction) -> _Induction:
        """Go back one stage, or more if the policy has settled."""
        stage, stages = self.pose(later.stage - 1), self.stages
        problem = stage.problem
        now = self.back_up(later, stage, lambda values: problem.choose(problem.q_values(values)))
        has_choice = problem.rewards.shape[1] > 1 and problem.temperature is None
        if not has_choice or stages.model.varies() or stages.count < 4 * _PATIENCE:
            return now
        return when((now.stage <= now.next_try) & _unfinished(now), self.coast, now)

    def coast(self, first: _Induction) -> _Induction:
        """Follow one policy for as long as the values move too little for another to catch up."""
        stage = self.pose(0)
        problem = stage.problem
        best, actions, leads = leading_actions(problem.q_values(first.offset))
        lead = extremes(jnp.where(problem.discounts == 0, jnp.inf, leads))[0]
        lead -= 4 * (stage.error + _rounding(problem) * (first.reach + magnitude(best)))
        chain, rewards = problem.chain(actions), Deterministic(actions).average(problem.rewards)

        def still_best(now: _Induction) -> Array:
            return _unfinished(now) & (problem.most_caught_up(now.offset - first.offset) < lead)

        def follow(values: Array) -> Choice:
            return Choice(rewards + chain.apply(values), actions)

        last = lax.while_loop(still_best, lambda now: self.back_up(now, stage, follow), first)
        return last._replace(next_try=last.stage - (self.stages.count - last.stage) // 2)

    def back_up(
        self, later: _Induction, posed: _Stage, choose: Callable[[Array], Choice]
    ) -> _Induction:
        """Find the values of the stage before, keep them, and add up their error."""
        problem, count, stage = posed.problem, self.stages.count, later.stage - 1
        uniform = problem.shift_invariant
        level = jnp.where(uniform, later.level, 0)
        choice = choose(later.offset + (later.level - level))
        low, high = extremes(choice.values)
        common = jnp.where(uniform, jnp.clip(0, low, high), 0)
        reach, level = jnp.maximum(-low, high), problem.discount * level
        size = jnp.maximum(-low - level, high + level)

        read = later.reach + jnp.where(uniform, 0, jnp.abs(later.level))
        error, bound = self.bound_error(posed, later.error, level, read, reach, size)
        answer = later.answer
        endings = [(answer.status != RUNNING, answer.status), (~posed.valid, Status.INVALID_INPUT)]
        if (watch := self.options.watch) is not None:
            # The bar fills as the stages pass.
            progress = count - stage, 10 ** (stage / count).astype(float), jnp.float64(1)
            endings += [(watch.interrupted(*progress, problem.transitions.size), Status.STALLED)]
        answer = answer._replace(
            values=self.keep(answer.values, self.given.sign * (choice.values + level), stage),
            decision=jax.tree.map(lambda x: self.keep(x, choice.decision, stage), answer.decision),
            error_bound=bound if self.first_only else jnp.maximum(answer.error_bound, bound),
            status=status_of(endings),
        )
        return later._replace(
            stage=stage,
            level=level + common,
            offset=choice.values - common,
            reach=jnp.maximum(common - low, high - common),
            error=error,
            size=jnp.maximum(later.size, size),
            cancelled=posed.growth * later.cancelled + posed.error,
            answer=answer,
        )

    def bound_error(
        self,
        posed: _Stage,
        later_error: Float[Array, ""],
        level: Float[Array, ""] | float,
        input_norm: Float[Array, ""],
        output_norm: Float[Array, ""],
        value_norm: Float[Array, ""],
    ) -> tuple[Float[Array, ""], Float[Array, ""]]:
        """Bound the error of a stage's values, in float64 and after rounding to the model's dtype.

        The input and the output of the backup exclude `level`, and `value_norm` includes it.
        """
        dtype, norms = self.given.dtype, input_norm + output_norm
        error = posed.growth * later_error + posed.error + _rounding(posed.problem) * norms
        error += (3 * ROUNDOFF_64 + 2 * pair_error(dtype)) * (jnp.abs(level) + norms)
        return error, (error + (roundoff(dtype) + ROUNDOFF_64) * value_norm) * (1 + 2**-20)

    def keep(self, table: Array, row: Array, stage: Array) -> Array:
        """A table of stages with this one's row, or the row alone if only the first is kept."""
        row = row.astype(table.dtype)
        return row if self.first_only else lax.dynamic_update_index_in_dim(table, row, stage, 0)


def _rounding(problem: Problem) -> Float[Array, ""]:
    """The error of a backup, relative to the values before and after it."""
    return problem.transitions.slack + 2 * relative_error(jnp.dtype(float)) + 6 * ROUNDOFF_64


def judge_stages(last: _Induction, options: Options, stages: Stages) -> Answer:
    """Set the status of a finished induction, with NaN values unless it has a bound."""
    answer, dtype = last.answer, stages.model.whole.dtype
    # Underflow, which XLA flushes to zero, costs at most the smallest number for each term.
    underflow = jnp.where(last.size > 0, jnp.finfo(dtype).tiny, 0)
    bound = jnp.maximum(answer.error_bound, underflow).astype(dtype)
    status = status_of(
        [
            (answer.status != RUNNING, answer.status),
            (~(last.size <= jnp.finfo(dtype).max), Status.NOT_FINITE),
            (bound <= options.tolerance(dtype, last.size, 2 * last.cancelled), Status.CONVERGED),
            (jnp.array(True), Status.PRECISION_LIMIT),
        ]
    )
    known = (status == Status.CONVERGED.value) | (status == Status.PRECISION_LIMIT.value)
    decision = answer.decision
    if decision is not None and decision.dtype != jnp.int32:
        decision = jnp.where(known, decision, 0)
    return answer._replace(
        values=jnp.where(known, answer.values, jnp.nan),
        decision=decision,
        error_bound=jnp.where(known, bound, jnp.inf),
        status=status,
        steps=stages.count - last.stage,
    )


def _poser(stages: Stages) -> Callable[[Array | int], _Stage]:
    """The equation of any stage. What the stages share is prepared once."""

    def pose_stage(stage: Array | int) -> _Stage:
        model, policy = stages.model.at(stage), stages.policy.at(stage)
        exact = None if policy is None else policy.exact()
        problem, frame, limits = pose(model.widen(), exact)
        growth = jnp.maximum(1 - limits.least, 0)
        return _Stage(problem, frame.error, growth, is_valid(model, policy))

    first = pose_stage(0)
    if stages.policy.varies() or stages.model.varies(lambda model: model.transitions):
        return pose_stage
    if not stages.model.varies():
        return lambda _: first

    def with_shared_transitions(stage: Array | int) -> _Stage:
        posed = pose_stage(stage)
        problem = dataclasses.replace(posed.problem, transitions=first.problem.transitions)
        return posed._replace(problem=problem)

    return with_shared_transitions
