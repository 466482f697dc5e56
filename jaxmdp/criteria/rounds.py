"""Solving without a discount, in rounds that each have a slight one.

A round finds a correction to the values so far, as if each step ended the process with a small
chance and then paid those values. So no solver meets a singular system, whatever its policy, and
the error that the chance causes is in proportion to the correction. docs/bounds.md has more.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxmdp.bellman.frame import Frame, move_frame, relative_error
from jaxmdp.bellman.problem import Backup, pose
from jaxmdp.bellman.screening import Screened
from jaxmdp.core.numerics import ROUNDOFF_64, extremes, when
from jaxmdp.criteria.loop import Options, iterate
from jaxmdp.criteria.solution import Status
from jaxmdp.models.model import Model
from jaxmdp.models.policy import Policy

Scalar = Float[Array, ""]

# Chances of ending. An iterative method may need about the inverse in sweeps.
_LEAST_GAP, _DIRECT_GAP, _ITERATIVE_GAP = 2.0**-44, 2.0**-26, 2.0**-14
_DIRECT_COST = 1000
_FIRST_ALLOWANCE, _FIRST_SEARCH = 256, 16
# A solve has stalled after this many rounds, or about this many steps, without progress.
_IDLE_ROUNDS, _IDLE_STEPS = 12, 10**6


def select_tree[T](condition: Bool[Array, ""], first: T, second: T) -> T:
    """Return the pytree `first` if `condition` holds, else `second`."""
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), first, second)


class Pace(NamedTuple):
    """How the rounds have gone, and how to run the next."""

    gap: Scalar
    """The chance of ending at each step."""
    allowance: Int[Array, ""]
    """The most steps for a round, so that the criterion gets to look for a hopeless case."""
    search: Int[Array, ""]
    """The most backups for that search, which grows while progress is slow."""
    least: Scalar
    """The residual when it last fell by a quarter."""
    idle: Scalar
    """At 1, the solve has stalled."""
    steps: Int[Array, ""]


class Correction(NamedTuple):
    """The outcome of a round."""

    values: Float[Array, " S"]
    size: Scalar
    steps: Int[Array, ""]
    finished: Bool[Array, ""]
    interrupted: Bool[Array, ""]


class Rounds:
    """A float64 model with a discount of 1, and the means to correct its values."""

    def __init__(
        self, model: Model, policy: Policy | None, options: Options, by_row: bool = False
    ) -> None:
        self.model, self.policy, self.options = model, policy, options
        self.problem, self.frame, limits = pose(model, policy, by_row)
        self.slack = limits.slack
        # The gap must outweigh the mass that a row may have in excess.
        self.least_gap = jnp.maximum(_LEAST_GAP, 8 * jnp.maximum(-limits.least, self.slack))

    def first_pace(self) -> Pace:
        """The pace of the first round."""
        cost = self.problem.chain(self.problem.choose(self.frame.rewards).policy).solve_cost
        gap = _DIRECT_GAP if cost is not None and cost < _DIRECT_COST else _ITERATIVE_GAP
        counts = jnp.int32(_FIRST_ALLOWANCE), jnp.int32(_FIRST_SEARCH)
        unknown, zero = jnp.float64(jnp.inf), jnp.float64(0)
        return Pace(jnp.maximum(gap, self.least_gap), *counts, unknown, zero, jnp.int32(0))

    def advantages(self, rewards: Float[Array, "S A"], values: Array | None) -> Float[Array, "S A"]:
        """r + P v - v, where no values stand for zeros."""
        if values is None:
            return rewards
        return dataclasses.replace(self.problem, rewards=rewards).q_values(values) - values[:, None]

    def rounding(self, size: Scalar) -> Scalar:
        """The error of `advantages` for values of this size, where those are near zero."""
        return (self.slack + 3 * relative_error(self.model.dtype) + 8 * ROUNDOFF_64) * size

    def needs_frame(self, residual: Scalar, rounding: Scalar, goal: Scalar) -> Bool[Array, ""]:
        """Whether rounding stands in the way of the goal, with the values nearly found."""
        return (rounding > goal / 4) & (residual <= 2**20 * rounding)

    def move_frame(
        self, due: Bool[Array, ""], frame: Frame, values: Float[Array, " S"]
    ) -> tuple[Frame, Float[Array, " S"]]:
        """If due, the frame whose origin is at these values; and the values as seen from it."""

        def move(frame: Frame) -> Frame:
            return move_frame(self.model, self.policy, frame, values, jnp.float64(0))

        return when(due, move, frame), jnp.where(due, 0, values)

    def correct(
        self,
        rewards: Float[Array, "S A"],
        pace: Pace,
        goal: Scalar,
        shown: tuple[Scalar, Scalar],
        start: Float[Array, " S"] | None = None,
        from_above: Bool[Array, ""] | bool = False,
        relative: bool = False,
        fixed: Bool[Array, " S"] | None = None,
    ) -> Correction:
        """Run the solver on these rewards until the residual is within `goal` or the gap's error.

        Args:
            rewards: The advantages of the values to correct.
            pace: The gap, and the steps allowed.
            goal: A residual that is small enough.
            shown: For a progress bar, the ratio of the bound to the residual, and the tolerance.
            start: A first guess.
            from_above: Whether values that are too high will do.
            relative: Whether a constant in the values or the residual is of no account.
            fixed: The states to treat as terminal, if not the model's own.
        """
        options = self.options
        discount = 1 - pace.gap
        gap = 1 - discount
        terminal = self.problem.terminal if fixed is None else fixed
        problem = dataclasses.replace(
            self.problem, rewards=rewards, discount=discount, gap=gap, terminal=terminal
        )
        limit = jnp.minimum(pace.allowance, options.step_limit - pace.steps)

        def judge(
            values: Array, backed_up: Screened, last: Correction, new_steps: int
        ) -> tuple[Backup, Correction, Array]:
            (q, choice, _), steps = backed_up, last.steps + new_steps
            lowest, highest, low, high = extremes(choice.values - values, values)
            largest = jnp.maximum(-low, high)
            if relative:
                residual, size = (highest - lowest) / 2, (high - low) / 2
            else:
                residual, size = jnp.maximum(jnp.where(from_above, 0, -lowest), highest), largest
            enough = jnp.maximum(jnp.maximum(goal, pace.gap * size / 16), self.rounding(largest))
            interrupted = jnp.array(False)
            if options.watch is not None:
                progress = pace.steps + steps, shown[0] * residual, shown[1]
                interrupted = options.watch.interrupted(*progress, problem.transitions.size)
            backup = Backup(
                values, q, *choice[:2], lowest, highest, residual / pace.gap, goal=enough
            )
            size = jnp.where(jnp.isfinite(highest - lowest), size, jnp.nan)
            found = last._replace(
                size=size, steps=steps, finished=residual <= enough, interrupted=interrupted
            )
            return backup, found, found.finished | jnp.isnan(size) | interrupted | (steps >= limit)

        no = jnp.array(False)
        blank = Correction(jnp.zeros(0), jnp.float64(0), jnp.int32(0), no, no)
        backup, found = iterate(options.solver, problem, start, judge, blank, relative)
        # Half a backup damps the oscillation that a periodic chain keeps up in plain sweeps.
        return found._replace(
            values=backup.values + jnp.where(found.finished, 0, backup.residual / 2)
        )

    def adapt(self, pace: Pace, found: Correction, before: Scalar, after: Scalar) -> Pace:
        """The next round's pace, given this one's and the residuals before and after it."""
        # The correction over the residual is about how long the process runs, or takes to mix.
        wanted = jnp.clip(
            2.0**-20 * before / jnp.maximum(found.size, jnp.finfo(float).tiny),
            pace.gap / 2**10,
            pace.gap,
        )
        gap = jnp.maximum(wanted, self.least_gap)
        patience = _IDLE_STEPS + min(10 * self.model.num_states, 2**30)
        cost = jnp.where(found.finished, 1 / _IDLE_ROUNDS, found.steps / patience)
        advanced = after < 0.75 * pace.least
        return Pace(
            gap=jnp.where(found.finished, gap, pace.gap),
            allowance=jnp.minimum(
                jnp.where(found.finished | advanced, 1, 2) * pace.allowance, 2**24
            ),
            search=jnp.where(
                after < pace.least / 2, _FIRST_SEARCH, jnp.minimum(4 * pace.search, 2**28)
            ),
            least=jnp.where(advanced, after, pace.least),
            idle=jnp.where(advanced, 0, pace.idle + cost),
            steps=pace.steps + found.steps,
        )

    def endings(self, pace: Pace, found: Correction) -> list[tuple[Array, Status]]:
        """The reasons to stop that every criterion shares."""
        return [
            (jnp.isnan(found.size), Status.NOT_FINITE),
            (~found.finished & (pace.steps >= self.options.step_limit), Status.MAX_STEPS),
            (found.interrupted | (pace.idle >= 1), Status.STALLED),
        ]
