"""Total reward without a discount: rounds that improve the values, then one that bounds them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxmdp.bellman.choice import best_actions
from jaxmdp.bellman.components import steer
from jaxmdp.core.numerics import ROUNDOFF_64, any_of, finite, magnitude, roundoff, when
from jaxmdp.criteria.episodes import SINGLE_SCALE_RATIO, Episodes, Estimate
from jaxmdp.criteria.loop import RUNNING, Options, get_relative_tolerance, status_of
from jaxmdp.criteria.margin import BONUS, Margin, MarginProblem, Proof, Search
from jaxmdp.criteria.rounds import Correction, Pace, Scalar, select_tree
from jaxmdp.criteria.solution import Answer, Status, answer_shapes, blank_answer
from jaxmdp.models.model import Model
from jaxmdp.models.policy import Deterministic, Policy
from jaxmdp.models.validation import is_valid

# A cycle whose rewards add up to less than this share of the values counts as cancelling.
_CANCELLING = 2.0**-36
# A policy that runs for this many steps is taken to linger on a plateau.
_LINGERING = 2.0**28
# With plateaus: the margin's unit over the floor, and the first flatness over that unit.
_PLATEAU_UNIT, _INITIAL_FLATNESS = 2.0**12, 2.0**8
# Each failed attempt multiplies the flatness by e².
_MAX_ATTEMPTS = 11
# The fraction of a stall that a round counts for if it reduces the remaining residual sharply.
_IDLE_PER_SCALE = 2.0**-9
# A nearly singular solve has noise of up to this fraction of its largest value.
_NOISE_FRACTION = 2.0**-5


class _State(NamedTuple):
    estimate: Estimate
    pace: Pace
    hopeful: Bool[Array, ""]
    """Whether the gap starts at its least, with which one round is enough for most models."""
    duration: Scalar
    """A guess at the longest that a good policy runs."""
    doubt: Scalar
    """The size of an error that the gap may hide, which the next round has to outweigh."""
    is_stale: Bool[Array, ""]
    """Whether `estimate.cautious` or `estimate.is_local` has changed since it was measured."""
    search: Search
    attempts: Int[Array, ""]
    """The number of flatness thresholds that have failed."""
    best: Answer


def solve_total(model: Model, policy: Policy | None, options: Options) -> Answer:
    """The optimal values of one member, or those of a policy. Needs 64-bit types enabled."""
    total = _Total(model, policy, options)
    last = lax.while_loop(lambda s: s.best.status == RUNNING, total.run, total.first_state())
    best, episodes = last.best._replace(steps=last.pace.steps), total.episodes
    # Without a proof, the values reached are still worth having where there is an answer to find.
    reached = episodes.choose(last.estimate.advantages).decision
    unproved = ~jnp.isfinite(best.error_bound)
    best = best.improve(unproved, last.estimate.values, reached, best.error_bound)
    unfinished = (best.status >= Status.MAX_STEPS.value) & (best.status <= Status.STALLED.value)
    values = jnp.where(model.live, model.sign * best.values, 0)
    best = best._replace(values=jnp.where(unproved & ~unfinished, jnp.nan, values))
    if best.history is not None:
        waiting = jnp.isnan(best.history) & (jnp.arange(len(best.history)) <= best.steps)
        best = best._replace(history=jnp.where(waiting, jnp.inf, best.history))
    if best.decision is None:
        return best
    if model.temperature is not None:
        return best._replace(decision=jnp.where(jnp.isnan(best.decision), 0, best.decision))
    return best._replace(decision=steer(episodes.transitions, episodes.internal, best.decision))


class _Total:
    """The parts of a solve that stay the same from round to round."""

    def __init__(self, given: Model, policy: Policy | None, options: Options) -> None:
        self.given, self.policy, self.options = given, policy, options
        self.episodes = Episodes(given, policy, options)
        self.rounds = self.episodes.rounds

    def first_state(self) -> _State:
        """Values of zero or the user's own, and no answer yet."""
        given, options, episodes = self.given, self.options, self.episodes
        frame, cautious = self.rounds.frame, jnp.array(False)
        estimate = episodes.measure(frame, None, cautious)
        if options.init is not None:
            start = given.sign * finite(options.init).astype(jnp.float64)
            warm = episodes.measure(frame, episodes.level(frame, start), cautious)
            # Values that are all zero can be found exactly only by starting there.
            estimate = select_tree(warm.residual < estimate.residual, warm, estimate)
        status = options.first_status(is_valid(given, self.policy))
        endings = [
            (status != RUNNING, status),
            (episodes.has_underflowed_exit, Status.PRECISION_LIMIT),
            (episodes.free_entropy, Status.UNBOUNDED),
        ]
        status = status_of(endings)
        best = blank_answer(answer_shapes(given, self.policy, options.history))
        best = best._replace(status=status, resting=~episodes.live)
        # Staying in a component is a sound policy, and too nearly singular at the least gap.
        pace, hopeful = self.rounds.first_pace(), ~any_of(episodes.may_rest)
        return _State(
            estimate,
            pace._replace(gap=jnp.where(hopeful, self.rounds.least_gap, pace.gap)),
            hopeful=hopeful,
            duration=jnp.float64(min(2 * given.num_states + 16, 1024)),
            doubt=jnp.float64(0),
            is_stale=jnp.array(False),
            search=Search.create_initial(given.num_states),
            attempts=jnp.int32(0),
            best=best,
        )

    def tolerance(self, estimate: Estimate) -> Scalar:
        """The tolerance. Rewards that cancel can leave values no larger than their own rounding."""
        error = self.rounds.frame.error
        greedy_error = jnp.minimum(error, estimate.norm.unweighted_frame_error)
        error = jnp.where(estimate.is_local, greedy_error, error)
        return self.options.tolerance(self.given.dtype, estimate.size, 2**14 * error)

    def run(self, state: _State) -> _State:
        """One round: improve the values or, once they are good enough, look for their margin."""
        estimate, pace, episodes = state.estimate, state.pace, self.episodes
        tol, ratio = self.tolerance(estimate), 2 * BONUS * state.duration
        goal = jnp.where(
            estimate.cautious, estimate.floor, jnp.maximum(tol / ratio, estimate.floor)
        )
        proving = ((estimate.residual <= goal) | estimate.at_floor) & ~state.is_stale
        unit = jnp.maximum(estimate.residual, pace.gap * state.doubt)
        unit = jnp.where(estimate.cautious, _PLATEAU_UNIT * estimate.floor, unit)
        margin = Margin(episodes, estimate, unit, tol)
        flatness = _INITIAL_FLATNESS * unit * jnp.exp(2.0 * state.attempts)
        problem = margin.build_problem(state.search, flatness, proving)

        rewards = jnp.where(proving, problem.rewards, self.compute_correction_rewards(state, goal))
        # An error that is level over a component or a plateau shows only in the gap's share of it.
        simple = ~any_of(episodes.may_rest) & ~estimate.cautious
        solver_goal = jnp.where(proving, problem.goal, goal / 4 * estimate.norm.min_weight)
        found = self.rounds.correct(
            jnp.where(episodes.live[:, None] | (rewards == -jnp.inf), rewards, 0),
            pace,
            goal=jnp.where(state.is_stale, jnp.inf, jnp.where(simple, solver_goal, 0)),
            shown=(ratio, tol),
            start=jnp.where(proving, margin.guess(), 0),
            from_above=proving & simple & ~estimate.is_local,
            fixed=problem.fixed,
        )
        state = when(proving, lambda state: self.prove(state, found, margin, problem), state)
        return when(~proving, lambda state: self.advance(state, found, goal), state)

    def compute_correction_rewards(self, state: _State, goal: Scalar) -> Float[Array, "S A"]:
        """Compute the rewards whose values are the next correction to the estimate."""
        estimate, episodes, norm = state.estimate, self.episodes, state.estimate.norm
        # The rounding noise of states with large scales would hide the residuals of the others.
        noise = jnp.where(estimate.find_converged_states(goal), estimate.residuals, 0)
        # Staying in a component would keep up values that are too high, unless it had a price.
        excess = noise - estimate.residuals
        excess = jnp.where(episodes.may_rest & (excess > norm.rounding * norm.weights), excess, 0)
        extra = jnp.where(estimate.cautious, state.pace.gap * state.doubt, 0) * norm.weights
        price = jnp.where(estimate.values > 0, magnitude(excess) + extra, 0)[:, None]
        rewards = estimate.advantages - estimate.tolls - noise[:, None]
        rewards -= jnp.where(episodes.free, extra[:, None], 0)
        return jnp.where(episodes.internal, -price, rewards)

    def advance(self, state: _State, found: Correction, goal: Scalar) -> _State:
        """Add a correction. If that did little, look for a proof that the values are infinite."""
        last, episodes, is_stale = state.estimate, self.episodes, state.is_stale
        due = self.rounds.needs_frame(last.residual, last.norm.rounding, goal) & ~is_stale
        before = last.compute_remaining_residual(goal)
        # A correction that only the gap keeps finite is too large to tell anything from.
        limit = jnp.where(found.finished, 2**-10, 2**-28) * before
        endless = state.hopeful & (state.pace.gap * found.size > limit)
        offset, is_partial = self.add_correction(
            last, jnp.where(endless, 0, found.values), is_stale
        )
        frame, offset = self.rounds.move_frame(due, last.frame, episodes.level(last.frame, offset))
        estimate = episodes.measure(frame, offset, last.cautious, last.is_local)
        after = estimate.compute_remaining_residual(goal)
        pace = self.rounds.adapt(state.pace, found, before, after)

        hopeful = state.hopeful & ~endless & found.finished
        widened = jnp.where(state.hopeful & ~hopeful, self.rounds.first_pace().gap, pace.gap)
        # Each scale takes a round, and a new frame starts again at the largest.
        is_partial &= found.finished
        finishes_scale = last.is_local & ((after <= 2**-10 * before) | (before == 0) | is_partial)
        idle = jnp.where(finishes_scale, state.pace.idle + _IDLE_PER_SCALE, pace.idle)
        least = jnp.where(after > 0, pace.least, state.pace.least)
        pace = pace._replace(
            gap=widened, least=least, idle=jnp.where(after > 0, jnp.minimum(idle, pace.idle), idle)
        )
        restarted = state.pace._replace(least=jnp.float64(jnp.inf), idle=jnp.float64(0))
        pace = select_tree(is_stale, restarted, pace)

        def is_unbounded(_: Array) -> Array:
            gains = episodes.has_cycle(estimate, 2 * estimate.advantage_errors, pace.search)
            return gains | episodes.has_trap(estimate, pace.search)

        # In the local norm, progress at one scale says nothing about another.
        slow = ~(after < before / 2) | (last.is_local & ~last.cautious)
        slow &= (estimate.residual > 4 * estimate.error) & ~is_stale
        endings = [
            (when(slow, is_unbounded, jnp.array(False)), Status.UNBOUNDED),
            (~(estimate.size <= jnp.finfo(self.given.dtype).max), Status.NOT_FINITE),
        ]
        best = state.best._replace(status=status_of(endings + self.rounds.endings(pace, found)))
        size = magnitude(found.values / last.norm.weights)
        doubt = size * jnp.where(size > state.doubt / 2, 4, 1 / 4)
        doubt = jnp.where(
            last.cautious & ~is_stale & ~is_partial, jnp.minimum(doubt, estimate.size), state.doubt
        )
        return state._replace(
            estimate=estimate,
            pace=pace,
            hopeful=hopeful,
            doubt=doubt,
            is_stale=jnp.array(False),
            search=Search.create_initial(len(offset)),
            best=best,
        )

    def add_correction(
        self, estimate: Estimate, correction: Float[Array, " S"], is_stale: Bool[Array, ""]
    ) -> tuple[Float[Array, " S"], Bool[Array, ""]]:
        """Return the new offset, and whether part of `correction` was discarded as noise.

        Noise from a state with a large scale can exceed the cost of a cycle by so much that no
        round removes it. So in the local norm, smaller values wait for a smaller correction.
        """
        frame, values = estimate.frame, estimate.values
        size = jnp.where(is_stale, estimate.size, magnitude(correction))
        is_noisy = estimate.is_local & (size > SINGLE_SCALE_RATIO * self.episodes.min_scale)
        threshold = jnp.where(is_noisy, _NOISE_FRACTION * size, 0)
        was_small = (jnp.abs(values) < threshold) & ~is_stale
        previous = jnp.where(was_small, estimate.offset, -frame.anchor - frame.level)
        is_small = self.episodes.live & (jnp.abs(values + correction) < threshold)
        return jnp.where(is_small, previous, estimate.offset + correction), any_of(is_small)

    def is_accurate_in_every_state(self, estimate: Estimate, proof: Proof) -> Bool[Array, ""]:
        """Whether each state's margin meets the default tolerance relative to its own scale."""
        if self.options.tol is not None:
            return jnp.array(True)
        episodes, values = self.episodes, estimate.values
        pad = proof.widest - magnitude(proof.margin)
        min_scales = (proof.margin + pad) / get_relative_tolerance(self.given.dtype)
        fails = episodes.live & (min_scales > jnp.maximum(jnp.abs(values), episodes.min_scale))

        def compare_with_successors(_: Array) -> Array:
            """Handle values that are small only because larger ones cancel."""
            actions = best_actions(estimate.advantages).policy
            scales = Deterministic(actions).average(episodes.compute_expected_magnitudes(values))
            return any_of(fails & (min_scales > scales))

        is_needed = any_of(fails) & proof.holds & ~episodes.has_single_scale
        return ~when(is_needed, compare_with_successors, jnp.array(False))

    def prove(
        self, state: _State, found: Correction, margin: Margin, problem: MarginProblem
    ) -> _State:
        """Check a margin. If its bound is too wide, or does not hold, prepare a better attempt."""
        estimate, dtype, episodes = state.estimate, self.given.dtype, self.episodes
        proof, weights = margin.check(problem, found.values), estimate.norm.weights
        stored = (roundoff(dtype) + 4 * ROUNDOFF_64) * estimate.size
        bound = jnp.maximum((proof.widest + stored) * (1 + 2**-20), jnp.finfo(dtype).tiny)
        bound = jnp.where(proof.is_exact, 0, bound).astype(dtype)
        meets_tol = proof.holds & (bound <= margin.tol)
        better = meets_tol | (proof.holds & (bound < state.best.error_bound))
        resting = jnp.where(better, proof.resting | ~episodes.live, jnp.asarray(state.best.resting))
        pace = self.rounds.adapt(state.pace, found, estimate.residual, jnp.float64(jnp.inf))
        best = state.best.improve(better, estimate.values, proof.decision, bound)
        best = best._replace(resting=resting, steps=pace.steps).note(proof.holds, bound)

        width = jnp.maximum(magnitude(proof.margin / weights), proof.widest)
        search, continues = margin.update_search(
            state.search, problem, proof, width, found.finished
        )
        attempts = state.attempts + (estimate.cautious & ~continues)
        is_last_attempt, is_final = attempts >= _MAX_ATTEMPTS, ~continues & ~estimate.cautious
        # Finished rounds of a search have their own limits.
        is_counted = is_final | ~found.finished
        pace = pace._replace(idle=jnp.where(is_counted, pace.idle, state.pace.idle))

        def has_cycle(_: Array) -> Array:
            slack = estimate.residual * weights[:, None] + estimate.advantage_errors
            return episodes.has_cycle(estimate, -BONUS * slack, pace.search)

        narrow_enough = (width < margin.tol) & found.finished
        may_cycle = (~estimate.cautious | is_last_attempt) & ~(continues & found.finished)
        cycles = when(may_cycle & ~proof.holds & ~narrow_enough, has_cycle, jnp.array(False))
        duration = width / (BONUS * margin.unit)
        # On a plateau, rounding noise can keep a solver from ever finishing.
        lingers = (found.finished & is_final) | (~found.finished & any_of(episodes.free))
        lingers &= ~estimate.cautious & ~cycles & (duration > _LINGERING) & ~narrow_enough
        # Only a positive reward can cancel others.
        scale = jnp.minimum(estimate.size, 2**16 * episodes.max_reward)
        sharp = estimate.at_floor | (estimate.residual <= _CANCELLING * scale)
        at_floor = estimate.at_floor & ~lingers
        is_accurate = self.is_accurate_in_every_state(estimate, proof)
        at_limit = (at_floor & ~estimate.cautious) | (stored > 16 * proof.widest)
        at_limit &= proof.holds & ~meets_tol
        endings = [
            (meets_tol & (is_accurate | (at_floor & estimate.is_local)), Status.CONVERGED),
            (at_limit & estimate.is_local, Status.PRECISION_LIMIT),
            (cycles & sharp & estimate.is_local, Status.UNDEFINED),
            (is_last_attempt & jnp.isfinite(best.error_bound), Status.PRECISION_LIMIT),
            (is_last_attempt, Status.STALLED),
        ]
        best = best._replace(status=status_of(endings + self.rounds.endings(pace, found)))

        # A cycle would draw the gap down without end. It calls for better values instead.
        retry = is_final & ~(cycles | proof.holds) & found.finished
        gap = jnp.maximum(jnp.minimum(pace.gap, state.pace.gap / 64), self.rounds.least_gap)
        doubt = jnp.where(retry & (narrow_enough | (gap * duration < 2**-8)), width, 0)
        gap = jnp.where(lingers, self.rounds.least_gap, jnp.where(retry, gap, state.pace.gap))
        longer = jnp.where(proof.holds, 2, 16) * state.duration
        longer = jnp.where(cycles, longer, jnp.maximum(duration, longer))
        # With this duration, the next goal is a sixteenth of the residual.
        min_duration = 8 * margin.tol / (BONUS * estimate.residual)
        needs_values = estimate.is_local & (cycles | proof.holds)
        longer = jnp.maximum(longer, jnp.where(needs_values, min_duration, 0))

        # An outcome that a state with a large scale can cause is checked again in the local norm.
        fails_again = ~proof.holds & (state.doubt > 0) & ~episodes.has_single_scale
        localizes = ~estimate.is_local & (meets_tol | at_limit | cycles | fails_again)
        is_stale = (localizes | lingers) & (best.status == RUNNING)
        doubt = jnp.where(continues, state.doubt, jnp.where(localizes, 0, doubt))
        return _State(
            estimate._replace(
                cautious=estimate.cautious | lingers, is_local=estimate.is_local | is_stale
            ),
            pace._replace(gap=gap),
            hopeful=state.hopeful & ~lingers,
            duration=jnp.where((is_final | cycles) & ~localizes, longer, state.duration),
            doubt=jnp.where(lingers, estimate.size, doubt),
            is_stale=is_stale,
            search=search,
            attempts=attempts,
            best=best,
        )
