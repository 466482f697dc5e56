"""Backups that skip the actions which the previous backup rules out."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmdp.bellman.choice import Choice, leading_actions
from jaxmdp.bellman.problem import Backup, Problem
from jaxmdp.core.blocks import block_size, map_flagged
from jaxmdp.core.numerics import count_of, extremes, finite, roundoff, take, when
from jaxmdp.linear.sparse import gather_sums
from jaxmdp.models.policy import Deterministic
from jaxmdp.models.transitions import Skips

# Picking out more than one state in this many costs as much as reading all.
_FEW_STATES = 4

# The best values and actions, and their leads.
_Leading = tuple[Array, Array, Array]


class Screened(NamedTuple):
    """A backup, in which an action that cannot be the best may show only an upper bound."""

    q: Float[Array, "S A"]
    choice: Choice
    leads: Float[Array, " S"] | None
    """If whole states are skipped: at least how far each best action is ahead of the next."""


def back_up_first(problem: Problem, start: Float[Array, " S"] | None) -> Screened:
    """The backup of some values, or of zero, which needs no pass over the transitions."""
    by_state = _skips(problem) == "states"
    if by_state and start is not None:
        return _with_leads(problem, *_lead(problem, problem.q_values(start), start))
    q = problem.rewards if start is None else problem.q_values(start)
    leads = jnp.zeros(len(q), problem.discount.dtype) if by_state else None
    return Screened(q, problem.choose(q), leads)


def back_up_next(
    problem: Problem, previous: Backup, leads: Float[Array, " S"] | None, values: Float[Array, " S"]
) -> Screened:
    """The backup of `values`, given the previous one and its leads."""
    if leads is not None:
        return _skipping_states(problem, previous, leads, values)
    by_row = _skips(problem) == "rows"
    q = _skipping_rows(problem, previous, values) if by_row else problem.q_values(values)
    return Screened(q, problem.choose(q), None)


def _skips(problem: Problem) -> Skips:
    return problem.transitions.skips if problem.temperature is None else None


def _skipping_rows(
    problem: Problem, previous: Backup, values: Float[Array, " S"]
) -> Float[Array, "S A"]:
    """Compute the previous best actions, and then whichever others could still beat them.

    No action value has risen by more than its discounted mass times the largest rise in the values.
    """
    transitions = problem.transitions
    sizes = jnp.maximum(jnp.abs(values), jnp.abs(previous.values))
    _, rise, _, size = extremes(values - previous.values, sizes)
    rounding = 8 * roundoff(values.dtype)
    # The leak is held in float32.
    mass = 1 - finite(transitions.leak).astype(values.dtype)
    margin = (transitions.slack + rounding) * size + 16 * roundoff(jnp.float32) * jnp.abs(rise)
    at_most = previous.q + (problem.discounts[:, None] * mass * rise + margin)
    at_most += rounding * jnp.abs(finite(previous.q))

    def compute(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        q, known, wanted = carry
        q = jnp.where(wanted, problem.add_rewards(transitions.expect_where(values, wanted)), q)
        known |= wanted
        best = jnp.where(known, q, -jnp.inf).max(-1, keepdims=True)
        return q, known, ~known & ~(q < best)

    chosen = jnp.arange(at_most.shape[1])[None] == previous.policy[:, None]
    return lax.fori_loop(0, 2, compute, (at_most, jnp.zeros_like(chosen), chosen))[0]


def _skipping_states(
    problem: Problem, previous: Backup, leads: Float[Array, " S"], values: Float[Array, " S"]
) -> Screened:
    """Read only the previous best action, in the states where that is still ahead."""
    rounding = 8 * roundoff(values.dtype)
    # The factor covers the rounding of this line, and of a next best that is far behind.
    leads = (1 - rounding) * leads - problem.most_caught_up(values - previous.values)
    doubtful = ~(leads > 0)
    few = count_of(doubtful) <= len(values) // _FEW_STATES
    transitions, wide = problem.transitions, values.astype(jnp.float64)

    def reconsider(states: Array) -> _Leading:
        next_states, probs = jax.vmap(transitions.rows().read)(states)
        part = problem.restricted(lambda table: take(table, states))
        q = part.add_rewards(gather_sums(probs, next_states, wide).astype(values.dtype))
        return _lead(part, q, values)

    def read_some(_: _Leading) -> _Leading:
        kept = problem.following(Deterministic(previous.policy)).q_values(values)[:, 0]
        block = min(block_size(transitions.size // len(values)), len(values) // _FEW_STATES + 1)
        return map_flagged(reconsider, doubtful, block, (kept, previous.policy, leads))

    def read_all(_: _Leading) -> _Leading:
        return _lead(problem, problem.q_values(values), values)

    found = when(few, read_some, (previous.improved, previous.policy, leads))
    return _with_leads(problem, *when(~few, read_all, found))


def _lead(problem: Problem, q: Float[Array, "n A"], values: Float[Array, " S"]) -> _Leading:
    """The best values and actions, and their leads less what rounding may have added."""
    best, actions, leads = leading_actions(q)
    lowest, highest = extremes(values)
    error = problem.transitions.slack + 8 * roundoff(values.dtype)
    leads -= (2 * error * (jnp.maximum(-lowest, highest) + jnp.abs(best))).astype(leads.dtype)
    return best, actions, jnp.where(problem.discounts == 0, jnp.inf, leads)


def _with_leads(problem: Problem, best: Array, actions: Array, leads: Array) -> Screened:
    chosen = jnp.arange(problem.rewards.shape[1])[None] == actions[:, None]
    others = jnp.where(problem.discounts == 0, best, best - jnp.maximum(leads, 0))
    others = jnp.where(problem.rewards == -jnp.inf, -jnp.inf, others[:, None])
    return Screened(jnp.where(chosen, best[:, None], others), Choice(best, actions), leads)
