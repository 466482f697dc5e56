"""Exact answers in plain NumPy, refined in extended precision. Leading axes are a batch."""

import decimal
import itertools

import numpy as np
import scipy.sparse
from scipy.sparse.linalg import splu

WIDE = np.longdouble


def _widen(P):
    """Normalize the rows that are accepted as distributions."""
    P = P.astype(WIDE)
    total = P.sum(-1, keepdims=True)
    return P / np.where(np.abs(total - 1) <= 1e-5, total, 1)


def _solve_linear(M, b):
    """x = b + M x."""
    inverse = np.linalg.inv(np.eye(M.shape[-1]) - M.astype(float))
    x = np.zeros_like(b)
    for _ in range(4):
        residual = b + (M @ x[..., None])[..., 0] - x
        x = x + (inverse @ residual.astype(float)[..., None])[..., 0]
    return x


def _discounted(P, R, discount, terminal):
    M, R = _widen(P) * np.asarray(discount, WIDE)[..., None, None, None], np.asarray(R, WIDE)
    if terminal is not None:
        M, R = np.where(terminal[..., None, None], 0, M), np.where(terminal[..., None], 0, R)
    shape = np.broadcast_shapes(M.shape[:-1], R.shape)
    return np.broadcast_to(M, (*shape, shape[-2])), np.broadcast_to(R, shape)


def _follow(M, R, actions):
    rows = np.take_along_axis(M, actions[..., None, None], -2)[..., 0, :]
    return _solve_linear(rows, np.take_along_axis(R, actions[..., None], -1)[..., 0])


def policy_values(P, R, discount, policy, terminal=None):
    M, R = _discounted(P, R, discount, terminal)
    policy = np.asarray(policy)
    if policy.dtype.kind == "i":
        return _follow(M, R, np.broadcast_to(policy, R.shape[:-1]))
    weights = _widen(policy)
    rewards = (weights * np.where(weights == 0, 0, R)).sum(-1)
    return _solve_linear((weights[..., None] * M).sum(-2), rewards)


def optimal_values(P, R, discount, terminal=None):
    """Policy iteration. A reward of -inf forbids its action."""
    M, R = _discounted(P, R, discount, terminal)
    actions = R.argmax(-1)
    while True:
        values = _follow(M, R, actions)
        q = R + (M @ values[..., None, :, None])[..., 0]
        held = np.take_along_axis(q, actions[..., None], -1)[..., 0]
        better = q.max(-1) > held + 16 * np.finfo(WIDE).eps * np.abs(values).max(-1, keepdims=True)
        if not better.any():
            return values
        actions = np.where(better, q.argmax(-1), actions)


def sparse_optimal_values(matrix, R, discount):
    """For a SciPy matrix [S * A, S]: sweeps if they reach 1e-9 soon, else policy iteration."""
    states, actions = R.shape
    first, values = np.arange(states) * actions, np.zeros(states)
    for _ in range(30):
        q = R + discount * (matrix @ values).reshape(R.shape)
        rise = (q.max(-1) - values) * discount / (1 - discount)
        if np.ptp(rise) < 2e-9:
            return q.max(-1) + (rise.min() + rise.max()) / 2
        rows = first + q.argmax(-1)
        M, values = discount * matrix[rows], values - values[0]
        for _ in range(30):
            values = R.ravel()[rows] + M @ values
    wide = matrix.astype(WIDE)
    wide.data *= (WIDE(discount) / wide.sum(1).clip(0.5)).repeat(np.diff(wide.indptr))
    while True:
        M, values = wide[rows], np.zeros(states, WIDE)
        factors = splu((scipy.sparse.eye_array(states) - M.astype(float)).tocsc())
        for _ in range(3):
            values += factors.solve((R.ravel()[rows] + M @ values - values).astype(float))
        q = R + (wide @ values).reshape(R.shape)
        better = q.max(-1) > q.ravel()[rows] + 64 * np.finfo(WIDE).eps * np.abs(values).max()
        if not better.any():
            return values
        rows = np.where(better, first + q.argmax(-1), rows)


def distance(values, exact):
    """The largest error of each member."""
    return np.abs(np.asarray(values, WIDE) - exact).max(-1).astype(float)


def assert_certified(solution, exact):
    """The solve converged, and its bound is true and within the default tolerance."""
    bound = np.asarray(solution.error_bound)
    relative = {"float64": 1e-9, "float32": 1e-5}[bound.dtype.name]
    assert np.all(solution.converged)
    assert np.all(distance(solution.values, exact) <= bound)
    assert np.all(bound <= relative * np.abs(exact).max(-1))


