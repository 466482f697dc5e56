"""Models from pymdptoolbox and QuantEcon."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse

from jaxmdp.core.inputs import as_array
from jaxmdp.interop.entries import from_entries
from jaxmdp.models.distributions import ROW_TOLERANCE
from jaxmdp.models.processes import MDP, Data


def from_toolbox(
    P: Any,
    R: Any,
    discount: Data,
    *,
    mask: Data | None = None,
    terminal: Data | None = None,
    minimize: bool = False,
    substochastic: bool = False,
) -> MDP:
    """The model of pymdptoolbox's arrays, or of a solver's attributes `P` and `R`.

    Args:
        P: `[A, S, S]`; or A matrices, which may be sparse, in a sequence or a dict keyed by action.
        R: `[S]`, `[S, A]` or `[A, S, S]`; or A matrices, as for `P`; or a tuple or dict of A
            arrays `[S]`, as in a solver's `R`.
        discount: As in `MDP`.
        mask: `[S, A]`, as in `MDP`.
        terminal: As in `MDP`.
        minimize: As in `MDP`.
        substochastic: As in `MDP`.
    """
    P = _per_action(P, "P")
    shape = _shape(P)
    if len(shape) != 3 or shape[1] != shape[2]:
        raise ValueError(f"P must have shape [A, S, S], not {list(shape)}")
    R = _read_rewards(R, shape[1], shape[0])
    form = ("state_rewards", "rewards", "transition_rewards")[len(_shape(R)) - 1]
    if form == "transition_rewards" and isinstance(P, list):
        R = _interleave_rows(list(map(scipy.sparse.csr_array, R)))
    elif form == "transition_rewards":
        R = np.stack([matrix.toarray() for matrix in R]) if isinstance(R, list) else R
        R = R.swapaxes(0, 1)
    return MDP(
        _interleave_rows(P) if isinstance(P, list) else P.swapaxes(0, 1),
        discount=discount,
        mask=mask,
        terminal=terminal,
        minimize=minimize,
        substochastic=substochastic,
        **{form: R},
    )


def _read_rewards(R: Any, state_count: int, action_count: int) -> Any:
    """Convert `R` to an array `[S]`, `[S, A]` or `[A, S, S]`, or to A sparse matrices."""
    rewards = _per_action(R.toarray() if scipy.sparse.issparse(R) else R, "R")
    shape = _shape(rewards)
    has_vectors = _is_sequence(R) and all(getattr(item, "ndim", None) == 1 for item in R)
    if len(shape) == 2 and (has_vectors or isinstance(R, Mapping)):
        if shape == (action_count, state_count):
            # Only a solver's tuple and a dict are known to be indexed by action.
            if state_count == action_count > 1 and not isinstance(R, tuple | Mapping):
                raise ValueError(
                    f"R is ambiguous: with S = A = {state_count}, its arrays may be one per state "
                    "or one per action. Pass np.stack(R) for the former, or tuple(R) for the latter"
                )
            return rewards.T
        if isinstance(R, Mapping):
            raise ValueError(
                f"a dict R must have A = {action_count} arrays of length S = {state_count}, "
                f"not {shape[0]} of length {shape[1]}"
            )
    full_shape = action_count, state_count, state_count
    if shape not in ((state_count,), (state_count, action_count), full_shape):
        raise ValueError(
            f"R must have shape [S], [S, A] or [A, S, S], with S = {state_count} and "
            f"A = {action_count}, not {list(shape)}"
        )
    return rewards


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype("O")


def _per_action(given: Any, name: str) -> Any:
    """One array, or a list of sparse matrices of one shape."""
    if isinstance(given, Mapping):
        if set(given) != set(range(len(given))):
            raise ValueError(
                f"the keys of {name} must be the actions 0 to {len(given) - 1}, not {list(given)}"
            )
        given = [given[action] for action in range(len(given))]
        if not all(map(np.shape, given)):
            raise ValueError(f"each value of the dict {name} must be an array")
    if not _is_sequence(given):
        return as_array(given, name)
    # A sparse vector is converted to dense, because only matrices are stored sparse.
    items = [x.toarray() if scipy.sparse.issparse(x) and x.ndim == 1 else x for x in given]
    if not any(map(scipy.sparse.issparse, items)):
        return as_array(items, name)
    matrices = [_to_sparse(item, name) for item in items]
    if len(shapes := {matrix.shape for matrix in matrices}) > 1:
        raise ValueError(f"the matrices in {name} must have one shape, not {sorted(shapes)}")
    return matrices


def _to_sparse(matrix: Any, name: str) -> scipy.sparse.csr_array:
    is_sparse = scipy.sparse.issparse(matrix)
    return scipy.sparse.csr_array(matrix if is_sparse else as_array(matrix, name))


def _shape(given: Any) -> tuple[int, ...]:
    return (len(given), *given[0].shape) if isinstance(given, list) else given.shape


def _interleave_rows(matrices: list[scipy.sparse.csr_array]) -> scipy.sparse.csr_array:
    """Combine A matrices `[S, S]` into one `[S * A, S]`, whose row index is `s * A + a`."""
    stacked = scipy.sparse.vstack(matrices, "csr")
    matrix = stacked[np.arange(stacked.shape[0]).reshape(len(matrices), -1).T.ravel()]
    matrix.sum_duplicates()
    return matrix


def from_quantecon(ddp: Any) -> MDP:
    """The model of a QuantEcon `DiscreteDP`, in its product form or its form of pairs.

    If a feasible row sums to less than 1 - 1e-5, the model is `substochastic`, and its rows are
    used as in `ddp.bellman_operator`. Otherwise they are normalized.
    """
    if not all(hasattr(ddp, name) for name in ("Q", "R", "beta", "s_indices")):
        raise TypeError(f"expected a QuantEcon DiscreteDP, not {type(ddp).__name__}")
    Q = ddp.Q if scipy.sparse.issparse(ddp.Q) else as_array(ddp.Q, "Q")
    # The rows of infeasible actions are arbitrary, and may have infinities.
    with np.errstate(invalid="ignore", over="ignore"):
        row_sums = np.asarray(Q.sum(-1, dtype=np.float64)).reshape(ddp.R.shape)
    substochastic = bool((row_sums[~np.isneginf(ddp.R)] < 1 - ROW_TOLERANCE).any())
    if ddp.s_indices is None:
        return MDP(Q, ddp.R, ddp.beta, substochastic=substochastic)
    rewards = np.full((ddp.num_states, int(ddp.a_indices.max()) + 1), -np.inf)
    rows = ddp.s_indices.astype(np.int64) * rewards.shape[1] + ddp.a_indices.astype(np.int64)
    if len(np.unique(rows)) < len(rows):
        raise ValueError("a pair of a state and an action is listed twice")
    rewards.flat[rows], entries = ddp.R, scipy.sparse.coo_array(Q)
    return from_entries(
        rows[entries.row], entries.col, entries.data, rewards, ddp.beta, substochastic=substochastic
    )
