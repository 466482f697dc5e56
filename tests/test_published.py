"""Results from the literature."""

import pathlib

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from jaxmdp import problems

DATA = pathlib.Path(__file__).parents[2] / "shared" / "data"


def data_file(name):
    if not DATA.is_dir():
        pytest.skip("the public data files are not distributed with jaxmdp")
    return DATA / name


def read_table(name):
    return np.genfromtxt(data_file(name), delimiter=",", skip_header=1)


@pytest.mark.slow
def test_sutton_and_barto_gridworld(dtype):
    targets = np.array(problems.gridworld(["....."] * 5).transitions.next_states[..., 0])
    R = np.where(targets == np.arange(25)[:, None], -1, 0)
    targets[1], R[1], targets[3], R[3] = 21, 10, 13, 5
    mdp = jm.MDP(np.eye(25)[targets], R, 0.9)
    optimal = [21.9775, 24.4194, 21.9775, 19.4194, 17.4775]
    random = [3.3090, 8.7893, 4.4276, 5.3224, 1.4922]
    for solution, expected in (jm.solve(mdp), optimal), (jm.evaluate(mdp, R * 0 + 0.25), random):
        assert_allclose(solution.values[:5], expected, atol=5e-5 + solution.error_bound.item())


@pytest.mark.slow
def test_sutton_and_barto_episodic_gridworld(dtype):
    mdp = problems.gridworld("G...\n....\n....\n...G", 1, step_reward=-1, goal_reward=0)
    solution = jm.evaluate(mdp, np.full((16, 4), 0.25))
    assert_allclose(solution.values[:4], [0, -14, -20, -22], rtol=0, atol=solution.error_bound)


@pytest.mark.slow
def test_gambler():
    solution = jm.solve(problems.gambler())
    assert_allclose(solution.values[25:76:25], [0.16, 0.4, 0.64], rtol=0, atol=solution.error_bound)


@pytest.mark.slow
def test_russell_and_norvig():
    mdp = problems.gridworld(
        ["...G", ".#.H", "...."], 1, slip=0.2, step_reward=-0.04, hole_reward=-1
    )
    expected = [0.812, 0.868, 0.918, 0, 0.762, 0, 0.660, 0, 0.705, 0.655, 0.611, 0.388]
    assert_allclose(jm.solve(mdp).values, expected, atol=5e-4)


@pytest.mark.slow
def test_frozen_lake():
    mdp = problems.gridworld(["SFFF", "FHFH", "FFFH", "HFFG"], 1, slip=2 / 3)
    solution = jm.solve(mdp)
    assert_allclose(solution.values[0], 14 / 17, rtol=1e-9)
    assert_allclose(jm.evaluate(mdp, solution.policy).values, solution.values, rtol=1e-8)
    assert_allclose(jm.solve(mdp, horizon=100).values[0, 0], 0.7441903, atol=5e-8)


@pytest.mark.slow
def test_jacks_car_rental():
    values = jm.solve(problems.car_rental()).values
    assert_allclose([values[0], values[-1]], [421.414, 636.990], atol=5e-4)


@pytest.mark.slow_except("solver0")
@pytest.mark.parametrize("solver", [jm.Auto(), jm.Direct(), jm.Iterative(), jm.Neumann()])
def test_silvers_student(solver):
    # Three classes, pass, pub, Facebook, sleep.
    P = [
        [0, 0.5, 0, 0, 0, 0.5, 0],
        [0, 0, 0.8, 0, 0, 0, 0.2],
        [0, 0, 0, 0.6, 0.4, 0, 0],
        [0, 0, 0, 0, 0, 0, 1],
        [0.2, 0.4, 0.4, 0, 0, 0, 0],
        [0.1, 0, 0, 0, 0, 0.9, 0],
        [0, 0, 0, 0, 0, 0, 1],
    ]
    values = jm.evaluate(jm.MRP(P, [-2, -2, -2, 10, 1, -1, 0], 0.9), solver=solver).values
    assert_allclose(values, [-5.01, 0.94, 4.09, 10, 1.91, -7.64, 0], atol=5e-3)


def test_pymdptoolbox_forest():
    mdp = problems.forest()
    assert_allclose(jm.solve(mdp).values, [26.244, 29.484, 33.484], rtol=1e-9)
    assert_allclose(jm.solve(mdp, horizon=3).values[0], [2.6973, 5.9373, 9.9373], rtol=1e-9)
    assert_allclose(jm.solve_average(mdp).gain, 3.24, rtol=1e-9)


def test_puterman_6_2_1():
    mdp = jm.MDP([[[0.5, 0.5], [0, 1]], [[0, 1], [0, 1]]], [[5, 10], [-1, -np.inf]], 0.95)
    assert_allclose(jm.solve(mdp).values, [-8.57142857, -20], atol=3e-8)


@pytest.mark.slow
@pytest.mark.parametrize(("issue", "value"), [("lifo", -1603.5974), ("fifo", -1510.4701)])
def test_de_moor_values(issue, value):
    assert_allclose(jm.solve(problems.inventory(issue=issue)).values[0], value, atol=5e-5)


@pytest.mark.slow
@pytest.mark.parametrize("issue", ["lifo", "fifo"])
def test_de_moor_policies(issue):
    table = read_table(f"de_moor_policy_{issue}.csv")
    policy = np.reshape(jm.solve(problems.inventory(issue=issue)).policy, (11, 11))
    assert_array_equal(policy[table[:, 0].astype(int), : table.shape[1] - 1], table[:, 1:])


@pytest.mark.slow
def test_machine_replacement():
    solution = jm.solve(jm.load(data_file("machine_replacement_mdp.csv"), 0.8))
    assert_allclose(solution.values.mean(), -5.976244827611671, atol=solution.error_bound + 1e-14)
    assert_array_equal(solution.policy, [0, 0, 0, 0, 0, 1, 1, 1, 1, 0])


@pytest.mark.slow
def test_riverswim():
    solution = jm.solve(jm.load(data_file("riverswim_mdp.csv"), 0.95), tol=1e-9)
    assert_allclose(solution.values[::5], [6137.93146422, 16795.55902708], atol=1e-8, rtol=0)
    assert_array_equal(solution.policy, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("discount", "estimates", "errors", "likelihood"),
    [
        (0.9999, [10.0750, 2.2930], [1.582, 0.639], -163.584),
        (0.0, [7.6358, 71.5133], [0.7197, 13.778], -165.458),
    ],
)
def test_rusts_table_ix(discount, estimates, errors, likelihood):
    table = read_table("rust_group4.csv")
    states, decisions = table[table[:, 1] > 0, 3:5].astype(int).T

    def build(theta):
        costs = {"replacement_cost": theta[0], "maintenance_cost": theta[1]}
        return problems.bus_engine(discount=discount, **costs)

    def log_likelihoods(theta):
        return jm.solve(build(theta), temperature=1, tol=1e-9).log_policy[states, decisions]

    def loss(theta, solution):
        return -solution.log_policy[states, decisions].sum()

    fit = jm.design(build, loss, np.array([5.0, 5.0]), optax.lbfgs(), 100, temperature=1)
    scores = jax.jacfwd(log_likelihoods)(fit.params)
    assert_allclose(fit.params, estimates, rtol=1e-4)
    assert_allclose(-fit.loss, likelihood, atol=1e-3)
    assert_allclose(np.linalg.inv(scores.T @ scores).diagonal() ** 0.5, errors, rtol=2e-3)
