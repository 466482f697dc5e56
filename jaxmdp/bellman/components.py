"""Where a process can stay for ever: the graph of a model, apart from its probabilities."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int

from jaxmdp.bellman.choice import best_actions
from jaxmdp.core.numerics import any_of, extremes, take
from jaxmdp.models.policy import Stochastic
from jaxmdp.models.transitions import Transitions, keeps_label

States = Bool[Array, " S"]
Rows = Bool[Array, "S A"]

# Up to this many states, comparing every pair is faster than a scatter or a sort.
MAX_PAIRWISE_STATES = 128


class Components(NamedTuple):
    """Maximal end components: sets of states that some actions keep the process in, all over."""

    labels: Int[Array, " S"]
    """A state that stands for each state's component; outside them, the state itself."""
    internal: Rows
    """The actions that stay in a component."""

    @property
    def members(self) -> States:
        """The states that lie in a component."""
        return any_of(self.internal, 1)

    def level(self, values: Float[Array, " S"]) -> Float[Array, " S"]:
        """For each state, the largest value in its component."""
        return compute_group_max(self.labels, values)


def compute_group_max(labels: Int[Array, " S"], values: Float[Array, " S"]) -> Float[Array, " S"]:
    """Compute the maximum of `values` over each state's group, whose label is one of its states."""
    if len(values) <= MAX_PAIRWISE_STATES:
        together = labels[:, None] == labels[None]
        return extremes(jnp.where(together, values[None], -jnp.inf))[1]
    return take(values.at[labels].max(values, mode="clip"), labels)


def end_components(transitions: Transitions, candidates: Rows) -> Components:
    """The maximal end components of some actions, none of which may lack mass."""
    states = jnp.arange(len(candidates), dtype=jnp.int32)
    ends, loops = transitions.successor_range(states), candidates & keeps_label(transitions, states)

    def split(carry: tuple[Rows, Array, Array]) -> tuple[Rows, Array, Array]:
        """Drop the moves that cross between strongly connected sets."""
        moves = _peel(transitions, carry[0], ends)
        labels = _highest_reachable(transitions, moves)
        kept = moves & keeps_label(transitions, labels)
        connected = reachable(transitions, kept, (labels == states) & any_of(kept, 1))
        kept &= keeps_label(transitions, connected.astype(jnp.int32))
        return kept, labels, any_of(kept != moves)

    moves = candidates & ~loops
    moves, labels, _ = lax.while_loop(lambda c: c[2], split, (moves, states, any_of(moves)))
    return Components(labels, moves | loops)


def chance_of(transitions: Transitions, states: States) -> Float[Array, "S A"]:
    """The probability with which each row leads into a set."""
    everywhere = jnp.ones(transitions.leak.shape, bool)
    return transitions.expect_where(states.astype(transitions.slack.dtype), everywhere)


def reachable(transitions: Transitions, moves: Rows, start: States) -> States:
    """The states that these moves can lead to from a set, with that set."""
    dtype = transitions.slack.dtype
    scale = any_of(moves, 1).astype(dtype)
    onward = transitions.chain(Stochastic.whole(moves.astype(dtype)), scale, dtype).transpose()
    return settle(lambda seen: seen | (onward.apply(seen.astype(dtype)) > 0), start)[0]


def has_closed_set(
    transitions: Transitions, holds: Callable[[Rows], States], limit: Int[Array, ""]
) -> Bool[Array, ""]:
    """Whether `limit` backups find a set whose states all pass `holds(rows that stay in it)`."""

    def shrink(states: States) -> States:
        return states & holds((chance_of(transitions, ~states) == 0) & (transitions.leak <= 0))

    states, settled = settle(shrink, holds(transitions.leak <= 0), limit)
    return settled & any_of(states)


def steer(transitions: Transitions, internal: Rows, actions: Int[Array, " S"]) -> Int[Array, " S"]:
    """In place of each action of -1, an internal one that in the end leads to a state with one."""

    def extend(actions: Array) -> Array:
        toward = best_actions(jnp.where(internal, chance_of(transitions, actions >= 0), 0))
        return jnp.where((actions < 0) & (toward.values > 0), toward.policy, actions)

    return settle(extend, actions, needed=any_of(actions < 0))[0]


def settle(
    update: Callable[[Array], Array],
    start: Array,
    limit: Int[Array, ""] | int = 2**31 - 1,
    needed: Bool[Array, ""] | bool = True,
) -> tuple[Array, Bool[Array, ""]]:
    """Apply an update until it changes nothing. Also returns whether that came within `limit`."""

    def step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        new = update(carry[0])
        return new, any_of(new != carry[0]), carry[2] + 1

    first = start, jnp.asarray(needed), jnp.int32(0)
    found, changing, _ = lax.while_loop(lambda c: c[1] & (c[2] < limit), step, first)
    return found, ~changing


def _peel(transitions: Transitions, moves: Rows, ends: tuple[Array, ...]) -> Rows:
    """Drop the moves that can lead to a state with no move, again and again."""
    states = jnp.arange(len(moves), dtype=jnp.int32)

    def forced(end: Array) -> Array:
        """A successor that all of a state's moves share, or the state itself."""
        found = extremes(jnp.where(moves, end, len(states)), jnp.where(moves, end, -1))
        return jnp.where(found[0] == found[3], found[0], states)

    # Following forced successors by doubling peels a long chain in few turns.
    def turn(carry: tuple[Rows, list[Array], Array]) -> tuple[Rows, list[Array], Array]:
        moves, (below, above), _ = carry
        stuck = ~any_of(moves, 1)
        stuck |= take(stuck, below) | take(stuck, above)
        kept = moves & ~stuck[:, None] & (chance_of(transitions, stuck) == 0)
        return kept, [take(below, below), take(above, above)], any_of(kept != moves)

    start = moves, [forced(end) for end in ends], jnp.array(True)
    return lax.while_loop(lambda carry: carry[2], turn, start)[0]


def _highest_reachable(transitions: Transitions, moves: Rows) -> Int[Array, " S"]:
    def spread(labels: Array) -> Array:
        onward = extremes(jnp.where(moves, transitions.successor_range(labels)[1], 0))[1]
        labels = jnp.maximum(labels, onward)
        return take(labels, labels)

    return settle(spread, jnp.arange(len(moves), dtype=jnp.int32), needed=any_of(moves))[0]
