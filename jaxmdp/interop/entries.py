"""A model from a list of its transitions, in any order."""

from typing import Any

import numpy as np
import scipy.sparse
from jaxtyping import Bool, Float, Int

from jaxmdp.core.inputs import check_index_range
from jaxmdp.models.outcomes import attach_transition_rewards
from jaxmdp.models.processes import MDP, Data, discounts_of, get_stored_model, wrap
from jaxmdp.models.sparse import PackedMatrix

Indices = Int[np.ndarray, " N"]

# Up to this many states, dense storage is the faster.
_DENSE_STATES = 100
_DENSE_SIZE = 2**20


def pair_sums(
    rows: Indices, terms: Float[np.ndarray, " N"], shape: tuple[int, int]
) -> Float[np.ndarray, "S A"]:
    """The total of some terms for each state and action, which `rows` numbers as `s * A + a`."""
    check_index_range(shape[0] * shape[1], "states × actions")
    return np.bincount(rows, terms, shape[0] * shape[1]).reshape(shape)


def from_entries(
    rows: Indices,
    next_states: Indices,
    probs: Float[np.ndarray, " N"],
    rewards: Float[np.ndarray, "S A"],
    discount: Data,
    **options: Any,
) -> MDP:
    """The model with these transitions. Repeated ones add up, and it is dense if it is small."""
    states, actions = rewards.shape
    matrix = scipy.sparse.csr_array((probs, (rows, next_states)), (states * actions, states))
    matrix.eliminate_zeros()
    is_small = _is_small(states, actions)
    transitions = matrix.toarray().reshape(states, actions, states) if is_small else matrix
    return MDP(transitions, rewards, discount, **options)


def build_from_outcomes(
    rows: Indices,
    next_states: Indices,
    probs: Float[np.ndarray, " N"],
    rewards: Float[np.ndarray, " N"],
    shape: tuple[int, int],
    discount: Data,
    is_exit: Bool[np.ndarray, " N"] | None = None,
    **options: Any,
) -> MDP:
    """Build the model of transitions that each have a reward, and keep those rewards.

    The transitions in `is_exit` end the episode in no state: they become missing mass.
    """
    is_possible = probs != 0
    is_exit = np.zeros(len(rows), bool) if is_exit is None else is_exit
    totals = pair_sums(rows, probs, shape)
    means = pair_sums(rows, probs * np.where(is_possible, rewards, 0), shape)
    means /= np.where(totals == 0, 1, totals)
    is_stored, is_exit = is_possible & ~is_exit, is_possible & is_exit
    options["substochastic"] = bool(is_exit.any())
    if options["substochastic"]:
        # Such a model is solved as given, so its rows are normalized before they lose mass.
        probs = probs / np.where(totals == 0, 1, totals).ravel()[rows]
    representatives = np.zeros(means.size)
    representatives[rows[is_possible]] = rewards[is_possible]
    if ((rewards == representatives[rows]) | ~is_possible).all():
        entries = rows[is_stored], next_states[is_stored], probs[is_stored]
        return from_entries(*entries, means, discount, **options)

    exits = _tabulate_exits(rows[is_exit], probs[is_exit], rewards[is_exit], shape)
    entries = rows[is_stored], next_states[is_stored], probs[is_stored]
    transitions: Any
    transitions, table = _tabulate_outcomes(*entries, rewards[is_stored], means)
    mdp = MDP(transitions, means, discount, **options)
    model = attach_transition_rewards(get_stored_model(mdp), table, *exits)
    return wrap(MDP, model, discounts_of(mdp))


def _is_small(state_count: int, action_count: int) -> bool:
    return state_count <= _DENSE_STATES and state_count**2 * action_count <= _DENSE_SIZE


def _tabulate_outcomes(
    rows: Indices,
    next_states: Indices,
    probs: Float[np.ndarray, " N"],
    rewards: Float[np.ndarray, " N"],
    means: Float[np.ndarray, "S A"],
) -> tuple[Any, Float[np.ndarray, "S+T A K"]]:
    """Return transitions and their rewards. Repeats add up only if their rewards are equal."""
    states, actions = means.shape
    keys = rows.astype(np.int64) * states + next_states
    order = np.argsort(keys, kind="stable")
    if (is_repeat := np.diff(keys[order]) == 0).any():
        order = np.lexsort((rewards, keys))
    keys, rewards = keys[order], rewards[order]
    is_merged = is_repeat & (rewards[1:] == rewards[:-1])
    starts = np.flatnonzero(np.r_[True, ~is_merged][: len(keys)])
    keys, probs, rewards = keys[starts], np.add.reduceat(probs[order], starts), rewards[starts]
    if _is_small(states, actions) and np.array_equal(is_repeat, is_merged):
        # A transition that is not listed gets the mean reward, which only sensitivities read.
        transitions, table = np.zeros((*means.shape, states)), means[..., None].repeat(states, -1)
        transitions.flat[keys], table.flat[keys] = probs, rewards
        return transitions, table
    rows, next_states = np.divmod(keys, states)
    row_starts = np.searchsorted(rows, np.arange(means.size + 1))
    matrix = scipy.sparse.csr_array((probs, next_states, row_starts), (means.size, states))
    packed = PackedMatrix.of(matrix)
    return packed.lists(), packed.pack_entries(rewards, 0)


def _tabulate_exits(
    rows: Indices,
    probs: Float[np.ndarray, " N"],
    rewards: Float[np.ndarray, " N"],
    shape: tuple[int, int],
) -> tuple[Float[np.ndarray, "S A E"] | None, Float[np.ndarray, "S A E"] | None]:
    if not rewards.any():
        return None, None
    order = np.argsort(rows, kind="stable")
    rows = rows[order]
    columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
    tables = np.zeros((2, shape[0] * shape[1], columns.max() + 1))
    tables[:, rows, columns] = probs[order], rewards[order]
    return tables[0].reshape(*shape, -1), tables[1].reshape(*shape, -1)
