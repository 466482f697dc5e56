"""Long-run average reward. For any v, the best gain lies between the extremes of T v - v."""

import dataclasses
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Bool, Float, Int

from jaxmdp.bellman.choice import best_actions
from jaxmdp.bellman.components import has_closed_set
from jaxmdp.bellman.frame import Frame
from jaxmdp.core.numerics import (
    ROUNDOFF_64,
    any_of,
    count_of,
    extremes,
    finite,
    magnitude,
    pair_error,
    roundoff,
    row_sums,
    when,
)
from jaxmdp.criteria.bias import Evaluation, PolicyEvaluator
from jaxmdp.criteria.loop import RUNNING, Options, status_of
from jaxmdp.criteria.rounds import Pace, Rounds, Scalar
from jaxmdp.criteria.solution import Answer, Status, answer_shapes, blank_answer
from jaxmdp.linear.chain import Chain
from jaxmdp.linear.mixing import estimate_mixing_time
from jaxmdp.linear.verified import get_max_error, get_target_error
from jaxmdp.models.model import Model
from jaxmdp.models.policy import Deterministic
from jaxmdp.models.validation import is_valid

# By default, a gain below this share of the rewards is found as accurately as one of that size.
_SMALL_GAIN = 1e-3
# Up to this fraction of a reward, its rounding error is bounded in proportion to the gain.
_MAX_RELATIVE_REWARD_ERROR = 2.0**-40
# Policy iteration rounds an advantage to the gain if they differ by this many of its row's errors.
_TIE_FACTOR = 2
# Policy iteration ends after this many policies without a smaller bound.
_MAX_IDLE_POLICIES = 32
_FALLBACK_STATUSES = (
    Status.PRECISION_LIMIT,
    Status.STALLED,
    Status.NOT_FINITE,
    Status.ILL_CONDITIONED,
)


class _Estimate(NamedTuple):
    frame: Frame
    offset: Float[Array, " S"]
    """The bias as seen from the frame's origin."""
    advantages: Float[Array, "S A"]
    gain: Scalar
    residual: Scalar
    """Half the span of the best advantages."""
    rounding: Scalar
    floor: Scalar

    @property
    def error(self) -> Scalar:
        return self.rounding + self.floor


class _State(NamedTuple):
    estimate: _Estimate
    pace: Pace
    best: Answer
    target_residual: Scalar
    """The residual at which the bias is accurate; infinity until the gain has converged."""


class _PolicyIterationState(NamedTuple):
    actions: Int[Array, " S"]
    best: Answer
    idle_count: Int[Array, ""]
    """The policies evaluated since the bound last fell."""
    has_changed: Bool[Array, ""]
    is_done: Bool[Array, ""]


class _Refinement(NamedTuple):
    first: Evaluation
    """The evaluation for the model's own rewards."""
    frame: Frame
    offset: Float[Array, " S"]
    is_first: Bool[Array, ""]
    is_due: Bool[Array, ""]


def solve_gain(model: Model, options: Options) -> Answer:
    """The best gain of a member that never ends, with its bias as the values."""
    average = _Average(model, options)
    last = lax.while_loop(lambda s: s.best.status == RUNNING, average.run, average.first_state())
    return _apply_sign(model, last.best._replace(steps=last.pace.steps))


def needs_fallback(status: Any) -> Any:
    """Return whether slow mixing can explain a failure of `solve_gain`. Accepts NumPy arrays."""
    return functools.reduce(operator.or_, [status == reason.value for reason in _FALLBACK_STATUSES])


def run_fallback(model: Model, options: Options, answer: Answer) -> Answer:
    """Continue from the result of `solve_gain` by policy iteration, if `needs_fallback` holds."""
    first = _PolicyIterationState(
        jnp.asarray(answer.decision),
        _apply_sign(model, answer),
        idle_count=jnp.int32(0),
        has_changed=jnp.array(False),
        is_done=~needs_fallback(answer.status),
    )

    # Built inside the loop, so that a member that needs no fallback does not widen its model again.
    def improve_policy(state: _PolicyIterationState) -> _PolicyIterationState:
        return _Average(model, options).improve_policy(state)

    return _apply_sign(model, lax.while_loop(lambda s: ~s.is_done, improve_policy, first).best)


