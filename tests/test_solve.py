"""Options, failures and batches."""

import dataclasses
import pickle

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from jaxmdp.engine import accelerator
from tests import models, reference
from tests.reference import assert_certified, distance


@pytest.fixture
def case(rng):
    P, R = models.assorted(rng)
    return jm.MDP(P, R, 0.99), reference.optimal_values(P, R, 0.99)


@dataclasses.dataclass(frozen=True)
class Momentum(jm.Solver):
    weight: float = 0.2

    def init(self, problem, backup):
        return backup.values

    def step(self, problem, backup, previous):
        return backup.improved + self.weight * (backup.values - previous), backup.values


@dataclasses.dataclass(frozen=True)
class Constant(jm.Solver):
    value: float

    def step(self, problem, backup, state):
        return backup.values * 0 + self.value, state


def test_own_solver_gets_batches_bounds_and_gradients(rng):
    P, R = models.full_rows(rng, 5, 3, (4,))
    exact = reference.optimal_values(P, R, 0.9)
    assert_certified(jm.solve(jm.MDP(P, R, 0.9), Momentum()), exact)
    grad = jax.grad(lambda R: jm.solve(jm.MDP(P, R, 0.9), Momentum()).values[:, 0].sum())(R)
    # The values are linear in the rewards of the optimal policy.
    assert_allclose((grad * R).sum((1, 2)), exact[:, 0].astype(float), rtol=1e-12)


@pytest.mark.parametrize(("value", "status"), [(1.0, "STALLED"), (np.nan, "NOT_FINITE")])
def test_useless_solver_ends_with_a_true_bound(case, value, status):
    solution = jm.solve(case[0], Constant(value), strict=False)
    assert_array_equal(solution.status, jm.Status[status])
    assert np.all(distance(solution.values, case[1]) <= solution.error_bound)


def test_missed_tolerance_raises_with_the_whole_solution(case):
    mdp, exact = case
    with pytest.raises(
        jm.SolveError, match=r"5 of 6 members.*member 1 .*max_steps ran out"
    ) as info:
        jm.solve(mdp, jm.ValueIteration(), max_steps=[99, 2, 2, 2, 2, 2])
    solution = pickle.loads(pickle.dumps(info.value)).solution
    assert_array_equal(solution.status, [jm.Status.CONVERGED] + [jm.Status.MAX_STEPS] * 5)
    assert np.all(distance(solution.values, exact) <= solution.error_bound)


@pytest.mark.slow_except("float32")
def test_tolerance_below_rounding(dtype, case):
    with pytest.raises(jm.SolveError, match=f"rounding in {dtype}") as info:
        jm.solve(case[0], tol=1e-20)
    assert_array_equal(info.value.solution.status, jm.Status.PRECISION_LIMIT)


def test_overflow(dtype):
    with pytest.raises(jm.SolveError, match="overflowed"):
        jm.solve(jm.MDP([[[1]]], [[np.finfo(dtype).max / 2]], 0.9))


def test_warm_start_at_the_answer_needs_no_step(case):
    mdp, exact = case
    solution = jm.solve(mdp, init=exact.astype(float))
    assert_certified(solution, exact)
    assert_array_equal(solution.steps, 0)
    assert_certified(jm.solve(mdp, init=np.full((6, 16), np.nan)), exact)


def test_history_falls_at_the_rate_of_the_discount(case):
    solution = jm.solve(case[0], jm.ValueIteration(), tol=1e-2, history=True)
    for history, steps, bound in zip(
        *jax.device_get((solution.history, solution.steps, solution.error_bound)), strict=True
    ):
        assert history[steps] == bound
        assert np.all(history[1 : steps + 1] <= 0.99 * history[:steps] + 1e-9)
        assert np.isnan(history[steps + 1 :]).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"tol": 0}, ValueError, "tol must be positive"),
        ({"tol": np.nan}, ValueError, "tol must be positive"),
        ({"tol": [1, 1]}, ValueError, "do not broadcast"),
        ({"max_steps": 1.5}, ValueError, "whole number"),
        ({"init": [0, 0]}, ValueError, "init must have shape"),
        ({"history": -1}, ValueError, "history must be"),
        ({"solver": "pi"}, TypeError, "Solver object"),
        ({"solver": jm.Auto}, TypeError, "Solver object"),
    ],
)
def test_bad_options(case, options, error, message):
    with pytest.raises(error, match=message):
        jm.solve(case[0], **options)


def test_policy_goes_with_an_mdp_only(case):
    with pytest.raises(TypeError, match="for an MDP"):
        jm.evaluate(case[0])
    with pytest.raises(TypeError, match="for an MRP"):
        jm.evaluate(jm.MRP([[1]], [1], 0.5), [0])


@pytest.mark.slow_except("gpu")
def test_every_argument_broadcasts(rng, mapping):
    P, _ = models.full_rows(rng, 4, 2, (2, 1, 1))
    R, discount = rng.normal(size=(3, 1, 4, 2)), np.array([0.5, 0.9, 0.99, 0.1])
    mdp = jm.MDP(P, R, discount)
    assert_certified(jm.solve(mdp), reference.optimal_values(P, R, discount))
    policies = rng.integers(2, size=(3, 4, 4))
    assert_certified(jm.evaluate(mdp, policies), reference.policy_values(P, R, discount, policies))


def test_empty_batch():
    assert jm.solve(jm.MDP([[[1]]], [[1]], np.zeros(0))).values.shape == (0, 1)


@pytest.mark.core
@pytest.mark.slow_except("cpu")
def test_batch_that_is_split_among_threads_or_into_groups(rng, mapping, monkeypatch):
    monkeypatch.setattr(accelerator, "_GROUP_BYTES", 2**20)
    P, R = models.garnet(rng, 16, 4, 3, (7, 43))
    assert_certified(jm.solve(jm.MDP(P, R, 0.99)), reference.optimal_values(P, R, 0.99))


@pytest.mark.slow_except("1")
@pytest.mark.parametrize("member_count", [1, 200])
def test_worker_threads_keep_the_default_device(rng, member_count):
    device, (P, R) = jax.devices("cpu")[1], models.full_rows(rng, 16, 4, (member_count,))
    with jax.default_device(device):
        solution = jm.solve(jm.MDP(P, R, 0.5), jm.ValueIteration())
    assert solution.values.devices() == {device}
    assert_certified(solution, reference.optimal_values(P, R, 0.5))


def test_a_solve_of_300_million_states_can_be_traced():
    state_count = 300_000_000
    next_states = jax.ShapeDtypeStruct((state_count, 1, 1), np.int32)
    probs, rewards = (jax.ShapeDtypeStruct(next_states.shape[:n], float) for n in (3, 2))

    def solve(next_states, probs, rewards):
        return jm.solve(jm.MDP(jm.Sparse(next_states, probs), rewards, 0.9)).values

    assert jax.jit(solve).lower(next_states, probs, rewards).out_info.shape == (state_count,)


def test_negative_sweep_count_raises():
    assert jm.ModifiedPolicyIteration(0).sweeps == 0
    with pytest.raises(ValueError, match="sweeps must be an integer, at least 0"):
        jm.ModifiedPolicyIteration(-1)


@pytest.mark.slow
def test_zero_sweeps_is_value_iteration():
    mdp = jm.problems.forest()
    solution = jm.solve(mdp, solver=jm.ModifiedPolicyIteration(0))
    assert_allclose(solution.values, [26.244, 29.484, 33.484])
    assert solution.steps == jm.solve(mdp, solver=jm.ValueIteration()).steps
