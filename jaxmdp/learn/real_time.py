"""Real-time dynamic programming."""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, PRNGKeyArray

from jaxmdp.analysis.visits import read_weights
from jaxmdp.bellman.in_place import back_up_state
from jaxmdp.core.inputs import is_traced
from jaxmdp.core.numerics import magnitude
from jaxmdp.core.pytrees import map_members
from jaxmdp.core.tables import Table, entry, put
from jaxmdp.learn.loop import Draw, Layout, Learner, LearningTask, Results
from jaxmdp.learn.results import Learned, learn
from jaxmdp.models.model import Model
from jaxmdp.models.processes import MDP, Data, unwrap
from jaxmdp.models.rows import Index


def rtdp(
    mdp: MDP,
    key: PRNGKeyArray,
    steps: int,
    *,
    initial: Data,
    init: Data | None = None,
    episode_length: int | None = None,
    curve: bool | int = False,
) -> Learned:
    """Back up the states that greedy episodes pass through, from optimistic values.

    The `.values` and `.policy` become optimal in the states that matter from `initial`. Other
    states may keep their first guess.

    Args:
        mdp: As in `q_learning`.
        key: As in `q_learning`.
        steps: The backups to make.
        initial: As in `q_learning`.
        init: `[..., S]`, values that are no worse than the optimal ones. By default, those of
            earning the best reward for ever.
        episode_length: As in `q_learning`.
        curve: As in `q_learning`.
    """
    model = unwrap(mdp, MDP)
    guess = map_members(_optimistic, model) if init is None else read_weights(init, "init", model)
    if not is_traced(guess) and np.isinf(guess).any():
        raise ValueError(
            "with a discount of 1 and rewards above 0, rtdp needs init, a bound on the values"
        )
    given = {"init": guess, "initial": initial, "episode_length": episode_length}
    return learn(_RealTime, mdp, None, key, steps, curve, magnitude(guess), **given)


def _optimistic(model: Model) -> Float[Array, " S"]:
    best = jnp.where(model.active, model.sign * model.rewards, -jnp.inf).max()
    best = jnp.where(model.substochastic | ~model.live.all(), jnp.maximum(best, 0), best)
    best = jnp.where(model.gap == 0, jnp.maximum(best, 0), best)
    return jnp.full(model.num_states, model.sign * jnp.where(best == 0, 0, best / model.gap))


_Carry = tuple[Table, Array, Index, Index]


class _RealTime(Learner):
    @staticmethod
    def layout(task: LearningTask) -> Layout:
        return Learner.layout(task) | {"policy": ((task.model.num_states,), int)}

    def start(self, state: Index) -> _Carry:
        assert self.task.init is not None
        values = jnp.where(self.model.live, self.model.sign * self.task.init.astype(float), 0)
        return Table.of(values), jnp.zeros(len(values), jnp.int32), state, jnp.int32(0)

    def step(self, carry: _Carry, draw: Draw) -> _Carry:
        (table, visits, state, age), world = carry, self.world
        values = table.settled()
        value, action, _ = back_up_state(world.problem, world.rows, values, state)
        move = world.move(state, action, draw.outcome)
        following = world.proceed(move, age, self.task.episode_length, draw.restart)
        return Table(values, state, value), put(visits, state, entry(visits, state) + 1), *following

    def results(self, carry: _Carry) -> Results:
        values, problem = carry[0].settled(), self.world.problem
        policy = problem.choose(problem.q_values(values)).policy
        return {"values": self.model.sign * values, "visits": carry[1], "policy": policy}