def every_policy(P, R):
    """The chain and the rewards of each deterministic policy, along a new first axis."""
    states, actions = R.shape[-2:]
    chosen = np.array(list(itertools.product(range(actions), repeat=states)))
    rows = np.arange(states), chosen
    return np.moveaxis(_widen(P)[..., *rows, :], -3, 0), np.moveaxis(R[..., *rows], -2, 0)


def chain_of(P, R, actions):
    rows = np.take_along_axis(_widen(P), actions[..., None, None], -2)[..., 0, :]
    return rows, np.take_along_axis(R, actions[..., None], -1)[..., 0]


def long_run_law(chain):
    """For each start, the share of time in each state. A lazy chain has the same, and no period."""
    law = (chain + np.eye(chain.shape[-1])) / 2
    for _ in range(40):
        law = law @ law
        law /= law.sum(-1, keepdims=True)
    return law


def total_reward(chain, rewards):
    """The total from each state: infinite where there is a gain, and NaN if rewards cancel."""
    law, rewards = long_run_law(chain), rewards.astype(WIDE)[..., None]
    gain, activity = (law @ rewards)[..., 0], (law @ np.abs(rewards))[..., 0]
    transient = np.diagonal(law, axis1=-1, axis2=-2) < 1e-15
    total = _solve_linear(chain * transient[..., None], rewards[..., 0] * transient)
    total = np.where(np.abs(total) < 1e-30, 0, total)
    total = np.where(activity > 1e-15, np.nan, total)
    return np.where(np.abs(gain) > 1e-15, np.copysign(np.inf, gain), total)


def soft_maximum(q, temperature):
    best = q.max(-1, keepdims=True)
    values = best + temperature * np.log(np.exp((q - best) / temperature).sum(-1, keepdims=True))
    return values[..., 0], (q - values) / temperature


def soft_values(P, R, discount, temperature, terminal=None):
    """Newton's method. Returns the values and the log-probabilities."""
    M, R = _discounted(P, R, discount, terminal)
    values, live = np.zeros(R.shape[:-1], WIDE), 1 if terminal is None else ~terminal
    for _ in range(40):
        best, logs = soft_maximum(R + (M @ values[..., None, :, None])[..., 0], WIDE(temperature))
        weights = np.exp(logs) / np.exp(logs).sum(-1, keepdims=True)
        values = values + _solve_linear((weights[..., None] * M).sum(-2), live * best - values)
    return values, logs


def backward_induction(stages, discount, final, temperature=None):
    """`stages` holds (P, R) for each stage. Returns the values [H + 1, ..., S]."""
    values = [np.asarray(final, WIDE)]
    for P, R in reversed(stages):
        q = R + WIDE(discount) * (_widen(P) @ values[-1][..., None, :, None])[..., 0]
        values.append(q.max(-1) if temperature is None else soft_maximum(q, WIDE(temperature))[0])
    return np.stack(np.broadcast_arrays(*values[::-1]))


def decimal_totals(lists, terminal):
    """Policy iteration in 90 digits, with a discount of 1 - 1e-50, for a narrow band."""
    with decimal.localcontext(prec=90):
        exact = np.vectorize(decimal.Decimal, otypes=[object])
        probs, rewards = exact(lists.probs), exact(lists.rewards)
        probs = probs / probs.sum(-1, keepdims=True) * (1 - decimal.Decimal("1e-50"))
        probs[terminal], rewards[terminal] = 0, 0
        states, actions = np.arange(len(probs)), np.zeros(len(probs), int)
        band = np.abs(lists.next_states - states[:, None, None]).max() + 1
        while True:
            system, values = exact(np.eye(len(states))), rewards[states, actions]
            chosen = states, actions
            np.subtract.at(system, (states[:, None], lists.next_states[chosen]), probs[chosen])
            for k in states:
                below, right = slice(k + 1, k + band), slice(k, k + band)
                factors = system[below, k] / system[k, k]
                system[below, right] -= np.outer(factors, system[k, right])
                values[below] -= factors * values[k]
            for k in states[::-1]:
                later = slice(k + 1, k + band)
                values[k] = (values[k] - sum(system[k, later] * values[later])) / system[k, k]
            q = rewards + (probs * values[lists.next_states]).sum(-1)
            better = q.max(-1) > q[chosen] + decimal.Decimal("1e-35")
            if not better.any():
                return values.astype(float)
            actions = np.where(better, q.argmax(-1), actions)