def _apply_sign(model: Model, answer: Answer) -> Answer:
    """Convert between rewards to maximize and the model's own. Without a bound, both are NaN."""
    sign = jnp.where(jnp.isfinite(answer.error_bound), model.sign, jnp.nan).astype(model.dtype)
    return answer._replace(values=sign * answer.values, gain=sign * jnp.asarray(answer.gain))


def _widen_model(input_model: Model) -> tuple[Model, Scalar]:
    """Convert to float64, and split off the reward error that is relative to each reward."""
    model = input_model.widen()
    if input_model.reward_error is None:
        ratio = jnp.float64(3 * pair_error(input_model.dtype))
        return dataclasses.replace(model, reward_error=None), ratio
    sizes = jnp.abs(finite(model.rewards))
    errors = jnp.where(model.allowed, jnp.asarray(model.reward_error), 0)
    ratios = finite(errors / sizes)
    ratio = 1.01 * magnitude(jnp.where(ratios <= _MAX_RELATIVE_REWARD_ERROR, ratios, 0), axes=2)
    return dataclasses.replace(model, reward_error=jnp.maximum(errors - ratio * sizes, 0)), ratio


def _round_ties(frame: Frame, gain: Scalar, is_due: Bool[Array, ""]) -> Frame:
    """Replace the rewards that are within their own error of `gain` by `gain`.

    Otherwise the rounding in states with a huge bias would hide the residual of all the others.
    """
    is_tie = jnp.abs(frame.rewards - gain) <= _TIE_FACTOR * finite(frame.row_errors)
    return dataclasses.replace(frame, rewards=jnp.where(is_due & is_tie, gain, frame.rewards))


