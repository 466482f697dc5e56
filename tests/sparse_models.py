"""Families of models with few successors, as float64 NumPy lists."""

from typing import NamedTuple

import numpy as np
import scipy.sparse

import jaxmdp as jm
from jaxmdp import problems
from jaxmdp.problems.random import garnet_tables, pick_limits


class Lists(NamedTuple):
    next_states: np.ndarray
    probs: np.ndarray
    rewards: np.ndarray

    @classmethod
    def of(cls, next_states, probs, rewards):
        next_states, probs = np.broadcast_arrays(next_states, probs)
        rewards = np.broadcast_to(rewards, probs.shape[:-1])
        return cls(next_states.astype(np.int32), probs.astype(float), rewards.astype(float))

    @classmethod
    def of_problem(cls, problem, *args, **options):
        """A ready model's own arrays, with costs and masks folded into the rewards."""
        tables = problem.__wrapped__(*args, **options)
        rewards = -tables.rewards if tables.minimize else tables.rewards
        if tables.mask is not None:
            rewards = np.where(tables.mask, rewards, -np.inf)
        return cls.of(tables.next_states, tables.probs, rewards)

    def mdp(self, discount, **options):
        return jm.MDP(jm.Sparse(self.next_states, self.probs), self.rewards, discount, **options)

    def matrix(self):
        states, actions, length = self.probs.shape
        starts = np.arange(0, self.probs.size + 1, length, dtype=np.int32)
        parts = self.probs.flatten(), self.next_states.flatten(), starts
        matrix = scipy.sparse.csr_array(parts, (states * actions, states))
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return matrix

    def dense(self):
        return self.matrix().toarray().reshape(*self.rewards.shape, -1)

    def arrays(self):
        return self.dense(), self.rewards

    def shuffled(self, rng):
        """The same model with its states renumbered."""
        order = rng.permutation(len(self.rewards))
        return Lists.of(
            order.argsort()[self.next_states[order]], self.probs[order], self.rewards[order]
        )


def garnet(rng, states, actions, successors, batch=()):
    shape = (*batch, states, actions)
    picks = rng.integers(0, pick_limits(states, successors), (*shape, successors), np.int32)
    return Lists.of(*garnet_tables(picks, rng.random((*shape, successors + 1)), 1)[:3])


def random_map(rng, side, holes):
    """The first cell is open, and the last is the goal."""
    cells = np.where(rng.random((side, side)) < holes, "H", ".")
    cells[0, 0], cells[-1, -1] = ".", "G"
    return ["".join(row) for row in cells]


def grid(rng, side, slip=0.2):
    """Moves may slip sideways, each step has a random cost, and the last cell is a free goal."""
    costs = rng.uniform(0.5, 1.5, (side, side, 4))
    layout = ["." * side] * (side - 1) + ["." * (side - 1) + "G"]
    return Lists.of_problem(
        problems.gridworld, layout, slip=slip, step_reward=-costs, goal_reward=0
    )


def queue(rng, states, actions, reach=1, arrival=0.3, holding_cost=1e-4):
    """Up to `reach` customers come or go at once. Faster service costs more."""
    rates, sizes = np.linspace(0.2, 0.45, actions), rng.dirichlet(np.full(reach, 5))
    costs = {"service_costs": 0.3 * rates**2, "holding_cost": holding_cost}
    laws = {"arrival": arrival * sizes, "service": np.outer(rates, sizes)}
    return Lists.of_problem(problems.queue, states, **laws, **costs)


def two_queues(rng, side):
    """One server chooses between two queues, each with its own arrivals and holding cost."""
    cells = np.stack(np.divmod(np.arange(side * side), side), -1)
    moves = [[(1, 0), (0, 1), (-1, 0)], [(1, 0), (0, 1), (0, -1)]]
    next_states = (cells[:, None, None] + moves).clip(0, side - 1) @ [side, 1]
    costs = (cells / side) ** 2 @ rng.uniform(1, 2, (2, 1))
    return Lists.of(next_states, [0.24, 0.24, 0.52], -costs)


def wear(rng, states):
    """A machine wears by up to two states a step, or is replaced by a new one."""
    costs = {"replacement_cost": states // 20, "maintenance_cost": 1000 / states}
    law = rng.dirichlet(np.full(3, 5))
    return Lists.of_problem(problems.bus_engine, states, increments=law, **costs)


def ring(rng, states, actions=2):
    """Action a moves a + 1 states on, without chance."""
    next_states = (np.arange(states)[:, None] + 1 + np.arange(actions)) % states
    return Lists.of(next_states[..., None], 1, rng.normal(size=(states, actions)))


def corridor(rng, states):
    """Step left or right, without chance. Only the far end pays."""
    position = np.arange(states)[:, None]
    next_states = (position + np.array([-1, 1])).clip(0, states - 1)
    return Lists.of(next_states[..., None], 1, position == states - 1)


def savings(rng, levels, incomes):
    """Choose the next level of wealth; income follows a chain. Spending must be positive."""
    law = 0.8 * np.eye(incomes) + 0.2 * rng.dirichlet(np.ones(incomes), incomes)
    amounts = np.linspace(0.5, 1.5, incomes)
    return Lists.of_problem(problems.savings, levels, incomes=amounts, income_law=law)
