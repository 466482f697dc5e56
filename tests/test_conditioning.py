"""Results without an error bound, on chains that mix or terminate very slowly."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from jaxmdp.linear import gth
from jaxmdp.linear.dense import DenseChain
from tests import models, reference
from tests.sparse_models import Lists, garnet

pytestmark = pytest.mark.slow


def make_birth_death(up, down, rewards=0):
    """`up` and `down` are [..., S]. A move beyond either end is a self-loop."""
    up, down = np.broadcast_arrays(up, down)
    states = np.arange(up.shape[-1])
    next_states = (states[:, None, None] + np.array([-1, 0, 1])).clip(0, states[-1])
    return Lists.of(next_states, np.stack([down, 1 - up - down, up], -1)[..., None, :], rewards)


def solve_detailed_balance(up, down):
    logs = np.insert(np.log(up[..., :-1] / down[..., 1:]).cumsum(-1), 0, 0, -1)
    weights = np.exp(logs - logs.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def compute_visits(up, down, state_count):
    """The visits from state 0 of a birth-death chain whose last state is terminal."""
    return np.r_[np.cumsum((down / up) ** np.arange(state_count - 1))[::-1] / up, 0]


@pytest.mark.usefixtures("float32")
def test_occupancy_of_long_episodes_is_accurate_or_raises():
    def compute_occupancy(up):
        P = make_birth_death(np.full(24, up), 0.9).dense()[:, 0]
        return jm.occupancy(jm.MRP(P, np.zeros(24), 1, terminal=np.arange(24) == 23), initial=0)

    assert_allclose(compute_occupancy(0.1), compute_visits(0.1, 0.9, 24), rtol=1e-6)
    with pytest.raises(ValueError, match="computed accurately in float32"):
        compute_occupancy(0.001)


@pytest.mark.parametrize("has_fallback", [True, False])
def test_large_ill_conditioned_solve_is_detected(monkeypatch, has_fallback):
    size = 100 + has_fallback
    if not has_fallback:
        monkeypatch.setattr("jaxmdp.linear.verified.supports_gth", lambda *_: False)
    P = np.stack([make_birth_death(np.full(size, 0.2), x).dense()[:, 0] for x in (0.2, 0.4)])
    mrp = jm.MRP(P, np.zeros(size), 1 - 2.0**-53, terminal=np.arange(size) == size - 1)
    visits = jax.jit(lambda: jm.occupancy(mrp, initial=0))()
    assert_allclose(visits[0], compute_visits(0.2, 0.2, size), rtol=1e-9)
    assert_allclose(visits[1].sum(), 2.0**53 if has_fallback else np.nan, rtol=1e-9)


def test_blocked_elimination_has_small_relative_errors():
    P = make_birth_death(np.full(601, 0.1), 0.2).dense()[:-1, 0]

    @jax.jit
    def solve(matrix, deficits):
        return gth.invert_by_gth(DenseChain(matrix, None, False), deficits)(np.eye(1, 600), True)

    assert_allclose(solve(P[:, :-1], P[:, -1])[0], compute_visits(0.1, 0.2, 601)[:-1], rtol=1e-12)


def test_stationary_distribution_of_two_wells():
    states = np.arange(21)
    up, down = np.where(states < 10, 1e-3, 0.5), np.where(states <= 10, 0.5, 1e-2)
    mrp = jm.MRP(make_birth_death(up, down).dense()[:, 0], np.zeros(21), 1)
    assert_allclose(jm.stationary_distribution(mrp), solve_detailed_balance(up, down), rtol=1e-13)


def test_bias_is_accurate_or_fails(dtype):
    def make_swaps(first, second):
        """States 0 and 1 swap, as do states 2 and 3; `second` joins the two pairs."""
        rates = np.diag([first, second, first], 1) + np.diag([first, second, first], -1)
        return rates + np.diag(1 - rates.sum(1))

    two_classes = [[0, 1, 0, 0], [0, 1, 0, 0], [0, 0, 0.1, 0.9], [0, 0, 0.1, 0.9]]
    P = [two_classes, make_swaps(0.5, 1e-7), make_swaps(0.5, 1e-25), make_swaps(0.5, 1e-25)]
    R = [[5, 1, 10, 0], [1, 1, 1.00001, 1.00001], [0, 0, 1, 1], [0.1, 0.7, 0.3, 0.5]]
    with pytest.raises(jm.SolveError, match="member 3 has an ill-conditioned bias") as error:
        jm.solve_average(jm.MRP(np.array(P), R, 1))
    solution = error.value.solution
    assert_array_equal(solution.status, [0, 0, 0, jm.Status.ILL_CONDITIONED])
    assert_allclose(solution.gain, [1, 1.000005, 0.5, 0.4], rtol=1e-6)
    tolerance = {"float64": 1e-6, "float32": 1e-4}[dtype.name]
    expected = [[0, -4, 5, -5], [0, 0, 100, 100], [0, 0, 1e25, 1e25]]
    for bias, exact in zip(np.asarray(solution.bias), expected, strict=False):
        assert_allclose(bias, exact, rtol=0, atol=tolerance * np.ptp(exact))


def test_bias_of_several_classes_without_elimination(monkeypatch, rng):
    monkeypatch.setattr(gth, "_MAX_EXPANDED_STATES_CPU", 0)
    half = garnet(rng, 150, 1, 4)
    P, rewards = half.dense()[:, 0], rng.random((150, 2))
    distribution = reference.long_run_law(P)[0]
    rewards -= distribution @ rewards
    exact = np.linalg.solve(np.eye(150) - P + distribution, rewards).T.ravel()
    next_states = np.r_[half.next_states, half.next_states + 150]
    lists = Lists.of(next_states, np.r_[half.probs, half.probs], 1 + rewards.T.reshape(-1, 1))
    assert_allclose(jm.solve_average(lists.mdp(1)).bias, exact - exact[0], atol=1e-8)


def test_avoided_penalty_changes_nothing(dtype, rng):
    P, R = models.garnet(rng, 12, 3, 4)
    P[:, 0, 5] = 0
    P /= P.sum(-1, keepdims=True)
    penalties = np.array([1e3, 1e14, 1e30, float(np.finfo(dtype).max) / 16])
    R = np.tile(R, (9, 1, 1))
    R[:5, ::3, 1] = -np.r_[np.inf, penalties][:, None]
    # Action 0 never leads to state 5, in which every action has the penalty.
    R[5:, 5] = -penalties[:, None]
    solution = jax.device_get(jm.solve_average(jm.MDP(P, R, 1)))
    for field in solution.gain, solution.bias, solution.policy:
        assert_array_equal(field[1:5], field[[0] * 4])
    tolerance = {"float64": 1e-9, "float32": 1e-5}[dtype.name]
    assert_allclose(solution.gain[6:], solution.gain[5], rtol=2 * tolerance)
    others = np.arange(12) != 5
    assert_array_equal(solution.policy[6:, others], solution.policy[[5] * 3][:, others])
    assert_allclose(solution.bias[6:, others], solution.bias[[5] * 3][:, others], atol=1e-4)


@pytest.mark.parametrize(("seed", "min_rate"), [(0, 0.2), (0, 0.05), (2, 0.02)])
def test_queues_with_random_rates(seed, min_rate):
    """The bias reaches 3e27, beyond what a backup in float64 can certify."""
    up, down, rewards = np.random.default_rng(seed).uniform(min_rate, 0.45, (3, 3000))
    solution = jm.solve_average(make_birth_death(up, down, rewards[:, None]).mdp(1))
    assert abs(solution.gain - solve_detailed_balance(up, down) @ rewards) <= solution.error_bound


def test_weakly_coupled_cycles():
    cycles, positions = np.divmod(np.arange(600), 150)
    leaves = np.where(positions == 149, np.array([1e-3, 1e-4, 1e-5, 1e-6])[cycles], 0)
    next_states = np.stack([cycles * 150 + (positions + 1) % 150, (cycles + 1) % 4 * 150], -1)
    probs, rewards = np.stack([1 - leaves, leaves], -1), np.array([9, 2, 7, 4])[cycles]
    mdp = Lists.of(next_states[:, None], probs[:, None], rewards[:, None]).mdp(1)
    assert_allclose(jm.solve_average(mdp).gain, 4729 / 1111, rtol=1e-9)
