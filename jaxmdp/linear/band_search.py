"""Finding a narrow band that holds a pattern's transitions, once and on the host."""

import math

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import reverse_cuthill_mckee

from jaxmdp.core.inputs import on_device
from jaxmdp.linear.banded import Band

# With this few states, a chain is solved as a full matrix, and needs no band.
FEW_STATES = 32
_SAMPLED_STATES = 512
_CHUNK = 2**18
_STENCIL = 15
# A factorisation may hold this many numbers, or three for each that the model holds.
_FACTOR_NUMBERS = 2**26


def guess_band(states: int, successors: int) -> Band | None:
    """A band for a pattern that cannot be read. A wrong guess costs only time."""
    if states <= FEW_STATES or successors > 16:
        return None
    reach = _round_up(min(successors - 1, 8))
    return Band(None, reach, reach, False, None, guessed=True)


def find_band(columns: np.ndarray, used: np.ndarray | None) -> Band | None:
    """A band that holds nearly all transitions, in the states' own order or a better one.

    Args:
        columns: `[B, S, N]`, the successors of each state in each member.
        used: Of the same shape; zero where a successor only pads its row.
    """
    _, states, _ = columns.shape
    if states <= FEW_STATES or not columns.size:
        return None
    # Wider than a square grid's, a band solves no faster than a Krylov method.
    widest = min(
        2 * math.isqrt(states) + 32, max(_FACTOR_NUMBERS, 3 * columns[0].size) // states // 2
    )
    graph = _Graph(columns, used, widest)
    if band := graph.band(None):
        return band
    return None if graph.spreads_fast() else graph.band(graph.reorder())


class _Graph:
    def __init__(self, columns: np.ndarray, used: np.ndarray | None, widest: int) -> None:
        self.columns, self.used, self.widest = columns, used, widest
        self.states = np.arange(columns.shape[1], dtype=np.int32)
        self.sample = self.states[:: max(len(self.states) // _SAMPLED_STATES, 1)]
        # A hub, such as the state after a reset, is reached from all over and fits no band.
        rows = np.sort(self.successors(self.sample)[0])
        reached = np.bincount(rows[np.diff(rows, prepend=-1) != 0], minlength=len(self.states))
        self.hubs = reached > 8 + 4 * reached.sum() / np.count_nonzero(reached)

    def successors(self, states: np.ndarray) -> np.ndarray:
        """`[B, len(states), N]`, with padding turned into loops."""
        found = self.columns[:, states].astype(np.int32, copy=False).clip(0, len(self.states) - 1)
        return (
            found if self.used is None else np.where(self.used[:, states], found, states[:, None])
        )

    def local_successors(self, states: np.ndarray) -> np.ndarray:
        found = self.successors(states)
        return np.where(self.hubs[found], states[:, None], found)

    def band(self, position: np.ndarray | None) -> Band | None:
        members, _, successors = self.columns.shape
        # The entries of a few states may lie outside, such as those that close a ring.
        spare = members * successors * min(4, len(self.states) // 64)
        for states in self.sample, self.states:
            parts = np.array_split(states, -(-len(states) * members * successors // _CHUNK))
            everything, local = np.sum([self.count_offsets(part, position) for part in parts], 0)
            needed = self.extent(local, spare)
            if max(needed) > self.widest:
                return None
        whole = self.extent(everything, 0)
        complete = max(whole) <= self.widest and sum(whole) <= 2 * sum(needed) + 2
        lower, upper = map(_round_up, whole if complete else needed)
        if position is not None:
            return Band(on_device(position, np.int32), lower, upper, complete, None)
        # The main diagonal is always one, since terminal states may be made to loop.
        offsets = {0, *map(int, np.flatnonzero(everything) - self.widest - 1)}
        few = complete and len(offsets) <= _STENCIL
        return Band(None, lower, upper, complete, tuple(sorted(offsets)) if few else None)

    def count_offsets(self, states: np.ndarray, position: np.ndarray | None) -> np.ndarray:
        """How many entries lie on each diagonal: of all, and of those that lead to no hub."""
        found, edge = self.successors(states), self.widest + 1
        to, origin = (found, states) if position is None else (position[found], position[states])
        diagonals = (to - origin[:, None]).clip(-edge, edge) + edge
        everything = np.bincount(diagonals.ravel(), minlength=2 * edge + 1)
        if not self.hubs.any():
            return np.stack([everything, everything])
        to_hubs = np.bincount(diagonals[self.hubs[found]], minlength=2 * edge + 1)
        return np.stack([everything, everything - to_hubs])

    def extent(self, counts: np.ndarray, spare: int) -> tuple[int, int]:
        """The reach to each side that leaves out at most `spare` entries there."""
        edge = self.widest + 1
        lower, upper = (
            int((side[:edge].cumsum() > spare).sum()) for side in (counts, counts[::-1])
        )
        return lower, upper

    def spreads_fast(self) -> bool:
        """Whether paths fan out faster than any order of the states could keep in a band."""
        seen = np.zeros(len(self.states), bool)
        frontier, count = self.sample[len(self.sample) // 2, None], 0
        for steps in range(1, 33):
            found = np.unique(self.local_successors(frontier))
            frontier = found[~seen[found]]
            seen[frontier] = True
            count += len(frontier)
            if count > 2 * steps * self.widest + 1:
                return True
        return False

    def reorder(self) -> np.ndarray:
        """Each state's position in the reverse Cuthill-McKee order."""
        to = self.local_successors(self.states)
        origin = np.broadcast_to(self.states[:, None], to.shape)
        size = len(self.states)
        edges = coo_array((np.ones(to.size, bool), (origin.ravel(), to.ravel())), (size, size))
        position = np.empty_like(self.states)
        position[reverse_cuthill_mckee(edges.tocsr())] = self.states
        return position


def _round_up(reach: int) -> int:
    """The next number with three significant bits, so that similar patterns compile once."""
    step = 1 << max(reach.bit_length() - 3, 0)
    return max(-(-reach // step) * step, 1)
