"""Whole episodes: rollouts, and Monte Carlo evaluation."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from jaxmdp.analysis.visits import read_followed
from jaxmdp.core.inputs import check_count, check_index_range, is_traced
from jaxmdp.core.pytrees import batch_shape, map_members, pytree
from jaxmdp.core.tables import Table, put
from jaxmdp.criteria.horizon import Stages
from jaxmdp.engine.arguments import read_stages
from jaxmdp.learn.arguments import episode_limit, run_learner
from jaxmdp.learn.loop import Draw, Layout, Learner, LearningTask, Results
from jaxmdp.learn.results import Learned, learn
from jaxmdp.learn.returns import Trace
from jaxmdp.models.policy import Deterministic, Policy, Stochastic
from jaxmdp.models.processes import MDP, MRP, Data, unwrap, unwrap_with_rewards
from jaxmdp.models.rows import Index
from jaxmdp.models.validation import is_valid, raise_if_invalid

# A return is cut off once the discount has made the rest count for less than this.
_NEGLIGIBLE = 1e-4


@pytree
class Trajectory:
    """One episode for each member. Past its end, states and actions are -1 and rewards are 0."""

    states: Int[Array, "*batch T+1"]
    actions: Int[Array, "*batch T"]
    rewards: Float[Array, "*batch T"]
    returns: Float[Array, "*batch T"]
    """The discounted sum of the rewards from each step to the last."""
    length: Int[Array, "*batch"]
    """The actions taken."""


def rollout(
    mdp: MDP | MRP,
    policy: Data | None,
    key: PRNGKeyArray,
    steps: int,
    *,
    initial: Data | None = None,
    by_stage: bool | None = None,
) -> Trajectory:
    """Follow a policy for one episode of at most `steps` steps.

    Args:
        mdp: As in `td0`.
        policy: As in `td0`.
        key: As in `td0`.
        steps: The length of the result.
        initial: As in `td0`.
        by_stage: Whether the policy's axis before S is time, as in the solution for
            `horizon=steps`, and not a batch axis. Required if that axis has length `steps`.

    Raises:
        ValueError: If that axis is ambiguous, or the policy is invalid at some stage.
    """
    check_count("steps", steps)
    model, followed = unwrap_with_rewards(mdp), read_followed(mdp, policy, "rollout")[1]
    last_batch_axis = batch_shape(followed)[-1:]
    if by_stage is None and steps > 1 and last_batch_axis == (steps,):
        raise ValueError(
            f"the policy's axis before its states has length steps={steps}, so it could be the "
            "stages or a batch. Pass by_stage=True for a finite-horizon policy, or by_stage=False"
        )
    options: dict[str, Any] = {"policy": followed, "settings": _RolloutSettings(int(steps), 0)}
    if by_stage and last_batch_axis:
        is_valid_policy = _check_stages(read_stages(unwrap(mdp), followed, steps, None, False))
        stride = model.num_states if last_batch_axis != (1,) else 0
        options = {
            "policy": _merge_stage_axis(followed),
            "settings": _RolloutSettings(int(steps), stride),
            "policy_validity": is_valid_policy,
        }
    options |= {"initial": initial, "ends_when_idle": False}
    return Trajectory(**run_learner(_Rollout, model, key, steps, **options))


def _check_stages(stages: Stages) -> Bool[Array, "*batch"]:
    """Return which members are valid at every stage. If that can be read, all are, or it raises."""
    is_valid_member = map_members(_is_valid_at_every_stage, stages)
    if not is_traced(is_valid_member) and not is_valid_member.all():
        raise_if_invalid(is_valid_member, stages.model.as_batch(), stages.policy.as_batch(), True)
    return is_valid_member


def _is_valid_at_every_stage(stages: Stages) -> Bool[Array, ""]:
    def check_stage(stage: Index) -> Bool[Array, ""]:
        return is_valid(stages.model.at(stage), stages.policy.at(stage))

    return lax.map(check_stage, jnp.arange(stages.count, dtype=jnp.int32)).all()


def _merge_stage_axis(policy: Policy) -> Policy:
    """Return a policy over the pairs `stage * S + state`, of which a step reads one row."""
    if isinstance(policy, Deterministic):
        actions = lax.collapse(policy.actions, -2)
        check_index_range(actions.shape[-1], "steps × states")
        return Deterministic(actions)
    probs = lax.collapse(policy.probs, -3, -1)
    check_index_range(probs.shape[-2], "steps × states")
    return Stochastic.whole(probs)


def monte_carlo(
    mdp: MDP | MRP,
    policy: Data | None,
    key: PRNGKeyArray,
    steps: int,
    *,
    first_visit: bool = True,
    initial: Data | None = None,
    episode_length: int | None = None,
    curve: bool | int = False,
) -> Learned:
    """The `.values` of a policy, as the mean return from each state.

    Only the visits in an episode's first `episode_length` steps count, and the episode then goes on
    until it ends or the discount has fallen to 1e-4. So no return is cut short by more than that.
    A state with no return yet is NaN.

    Without `first_visit`, every visit counts. The other arguments are those of `td0`.
    """
    followed, kept = (
        read_followed(mdp, policy, "monte_carlo")[1],
        episode_limit(episode_length, initial),
    )
    if isinstance(steps, int):
        # No more room than the steps can fill, in sizes that seldom call for a new compilation.
        kept = min(kept, max(1 << steps.bit_length(), 2**10))
    given = {"policy": followed, "settings": (bool(first_visit), kept), "initial": initial}
    return learn(_MonteCarlo, mdp, policy, key, steps, curve, **given)


class _RolloutSettings(NamedTuple):
    step_count: int
    stage_stride: int
    """The policy's rows per stage; 0 if it is stationary."""


