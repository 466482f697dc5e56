"""Sampled answers against exact ones, within statistical tolerances, and known behaviour."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxmdp as jm
from jaxmdp import learn
from jaxmdp.learn.sampler import pick
from tests import models, reference, sparse_models
from tests.test_storages import as_function, as_lists, as_scipy, uneven

KEY = jax.random.key(0)
KEYS = jax.random.split(KEY, 16)


@pytest.fixture
def costly(rng):
    """Costs, with a forbidden action full of NaN, a terminal state, and the optimal Q."""
    P, R = models.garnet(rng, 8, 3, 3)
    terminal, mask = np.arange(8) == 7, np.arange(24).reshape(8, 3) != 4
    R = np.where(mask, R - 0.7, -np.inf)
    q = R + 0.9 * P @ reference.optimal_values(P, R, 0.9, terminal).astype(float)
    q[7] = 0
    given = np.where(mask[..., None], P, np.nan)
    return jm.MDP(given, -R, 0.9, terminal=terminal, minimize=True), P, R, -q


def assert_unbiased(samples, exact, slack=1e-3):
    """Within five standard errors, over the first axis."""
    samples = np.asarray(samples)
    error = np.abs(samples.mean(0) - exact)
    assert (error <= 5 * stats.sem(samples) + slack).all(), error


@given(st.lists(st.sampled_from([0.0, 1.0, 2.5]), min_size=70, max_size=70), st.floats(0, 1))
def test_pick_inverts_the_running_total_and_skips_zeros(weights, share):
    weights = np.array([*weights, 1, 0, 0], float)
    target = share * weights.sum()
    expected = min(np.searchsorted(weights.cumsum(), target, "right"), 70)
    assert int(jax.jit(pick)(weights, target)) == expected


@pytest.mark.slow
@pytest.mark.usefixtures("never_stored")
@pytest.mark.parametrize("build", [as_lists, as_function, as_scipy])
def test_each_storage_is_sampled_by_its_own_law(rng, build):
    lists = uneven(rng) if build is as_scipy else sparse_models.garnet(rng, 41, 3, 4)
    lists, policy = lists._replace(probs=0.9 * lists.probs), rng.dirichlet(np.ones(3), 41)
    start = np.zeros(41)
    start[[3, 17, 40]] = 0.5, 0.3, 0.2
    keys = jax.random.split(KEY, 50_000)
    mdp = build(lists, 0.9, substochastic=True)
    path = learn.rollout(mdp, policy, keys, 1, initial=start)
    counts, rows = np.zeros((41, 3, 42)), (path.states[:, 0], path.actions[:, 0])
    np.add.at(counts, (*rows, path.states[:, 1]), 1)
    law = np.pad(lists.dense(), ((0, 0), (0, 0), (0, 1)), constant_values=0.1)
    expected = len(keys) * (start[:, None] * policy)[..., None] * law
    assert not counts[expected == 0].any()
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-4
    rewards = lists.rewards[rows]
    if build is as_function:
        # A function pays its reward on each event, and so not on the missing mass.
        rewards = np.where(path.states[:, 1] < 0, 0, rewards)
    assert_allclose(path.rewards[:, 0], rewards)


@pytest.mark.slow_except("float32")
def test_a_rollout_ends_at_a_terminal_state(dtype):
    mrp = jm.MRP(np.eye(3)[[1, 2, 0]], [1, 4, 9], 0.5, terminal=[False, False, True])
    path = learn.rollout(mrp, None, KEY, 4, initial=0)
    assert path.states.tolist() == [0, 1, 2, -1, -1]
    assert path.actions.tolist() == [0, 0, -1, -1]
    assert (path.returns.tolist(), path.length, path.returns.dtype) == ([3, 4, 0, 0], 2, dtype)


@pytest.mark.slow
def test_rollout_follows_a_policy_by_stage():
    mdp = jm.MDP(np.eye(2)[None].repeat(2, 0), np.zeros((2, 2)), 1, mask=[[1, 1], [1, 0]])
    plans = np.array([[[1, 0], [0, 0], [0, 0]], [[0, 0], [1, 0], [1, 0]]])
    path = learn.rollout(mdp, np.eye(2)[plans], KEY, 3, initial=0, by_stage=True)
    assert path.actions.tolist() == [[1, 0, 0], [0, 1, 0]]
    with pytest.raises(ValueError, match="Pass by_stage=True"):
        learn.rollout(mdp, plans[0], KEY, 3)
    with pytest.raises(ValueError, match="is its 4 stages, but it has 3"):
        learn.rollout(mdp, plans, KEY, 4, by_stage=True)
    as_batch = jax.eval_shape(lambda: learn.rollout(mdp, plans[0], KEY, 3, by_stage=False))
    assert as_batch.actions.shape == (3, 3)
    plans[1, 2, 1] = 1
    with pytest.raises(ValueError, match="member 1, stage 2, state 1, action 1"):
        learn.rollout(mdp, np.eye(2)[plans], KEY, 3, initial=0, by_stage=True)


@pytest.mark.slow_except("td0")
@pytest.mark.parametrize("method", ["td0", "first visit", "every visit", "linear"])
def test_evaluation_converges_by_default(costly, method):
    mdp, P, R, _ = costly
    policy = np.isfinite(R) / np.isfinite(R).sum(-1, keepdims=True)
    exact = -reference.policy_values(P, R, 0.9, policy, np.asarray(mdp.terminal)).astype(float)
    if method == "linear":
        found = learn.linear_td(mdp, policy, np.eye(8), KEYS, 100_000, curve=10)
    elif method == "td0":
        found = learn.td0(mdp, policy, KEYS, 100_000, curve=10)
    else:
        found = learn.monte_carlo(
            mdp, policy, KEYS, 100_000, first_visit="first" in method, curve=10
        )
    assert_unbiased(found.values, exact)
    errors = np.sqrt(((found.values - exact[None])[:, :7] ** 2).mean(-1))
    assert_allclose(found.errors[:, -1], errors, atol=1e-8)
    assert errors.max() < 0.03 * np.abs(exact).max()
    assert found.errors[:, -1].mean() < found.errors[:, 0].mean() / 2


def test_monte_carlo_counts_first_or_all_visits_and_never_cuts_a_return_short():
    loop = jm.MRP([[1.0]], [1.0], 0.9)
    # An episode has 8 steps that count and 88 more, as 0.9⁸⁸ is the first power below 1e-4.
    first, every = (learn.monte_carlo(loop, None, KEY, 960, first_visit=x) for x in (True, False))
    assert (first.visits, every.visits) == (10, 80)
    assert_allclose([first.values, every.values], 10, rtol=1e-4)
    unfinished = learn.monte_carlo(loop, None, KEY, 95)
    assert np.isnan(unfinished.values)
    assert not unfinished.diverged


@pytest.mark.smoke
@pytest.mark.slow_except("float32-q_learning", "float64-sarsa")
@pytest.mark.parametrize("method", [learn.q_learning, learn.sarsa])
def test_control_converges_by_default(dtype, costly, method):
    mdp, _, _, exact = costly
    found = method(mdp, KEYS, 200_000)
    assert_allclose(found.q, np.broadcast_to(exact, found.q.shape), atol=0.05)
    assert_array_equal(found.policy[:, :7], np.tile(exact.argmin(-1)[:7], (16, 1)))
    assert not found.visits[:, 1, 1].any()
    assert not found.diverged.any()


@pytest.mark.slow
def test_results_depend_only_on_each_members_own_arguments(costly, mapping):
    mdp, sizes = costly[0], jnp.array([0.1, 0.5])
    batch = learn.q_learning(mdp, KEYS[:3, None], 1500, step_size=sizes).q

    def scheduled(size):
        schedule = optax.constant_schedule(size)
        return learn.q_learning(mdp, KEYS[2], 1500, step_size=schedule, curve=7).q

    # Two programs may round differently, but they draw alike.
    assert_allclose(jax.jit(jax.vmap(scheduled))(sizes), batch[2], rtol=1e-12)
    assert_array_equal(learn.q_learning(mdp, KEYS[:3, None], 1500, step_size=sizes).q, batch)
    assert not np.array_equal(batch[0], batch[1])


def test_one_step_updates_by_hand():
    q, rates = np.array([[1.0, 2.0], [4.0, 8.0]]), {"discount": 0.5, "step_size": 0.1}
    assert learn.td_error(1.0, 2.0, 0.5, 4.0) == 3
    assert_allclose(learn.td0_update(q[0], 0, 3.0, 1, **rates), [1.3, 2])
    assert_allclose(learn.sarsa_update(q, 0, 1, 3.0, 1, 0, **rates), [[1, 2.3], [4, 8]])
    assert_allclose(learn.q_learning_update(q, 0, 1, 3.0, 1, **rates), [[1, 2.5], [4, 8]])
    assert_allclose(learn.epsilon_greedy([2, 2, 1, -np.inf], 0.3), [0.45, 0.45, 0.1, 0])
    with pytest.raises(ValueError, match="from 0 to 1, not 2"):
        learn.q_learning_update(q, 0, 1, 3.0, 2, **rates)


@pytest.mark.slow
def test_on_the_cliff_sarsa_keeps_away_and_q_learning_takes_the_edge():
    gymnasium = pytest.importorskip("gymnasium")
    cliff = jm.from_gymnasium(gymnasium.make("CliffWalking-v1"), 1.0)
    options = {"initial": 36, "epsilon": 0.1, "step_size": optax.linear_schedule(0.5, 0.02, 10**5)}
    for method, lengths in (learn.q_learning, {13}), (learn.sarsa, {15, 17}):
        policy = method(cliff, KEYS, 200_000, **options).policy
        assert set(learn.rollout(cliff, policy, KEY, 50, initial=36).length.tolist()) <= lengths


@pytest.mark.slow
def test_off_policy_linear_td_diverges_on_bairds_example(caplog):
    P = np.zeros((7, 2, 7))
    P[:, 0, :6], P[:, 1, 6] = 1 / 6, 1
    features = np.c_[np.diag([2] * 6 + [1]), [1] * 6 + [2]]
    mdp, solid = jm.MDP(P, np.zeros((7, 2)), 0.99), np.ones(7, int)
    behaviors = np.broadcast_to(np.array([[6 / 7, 1 / 7], [0, 1]])[:, None], (2, 7, 2))
    options = {"init": [1, 1, 1, 1, 1, 1, 10, 1], "step_size": 0.01, "behavior": behaviors}
    found = learn.linear_td(mdp, solid, features, KEY, 2000, **options)
    assert found.diverged.tolist() == [True, False]
    assert "1 of 2 runs diverged" in caplog.text
    assert_allclose(learn.minimize_bellman_error(mdp, solid, features).values, 0)


@pytest.mark.slow
def test_a_behavior_that_never_takes_the_policys_action_is_refused(rng):
    mdp, policy = jm.MDP(*models.full_rows(rng, 3, 2), 0.5), np.ones(3, int)
    behaviors = np.broadcast_to(np.array([[0.5, 0.5], [1, 0]])[:, None], (2, 3, 2))

    def values(behavior):
        return learn.linear_td(mdp, policy, np.eye(3), KEY, 100, behavior=behavior).values

    with pytest.raises(ValueError, match="state 0: the policy takes action 1, but behavior never"):
        values(behaviors)
    assert np.isnan(jax.jit(values)(behaviors)).tolist() == [[False] * 3, [True] * 3]


def test_the_least_bellman_error_is_that_of_the_normal_equations(rng):
    P, R = models.full_rows(rng, 9, 2)
    features, weights, policy = rng.random((9, 3)), rng.random(9), rng.integers(2, size=9)
    chain, rewards = P[range(9), policy], R[range(9), policy]
    design = features - 0.9 * chain @ features
    exact = np.linalg.solve(design.T * weights @ design, design.T * weights @ rewards)
    found = learn.minimize_bellman_error(jm.MDP(P, R, 0.9), policy, features, weights)
    assert_allclose(found.weights, exact)


@pytest.mark.slow
def test_rtdp_solves_the_start_without_visiting_most_states():
    layout = ["..G" + "." * 27] + ["." * 30] * 29
    mdp = jm.problems.gridworld(layout, 0.99, slip=0.1, step_reward=-1.0, goal_reward=0.0)
    exact, distance = jm.solve(mdp).values, np.abs(np.mgrid[:30, -2:28]).sum(0).ravel()
    for init in None, (0.99**distance - 1) / 0.01:
        found = learn.rtdp(mdp, KEY, 500_000, initial=90, init=init)
        assert abs(found.values[90] - exact[90]) < 1e-4
        assert (found.values >= exact - 1e-7).all()
    assert np.count_nonzero(found.visits) < 150


@pytest.mark.slow
def test_tree_search_sees_past_a_tempting_reward(costly):
    # Stopping pays 1 at once. Four right turns in a row pay 5, but random play rarely finds them.
    P = np.zeros((5, 3, 5))
    P[:, :2, 4], P[np.arange(4), 2, np.arange(1, 5)] = 1, 1
    P[4, 2, 4], R = 1, np.zeros((5, 3))
    R[0, 0], R[3, 2] = 1, 5
    assert (learn.mcts(jm.MDP(P, R, 0.9), 0, KEYS, 20_000).action == 2).all()

    mdp, _, _, exact = costly
    actions = jax.vmap(lambda state: learn.mcts(mdp, state, KEY, 200_000).action)(jnp.arange(7))
    assert (exact[np.arange(7), actions] - exact.min(-1)[:7]).max() < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": 0}, "random key"),
        ({"steps": 1e3}, "steps must be an integer"),
        ({"epsilon": 1.5}, "epsilon must be from 0 to 1"),
        ({"step_size": np.nan}, "step_size must be"),
        ({"initial": 8}, "states run from 0 to 7"),
        ({"initial": np.zeros(8)}, "some that is positive"),
        ({"key": KEYS, "epsilon": [0.1, 0.2]}, "do not broadcast"),
    ],
)
def test_bad_arguments_are_named(costly, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        learn.q_learning(costly[0], **{"key": KEY, "steps": 10} | options)


@pytest.mark.slow
def test_an_invalid_member_is_nan_under_a_transform():
    def values(prob):
        return learn.td0(jm.MRP(prob[None, None], [1.0], 0.5), None, KEY, 5000).values[0]

    assert_allclose(jax.vmap(values)(jnp.array([1.0, 0.5])), [2, np.nan], rtol=1e-3)
    with pytest.raises(TypeError, match="no derivative"):
        jax.grad(values)(1.0)


@pytest.mark.slow
def test_sarsa_loses_its_bias_as_it_goes_on():
    mdp = jm.problems.riverswim()
    exact = jm.solve(mdp).values
    assert_allclose(learn.sarsa(mdp, KEYS, 1_000_000).values.mean(0), exact, rtol=0.01)


@pytest.mark.slow
def test_linear_td_reaches_its_fixed_point_whatever_the_scale_of_the_features(rng):
    P, R = (x[:, 0] for x in models.full_rows(rng, 10, 1))
    features = np.arange(10.0)[:, None] ** np.arange(3)
    weighted = features.T * np.linalg.matrix_power(P, 99)[0]
    exact = features @ np.linalg.solve(weighted @ (features - 0.9 * P @ features), weighted @ R)
    found = learn.linear_td(jm.MRP(P, R, 0.9), None, features, KEYS, 300_000)
    assert_unbiased(found.values, exact)


@pytest.mark.slow
def test_a_sweep_marks_the_failures_of_learners_and_no_more():
    def search(x):
        mdp = jm.MDP(x * np.ones((1, 2, 1)), [[1.0, -np.inf]], 0.5)
        found = learn.mcts(mdp, 0, KEY, 50)
        return found.action, jnp.where(x == 1, found.q, 0)

    assert jm.sweep(search, [1.0, 2.0]).failed.tolist() == [False, True]
    unbounded = jax.jit(lambda mdp: learn.rtdp(mdp, KEY, 10, initial=5))(jm.problems.gambler(10))
    assert unbounded.diverged
