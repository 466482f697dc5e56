"""Temporal differences on a table: TD(0), SARSA and Q-learning."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from jaxmdp.analysis.visits import read_followed
from jaxmdp.bellman.choice import best_actions
from jaxmdp.core.numerics import row_sums
from jaxmdp.core.tables import Table, entry
from jaxmdp.learn.loop import Draw, Layout, Learner, LearningTask, Results
from jaxmdp.learn.rates import forgetting
from jaxmdp.learn.results import Learned, learn
from jaxmdp.learn.sampler import pick
from jaxmdp.learn.updates import epsilon_greedy, td_error
from jaxmdp.models.processes import MDP, MRP, Data, unwrap
from jaxmdp.models.rows import Index

_EPSILON = 0.5


def td0(
    mdp: MDP | MRP,
    policy: Data | None,
    key: PRNGKeyArray,
    steps: int,
    *,
    step_size: Any = None,
    initial: Data | None = None,
    episode_length: int | None = None,
    curve: bool | int = False,
) -> Learned:
    """The `.values` of a policy by TD(0). For an `MRP`, the policy is None.

    The other arguments are those of `q_learning`.
    """
    given = {"step_size": step_size, "initial": initial, "episode_length": episode_length}
    followed = read_followed(mdp, policy, "td0")[1]
    return learn(_TD0, mdp, policy, key, steps, curve, policy=followed, **given)


def q_learning(
    mdp: MDP,
    key: PRNGKeyArray,
    steps: int,
    *,
    step_size: Any = None,
    epsilon: Any = None,
    initial: Data | None = None,
    episode_length: int | None = None,
    curve: bool | int = False,
) -> Learned:
    """The optimal `.q`, `.values` and `.policy` by Q-learning, from a table of zeros.

    Args:
        mdp: The model, or a batch of them.
        key: A random key, or an array of them.
        steps: The transitions to sample.
        step_size: `[...]`, or a function of the step such as an Optax schedule. By default it
            falls with each entry's own visits.
        epsilon: The chance of a random action, in the same forms; 0.5 by default.
        initial: The start state, or `[..., S]`, the weight of each. By default, an episode starts
            with a random state and action.
        episode_length: The steps after which an episode starts again: by default 1,000 with
            `initial`, and 8 without.
        curve: How many points of `Learned.errors` to keep; `True` means 100.
    """
    return _control(_QLearning, mdp, key, steps, curve, step_size, epsilon, initial, episode_length)


def sarsa(
    mdp: MDP,
    key: PRNGKeyArray,
    steps: int,
    *,
    step_size: Any = None,
    epsilon: Any = None,
    initial: Data | None = None,
    episode_length: int | None = None,
    curve: bool | int = False,
) -> Learned:
    """The `.q` of the ε-greedy policy that it follows, by SARSA.

    The arguments are those of `q_learning`. By default ε falls from 0.5 with each state's visits,
    so that the values approach the optimal ones.
    """
    return _control(_Sarsa, mdp, key, steps, curve, step_size, epsilon, initial, episode_length)


def _control(
    learner: type[Learner], mdp: MDP, key: Array, steps: int, curve: bool | int, *options: Any
) -> Learned:
    unwrap(mdp, MDP)
    given = dict(zip(("step_size", "epsilon", "initial", "episode_length"), options, strict=True))
    return learn(learner, mdp, None, key, steps, curve, settings=given["initial"] is None, **given)


class _Carry(NamedTuple):
    table: Table
    """For each state, its estimates and then their visits."""
    state: Index
    age: Index
    action: Index
    """The action that SARSA has already chosen, or -1."""


class _Tabular(Learner):
    def __init__(self, task: LearningTask) -> None:
        super().__init__(task)
        self.forgetting = forgetting(task.model)

    def begin(self, estimates: Array, state: Index) -> _Carry:
        table = Table.of(jnp.stack([estimates, jnp.zeros_like(estimates)], 1))
        return _Carry(table, state, jnp.int32(0), jnp.int32(-1))

    def updated(self, cell: Float[Array, " 2"], error: Array, draw: Draw) -> Float[Array, " 2"]:
        estimate, visits = cell
        size = 1 / (1 + self.forgetting * visits) if draw.step_size is None else draw.step_size
        return jnp.stack([estimate + size * error, visits + 1])


class _TD0(_Tabular):
    def start(self, state: Index) -> _Carry:
        return self.begin(jnp.zeros(self.model.num_states), state)

    def step(self, carry: _Carry, draw: Draw) -> _Carry:
        table, state, world = carry.table.settled(), carry.state, self.world
        move = world.move(state, world.act(self.task.policy, state, draw.action), draw.outcome)
        cell = entry(table, state)
        error = td_error(cell[0], move.reward, move.discount, entry(table, move.state)[0])
        following = world.proceed(move, carry.age, self.task.episode_length, draw.restart)
        return _Carry(
            Table(table, state, self.updated(cell, error, draw)), *following, carry.action
        )

    def results(self, carry: _Carry) -> Results:
        values, visits = carry.table.settled().T
        return {"values": self.model.sign * values, "visits": visits}


class _QLearning(_Tabular):
    @staticmethod
    def layout(task: LearningTask) -> Layout:
        pairs = task.model.num_states, task.model.num_actions
        by_state: Layout = {"values": (pairs[:1], float), "policy": (pairs[:1], int)}
        return by_state | {"q": (pairs, float), "visits": (pairs, int)}

    def start(self, state: Index) -> _Carry:
        return self.begin(jnp.where(self.model.allowed, 0.0, -jnp.inf), state)

    def default_epsilon(self, visits: Float[Array, " A"]) -> Array | float:
        return _EPSILON

    def choose(self, row: Float[Array, "2 A"], draw: Draw, at_random: Any, uniform: Array) -> Index:
        epsilon = self.default_epsilon(row[1]) if draw.epsilon is None else draw.epsilon.clip(0, 1)
        return pick(epsilon_greedy(row[0], jnp.where(at_random, 1, epsilon)), uniform)

    def look_ahead(self, row: Float[Array, "2 A"], draw: Draw) -> tuple[Array, Index]:
        """The value of the next state, and the action chosen there if one is."""
        return best_actions(row[:1]).values[0], jnp.int32(-1)

    def step(self, carry: _Carry, draw: Draw) -> _Carry:
        table, state = carry.table.settled(), carry.state
        row, at_random = entry(table, state), self.task.settings & (carry.age == 0)
        drawn = self.choose(row, draw, at_random, draw.action)
        action = jnp.where((carry.action < 0) | (carry.age == 0), drawn, carry.action)
        move = self.world.move(state, action, draw.outcome)
        later, next_action = self.look_ahead(entry(table, move.state), draw)
        cell = entry(row.T, action)
        cell = self.updated(cell, td_error(cell[0], move.reward, move.discount, later), draw)
        row = jnp.where((jnp.arange(row.shape[1]) == action)[None], cell[:, None], row)
        following = self.world.proceed(move, carry.age, self.task.episode_length, draw.restart)
        return _Carry(Table(table, state, row), *following, next_action)

    def results(self, carry: _Carry) -> Results:
        q, visits = jnp.unstack(carry.table.settled(), axis=1)
        best, sign = best_actions(q), self.model.sign
        return {
            "values": sign * best.values,
            "policy": best.policy,
            "q": sign * q,
            "visits": visits,
        }


class _Sarsa(_QLearning):
    def default_epsilon(self, visits: Float[Array, " A"]) -> Array:
        root = jnp.sqrt(1 + self.forgetting * row_sums(visits)[0])
        # Where random first actions explore, the rest can soon be greedy.
        return _EPSILON / (root * jnp.sqrt(root) if self.task.settings else root)

    def look_ahead(self, row: Float[Array, "2 A"], draw: Draw) -> tuple[Array, Index]:
        action = self.choose(row, draw, False, draw.next_action)
        return entry(row[0], action), action
