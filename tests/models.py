"""Families of models, as float64 NumPy arrays (P, R)."""

import numpy as np

from jaxmdp.problems import gridworld
from tests import sparse_models


def stacked(batch, draw):
    """A batch of the pairs that `draw()` gives."""
    members = [draw() for _ in np.ndindex(batch)]
    return tuple(np.reshape(x, (*batch, *x[0].shape)) for x in zip(*members, strict=True))


def full_rows(rng, states, actions, batch=()):
    P = rng.random((*batch, states, actions, states))
    P /= P.sum(-1, keepdims=True)
    return P, rng.random((*batch, states, actions))


def garnet(rng, states, actions, successors, batch=()):
    next_states, probs, R = sparse_models.garnet(rng, states, actions, successors, batch)
    P = np.zeros((*R.shape, states))
    np.put_along_axis(P, next_states, probs, -1)
    return P, R


def slippery_grid(rng, side, batch=(), holes=0.0):
    """Moves slip sideways two times in three. Steps have random costs, and a fall costs extra."""

    def draw():
        layout, costs = sparse_models.random_map(rng, side, holes), rng.random((side, side, 4))
        options = {"step_reward": -costs, "goal_reward": 0, "hole_reward": -10}
        return sparse_models.Lists.of_problem(gridworld, layout, slip=2 / 3, **options).arrays()

    return stacked(batch, draw)


def queue(rng, states, actions, batch=()):
    """A birth-and-death chain that mixes slowly. Faster service costs more."""

    def draw():
        lists = sparse_models.queue(rng, states, actions, 1, rng.uniform(0.25, 0.35), 0.1 / states)
        return lists.dense(), 10 * lists.rewards * rng.uniform(0.9, 1.1, (states, actions))

    return stacked(batch, draw)


def cycle(rng, states, actions, batch=()):
    """No policy mixes at all."""
    return stacked(batch, lambda: sparse_models.ring(rng, states, actions).arrays())


def assorted(rng, states=16, actions=4):
    """A batch of six that mix quickly, slowly and not at all. `states` is a square."""
    members = [
        full_rows(rng, states, actions),
        garnet(rng, states, actions, 1),
        garnet(rng, states, actions, 3),
        queue(rng, states, actions),
        cycle(rng, states, actions),
        slippery_grid(rng, round(states**0.5), holes=0.1),
    ]
    return tuple(map(np.stack, zip(*members, strict=True)))


def coin_flips(rng, states, actions, rewards, batch=()):
    """Each action leads to one of two states, so cycles, traps and ties abound.

    The rewards are drawn from those given. The last state is absorbing and free.
    """
    shape = (*batch, states, actions)
    first = rng.integers(states, size=shape)
    second = np.where(rng.random(shape) < 0.5, first, rng.integers(states, size=shape))
    share = rng.choice([0.5, 0.25, 1 / 64], (*shape, 1))
    P = share * np.eye(states)[first] + (1 - share) * np.eye(states)[second]
    R = rng.choice(np.array(rewards, float), shape)
    P[..., -1, :, :], R[..., -1, :] = np.eye(states)[-1], 0
    return P, R
