"""Models from Gymnasium, against its environments."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from jaxmdp import learn, problems

gym = pytest.importorskip("gymnasium")
wrappers = gym.wrappers

TAXI = max(name for name in gym.registry if name.startswith("Taxi"))


@pytest.mark.slow
def test_episode_ends_where_the_goal_is_not_absorbing():
    solution = jm.solve(jm.from_gymnasium(gym.make("CliffWalking-v1"), [1, 0.9]))
    assert_allclose(solution.values[:, 36], [-13, -7.4581], atol=5e-5)
    assert_array_equal(solution.values[:, 47], 0)


def test_repeated_successors_add_up():
    lake = jm.from_gymnasium(gym.make("FrozenLake-v1"), 1)
    assert_allclose(lake.transitions[0, 0, 0], 2 / 3)
    cliff = jm.from_gymnasium(gym.make("CliffWalking-v1", is_slippery=True), 1)
    assert_allclose(cliff.rewards[36, 0], -34)


@pytest.mark.slow
def test_samples_pay_the_rewards_of_the_table():
    table = {
        0: {0: [(0.2, 1, -1, False), (0.3, 1, -100, False), (0.1, 0, 5, True), (0.4, 1, 7, True)]},
        1: {0: [(1.0, 0, 0, False)]},
    }
    env = gym.Env()
    env.P = table
    mdp = jax.jit(lambda mdp: mdp)(jm.from_gymnasium(env, 0.9))
    assert_allclose(mdp.rewards[0, 0], -26.9)
    keys = jax.random.split(jax.random.key(0), 4000)
    path = learn.rollout(mdp, [0, 0], keys, 1, initial=0)
    outcomes = np.stack([path.rewards[:, 0], path.states[:, 1]], -1)
    outcomes, counts = np.unique(outcomes, axis=0, return_counts=True)
    assert outcomes.tolist() == [[-100, 1], [-1, 1], [5, -1], [7, -1]]
    assert_allclose(counts / 4000, [0.3, 0.2, 0.1, 0.4], atol=0.03)


def test_every_transition_ends_the_episode():
    env = gym.Env()
    env.P = {0: {0: [(0.5, 0, 1, True), (0.5, 0, 3, True)]}}
    assert jm.from_gymnasium(env, 0.9).rewards.tolist() == [[2]]


def test_gridworld_is_frozen_lake():
    env = gym.make("FrozenLake8x8-v1")
    layout = env.unwrapped.desc
    v, mdps = (
        np.arange(64.0),
        (jm.from_gymnasium(env, 0.9), problems.gridworld(layout, 0.9, slip=2 / 3)),
    )
    assert_allclose(*(jm.q_values(mdp, v) for mdp in mdps), rtol=1e-14)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "episodes"), [("FrozenLake-v1", 1500), (TAXI, 50)])
def test_policy_earns_its_value_in_the_real_environment(name, episodes):
    env = wrappers.TransformReward(gym.make(name, max_episode_steps=10**6), lambda r: 2 * r)
    solution = jm.solve(jm.from_gymnasium(wrappers.RecordEpisodeStatistics(env), 0.99))
    values, policy, surprises = np.asarray(solution.values), solution.policy.tolist(), []
    for seed in range(episodes):
        state, weight, ended = env.reset(seed=seed)[0], 1, False
        surprises.append(-values[state])
        while not ended:
            state, reward, ended, _, _ = env.step(policy[state])
            surprises[-1], weight = surprises[-1] + weight * reward, 0.99 * weight
    assert abs(np.mean(surprises)) <= 4 * np.std(surprises) / episodes**0.5 + solution.error_bound


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gym.make("Blackjack-v1"), "does not list its transitions"),
        (lambda: gym.make(TAXI, fickle_passenger=True), "fickle"),
        (lambda: wrappers.StickyAction(gym.make("FrozenLake-v1"), 0.2), "StickyAction changes"),
    ],
)
def test_environment_without_a_true_table(make, message):
    with pytest.raises(ValueError, match=message):
        jm.from_gymnasium(make(), 0.9)


class DoubleStep(gym.Wrapper):
    def step(self, action):
        self.env.step(action)
        return self.env.step(action)


class TimeLimit(wrappers.TimeLimit):
    def step(self, action):
        return super().step(0)


class RewardWithStep(wrappers.TransformReward):
    step = DoubleStep.step


def patch_step(env):
    env.step = lambda action: env.env.step(0)
    return env


@pytest.mark.parametrize(
    "wrap",
    [
        lambda env: wrappers.RepeatAction(env, 2),
        wrappers.NormalizeReward,
        DoubleStep,
        lambda env: TimeLimit(env, 10),
        lambda env: RewardWithStep(env, abs),
        lambda env: patch_step(gym.Wrapper(env)),
    ],
)
def test_unknown_step_override_raises(wrap):
    env = wrap(gym.make("CliffWalking-v1"))
    with pytest.raises(ValueError, match=f"{type(env).__name__} changes step"):
        jm.from_gymnasium(wrappers.RecordEpisodeStatistics(env), 0.9)


class TableEnvironment(gym.Env):
    """Action `start` stays in state `start`; the next action ends the episode in the next state."""

    def __init__(self, start=0, index_type=int):
        self.observation_space = gym.spaces.Discrete(2, start=start)
        self.action_space = gym.spaces.Discrete(2, start=start)
        self.initial_state_distrib = np.array([1.0, 0.0])
        first, second = index_type(start), index_type(start + 1)
        self.P = {
            first: {first: [(1.0, first, 1, False)], second: [(1.0, second, 5, True)]},
            second: {first: [(1.0, second, 0, True)], second: [(1.0, second, 0, True)]},
        }


def test_transparent_wrappers_keep_the_model():
    env = wrappers.TransformReward(TableEnvironment(), lambda reward: 2 * reward)
    env = wrappers.TimeAwareObservation(wrappers.TimeLimit(wrappers.Autoreset(env), 5))
    env = wrappers.FrameStackObservation(wrappers.FlattenObservation(env), 2)
    mdp = jm.from_gymnasium(wrappers.ClipReward(gym.Wrapper(env), 0, 7), 0.9)
    assert_array_equal(mdp.rewards, [[2, 7], [0, 0]])
    assert not hasattr(env.unwrapped, "s")


def test_reward_wrapper_with_other_inputs_raises(rng):
    env = gym.make("FrozenLake-v1")
    env.reset(seed=0)
    for transform in lambda r: r + rng.random(), lambda r: r + env.unwrapped.s:
        with pytest.raises(ValueError, match=r"TransformReward maps the reward 0\.0 to both"):
            jm.from_gymnasium(wrappers.TransformReward(env, transform), 0.9)
        assert env.unwrapped.s == 0


@pytest.mark.parametrize("index_type", [int, np.uint8, np.uint64])
def test_discrete_start_keeps_indices(index_type):
    mdp = jm.from_gymnasium(TableEnvironment(1, index_type), 0.9)
    assert_array_equal(mdp.terminal, [True, False, True])
    assert_array_equal(mdp.mask[1], [False, True, True])
    assert_array_equal(mdp.rewards[1, 1:], [1, 5])
    assert_array_equal(mdp.transitions[1, 1:], [[0, 1, 0], [0, 0, 1]])


@pytest.mark.parametrize(
    ("start", "table", "message"),
    [
        (-1, {-1: {-1: [(1, -1, 0, False)]}}, "state -1 is negative"),
        (1, [[[(1, 0, 0, False)]]], "P has state 0, but observation_space has start=1"),
        (0, [[[(1, 0.5, 0, False)]]], "each next state in P must be an integer"),
        (0, [[[(1, 1, 0, False)]]], "state 1 is reachable, but has no transitions"),
        (0, [[[(0.5, 0, 0, False)]]], "sum to 0.5, not 1$"),
        (0, {}, "has no transitions"),
    ],
)
def test_invalid_table_raises(start, table, message):
    env = TableEnvironment(start)
    env.P = table
    with pytest.raises(ValueError, match=message):
        jm.from_gymnasium(env, 0.9)
