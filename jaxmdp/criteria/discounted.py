"""Discounted reward, where every backup proves a bound."""

import dataclasses
import functools

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxmdp.bellman import bounds
from jaxmdp.bellman.frame import Frame, add_to_origin, move_frame
from jaxmdp.bellman.problem import Backup, pose
from jaxmdp.bellman.screening import Screened
from jaxmdp.bellman.state_accuracy import StateAccuracy
from jaxmdp.core.numerics import finite, when
from jaxmdp.core.pytrees import pytree
from jaxmdp.criteria.loop import RUNNING, Options, get_relative_tolerance, iterate, status_of
from jaxmdp.criteria.solution import Answer, Status, answer_shapes, blank_answer
from jaxmdp.models.model import Model
from jaxmdp.models.policy import Policy
from jaxmdp.models.validation import is_valid

# A solve may move its frame this many times in a row without improving its bound.
_IDLE_FRAMES = 8


@pytree
class Record:
    """The best answer so far."""

    best: Answer
    idle: Int[Array, ""]
    """The steps since the bound last improved."""
    sure_shift: Float[Array, ""]
    reducible_error: Float[Array, ""]
    """The part of the best answer's bound that more steps or frames would shrink."""
    min_scale: Float[Array, ""]
    """The smallest magnitude to which a state's default accuracy is relative."""
    meets_tolerance: Bool[Array, ""]
    """Whether the latest bound does, although some state may need more accuracy."""


@pytree
class _Round:
    frame: Frame
    start: Float[Array, " S"] | None
    record: Record


def solve_discounted(model: Model, policy: Policy | None, options: Options) -> Answer:
    """The optimal values of one member, or those of a policy. Needs 64-bit types enabled."""
    loop = DiscountedLoop(model, policy, options)
    last = lax.while_loop(lambda r: r.record.best.status == RUNNING, loop.run, loop.first_round())
    return loop.finish(last.record)


