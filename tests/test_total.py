"""Total reward, with a discount of 1."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from jaxmdp import problems
from jaxmdp.criteria import plateaus
from tests import models, reference, sparse_models
from tests.reference import assert_certified
from tests.sparse_models import Lists
from tests.test_derivatives import assert_trees_close

CLASSES = {
    "shortest path": [-1, -2.3, -0.1],
    "negative": [0, 0, -1, -0.3],
    "positive": [0] * 8 + [1, 0.7],
    "mixed": [0, 0, 0, -1, -2, 1],
}


def loop_or_exit(loop, exit, discount=1, **options):
    P = [[[1, 0], [0, 1]], [[0, 1], [0, 1]]]
    return jm.MDP(P, [[loop, exit], [0, 0]], discount, **options)


@pytest.mark.parametrize(
    ("loop", "exit", "value", "action"),
    [(-1, -5, -5, 1), (0, 1, 1, 1), (0, -1, 0, 0), (-1, 0, 0, 1)],
)
def test_loop_or_exit(loop, exit, value, action):
    solution = jm.solve(loop_or_exit(loop, exit, terminal=[[False, False], [False, True]]))
    assert_certified(solution, np.array([value, 0]))
    assert_array_equal(solution.policy[:, 0], action)


def test_unbounded_is_reported_quickly():
    with pytest.raises(jm.SolveError, match="member 0 is unbounded") as caught:
        jm.solve(loop_or_exit(1, 0, terminal=[[False, False], [False, True]]))
    assert caught.value.solution.steps.max() < 10
    assert np.isnan(caught.value.solution.values[:, 0]).all()


@pytest.mark.slow
@pytest.mark.parametrize(("rewards", "word"), [([1, -2], "unbounded"), ([1, -1], "undefined")])
def test_cycle_without_a_total(rewards, word):
    with pytest.raises(jm.SolveError, match=word):
        jm.evaluate(jm.MRP([[0, 1], [1, 0]], rewards, 1))


def check_against_every_policy(rng, solver, kinds, init=None):
    draws = [models.coin_flips(rng, 5, 2, CLASSES[kind], (240 // len(kinds),)) for kind in kinds]
    P, R = map(np.concatenate, zip(*draws, strict=True))
    totals = reference.total_reward(*reference.every_policy(P, R))
    cancels = np.isnan(totals).any((0, 2))
    exact = np.where(np.isnan(totals), -np.inf, totals).max(0)
    finite = np.isfinite(exact).all(-1)

    solution = jax.device_get(jm.solve(jm.MDP(P, R, 1), solver, init=init, strict=False))
    expected = np.where(finite, jm.Status.CONVERGED, jm.Status.UNBOUNDED)
    assert_array_equal(solution.status[~cancels], expected[~cancels])
    assert 0.3 < finite.mean() < 0.99
    solved = solution.converged
    assert_certified(jax.tree.map(lambda x: x[solved], solution), exact[solved])
    earned = reference.total_reward(*reference.chain_of(P, R, solution.policy))
    assert np.all(
        reference.distance(earned[solved], exact[solved]) <= 2 * solution.error_bound[solved]
    )


@pytest.mark.smoke
@pytest.mark.slow_except("float32")
def test_every_class(dtype, rng):
    check_against_every_policy(rng, None, CLASSES)


@pytest.mark.slow
def test_every_class_from_a_wild_start(rng, mapping):
    check_against_every_policy(rng, None, CLASSES, 10 * rng.normal(size=(240, 5)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "solver", [jm.ValueIteration(), jm.PolicyIteration(), jm.Krylov(), jm.GaussSeidel()], ids=str
)
def test_other_solvers(rng, solver):
    check_against_every_policy(rng, solver, list(CLASSES)[:3])


@pytest.mark.slow
def test_components_stay_level_through_new_frames():
    next_states = (
        [[3, 5], [4, 4], [2, 4], [1, 1], [2, 4], [5, 5]],
        [[0, 4], [5, 5], [0, 2], [1, 2], [0, 2], [5, 5]],
    )
    first = np.array([[63, 64, 32, 64, 1, 64], [32, 64, 16, 63, 32, 64]]).T / 64
    R = [[1, -2], [0, 0], [0, 0], [0, 0], [0, -2], [0, 0]]
    lists = Lists.of(np.stack(next_states, 1), np.stack([first, 1 - first], -1), R)
    solution = jm.solve(jm.MDP(lists.dense(), R, 1), jm.ValueIteration())
    assert_certified(solution, np.array([64] * 5 + [0]))


def build_lake(seed, slip):
    cells = np.where(np.random.default_rng(seed).random(256) < 0.15, "H", "F")
    cells[-1] = "G"
    return Lists.of_problem(problems.gridworld, cells.reshape(16, 16), slip=slip)


@pytest.mark.slow
def test_lakes_with_several_plateaus(dtype):
    # Seeds 0, 14 and 48 have plateaus that lead into each other. In 62, the goal is unreachable.
    lakes = [build_lake(*case) for case in [(0, 0.05), (14, 0.05), (48, 0.05), (62, 2 / 3)]]
    lakes += [build_lake(seed, 0.05) for seed in (18, 23, 33, 42, 52, 54, 61, 86)]
    solution = jm.solve(Lists(*map(np.stack, zip(*lakes, strict=True))).mdp(1))
    exact = np.stack([reference.decimal_totals(lake, np.zeros(256, bool)) for lake in lakes[:4]])
    assert_certified(jax.tree.map(lambda x: x[:4], solution), exact)


def test_plateau_clustering_is_the_same_with_and_without_sorting():
    high = np.array([1, np.inf, 0.5, 1, 1, np.inf, 0.5, 1])
    low = np.array([1.5, 0, 0, 0, 0.75, 0, 0, 3]) * 1e-20
    for cluster in (plateaus._cluster_by_sorting, plateaus._cluster_pairwise):
        assert_array_equal(jax.jit(cluster)(high, low, np.full(8, 1e-20)), [3, 1, 2, 3, 3, 5, 2, 7])


@pytest.mark.slow
def test_avoided_or_unreachable_reward_changes_no_value_or_action(dtype, rng):
    """States 0 to 2 avoid a penalized action or a trap in state 3, or cannot reach its reward."""
    draws = [models.coin_flips(rng, 3, 2, rewards, (60,)) for rewards in CLASSES.values()]
    base_P, base_R = map(np.concatenate, zip(*draws, strict=True))
    members, states = np.arange(240)[:, None], np.arange(3)[None]
    # Action 1 of one state is the one to avoid.
    avoided = states == rng.integers(0, 2, (240, 1))
    base_P[avoided, 1], base_R[avoided, 1] = base_P[avoided, 0], base_R[avoided, 0]
    totals = reference.total_reward(*reference.every_policy(base_P, base_R))
    exact = totals.max(0)

    P, R = np.zeros((240, 5, 2, 5)), np.zeros((240, 5, 2))
    P[:, :3, :, :3], R[:, :3], P[:, 3:, :, 4] = base_P, base_R, 1
    huge = 10 ** rng.uniform(6, np.log10(np.finfo(dtype).max) - 2, (240, 1))
    is_penalized, is_trap, is_unreachable = (members % 3 == kind for kind in range(3))
    R[:, 3] = huge * is_unreachable - huge * is_trap
    R[:, :3, 1] = np.where(avoided & is_penalized, -huge, R[:, :3, 1] + 3 * (avoided & is_trap))
    trap_probs = (avoided & is_trap) * rng.choice([1, 0.5, 2**-6], (240, 1))
    P[:, :3, 1] *= 1 - trap_probs[..., None]
    P[:, :3, 1, 3] = trap_probs

    solution = jax.device_get(jm.solve(jm.MDP(P, R, 1), strict=False))
    is_finite = np.isfinite(exact).all(-1)
    assert is_finite.mean() > 0.5
    assert_array_equal(solution.converged[is_finite], True)
    assert_array_equal(solution.status[(exact == np.inf).any(-1)], jm.Status.UNBOUNDED)
    assert not np.any(
        (solution.policy[:, :3] == 1) & avoided & ~is_unreachable & is_finite[:, None]
    )
    earned = reference.total_reward(*reference.chain_of(base_P, base_R, solution.policy[:, :3]))
    exact, values = np.c_[exact, R[:, 3]][is_finite, :4], solution.values[is_finite, :4]
    assert np.all(reference.distance(values, exact) <= solution.error_bound[is_finite])
    scales = np.maximum(np.abs(exact[:, :3]).max(-1), 0.1)
    tolerances = {"float64": 1e-9, "float32": 1e-5}[values.dtype.name] * scales
    assert np.all(reference.distance(values[:, :3], exact[:, :3]) <= tolerances)
    assert np.all(reference.distance(earned[is_finite], exact[:, :3]) <= 2 * tolerances)


@pytest.mark.slow
def test_penalized_loop_and_rare_exits(dtype):
    # The batch has the shape of `test_every_class`, whose program it reuses.
    P, R = np.zeros((240, 5, 2, 5)), np.zeros((240, 5, 2))
    P[:, 0, :, 0], P[:, 1:, :, 4], R[:, 1] = 1, 1, 1
    P[0, 0, 0, [0, 4]], R[0, 0] = (0.9, 0.1), (1.1, -1e15)
    P[1, 0, :, :2] = 1 - 1e-11, 1e-11
    # All three probabilities underflow, but the first has no effect.
    tiny = float(np.finfo(dtype).tiny)
    P[2, 0, 0] = 0, 1, 1e-10 * tiny, 0, 0
    P[3:5, 0, 0, 1] = 1e-2 * tiny, 1e-10 * tiny
    solution = jm.solve(jm.MDP(P, R, 1), strict=False)
    exact = np.c_[[11, 1, 1], np.ones(3), np.zeros((3, 3))]
    assert_certified(jax.tree.map(lambda x: x[:3], solution), exact)
    assert_array_equal(solution.status[3:5], jm.Status.PRECISION_LIMIT)


@pytest.mark.slow
def test_long_random_walk(dtype):
    position = np.arange(20_001)
    next_states = (position[:, None] + np.array([-1, 1])).clip(0, 20_000)
    rewards = np.stack([np.ones(20_001), (position == 19_999) / 2])
    walk = jm.Sparse(next_states, np.full((20_001, 2), 0.5))
    solution = jm.evaluate(jm.MRP(walk, rewards, 1, terminal=position % 20_000 == 0))
    duration, chance = position * (20_000 - position), position % 20_000 / reference.WIDE(20_000)
    assert_certified(solution, np.stack([duration, chance]))


@pytest.mark.slow
def test_missing_mass_ends_the_episode_in_a_mixed_batch(rng):
    P, R = models.full_rows(rng, 4, 2)
    P, discounts = P * rng.uniform(0, 1, (4, 2, 1)), np.array([1, 0.9, 0.99999])
    with pytest.raises(ValueError, match="substochastic=True"):
        jm.MDP(P, R, 1)

    def values(P, R, discounts):
        return jm.solve(jm.MDP(P, R, discounts, substochastic=True)).values

    solution = jm.solve(jm.MDP(P, R, discounts, substochastic=True))
    assert_certified(solution, reference.optimal_values(P, R, discounts))

    def textbook(P, R, discounts):
        rows = np.arange(4)[None], solution.policy
        system = jnp.eye(4)[None] - discounts[:, None, None] * P[rows]
        return jnp.linalg.solve(system, R[rows][..., None])[..., 0]

    found, expected = (jax.jacrev(f, (0, 1, 2))(P, R, discounts) for f in (values, textbook))
    assert_trees_close(found, expected)


@pytest.mark.slow
def test_a_masked_row_may_hold_nan():
    P, mask = [[[0, 1], [np.nan, np.nan]], [[0, 1], [0, 1]]], [[1, 0], [1, 1]]
    solution = jm.solve(jm.MDP(P, -np.ones((2, 2)), 1, mask=mask, terminal=[0, 1]))
    assert_certified(solution, np.array([-1, 0]))


@pytest.mark.slow
def test_derivatives_past_an_unmarked_goal_and_a_failed_member():
    def value(exit, discount, loop):
        return jm.solve(loop_or_exit(loop, exit, discount)).values[0]

    gradient = jax.jit(jax.vmap(jax.value_and_grad(value, (0, 1))))
    loops = np.array([0.0, -1, 1, -1])
    values, (d_exit, d_discount) = gradient(
        np.array([2.0, -5, 1, -5]), np.array([1, 1, 1, 0.5]), loops
    )
    assert_allclose(values, [2, -5, np.nan, -2])
    assert_allclose(d_exit, [1, 1, np.nan, 0])
    assert_allclose(d_discount, [0, 0, np.nan, -4])


@pytest.mark.slow
def test_cut_short_it_returns_its_values_without_a_bound():
    mdp = jm.MDP([[[0.5]]], [[1]], 1, substochastic=True, minimize=True)
    solution = jm.solve(mdp, jm.ValueIteration(), max_steps=3, history=5, strict=False)
    assert solution.status == jm.Status.MAX_STEPS
    # Three sweeps, and the half of one that ends an unfinished round.
    assert_allclose(solution.values, [1 + 1 / 2 + 1 / 4 + 1 / 16], rtol=1e-6)
    assert_array_equal(solution.history, [np.inf] * 4 + [np.nan])


@pytest.mark.slow
def test_large_hopeless_models_are_told_apart(rng):
    lists, heights = sparse_models.garnet(rng, 3000, 3, 3), rng.random(3000)
    shaped = heights[:, None] - (lists.probs * heights[lists.next_states]).sum(-1)
    rewards = np.stack([lists.rewards, -lists.rewards, shaped])
    solution = jm.solve(lists._replace(rewards=rewards).mdp(1), strict=False)
    assert_array_equal(solution.status, [jm.Status.UNBOUNDED] * 2 + [jm.Status.UNDEFINED])
    queue = jm.solve(sparse_models.queue(rng, 3000, 3).mdp(1), strict=False)
    assert queue.status == jm.Status.UNBOUNDED


@pytest.mark.slow
def test_resting_beside_costly_cycles():
    P = [[[0, 0.5, 0.5], [1, 0, 0]], [[1, 0, 0], [0, 1, 0]], [[0.1, 0.9, 0], [0, 0.9, 0.1]]]
    solution = jm.solve(jm.MDP(P, [[0, 0], [-0.7, -0.7], [-1, -1]], 1))
    assert_allclose(solution.values, [0, -0.7, -1.63], rtol=1e-9)


@pytest.mark.slow
def test_rare_exit():
    chance = 2.0 ** -np.arange(20, 38, 3)
    solution = jm.evaluate(jm.MRP(1 - chance[:, None, None], [1], 1, substochastic=True))
    assert_certified(solution, 1 / chance[:, None])


@pytest.mark.slow
def test_free_entropy_is_unbounded():
    with pytest.raises(jm.SolveError, match="unbounded"):
        jm.solve(loop_or_exit(0, -1, terminal=[False, True]), temperature=0.1)