class _Average:
    """The parts of a solve that stay the same from round to round."""

    def __init__(self, given: Model, options: Options) -> None:
        self.given, self.options = given, options
        model, self.relative_reward_error = _widen_model(given)
        self.rounds = Rounds(model, None, options)
        self.probability_error = 32 * ROUNDOFF_64 + self.rounds.slack
        if model.blur is not None:
            self.probability_error += model.blur
        # By the matrix-tree theorem, long-run probabilities then have this relative error.
        growth = model.num_states * self.probability_error
        self.distribution_error = jnp.where(growth < 0.01, 2.1 * growth, jnp.inf)

        rewards = best_actions(self.rounds.frame.rewards).values
        lowest, self.max_reward = extremes(rewards)
        self.max_magnitude = jnp.maximum(-lowest, self.max_reward)
        # A harmonic mean ignores the states in which every action has a huge penalty.
        (reciprocals,) = row_sums(finite(1 / jnp.abs(rewards)))
        typical = finite(count_of(rewards != 0) / reciprocals)
        self.small = _SMALL_GAIN * jnp.maximum(self.max_reward, typical)

    def measure(
        self, frame: Frame, offset: Float[Array, " S"] | None, policy: Deterministic | None = None
    ) -> _Estimate:
        """Back up a bias. A `policy` replaces the greedy one, with a frame from `_round_ties`."""
        advantages = self.rounds.advantages(frame.rewards, offset)
        offset = jnp.zeros_like(frame.anchor) if offset is None else offset
        lowest, highest, low, high = extremes(best_actions(advantages).values, offset)
        if policy is not None:
            lowest = extremes(policy.average(advantages))[0]
        step, reach = jnp.maximum(-lowest, highest), jnp.maximum(-low, high)
        gain, residual = (lowest + highest) / 2, (highest - lowest) / 2
        rounding = self.rounds.rounding(reach)
        # The frame's rewards are also exact for slightly perturbed probabilities and rewards.
        headroom = jnp.abs(self.max_reward - lowest) + rounding
        backward_error = self.bound_perturbation(headroom) + 2 * self.probability_error * reach
        floor = jnp.fmin(frame.error, backward_error) * (1 if policy is None else 1 + _TIE_FACTOR)
        floor += self.bound_reward_error(headroom + floor) + 32 * ROUNDOFF_64 * step
        return _Estimate(frame, offset, advantages, gain, residual, rounding, floor)

    def bound_perturbation(self, headroom: Scalar) -> Scalar:
        """Bound the effect of a frame's rounding on a gain within `headroom` of `max_reward`."""
        reward_error = 32 * ROUNDOFF_64 * (jnp.abs(self.max_reward) + headroom)
        return self.distribution_error * headroom + reward_error + 2 * self.rounds.frame.error

    def bound_reward_error(self, headroom: Scalar) -> Scalar:
        """Bound the effect of the stored rewards' relative error on such a gain."""
        return self.relative_reward_error * (jnp.abs(self.max_reward) + headroom)

    def tolerance(self, gain: Scalar, floor: Scalar) -> Scalar:
        """The user's tolerance, or the default for this gain."""
        # An inaccurate bias has a large floor, which must not raise the tolerance.
        headroom = jnp.abs(self.max_reward) + jnp.abs(gain)
        limit = self.bound_perturbation(headroom) + self.bound_reward_error(headroom)
        floor = jnp.fmin(floor, (1 + _TIE_FACTOR) * limit)
        is_small = jnp.abs(gain) < _SMALL_GAIN * self.max_magnitude
        least = jnp.maximum(jnp.where(is_small, floor, 0), self.rounds.frame.error)
        size = jnp.maximum(jnp.abs(gain), self.small)
        return self.options.tolerance(self.given.dtype, size, 4 * least)

    def compute_bound(self, gain: Scalar, error: Scalar) -> Scalar:
        """Add the rounding of the stored gain to its float64 error."""
        dtype = self.given.dtype
        return ((error + roundoff(dtype) * jnp.abs(gain)) * (1 + 2**-20)).astype(dtype)

    def compute_bias_tolerance(self, bias: Float[Array, " S"], relative_error: float) -> Scalar:
        """Return the error allowed in `bias`, which is never below the user's tolerance."""
        lowest, highest = extremes(bias)
        tolerance = relative_error * (highest - lowest)
        return tolerance if self.options.tol is None else jnp.maximum(tolerance, self.options.tol)

    def first_state(self) -> _State:
        """A bias of zero or the user's own, and no answer yet."""
        given, init = self.given, self.options.init
        start = None if init is None else given.sign * finite(init).astype(jnp.float64)
        best = blank_answer(answer_shapes(given, None))._replace(
            status=self.options.first_status(is_valid(given, None)), gain=jnp.zeros((), given.dtype)
        )
        estimate = self.measure(self.rounds.frame, start)
        return _State(estimate, self.rounds.first_pace(), best, jnp.float64(jnp.inf))

    def run(self, state: _State) -> _State:
        """One round: correct the bias, and see what it proves."""
        last, best, dtype = state.estimate, state.best, self.given.dtype
        # The gain is known to be at least this large.
        tol = self.tolerance(jnp.maximum(jnp.abs(last.gain) - last.residual, 0), last.floor)
        rewards, shown = last.advantages - last.gain, (jnp.float64(1), tol)
        tol = jnp.minimum(tol, state.target_residual)
        found = self.rounds.correct(rewards, state.pace, tol / 4, shown, relative=True)
        offset = last.offset + found.values
        due = self.rounds.needs_frame(last.residual, last.rounding, tol)
        estimate = self.measure(*self.rounds.move_frame(due, last.frame, offset))
        pace = self.rounds.adapt(state.pace, found, last.residual, estimate.residual)

        bound = self.compute_bound(estimate.gain, estimate.residual + estimate.error)
        bias = estimate.frame.anchor + estimate.offset
        fits = magnitude(bias) < jnp.finfo(dtype).max / 2
        has_gain = fits & (bound <= self.tolerance(estimate.gain, estimate.floor))
        better = has_gain | (fits & (bound < best.error_bound))
        best = best.improve(better, bias - bias[0], best_actions(estimate.advantages).policy, bound)
        gain = jnp.where(better, estimate.gain.astype(dtype), jnp.asarray(best.gain))

        target_residual = when(
            has_gain, lambda _: self.compute_target_residual(estimate, bias), state.target_residual
        )
        # Subtracting the gain from a reward rounds at this level.
        reward_rounding = 16 * ROUNDOFF_64 * jnp.abs(estimate.gain)
        is_constant = (estimate.residual == 0) & (magnitude(bias) == 0)
        has_bias = estimate.residual + estimate.rounding + reward_rounding <= target_residual
        slow = estimate.residual > jnp.maximum(last.residual / 2, 4 * estimate.error)
        varies = when(slow, lambda _: self.varies(estimate, pace.search), jnp.array(False))
        stored = roundoff(dtype) * jnp.abs(estimate.gain)
        endings = [
            (~fits, Status.NOT_FINITE),
            (has_gain & (has_bias | is_constant), Status.CONVERGED),
            (has_gain & ~(target_residual > 2 * reward_rounding), Status.ILL_CONDITIONED),
            (varies & ~has_gain, Status.GAIN_VARIES),
            (
                ~has_gain & (estimate.residual + estimate.rounding <= estimate.floor + stored),
                Status.PRECISION_LIMIT,
            ),
            (has_gain & (pace.idle >= 1), Status.ILL_CONDITIONED),
        ]
        status = status_of(endings + self.rounds.endings(pace, found))
        return _State(estimate, pace, best._replace(status=status, gain=gain), target_residual)

    def compute_target_residual(self, estimate: _Estimate, bias: Float[Array, " S"]) -> Scalar:
        """Return the residual that makes `bias` accurate, or 0 if the chain mixes too slowly."""
        greedy = best_actions(estimate.advantages)

        def build_chain(discount: float, dtype: DTypeLike) -> Chain:
            policy, discounts = Deterministic(greedy.policy), jnp.full(len(bias), discount)
            return self.rounds.problem.transitions.chain(policy, discounts, dtype)

        direction = finite((greedy.values - estimate.gain) / estimate.residual)
        tolerance = self.compute_bias_tolerance(bias, get_target_error(self.given.dtype))
        # A bias of 0 that is not yet accurate has no span to measure its error against.
        tolerance = jnp.maximum(tolerance, get_target_error(self.given.dtype) * estimate.residual)
        return tolerance / estimate_mixing_time(build_chain, direction)

    def improve_policy(self, state: _PolicyIterationState) -> _PolicyIterationState:
        """Take a step of policy iteration, with an evaluation that slow mixing does not affect."""
        best, dtype = state.best, self.given.dtype
        # Rounds that overflowed leave no policy to start from.
        myopic = best_actions(self.rounds.frame.rewards).policy
        policy = Deterministic(jnp.where(state.actions < 0, myopic, state.actions))
        evaluation, estimate = self.evaluate_policy(policy)
        own, greedy = policy.average(estimate.advantages), best_actions(estimate.advantages)
        lowest, highest = extremes(own)
        noise = highest - lowest + 4 * estimate.rounding + 32 * ROUNDOFF_64 * jnp.abs(estimate.gain)
        switches = greedy.values > own + noise

        gain, error = estimate.gain, estimate.residual + estimate.error
        # Without a choice of actions, the error of the elimination bounds that of the gain.
        headroom = jnp.abs(self.max_reward - evaluation.gain) + evaluation.mean_deviation
        direct_error = evaluation.relative_error * evaluation.mean_deviation
        direct_error += self.bound_perturbation(headroom) + self.bound_reward_error(headroom)
        is_direct = (count_of(self.given.allowed) == len(own)) & (direct_error < error)
        gain = jnp.where(is_direct, evaluation.gain, gain)
        bound = self.compute_bound(gain, jnp.where(is_direct, direct_error, error))
        has_gain = bound <= self.tolerance(gain, jnp.where(is_direct, direct_error, estimate.floor))
        # The bound from the rounds holds for their own policy.
        keeps_bound = ~state.has_changed & ~(bound < best.error_bound)
        gain = jnp.where(keeps_bound, jnp.asarray(best.gain), gain.astype(dtype))
        bound = jnp.where(keeps_bound, best.error_bound, bound)
        has_gain = jnp.where(keeps_bound, best.status == Status.ILL_CONDITIONED.value, has_gain)

        bias = evaluation.bias - evaluation.bias[0]
        fits = magnitude(bias) < jnp.finfo(dtype).max / 2
        has_gain, is_progress = fits & has_gain, fits & (bound < best.error_bound)
        has_bias = evaluation.bias_error <= self.compute_bias_tolerance(bias, get_max_error(dtype))
        status = jnp.where(has_bias, Status.CONVERGED.value, Status.ILL_CONDITIONED.value)
        # An answer that has converged is replaced only by another.
        better = (has_gain & has_bias) | ((has_gain | is_progress) & (best.status != 0))
        idle_count = jnp.where(is_progress, 0, state.idle_count + 1)
        is_done = ~any_of(switches) | (idle_count >= _MAX_IDLE_POLICIES)
        is_done |= best.steps >= self.options.step_limit
        best = best.improve(better, bias, policy.actions, bound)._replace(
            gain=jnp.where(better, gain, jnp.asarray(best.gain)),
            status=jnp.where(better & has_gain, status.astype(jnp.int32), best.status),
            steps=best.steps + jnp.where(is_done, 0, 1).astype(jnp.int32),
        )
        actions = jnp.where(switches, greedy.policy, policy.actions)
        return _PolicyIterationState(actions, best, idle_count, jnp.array(True), is_done)

    def evaluate_policy(self, policy: Deterministic) -> tuple[Evaluation, _Estimate]:
        """Evaluate a policy, and refine its bias in a new frame if rounding hides the residual."""
        evaluator, frame = PolicyEvaluator(self.rounds.model.transitions, policy), self.rounds.frame

        def refine(state: _Refinement) -> _Refinement:
            new = evaluator.evaluate(policy.average(state.frame.rewards))
            first = jax.tree.map(functools.partial(jnp.where, state.is_first), new, state.first)
            rounding = self.rounds.rounding(magnitude(new.bias))
            is_due = state.is_first & (rounding > self.tolerance(new.gain, jnp.float64(0)) / 16)
            frame, offset = self.rounds.move_frame(is_due, state.frame, new.bias)
            frame = _round_ties(frame, new.gain, is_due)
            return _Refinement(first, frame, offset, jnp.array(False), is_due)

        frame = dataclasses.replace(frame, row_errors=jnp.zeros_like(frame.rewards))
        blank, yes = Evaluation(frame.anchor, *[jnp.float64(0)] * 4), jnp.array(True)
        start = _Refinement(blank, frame, frame.anchor, yes, yes)
        last = lax.while_loop(lambda state: state.is_due, refine, start)
        return last.first, self.measure(last.frame, last.offset, policy)

    def varies(self, estimate: _Estimate, limit: Int[Array, ""]) -> Bool[Array, ""]:
        """Whether one closed set provably earns more than the middle gain, and another less."""
        transitions = self.rounds.problem.transitions
        surplus, error = estimate.advantages - estimate.gain, 2 * estimate.error

        def rich(staying: Array) -> Array:
            return any_of(staying & (surplus > error), 1)

        def poor(staying: Array) -> Array:
            return ~any_of((surplus > -jnp.inf) & ~(staying & (surplus < -error)), 1)

        return has_closed_set(transitions, rich, limit) & has_closed_set(transitions, poor, limit)
