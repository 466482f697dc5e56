"""Backups that skip actions give what full backups give."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from jaxmdp.core import blocks
from jaxmdp.models import transitions
from tests import reference, sparse_models
from tests.reference import assert_certified
from tests.test_storages import as_function, as_lists

STATES, ACTIONS, SUCCESSORS = 53, 5, 18


@pytest.fixture(params=[as_lists, as_function])
def build(request, monkeypatch, never_stored):
    """Small models take the path of large ones, in several blocks."""
    monkeypatch.setattr(transitions, "_LARGE", 0)
    monkeypatch.setattr(blocks, "_BLOCK", 3 * ACTIONS * SUCCESSORS)
    return request.param


def awkward(rng, dtype, leaky):
    """Falling values, forbidden actions, ties, and perhaps rows that end the episode."""
    next_states, probs, rewards = sparse_models.garnet(rng, STATES, ACTIONS, SUCCESSORS)
    probs *= rng.uniform(0.9, 1, (STATES, ACTIONS, 1)) if leaky else 1
    for table in next_states, probs, rewards:
        table[::9, 3] = table[::9, 1]
    rewards[::4, 0] = -np.inf
    return sparse_models.Lists(next_states, probs.astype(dtype), (rewards - 2).astype(dtype))


def dense(lists):
    P = np.zeros((STATES, ACTIONS, STATES), lists.probs.dtype)
    np.put_along_axis(P, lists.next_states, lists.probs, -1)
    return P


@pytest.mark.core
@pytest.mark.slow_except("as_lists-False")
@pytest.mark.parametrize("leaky", [False, True])
def test_every_iterate_is_that_of_plain_value_iteration(build, rng, leaky):
    lists, steps = awkward(rng, float, leaky), np.arange(1, 40 if leaky else 8)
    terminal = (np.arange(STATES) == 7) & leaky
    mdp = build(lists, 0.9, substochastic=leaky, terminal=terminal)
    found = jm.solve(mdp, jm.ValueIteration(), tol=1e-30, max_steps=steps, strict=False)
    full = jm.MDP(dense(lists), mdp.rewards, 0.9, substochastic=leaky, terminal=terminal)
    expected = jm.solve(full, jm.ValueIteration(), tol=1e-30, max_steps=steps, strict=False)
    assert_allclose(found.values, expected.values, rtol=1e-12)
    assert_array_equal(found.policy, expected.policy)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "dtype", "mapping"),
    [
        (as_lists, "float64", "cpu"),
        (as_lists, "float32", "gpu"),
        (as_function, "float64", "gpu"),
        (as_function, "float32", "cpu"),
    ],
    indirect=True,
)
def test_answers_are_certified(build, dtype, mapping, rng):
    lists, discounts = awkward(rng, dtype, False), np.array([0.5, 0.9999])
    exact = reference.optimal_values(dense(lists), lists.rewards, discounts)
    assert_certified(jm.solve(build(lists, discounts), init=rng.normal(size=STATES)), exact)


@dataclasses.dataclass(frozen=True)
class Suspicious(jm.Solver):
    """Value iteration, which fails if an action value is understated or none is ever skipped."""

    def init(self, problem, backup):
        return jnp.array(False)

    def step(self, problem, backup, skipped):
        exact = problem.q_values(backup.values)
        skipped |= (backup.q > exact + 1e-3).any()
        is_sound = (backup.q >= exact - 1e-12).all() & (skipped | (backup.bound > 1e-4))
        return jnp.where(is_sound, backup.improved, jnp.nan), skipped


@pytest.mark.slow
def test_a_solver_sees_upper_bounds_for_skipped_actions(build, rng):
    lists = awkward(rng, float, False)
    exact = reference.optimal_values(dense(lists), lists.rewards, 0.9)
    assert_certified(jm.solve(build(lists, 0.9), Suspicious()), exact)
