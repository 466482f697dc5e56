"""The error bound holds, whatever the model, the solver and the moment of stopping."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmdp as jm
from tests import models, reference
from tests.reference import assert_certified, distance
from tests.test_known_answers import SOLVERS, name

DISCOUNTS = np.array([0, 0.5, 0.9, 0.99, 0.9999])[:, None]


@st.composite
def awkward_models(draw):
    """(P, R, discount, terminal), all of one shape so that nothing is compiled twice."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    P, R = models.assorted(rng)
    R = (R + draw(st.sampled_from([0, -0.5, 1000]))) * 10.0 ** draw(st.integers(-12, 12))
    R[..., 1:][rng.random(R[..., 1:].shape) < draw(st.sampled_from([0, 0.5]))] = -np.inf
    P *= 1 + draw(st.sampled_from([0, 9e-6])) * rng.uniform(-1, 1, (*R.shape, 1))
    terminal = rng.random(R.shape[:-1]) < draw(st.sampled_from([0, 0.2]))
    return P, R, draw(st.sampled_from([0.0, 0.3, 0.9, 0.99, 0.999, 0.9999])), terminal


def build(P, R, discount, terminal):
    return jm.MDP(P, R, discount, terminal=terminal)


@pytest.mark.smoke
@pytest.mark.slow_except("float64-cpu", "float32-gpu")
@given(model=awkward_models())
def test_default_solve_is_certified_and_its_policy_near_optimal(dtype, mapping, model):
    solution = jm.solve(build(*model))
    exact = reference.optimal_values(*model)
    assert_certified(solution, exact)
    earned = reference.policy_values(*model[:3], solution.policy, model[3])
    assert np.all(distance(earned, exact) <= 2 * np.asarray(solution.error_bound))


@pytest.mark.core
@pytest.mark.slow_except("float32-Auto")
@pytest.mark.parametrize("solver", [jm.Auto(), jm.ValueIteration()], ids=name)
@given(model=awkward_models(), steps=st.integers(0, 30), wildness=st.sampled_from([0, 1, 1e6]))
def test_bound_holds_after_any_step_from_any_start(dtype, solver, model, steps, wildness):
    exact = reference.optimal_values(*model)
    init = exact.astype(float) * (1 + wildness * np.cos(np.arange(16)))
    solution = jm.solve(build(*model), solver, tol=1e-30, max_steps=steps, init=init, strict=False)
    assert np.all(distance(solution.values, exact) <= np.asarray(solution.error_bound))


@pytest.mark.smoke
@pytest.mark.slow_except("float32-cpu")
@given(model=awkward_models(), stochastic=st.booleans(), miss=st.sampled_from([0, 9e-6]))
def test_evaluation_is_certified(dtype, mapping, model, stochastic, miss):
    P, R, discount, terminal = model
    weights = np.where(np.isfinite(R), np.random.default_rng(0).random(R.shape), 0)
    policy = weights.argmax(-1)
    if stochastic:
        policy = (1 - miss) * weights / weights.sum(-1, keepdims=True)
    exact = reference.policy_values(P, R, discount, policy, terminal)
    assert_certified(jm.evaluate(build(*model), policy), exact)


@pytest.mark.slow_except("float64-Auto")
@pytest.mark.parametrize("solver", SOLVERS, ids=name)
def test_every_solver_at_every_discount(dtype, rng, solver):
    P, R = models.assorted(rng)
    exact = reference.optimal_values(P, R, DISCOUNTS)
    assert_certified(jm.solve(jm.MDP(P, R, DISCOUNTS), solver), exact)


@pytest.mark.slow_except("float32-Direct")
@pytest.mark.parametrize("solver", [jm.Direct(), jm.Iterative(), jm.Neumann()], ids=name)
def test_every_evaluator_at_every_discount(dtype, rng, solver):
    P, R = models.assorted(rng)
    policy = rng.dirichlet(np.ones(4), 16)
    exact = reference.policy_values(P, R, DISCOUNTS, policy)
    assert_certified(jm.evaluate(jm.MDP(P, R, DISCOUNTS), policy, solver), exact)


@pytest.mark.core
@pytest.mark.slow
def test_models_large_enough_to_skip_actions(dtype, mapping, rng):
    P, R = models.assorted(rng, 289)
    R[:, ::3, 1] = -np.inf
    terminal = rng.random((6, 289)) < np.array([0, 0, 0.05, 0, 0, 0])[:, None]
    discounts = np.array([0.9, 0.9999])[:, None]
    exact = reference.optimal_values(P, R, discounts, terminal)
    assert_certified(jm.solve(build(P, R, discounts, terminal)), exact)


@pytest.mark.slow
def test_an_action_that_may_end_the_episode_is_not_skipped_when_values_fall(dtype, rng):
    masses, costs = np.array([1, 0.9, 0.5, 0.2]), np.array([1, 1.5, 3, 4])
    P = rng.dirichlet(np.ones(289), (289, 4)) * masses[:, None]
    solution = jm.solve(jm.MDP(P, np.tile(-costs, (289, 1)), 0.99, substochastic=True))
    assert_certified(solution, np.full(289, -4 / (1 - 0.99 * 0.2)))


@pytest.mark.slow
def test_auto_on_large_dense_models_that_mix_at_once_or_slowly(rng):
    members = models.full_rows(rng, 784, 3), models.queue(rng, 784, 3)
    P, R = map(np.stack, zip(*members, strict=True))
    solution = jm.solve(jm.MDP(P, R, 0.999))
    assert_certified(solution, reference.optimal_values(P, R, 0.999))
    assert solution.steps.max() <= 30


def test_auto_takes_few_steps_however_the_chain_mixes(rng):
    P, R = models.assorted(rng)
    assert jm.solve(jm.MDP(P, R, DISCOUNTS)).steps.max() <= 30


@pytest.mark.slow
def test_float32_arrays_are_solved_as_given(float32, rng):
    P, R = (x.astype(np.float32) for x in models.assorted(rng))
    assert_certified(jm.solve(jm.MDP(P, R, 0.9999)), reference.optimal_values(P, R, 0.9999))


def test_tolerance_is_absolute_and_per_member(rng):
    P, R = models.assorted(rng)
    tol = 10.0 ** np.array([0, -2, -4, -6, -9, -11])
    solution = jm.solve(jm.MDP(P, R, 0.99), jm.ValueIteration(), tol=tol)
    assert np.all(solution.error_bound <= tol)
    assert np.all(distance(solution.values, reference.optimal_values(P, R, 0.99)) <= tol)
