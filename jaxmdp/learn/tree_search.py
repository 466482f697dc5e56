"""Monte Carlo tree search, by UCT. Paths that meet in a state at one depth share a node."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from jaxmdp.bellman.choice import best_actions
from jaxmdp.core.inputs import as_array, check_count
from jaxmdp.core.numerics import row_sums
from jaxmdp.core.pytrees import pytree
from jaxmdp.core.tables import Table, entry
from jaxmdp.learn.arguments import run_learner
from jaxmdp.learn.loop import Draw, Layout, Learner, LearningTask, Results
from jaxmdp.learn.returns import Trace
from jaxmdp.learn.sampler import pick
from jaxmdp.learn.updates import epsilon_greedy
from jaxmdp.models.processes import MDP, Data, unwrap_with_rewards
from jaxmdp.models.rows import Index

# The most pairs of a node and an action. A node whose place is taken stays outside the tree.
_MOST_EDGES = 2**20
# A simulation ends once the discount has made the rest count for less than this.
_NEGLIGIBLE = 1e-2


@pytree
class Search:
    """What a search found at its root, for each member."""

    action: Int[Array, "*batch"]
    """The one tried most."""
    q: Float[Array, "*batch A"]
    """The mean return after each action, exploration included; NaN if steps ran out first."""
    visits: Int[Array, "*batch A"]


def mcts(
    mdp: MDP,
    state: Data,
    key: PRNGKeyArray,
    steps: int,
    *,
    depth: int = 100,
    exploration: float = 1.0,
) -> Search:
    """The action to take in a state, by simulations that grow a tree and then act at random.

    Args:
        mdp: As in `q_learning`.
        state: The root. For a batch of them, use `jax.vmap`.
        key: As in `q_learning`.
        steps: The transitions to sample, over all simulations.
        depth: The most steps in a simulation. It also ends once the discount has fallen to 0.01.
        exploration: The c in the bonus c σ √(√N / n). σ is the range of a node's returns.
    """
    check_count("depth", depth)
    if (root := as_array(state, "state")).ndim or root.dtype.kind not in "iu":
        raise ValueError(f"state must be one integer, not {state}")
    if not exploration >= 0:
        raise ValueError(f"exploration must be at least 0, not {exploration}")
    given: dict[str, Any] = {"initial": state, "settings": (int(depth), float(exploration))}
    return Search(**run_learner(_TreeSearch, unwrap_with_rewards(mdp, MDP), key, steps, **given))


class _Carry(NamedTuple):
    nodes: Table
    """For each node and action: the visits and the mean return; then the node's least and
    greatest return, and the key that says which depth and state hold its place."""
    trace: Trace
    root: Index
    state: Index
    depth: Index
    weight: Float[Array, ""]
    in_tree: Bool[Array, ""]


class _TreeSearch(Learner):
    @staticmethod
    def layout(task: LearningTask) -> Layout:
        actions = (task.model.num_actions,)
        return {"action": ((), int), "q": (actions, float), "visits": (actions, int)}

    def start(self, state: Index) -> _Carry:
        depth, (states, actions) = self.task.settings[0], self.model.rewards.shape
        nodes = jnp.zeros((min(1 + depth * states, max(_MOST_EDGES // actions, 2)), 5, actions))
        counts = jnp.int32(0), jnp.ones(()), jnp.array(True)
        return _Carry(Table.of(nodes), Trace.empty(depth, 4), state, state, *counts)

    def key(self, depth: Index, state: Index) -> Int[Array, ""]:
        return depth.astype(int) * self.model.num_states + state + 1

    def step(self, carry: _Carry, draw: Draw) -> _Carry:
        nodes, state, world = carry.nodes.settled(), carry.state, self.world
        key = self.key(carry.depth, state)
        place = jnp.where(carry.depth == 0, 0, 1 + lax.rem(key, jnp.int64(max(len(nodes) - 1, 1))))
        place = place.astype(jnp.int32)
        node = entry(nodes, place)
        known = carry.in_tree & (node[4, 0] == key)
        scores = jnp.where(world.allowed(state), jnp.where(known, self.scores(node), 0), -jnp.inf)
        action = pick(epsilon_greedy(scores, 0), draw.action)
        move = world.move(state, action, draw.outcome)

        trace = carry.trace.extended(carry.in_tree, [place, action, carry.depth, state], move)
        depth, weight = carry.depth + 1, carry.weight * move.discount
        over = (weight < _NEGLIGIBLE) | (depth >= self.task.settings[0])
        table = Table(nodes, place, node)
        trace, table = trace.unwound(over, world.problem.discount, table, self.credit)
        going = jnp.where(over, carry.root, move.state), jnp.where(over, 0, depth)
        return _Carry(table, trace, carry.root, *going, jnp.where(over, 1, weight), over | known)

    def scores(self, node: Float[Array, "5 A"]) -> Float[Array, " A"]:
        visits, means, lowest, highest, _ = node
        # Until returns differ, the least spread sends each visit to the action tried least.
        spread = highest - lowest + 1e-9 * jnp.abs(highest) + 1e-100
        # With the log N of a bandit, an action whose subtree starts badly is hardly tried again.
        bonus = spread * jnp.sqrt(jnp.sqrt(row_sums(visits)[0]) / visits)
        return jnp.where(visits == 0, jnp.inf, means + self.task.settings[1] * bonus)

    def credit(self, node: Array, labels: Array, total: Array) -> Float[Array, "5 A"]:
        (visits, means, lowest, highest, holder), key = node, self.key(labels[2], labels[3])
        chosen, is_new = jnp.arange(len(visits)) == labels[1], holder == 0
        fields = [
            visits + chosen,
            means + jnp.where(chosen, (total - means) / (visits + 1), 0),
            jnp.where(is_new, total, jnp.minimum(lowest, total)),
            jnp.where(is_new, total, jnp.maximum(highest, total)),
            jnp.full_like(holder, key),
        ]
        return jnp.where((is_new | (holder == key))[None], jnp.stack(fields), node)

    def results(self, carry: _Carry) -> Results:
        visits, means, *_ = carry.nodes.settled()[0]
        allowed = self.world.allowed(carry.root)
        action = best_actions(jnp.where(allowed, visits, -1)[None]).policy[0]
        q = self.model.sign * jnp.where(allowed, jnp.where(visits > 0, means, jnp.nan), -jnp.inf)
        return {"action": action, "q": q, "visits": visits}
