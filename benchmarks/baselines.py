"""Good NumPy and SciPy versions of the criteria that no peer has."""

from typing import Any

import numpy as np

Table = np.ndarray
# Members are solved this many at a time, which keeps their matrices in cache.
_GROUP = 32


def in_groups(function: Any, *arrays: Table) -> Table:
    """A batched function, applied to a few members at a time."""
    starts = range(0, len(arrays[0]), _GROUP)
    return np.concatenate([function(*(x[i : i + _GROUP] for x in arrays)) for i in starts])


def shortest_paths(P: Table, R: Table) -> Table:
    """Policy iteration on a batch, from the values of the uniform policy, which must be proper."""
    members, states, _ = R.shape
    live = (R != 0).any(-1)[..., None]
    values = np.linalg.solve(np.eye(states) - live * P.mean(2), R.mean(-1, keepdims=True))
    rows = P.reshape(members, -1, states)
    while True:
        q = R + (rows @ values).reshape(R.shape)
        unfinished = np.flatnonzero((q.max(-1) - values[..., 0]).max(-1) > 1e-10)
        if not len(unfinished):
            return values[..., 0]
        chosen = unfinished[:, None], np.arange(states), q[unfinished].argmax(-1)
        system = np.eye(states) - live[unfinished] * P[chosen]
        values[unfinished] = np.linalg.solve(system, R[chosen][..., None])


def sparse_shortest_paths(matrix: Any, R: Table, tolerance: float, sweeps: int = 30) -> Table:
    """Modified policy iteration. The least cost of a step limits the number of steps left."""
    values, firsts = np.zeros(len(R)), np.arange(len(R)) * R.shape[1]
    least_cost = -R[R < 0].max()
    while True:
        q = R.ravel() + matrix @ values
        rows = firsts + q.reshape(R.shape).argmax(-1)
        residual, values = np.abs(q[rows] - values).max(), q[rows]
        if residual * np.abs(values).max() <= tolerance * least_cost:
            return values
        chain, rewards = matrix[rows], R.ravel()[rows]
        for _ in range(sweeps):
            values = rewards + chain @ values


def _soft_maximum(q: Table, temperature: float, axis: int) -> tuple[Table, Table]:
    best = q.max(axis, keepdims=True)
    weights = np.exp((q - best) / temperature)
    total = weights.sum(axis, keepdims=True)
    return (best + temperature * np.log(total)).squeeze(axis), weights / total


def soft_newton(P: Table, R: Table, discount: float, tolerance: float) -> Table:
    """Newton's method at temperature 1, for a batch of rewards over one P.

    Returns `[B, S, 1 + A]`: the values, then (1 - γ) times the gradient of the first in R.
    """
    members, states, _ = R.shape
    values, by_action = np.zeros((members, states)), discount * P.swapaxes(0, 1)
    rewards = np.ascontiguousarray(R.transpose(2, 0, 1))
    while True:
        improved, policy = _soft_maximum(rewards + values @ by_action.swapaxes(1, 2), 1, 0)
        rise = improved - values
        system = np.eye(states) - (policy.transpose(2, 1, 0) @ by_action.swapaxes(0, 1)).swapaxes(
            0, 1
        )
        if np.ptp(rise, axis=-1).max() <= 2 * tolerance * (1 - discount):
            break
        values = values + np.linalg.solve(system, rise[..., None])[..., 0]
    middle = (rise.min(-1) + rise.max(-1))[:, None] / 2
    visits = np.linalg.solve(system.swapaxes(1, 2), (1 - discount) * np.eye(states, 1))
    values = improved + middle * discount / (1 - discount)
    return np.concatenate([values[..., None], visits * policy.transpose(1, 2, 0)], -1)


def sparse_soft(
    matrix: Any, R: Table, discount: float, temperature: float, tolerance: float
) -> Table:
    """Soft value iteration, stopped on the span. A sweep of a soft policy costs a whole backup."""
    states, actions = R.shape
    # With the actions first, the maximum runs along long rows.
    matrix = matrix[np.arange(R.size).reshape(R.shape).T.ravel()]
    values, rewards = np.zeros(states), np.ascontiguousarray(R.T)
    while True:
        q = rewards + (matrix @ (discount * values)).reshape(actions, states)
        improved, _ = _soft_maximum(q, temperature, 0)
        rise = (improved - values) * discount / (1 - discount)
        if np.ptp(rise) <= 2 * tolerance:
            return improved + (rise.min() + rise.max()) / 2
        values = improved
