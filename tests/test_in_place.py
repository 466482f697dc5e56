"""The solvers that back up one state at a time."""

import numpy as np
import pytest

import jaxmdp as jm
from tests import models, reference, sparse_models
from tests.reference import assert_certified

LINE = jm.MRP(
    np.eye(20)[np.minimum(np.arange(1, 21), 19)], np.ones(20), 0.9, terminal=np.arange(20) == 19
)


@pytest.mark.parametrize(
    ("solver", "steps"), [(jm.GaussSeidel(), 19), (jm.GaussSeidel(range(19, -1, -1)), 1)]
)
def test_the_right_order_takes_one_sweep(solver, steps):
    solution = jm.evaluate(LINE, solver=solver)
    assert_certified(
        solution, (1 - np.longdouble(0.9) ** np.arange(19, -1, -1)) / (1 - np.longdouble(0.9))
    )
    assert solution.steps == steps


def test_priorities_follow_a_shuffled_line_back_from_its_reward(rng):
    path = rng.permutation(50)
    P = np.zeros((50, 50))
    P[path[:-1], path[1:]] = 1
    mrp = jm.MRP(P, np.arange(50) == path[-1], 0.5, substochastic=True)
    solution = jm.evaluate(mrp, solver=jm.PrioritizedSweeping())
    assert_certified(solution, 0.5 ** (49 - path.argsort()))
    assert solution.steps == 1


@pytest.mark.slow
def test_auto_crosses_a_corridor_without_a_step_for_each_state(rng):
    lists = sparse_models.corridor(rng, 400)
    solution = jm.solve(lists.mdp(0.999))
    assert_certified(
        solution, reference.sparse_optimal_values(lists.matrix(), lists.rewards, 0.999)
    )
    assert solution.steps <= 20


@pytest.mark.parametrize(
    ("order", "message"),
    [(range(19), "lacks 19"), (range(-1, 20), "has -1"), ([0.5], "list of state numbers")],
)
def test_a_bad_order_is_named(order, message):
    with pytest.raises(ValueError, match=message):
        jm.evaluate(LINE, solver=jm.GaussSeidel(order))


@pytest.mark.slow
def test_auto_leaves_a_chain_that_mixes_at_once_to_backups(rng):
    P, R = models.full_rows(rng, 500, 4)
    solution = jm.solve(jm.MDP(P, R, 0.99))
    assert_certified(solution, reference.optimal_values(P, R, 0.99))
    assert solution.steps <= 6