class DiscountedLoop:
    """The parts of a solve that stay the same from step to step."""

    def __init__(self, model: Model, policy: Policy | None, options: Options) -> None:
        self.model, self.policy, self.options = model, policy, options
        self.problem, frame, self.limits = pose(model, policy)
        self.frame = dataclasses.replace(frame, anchor=frame.anchor.astype(jnp.float64))
        self.state_accuracy = None
        if options.tol is None:
            tolerance = get_relative_tolerance(model.dtype)
            self.state_accuracy = StateAccuracy(self.problem, self.limits, tolerance)
        # A solver that contracts as fast as value iteration improves its bound within this time.
        # Each of the idle frames gets a share.
        mixing = jnp.minimum(jnp.log(4 / self.limits.least) / self.limits.least, 1e6)
        # The cap keeps the idle step count within int32.
        state_steps = min(10 * model.num_states, 2**30)
        self.patience = (mixing.astype(jnp.int32) + 100 + state_steps) // _IDLE_FRAMES

    def first_round(self) -> _Round:
        """The model's own frame, and no answer yet."""
        model, options = self.model, self.options
        status = options.first_status(is_valid(model, self.policy))
        hopeless = (status == RUNNING) & ~(self.limits.least > 0)
        status = jnp.where(hopeless, jnp.int32(Status.PRECISION_LIMIT), status)
        best = blank_answer(answer_shapes(model, self.policy, options.history))._replace(
            status=status
        )
        start = None
        if options.init is not None:
            # No value is larger than this, and a wild start would take long to forget.
            rewards = self.problem.choose(self.frame.rewards).values
            reach = jnp.abs(rewards).max() / self.limits.least
            start = jnp.clip(model.sign * finite(options.init), -reach, reach).astype(model.dtype)
        unknown = jnp.float64(jnp.inf)
        record = Record(best, jnp.int32(0), jnp.float64(0), unknown, unknown, jnp.array(False))
        return _Round(self.frame, start, record)

    def run(self, round_: _Round) -> _Round:
        """Step the solver until the solve ends, or until rounding calls for a new frame."""
        frame, start = round_.frame, round_.start
        problem = dataclasses.replace(self.problem, rewards=frame.rewards)
        judge = functools.partial(self.judge, frame)
        backup, record = iterate(self.options.solver, problem, start, judge, round_.record)

        def move(frame: Frame) -> Frame:
            # A first backup can meet the tolerance before the solver has taken any step.
            values = jnp.where(record.meets_tolerance, backup.improved, backup.values)
            frame = add_to_origin(frame, values, record.sure_shift)
            zeros = jnp.zeros_like(frame.anchor)
            frame = move_frame(self.model, self.policy, frame, zeros, jnp.float64(0))
            if self.state_accuracy is None:
                return frame
            return self.state_accuracy.settle_large_states(frame, record.min_scale)

        idle = (record.idle // self.patience + 1) * self.patience
        return _Round(
            frame=when(record.best.status == RUNNING, move, frame),
            start=None if start is None else jnp.zeros_like(start),
            record=dataclasses.replace(record, idle=idle),
        )

    def finish(self, record: Record) -> Answer:
        """Return the best answer in the model's own sign, with NaN values if it has no bound."""
        best = record.best
        values = jnp.where(self.model.live, self.model.sign * best.values, 0)
        return best._replace(values=jnp.where(jnp.isfinite(best.error_bound), values, jnp.nan))

    def judge(
        self,
        frame: Frame,
        values: Array,
        backed_up: Screened,
        record: Record,
        new_steps: Array | int,
    ) -> tuple[Backup, Record, Bool[Array, ""]]:
        """Certify `values` by their backup. Keep the best answer so far, with its status."""
        dtype, options, best = self.model.dtype, self.options, record.best
        steps, (q, choice, _) = best.steps + new_steps, backed_up
        improved = choice.values.astype(dtype)
        proof = bounds.certify(self.limits, frame, values, improved)
        # Rewards that cancel when averaged can leave values no larger than their own rounding.
        tol = options.tolerance(dtype, proof.largest, 2 * self.frame.error / self.limits.least)
        room = jnp.maximum(tol - proof.rounding - proof.floor, proof.rounding / 8)
        reducible_error, min_scale = proof.iteration + proof.rounding, record.min_scale
        is_at_rounding, is_accurate = proof.iteration <= proof.rounding, jnp.array(True)
        meets_tolerance = proof.bound.astype(dtype) <= tol
        if self.state_accuracy is not None:
            proof, is_accurate, min_scale = self.state_accuracy.check(
                frame, values, improved, proof
            )
            state_room = self.state_accuracy.relative_tolerance * min_scale / 2
            state_room = jnp.minimum(room, jnp.maximum(state_room, proof.rounding / 8))
            room = jnp.where(meets_tolerance, state_room, room)
        bound = proof.bound.astype(dtype)
        running, converged = best.status == RUNNING, (bound <= tol) & is_accurate
        overflowed = ~(proof.largest <= jnp.finfo(dtype).max)
        # Once the tolerance is met, the bound is dominated by the largest values.
        improves = meets_tolerance & (reducible_error < record.reducible_error)
        better = running & ~overflowed & (converged | improves | (bound < best.error_bound))
        idle = jnp.where(better, 0, record.idle + new_steps)

        endings = [
            (~running, best.status),
            (converged & ~overflowed, Status.CONVERGED),
            (~jnp.isfinite(proof.bound) | (converged & overflowed), Status.NOT_FINITE),
            (~meets_tolerance & (reducible_error <= proof.floor / 64), Status.PRECISION_LIMIT),
            (steps >= options.step_limit, Status.MAX_STEPS),
            (idle >= _IDLE_FRAMES * self.patience, Status.STALLED),
        ]
        if options.watch is not None:
            stop = options.watch.interrupted(steps, bound, tol, self.model.transitions.size)
            endings.append((stop, Status.STALLED))

        best = best.improve(better, bounds.estimate(frame, improved, proof), choice.decision, bound)
        best = best._replace(status=status_of(endings), steps=steps).note(running, bound)
        scalars = (
            proof.lowest,
            proof.highest,
            jnp.where(meets_tolerance, reducible_error, bound),
            2 * self.limits.least * room,
        )
        policy = choice.policy if choice.logs is None else choice.policy.astype(dtype)
        backup = Backup(values, q, improved, policy, *(x.astype(dtype) for x in scalars))
        # In a periodic chain, rounding can also sustain a cycle far above its own size.
        is_at_rounding |= lax.rem(idle + 1, self.patience) == 0
        reducible_error = jnp.where(better, reducible_error, record.reducible_error)
        record = Record(best, idle, proof.sure_shift, reducible_error, min_scale, meets_tolerance)
        return backup, record, (best.status != RUNNING) | is_at_rounding
