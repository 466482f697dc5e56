"""Models of different sizes as one batch."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import scipy.sparse

from jaxmdp.core.inputs import is_traced
from jaxmdp.interop.arrays import Arrays
from jaxmdp.models.processes import MDP, MRP, unwrap, unwrap_with_rewards, wrap
from jaxmdp.models.sparse import Continued, PackedMatrix, best_length


def stack[T: (MDP, MRP)](models: Iterable[T]) -> T:
    """One batch of some models, each of which keeps its own answers in its own states.

    Smaller models get extra actions, which are masked, and extra states, which nothing leads to.
    From those, every action goes to state 0 and pays nothing. The batch is dense if all are.
    """
    models = list(models)
    if not models:
        raise ValueError("there are no models to stack")
    roundoff = min(unwrap(model).given_roundoff for model in models)
    for position, model in enumerate(models):
        if model.batch_shape:
            raise ValueError(f"model {position} is already a batch, of {list(model.batch_shape)}")
    substochastic = any(model.substochastic for model in models)
    members = [_arrays(model, roundoff, substochastic) for model in models]
    for position, member in enumerate(members):
        if (member.kind, member.minimize) != (members[0].kind, members[0].minimize):
            raise ValueError(
                f"model {position} differs from model 0 in being an MDP or an MRP, or in minimize"
            )
    shape = tuple(map(int, np.max([member.rewards.shape for member in members], 0)))

    def tables(name: str, default: Any, rank: int) -> Any:
        given = [getattr(member, name) for member in members]
        if all(table is None for table in given):
            return None
        return np.stack([_padded(default if x is None else x, shape[:rank]) for x in given])

    masks = np.stack([_mask(member, shape) for member in members])
    is_dense = all(member.next_states is None for member in members)
    if is_dense:
        probs, next_states, owners = np.stack([_dense(m, shape) for m in members]), None, None
    else:
        next_states, probs, owners = _lists([_matrix(member, shape) for member in members])
    return Arrays(
        members[0].kind,
        "float64" if any(member.dtype == "float64" for member in members) else "float32",
        roundoff,
        members[0].minimize,
        substochastic,
        probs,
        tables("rewards", None, 2),
        np.stack([member.discount for member in members]),
        next_states,
        owners,
        None if masks.all() else masks,
        tables("terminal", np.zeros(1, bool), 1),
        tables("reward_error", np.zeros((1, 1), np.float32), 2),
        **_stack_transition_rewards(members, shape, is_dense),
    ).build()


def _stack_transition_rewards(
    members: list[Arrays], shape: tuple[int, ...], is_dense: bool
) -> dict[str, Any]:
    """Return the fields of `Arrays` that hold transition rewards, laid out like the batch."""
    is_present = np.array([member.transition_rewards is not None for member in members])
    if not is_present.any():
        return {}
    tables = []
    for member in members:
        table = np.float32(0) if member.transition_rewards is None else member.transition_rewards
        tables.append(np.broadcast_to(table, member.probs.shape))
    if is_dense:
        rewards = np.stack([_padded(table, (*shape, shape[0])) for table in tables])
    else:
        pairs = zip(members, tables, strict=True)
        rewards = _lists([_matrix(member, shape, table) for member, table in pairs]).probs
    fields = {
        "transition_rewards": rewards,
        "has_transition_rewards": None if is_present.all() else is_present,
    }
    exit_count = max(0 if x.exit_probs is None else x.exit_probs.shape[-1] for x in members)
    for name in ("exit_probs", "exit_rewards") if exit_count else ():
        exits, empty = [getattr(member, name) for member in members], np.zeros((0, 0, 0))
        fields[name] = np.stack(
            [_padded(empty if x is None else x, (*shape, exit_count)) for x in exits]
        )
    return fields


def _arrays(process: MDP | MRP, roundoff: float, substochastic: bool) -> Arrays:
    """A member's arrays. Rows that the batch would not normalize are normalized first."""
    model = unwrap_with_rewards(process)
    loses_scale = substochastic and model.transitions.row_scale is not None
    if (model.given_roundoff == roundoff and not loses_scale) or is_traced(model):
        return Arrays.of(process)
    with jax.enable_x64(True):
        rescaled = dataclasses.replace(model, transitions=model.transitions.widen())
        return Arrays.of(wrap(type(process), rescaled))


def _padded(table: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return np.pad(table, [(0, new - old) for old, new in zip(table.shape, shape, strict=True)])


def _mask(member: Arrays, shape: tuple[int, ...]) -> np.ndarray:
    mask = _padded(
        np.ones(member.rewards.shape, bool) if member.mask is None else member.mask, shape
    )
    mask[len(member.rewards) :] = True
    return mask


def _dense(member: Arrays, shape: tuple[int, ...]) -> np.ndarray:
    probs = _padded(member.probs, (*shape, shape[0]))
    probs[len(member.rewards) :, :, 0] = 1
    return probs


def _matrix(member: Arrays, shape: tuple[int, ...], rewards: np.ndarray | None = None) -> Any:
    """A member's probabilities or `rewards` as a padded matrix [S * A, S], repeats kept apart."""
    states, actions = member.rewards.shape
    lists, places = np.nonzero(member.probs.reshape(-1, member.probs.shape[-1]))
    table = member.probs if rewards is None else rewards
    data = table.reshape(-1, member.probs.shape[-1])[lists, places]
    if member.next_states is not None:
        places = member.next_states.reshape(-1, member.probs.shape[-1])[lists, places]
    rows = lists if member.owners is None else np.r_[: states * actions, member.owners][lists]
    extra = np.arange(states * shape[1], shape[0] * shape[1])
    rows = np.concatenate([rows // actions * shape[1] + rows % actions, extra])
    order, starts = rows.argsort(kind="stable"), np.bincount(rows + 1, None, np.prod(shape) + 1)
    data = np.pad(data, (0, len(extra)), constant_values=int(rewards is None))
    entries = data[order], np.pad(places.clip(0, states - 1), (0, len(extra)))[order]
    return scipy.sparse.csr_array((*entries, starts.cumsum()), (np.prod(shape), shape[0]))


def _lists(matrices: list[Any]) -> Continued:
    length = best_length(np.concatenate([np.diff(matrix.indptr) for matrix in matrices]))
    members = [PackedMatrix.of(matrix, length).lists() for matrix in matrices]
    shape = max(member.probs.shape for member in members)
    next_states = np.stack([_padded(member.next_states, shape) for member in members])
    probs = np.stack([_padded(member.probs, shape) for member in members])
    owners = [np.zeros(0, int) if member.owners is None else member.owners for member in members]
    most = max(map(len, owners))
    return Continued(
        next_states, probs, np.stack([_padded(x, (most,)) for x in owners]) if most else None
    )