class _Path(NamedTuple):
    states: Int[Array, " T+1"]
    actions: Int[Array, " T"]
    rewards: Float[Array, " T"]
    state: Index
    """-1 once the episode is over."""


class _Rollout(Learner):
    @staticmethod
    def layout(task: LearningTask) -> Layout:
        steps = task.settings.step_count
        whole: Layout = {
            "states": ((steps + 1,), int),
            "actions": ((steps,), int),
            "length": ((), int),
        }
        return whole | {"rewards": ((steps,), float), "returns": ((steps,), float)}

    def start(self, state: Index) -> _Path:
        steps, going = (
            self.task.settings.step_count,
            jnp.where(self.world.is_terminal(state), -1, state),
        )
        return _Path(
            jnp.full(steps + 1, state), jnp.zeros(steps, jnp.int32), jnp.zeros(steps), going
        )

    def step(self, carry: _Path, draw: Draw) -> _Path:
        over, state = carry.state < 0, jnp.maximum(carry.state, 0)
        policy_row = draw.step * self.task.settings.stage_stride + state
        action = self.world.act(self.task.policy, policy_row, draw.action)
        move = self.world.move(state, action, draw.outcome)
        return _Path(
            put(carry.states, draw.step + 1, jnp.where(over | move.lost, -1, move.state)),
            put(carry.actions, draw.step, jnp.where(over, -1, action)),
            put(carry.rewards, draw.step, jnp.where(over, 0, self.model.sign * move.reward)),
            jnp.where(over | move.ended, -1, move.state),
        )

    def results(self, carry: _Path) -> Results:
        def back(later: Array, reward: Array) -> tuple[Array, Array]:
            total = reward + self.world.problem.discount * later
            return total, total

        returns = lax.scan(back, jnp.zeros(()), carry.rewards, reverse=True)[1]
        return carry._asdict() | {"returns": returns, "length": (carry.actions >= 0).sum()}


class _Tally(NamedTuple):
    table: Table
    """For each state: the sum of its returns, their number, the last, and that one's episode."""
    trace: Trace
    state: Index


class _MonteCarlo(Learner):
    @staticmethod
    def guesses(results: Results) -> Float[Array, "*batch S"]:
        return jnp.where(results["visits"] == 0, 0, results["values"])

    def start(self, state: Index) -> _Tally:
        table = Table.of(jnp.zeros((self.model.num_states, 4)))
        return _Tally(table, Trace.empty(self.task.settings[1], 1), state)

    def step(self, carry: _Tally, draw: Draw) -> _Tally:
        (first_visit, kept), state, world = self.task.settings, carry.state, self.world
        move = world.move(state, world.act(self.task.policy, state, draw.action), draw.outcome)
        trace = carry.trace.extended(carry.trace.length < kept, [state], move)
        over, episode = move.ended | (trace.weight < _NEGLIGIBLE), draw.step.astype(float) + 1

        def credit(row: Array, _: Array, total: Array) -> Array:
            # Going backward, an earlier visit takes the place of a later one.
            again = first_visit & (row[3] == episode)
            sums = row[0] + total - jnp.where(again, row[2], 0), row[1] + ~again
            return jnp.stack([*sums, total, episode])

        trace, table = trace.unwound(over, world.problem.discount, carry.table, credit)
        return _Tally(table, trace, world.restart(over, move.state, draw.restart))

    def results(self, carry: _Tally) -> Results:
        total, visits, _, _ = carry.table.settled().T
        values = jnp.where(self.model.live, self.model.sign * total / visits, 0)
        return {"values": values, "visits": visits}
