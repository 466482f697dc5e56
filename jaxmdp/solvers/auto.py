"""The default solver."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxmdp.bellman.in_place import sweep_in_place
from jaxmdp.bellman.problem import Backup, Problem
from jaxmdp.core.context import on_one_cpu
from jaxmdp.core.lanes import when_each
from jaxmdp.core.numerics import count_of, extremes, when
from jaxmdp.linear.chain import Chain
from jaxmdp.linear.orthomin import approximate
from jaxmdp.linear.resolvent import resolve
from jaxmdp.linear.series import partial_sums
from jaxmdp.solvers.base import Solver

# Sweeps run in float32 on the change in the values, which each step finds to about this accuracy.
_SWEEP_ACCURACY = 2**-24
# The span that rounding alone leaves in a vector, relative to its size.
_NOISE = 2**-20
# Up to this many sweeps, a solve costs less than finding out whether sweeps would do.
_CHEAP_SOLVE = 24
# Past this many, a Krylov method is tried first, and is assumed to take this many.
_DEAR_SOLVE = 1000
# Above this many states, a solve can take enough steps for their kind to be worth watching.
_LARGE = 256
_LONGEST_REST = 64
# Rough sweeps and solves can undo each other for ever. Solves alone cannot, so after this many
# that brought no better bound, they take over.
_RELAPSES = 4
# A soft policy has settled once no probability moves by more than this.
_SETTLED = 1 / 16
# While the policy still changes in many states, cutting the residual to this share will do.
_ROUGH = 1 / 8
# Backups that skip most rows cost less than a large chain. They go on while each gains this factor.
_CHAIN_STATES, _FAST_FALL = 768, 8
# On a tiny dense model, so many backups take less time than one solve.
_LOOK_AHEAD, _TINY_STATES, _TINY_SIZE = 4, 24, 2**12


class _State(NamedTuple):
    policy: Int[Array, " S"] | Float[Array, "S A"]
    bound: Float[Array, ""]
    least_bound: Float[Array, ""]
    work: Int[Array, ""]
    """The cost of the steps since the last solve, in sweeps."""
    relapses: Int[Array, ""]
    """The solves since the bound was last at its least."""
    rest: Int[Array, ""]
    """The steps still to take without evaluating."""
    last_rest: Int[Array, ""]


Proposal = tuple[Float[Array, " S"], _State]


@dataclass(frozen=True)
class Auto(Solver):
    """Policy iteration that evaluates each policy by sweeps, or solves if they are too slow."""

    def init(self, problem: Problem, backup: Backup) -> _State:
        """Start with no previous policy."""
        unknown, zero = jnp.full_like(backup.bound, jnp.inf), jnp.int32(0)
        return _State(jnp.full_like(backup.policy, -1), unknown, unknown, *[zero] * 4)

    def step(self, problem: Problem, backup: Backup, state: _State) -> Proposal:
        """Evaluate the greedy policy, or only back up while evaluating has been of no use."""
        if _is_tiny(problem):
            backup = _look_ahead(problem, backup)
        if len(backup.values) <= _LARGE:
            return _evaluate(problem, backup, state)

        def evaluate(_: Proposal) -> Proposal:
            values, new = _evaluate(problem, backup, state)
            # Along a corridor, good news moves one state a backup, and no policy carries it on.
            lowest, highest = extremes(values - backup.improved)
            useless = highest - lowest < (backup.highest - backup.lowest) / 16
            rest = jnp.where(useless, jnp.minimum(2 * state.last_rest + 1, _LONGEST_REST), 0)
            if on_one_cpu():
                # Where backups alone do well, sweeps in place would only widen the residual's span.
                stuck = (rest > 1) & (backup.bound > state.bound / 2)
                values = when(stuck, functools.partial(_there_and_back, problem), values)
            return values, new._replace(bound=backup.bound, rest=rest, last_rest=rest)

        if problem.transitions.skips == "rows" and len(backup.values) >= _CHAIN_STATES:
            state = _put_off_first_evaluation(backup, state)
        resting = backup.improved, state._replace(rest=state.rest - 1)
        return when(state.rest == 0, evaluate, resting)


def _is_tiny(problem: Problem) -> bool:
    states, actions = problem.rewards.shape
    has_choice = problem.temperature is None and actions > 1
    # Beside a solve, only a backup over full rows is cheap.
    fits = states * actions * states <= problem.transitions.size <= _TINY_SIZE
    return has_choice and fits and states <= _TINY_STATES


def _look_ahead(problem: Problem, backup: Backup) -> Backup:
    """The backup some steps later, whose policy is often already the best."""

    def advance(_: Array, last: Backup) -> Backup:
        q = problem.q_values(last.improved)
        best = problem.choose(q)
        return replace(last, values=last.improved, q=q, improved=best.values, policy=best.policy)

    backup = lax.fori_loop(0, _LOOK_AHEAD, advance, backup)
    lowest, highest = extremes(backup.residual)
    return replace(backup, lowest=lowest, highest=highest)


def _put_off_first_evaluation(backup: Backup, state: _State) -> _State:
    """Rest for another step, as long as backups alone cut the bound fast."""
    falling = (state.least_bound == jnp.inf) & (backup.bound < state.bound / _FAST_FALL)
    bound = jnp.where(falling, backup.bound, state.bound)
    return state._replace(bound=bound, rest=jnp.where(falling, 1, state.rest))


def _there_and_back(problem: Problem, values: Float[Array, " S"]) -> Float[Array, " S"]:
    """Two sweeps in place, which carry news along a whole corridor that is numbered in order."""
    last = len(values) - 1
    return sweep_in_place(problem, values, lambda turn: last - jnp.abs(last - turn), 2 * last + 1)


def _evaluate(problem: Problem, backup: Backup, state: _State) -> Proposal:
    """Evaluate the greedy policy as far as is worthwhile."""
    chain = problem.chain(backup.policy, jnp.float32)
    solve_cost = min(chain.solve_cost or _DEAR_SOLVE, _DEAR_SOLVE)

    def solve(_: Array) -> Array:
        (residual, shift), exact = problem.remove_constant(backup), problem.chain(backup.policy)
        if solve_cost < _DEAR_SOLVE:
            return backup.values + shift + exact.solve(residual)
        return backup.values + shift + resolve(exact, residual, backup.accuracy(residual))

    if solve_cost <= _CHEAP_SOLVE:
        return solve(backup.values), state
    (residual, shift), step_cost = problem.remove_constant(backup), problem.transitions.step_cost
    change, too_slow, state = _sweep(chain, residual, backup, state, step_cost, solve_cost)
    return when_each(too_slow, solve, backup.values + shift + change), state


def _sweep(
    chain: Chain, residual: Array, backup: Backup, state: _State, step_cost: int, solve_cost: int
) -> tuple[Float[Array, " S"], Bool[Array, ""], _State]:
    """The change in the values that some sweeps find, and whether a solve would be cheaper."""
    # A guessed band that does not fit makes a solve dear too, which shows only at run time.
    dear = solve_cost == _DEAR_SOLVE or (False if chain.misfit is None else chain.misfit)
    cost = jnp.where(dear, _DEAR_SOLVE, solve_cost)
    size = jnp.maximum(backup.highest, -backup.lowest)
    scale = backup.highest - backup.lowest + _NOISE * size + jnp.finfo(size.dtype).tiny
    scaled = (residual / scale).astype(jnp.float32)
    goal = jnp.maximum(backup.goal / scale / 2, _SWEEP_ACCURACY).astype(jnp.float32)
    moved = jnp.abs(backup.policy - state.policy) > _SETTLED
    changes = count_of(moved)
    settled = changes == 0
    patience = jnp.maximum(cost // 4 if len(residual) > _LARGE else cost, step_cost)
    brief = jnp.where(changes <= len(residual) // 1024, step_cost, 3 * step_cost // 10)
    budget = jnp.where(settled, patience, brief + state.work // 16)
    # While good values still spread outward from a goal, the bound does not fall. What speeds them
    # on is frequent improvement of the policy, with plain sweeps, which never overshoot.
    spreading = dear & ~settled & (backup.bound >= state.least_bound)
    # A soft policy changes little, so one that needed a solve will need another.
    again = backup.policy.ndim == 2 and (state.work == 0) & (state.least_bound < jnp.inf)
    far = changes > max(len(residual) // 16, _LARGE)
    enough = jnp.where(far, jnp.maximum(goal, _ROUGH), goal)
    partial = approximate(chain, scaled, enough, jnp.where(spreading | again, 0, budget))
    change = partial.x + partial.residual
    if dear is not False:
        pairs = jnp.where(spreading, (budget + step_cost + 1) // 2, 0)
        change = partial_sums(chain, change, change, pairs)[1]

    work = state.work + jnp.where(spreading, step_cost // 3, step_cost + partial.sweeps)
    slow = jnp.log(partial.size) * cost > jnp.log(goal) * partial.sweeps
    stuck = settled & (backup.bound > state.bound / 2)
    stuck &= state.work >= jnp.where(dear, patience, 0)
    relapses = jnp.where(backup.bound < state.least_bound, 0, state.relapses)
    too_slow = (
        stuck | again | (relapses >= _RELAPSES) | (slow & ~spreading & (settled | (work > cost)))
    )
    state = state._replace(
        policy=backup.policy,
        bound=backup.bound,
        least_bound=jnp.minimum(state.least_bound, backup.bound),
        work=jnp.where(too_slow, 0, work),
        relapses=relapses + too_slow,
    )
    return scale * change.astype(size.dtype), too_slow, state
