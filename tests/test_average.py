"""Long-run average reward."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from tests import models, reference, sparse_models
from tests.test_derivatives import assert_trees_close


def gains(chain, rewards):
    return (reference.long_run_law(chain) @ rewards[..., None])[..., 0]


def test_periodic_chain():
    solution = jm.solve_average(jm.MRP([[0, 1], [1, 0]], [0, 2], 0.5))
    assert_allclose(solution.gain, 1, rtol=1e-9)
    assert_allclose(solution.bias, [0, 1], atol=1e-9)


def test_gain_that_differs_between_states():
    with pytest.raises(jm.SolveError, match=r"no single gain.* from about 1 to 3\."):
        jm.solve_average(jm.MRP([[1, 0], [0, 1]], [1, 3], 0.5))


@pytest.mark.core
@pytest.mark.slow_except("float32-gpu")
def test_against_every_policy(dtype, mapping, rng):
    P, R = models.coin_flips(rng, 5, 2, [0, 1, -0.3, 2.2], (200,))
    P[20:, -1] = P[20:, 0, ::-1]
    exact = gains(*reference.every_policy(P, R)).max(0)
    solution = jax.device_get(jm.solve_average(jm.MDP(P, -R, 1, minimize=True), strict=False))
    constant = np.ptp(exact, axis=-1) < 1e-15
    assert_array_equal(solution.status, np.where(constant, 0, jm.Status.GAIN_VARIES))
    assert 0.5 < constant.mean() < 0.99
    assert np.all(reference.distance(-solution.gain[:, None], exact) <= solution.error_bound)
    earned = gains(*reference.chain_of(P, R, solution.policy))
    assert np.all(reference.distance(earned, exact) <= 2 * solution.error_bound)
    relative = {"float64": 1e-9, "float32": 1e-5}[dtype.name]
    assert np.all((solution.error_bound <= relative * np.abs(exact[:, 0]).clip(0.003))[constant])


def bipartite(rng):
    lists = sparse_models.garnet(rng, 2000, 3, 3)
    other_side = 1 - np.arange(2000, dtype=np.int32)[:, None, None] % 2
    return lists._replace(next_states=lists.next_states // 2 * 2 + other_side)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        bipartite,
        lambda rng: sparse_models.queue(rng, 2000, 3),
        lambda rng: sparse_models.wear(rng, 2000),
    ],
    ids=["periodic", "queue", "wear"],
)
def test_large_models_solve_their_equation(rng, family):
    lists = family(rng)
    mdp = lists.mdp(1)
    solution = jm.solve_average(mdp)
    bias = np.asarray(solution.bias)
    rise = (lists.rewards + (lists.matrix() @ bias).reshape(2000, -1)).max(-1) - bias
    assert_allclose(rise, solution.gain, rtol=0, atol=solution.error_bound + 1e-15 * np.ptp(bias))
    law = np.asarray(jm.stationary_distribution(mdp, solution.policy))
    rows = np.arange(2000) * mdp.num_actions + np.asarray(solution.policy)
    assert_allclose(law @ lists.matrix()[rows], law, atol=1e-14)
    assert_allclose(law @ lists.rewards.ravel()[rows], solution.gain, rtol=1e-8)


@pytest.mark.slow
def test_two_orders_of_derivatives(rng):
    args = models.full_rows(rng, 3, 2)
    rows = np.arange(3), jm.solve_average(jm.MDP(*args, 1)).policy

    def ours(P, R):
        solution = jm.solve_average(jm.MDP(P, R, 1), tol=1e-13)
        return solution.gain, solution.bias

    def textbook(P, R):
        x = jnp.linalg.solve((jnp.eye(3) - P[rows]).at[:, 0].set(1), R[rows])
        return x[0], x.at[0].set(0)

    def derivatives(function):
        def loss(args):
            gain, bias = function(*args)
            return gain**2 + jnp.sin(bias).sum()

        return jax.grad(loss)(args), jax.hessian(loss)(args)

    assert_trees_close(derivatives(ours), derivatives(textbook))


@pytest.mark.slow
def test_rows_that_miss_one_are_rescaled_and_terminal_states_absorb():
    P = [[0.333333, 0.666666], [0.5, 0.5]]
    mrp = jm.MRP(P, [7, 0], 1, terminal=[[False, False], [False, True]])
    assert_allclose(jm.solve_average(mrp).gain, [3, 0], rtol=1e-9, atol=1e-11)
    with pytest.raises(ValueError, match="no long run"):
        jm.solve_average(jm.MRP(P, [7, 0], 1, substochastic=True))
