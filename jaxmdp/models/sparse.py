"""Sparse transitions as users give them: successor lists, or a SciPy matrix."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from jax import Array

from jaxmdp.core import inputs
from jaxmdp.core.inputs import Given
from jaxmdp.core.pytrees import pytree
from jaxmdp.linear.band_search import find_band, guess_band
from jaxmdp.models.pattern import Pattern

# Adding an extra list to its row costs about as much as this many entries.
_FOLD_COST = 4
_LONG_LIST, _SAMPLED_LISTS, _CHUNK = 16, 512, 2**18


@pytree
class Sparse:
    """Transitions as K successors for each state and action. Repeated successors add up.

    Pad a short row with any existing state and a probability of 0. For an `MRP`, leave out the
    axis of actions. The batch axes of the two arrays broadcast, so a batch can share one pattern.

    Args:
        next_states: `[..., S, A, K]`, integers from 0 to S - 1.
        probs: `[..., S, A, K]`, the probability of each.
    """

    next_states: Any
    probs: Any


def read_lists(sparse: Sparse) -> tuple[Pattern, Given]:
    """The pattern and the probabilities of a `Sparse`."""
    next_states = inputs.as_array(sparse.next_states, "next_states")
    probs = inputs.as_array(sparse.probs, "probs")
    if next_states.dtype.kind not in "iu":
        raise ValueError(f"next_states must be integers, not {next_states.dtype}")
    if next_states.ndim < 3 or 0 in next_states.shape[-3:]:
        raise ValueError(
            "next_states must have shape [..., S, A, K], with at least one state, action and "
            f"successor, not {list(next_states.shape)}"
        )
    inputs.check_axes(probs, "probs", "S, A, K", next_states.shape[-3:])
    inputs.broadcast_batches(next_states=next_states.shape[:-3], probs=probs.shape[:-3])
    return build_pattern(next_states, probs, None, next_states.shape[-3]), probs


class Continued(NamedTuple):
    """Lists as a `Pattern` holds them, where long rows go on after the last state."""

    next_states: np.ndarray
    probs: np.ndarray
    owners: np.ndarray | None

    def read(self) -> tuple[Pattern, Given]:
        """The pattern and the probabilities."""
        if self.owners is None:
            return read_lists(Sparse(self.next_states, self.probs))
        *_, lists, actions, _ = self.next_states.shape
        states = lists - self.owners.shape[-1] // actions
        if self.owners.min(initial=0) < 0 or self.owners.max(initial=0) >= states * actions:
            raise ValueError("a list of successors belongs to no state and action")
        return build_pattern(self.next_states, self.probs, self.owners, states), self.probs


def build_pattern(next_states: Given, probs: Given, owners: Given | None, states: int) -> Pattern:
    """Copy the indices to the device, and search concrete ones for structure."""
    on_device = inputs.indices_on_device(next_states)
    if inputs.is_traced(next_states):
        band, tail = guess_band(states, next_states.shape[-1]), None
    else:
        shape = -1, next_states.shape[-3], next_states.shape[-2] * next_states.shape[-1]
        readable = probs.shape == next_states.shape and not inputs.is_traced(probs)
        used = np.asarray(probs).reshape(shape)[:, :states] if readable else None
        band = find_band(np.asarray(next_states).reshape(shape)[:, :states], used)
        tail = _find_tail(np.asarray(next_states).reshape(-1, next_states.shape[-1]))
    owned = None if owners is None else inputs.indices_on_device(owners)
    return Pattern(on_device, owned, band, states, tail)


def _find_tail(lists: np.ndarray) -> int | None:
    """`Pattern.tail`, if that is at least half of a long list."""
    length = lists.shape[1]
    if length < _LONG_LIST:
        return None
    for some in lists[:: max(len(lists) // _SAMPLED_LISTS, 1)], lists:
        parts = np.array_split(some, some.size // _CHUNK + 1)
        differs = np.any([(part != part[:, -1:]).any(0) for part in parts], 0)
        # Rounded up, so that similar patterns compile once.
        tail = int(np.flatnonzero(differs).max(initial=0)) + 1 | 7
        if 2 * tail > length:
            return None
    return tail


def as_given(pattern: Pattern, probs: Array, with_actions: bool) -> Sparse | Any:
    """A `Sparse`, or a SciPy matrix if the rows are too uneven for one."""
    if pattern.owners is None:
        tables = pattern.next_states, probs
        return Sparse(*(table if with_actions else table[..., 0, :] for table in tables))
    if inputs.is_traced((pattern, probs)):
        raise ValueError(
            "these transitions have rows of uneven length, so they can be read only as a SciPy "
            "array, outside JAX's transforms"
        )
    count = pattern.num_states * probs.shape[-2]
    own = np.broadcast_to(np.arange(count), (*pattern.owners.shape[:-1], count))
    rows = np.concatenate([own, pattern.owners], -1).reshape(
        *own.shape[:-1], -1, probs.shape[-2], 1
    )
    *places, entries = np.broadcast_arrays(rows, pattern.next_states, probs)
    held = np.nonzero(entries)
    index = *held[:-3], *(place[held] for place in places)
    shape = *entries.shape[:-3], count, pattern.num_states
    found = scipy.sparse.coo_array((entries[held], index), shape)
    return found if held[:-3] else found.tocsr()


@dataclasses.dataclass(frozen=True)
class PackedMatrix:
    """A SciPy matrix of shape [S * A, S], cut into lists of one length."""

    matrix: Any
    filled: np.ndarray
    """For each list, the places that hold an entry."""
    extra: np.ndarray | None
    """The entries that go in extra lists."""
    owners: np.ndarray | None

    @classmethod
    def of(cls, given: Any, length: int | None = None) -> "PackedMatrix":
        """Choose which entries go where, in lists of this length or of the best."""
        if given.ndim != 2 or 0 in given.shape or given.shape[0] % given.shape[1]:
            raise ValueError(
                "a SciPy matrix of transitions must have shape [S * A, S], with the row of state s "
                f"and action a at s * A + a, not {list(given.shape)}"
            )
        matrix = scipy.sparse.csr_array(given)
        rows, states = matrix.shape
        lengths = np.diff(matrix.indptr)
        length = length or best_length(lengths)
        counts, extra, owners = np.minimum(lengths, length), None, None
        if (long := np.flatnonzero(lengths > length)).size:
            over = lengths - counts
            extra = np.tile([False, True], rows).repeat(np.stack([counts, over], 1).ravel())
            pieces = -(-over[long] // length)
            sizes = np.full(pieces.sum(), length)
            sizes[pieces.cumsum() - 1] = over[long] - (pieces - 1) * length
            padding = 0, -len(sizes) % (rows // states)
            owners = np.pad(long.repeat(pieces), padding, "edge")
            counts = np.concatenate([counts, np.pad(sizes, padding)])
        return cls(matrix, np.arange(length) < counts[:, None], extra, owners)

    def lists(self) -> Continued:
        """The lists."""
        rows, states = self.matrix.shape
        origins = np.arange(rows) if self.owners is None else np.r_[:rows, self.owners]
        next_states = self.pack_entries(self.matrix.indices, origins[:, None] // (rows // states))
        probs = self.pack_entries(inputs.as_array(self.matrix.data, "transitions"), 0)
        return Continued(next_states, probs, self.owners)

    def lookup(self, other: Any, name: str) -> np.ndarray:
        """Another matrix's entries, in the places of the probabilities."""
        if not scipy.sparse.issparse(other) or other.shape != self.matrix.shape:
            raise ValueError(
                f"{name} must be a SciPy matrix of shape {list(self.matrix.shape)} too"
            )
        merged = scipy.sparse.csr_array(other, copy=True)
        merged.sum_duplicates()
        if other.format in ("coo", "csr", "csc") and merged.nnz != other.nnz:
            raise ValueError(f"{name} repeats an entry, which SciPy would add up. Give each once")
        rows = np.arange(self.matrix.shape[0]).repeat(np.diff(self.matrix.indptr))
        columns = self.matrix.indices[: len(rows)].clip(0, self.matrix.shape[1] - 1)
        return self.pack_entries(merged[rows, columns] if len(rows) else rows, 0)

    def pack_entries(self, entries: Any, padding: Any) -> np.ndarray:
        """Lay out one number for each stored entry of the matrix, as the lists are."""
        entries = entries[: self.matrix.nnz]
        if self.extra is not None:
            entries = np.concatenate([entries[~self.extra], entries[self.extra]])
        if entries.size != self.filled.size:
            table = np.empty(self.filled.shape, entries.dtype)
            table[:] = padding
            table[self.filled] = entries
            entries = table
        rows, states = self.matrix.shape
        return entries.reshape(-1, rows // states, self.filled.shape[1])


def best_length(lengths: np.ndarray) -> int:
    """The length of list with the least padding and folding together."""
    counts = np.bincount(lengths)
    found = np.flatnonzero(counts)
    ranks = np.searchsorted(counts[found].cumsum(), np.linspace(0, len(lengths), 65))
    candidates = np.unique(found[ranks].clip(1))[:, None]
    extra = (-(-found // candidates) - 1).clip(0) @ counts[found]
    costs = len(lengths) * candidates[:, 0] + extra * (candidates[:, 0] + _FOLD_COST)
    # Rows of one length are worth some padding: they keep direct methods exact.
    return int(candidates[np.where(extra, 1.5 * costs, costs).argmin(), 0])
