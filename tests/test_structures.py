"""Chains of every structure, large enough for each linear solver to matter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.sparse.linalg import spsolve

import jaxmdp as jm
from jaxmdp.linear.band_search import find_band
from jaxmdp.linear.banded import Band
from jaxmdp.linear.implicit import ImplicitChain
from jaxmdp.linear.krylov import converge
from tests import reference, sparse_models
from tests.reference import assert_certified

FAMILIES = {
    "garnet": lambda rng: sparse_models.garnet(rng, 600, 3, 2),
    "deterministic": lambda rng: sparse_models.garnet(rng, 600, 3, 1),
    "queue": lambda rng: sparse_models.queue(rng, 2000, 3, reach=2),
    "shuffled queue": lambda rng: sparse_models.queue(rng, 2000, 3).shuffled(rng),
    "wear": lambda rng: sparse_models.wear(rng, 1000),
    "grid": lambda rng: sparse_models.grid(rng, 110),
    "two queues": lambda rng: sparse_models.two_queues(rng, 30),
    "savings": lambda rng: sparse_models.savings(rng, 100, 3),
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_values_and_gradient_at_a_high_discount(rng, family):
    lists, discount = FAMILIES[family](rng), 0.9999
    matrix, (states, actions) = lists.matrix(), lists.rewards.shape

    def start_value(rewards):
        solution = jm.solve(lists._replace(rewards=rewards).mdp(discount))
        return solution.values[0], solution

    visits, solution = jax.grad(start_value, has_aux=True)(lists.rewards)
    assert_certified(solution, reference.sparse_optimal_values(matrix, lists.rewards, discount))
    assert solution.steps < 150
    rows = np.arange(states) * actions + np.asarray(solution.policy)
    system = scipy.sparse.eye_array(states) - discount * matrix[rows]
    expected = spsolve(system.T.tocsc(), np.eye(1, states)[0])
    assert_allclose(visits.ravel()[rows], expected, atol=1e-9 * expected.sum())


@pytest.mark.parametrize("family", ["deterministic", "queue", "wear", "two queues"])
@pytest.mark.slow
def test_float32_at_a_high_discount(float32, rng, family):
    lists = FAMILIES[family](rng)
    exact = reference.sparse_optimal_values(lists.matrix(), lists.rewards, 0.9999)
    assert_certified(jm.solve(lists.mdp(0.9999)), exact)


@pytest.mark.parametrize("family", ["wear", "two queues"])
@pytest.mark.slow
def test_pattern_that_is_traced(rng, family):
    lists = FAMILIES[family](rng)
    exact = reference.sparse_optimal_values(lists.matrix(), lists.rewards, 0.9999)
    assert_certified(jax.jit(lambda lists: jm.solve(lists.mdp(0.9999)))(lists), exact)


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("queue", (2, 2, True)),
        ("shuffled queue", (1, 1, True)),
        ("wear", (1, 2, False)),
        ("garnet", None),
    ],
)
def test_band_that_is_found(rng, family, expected):
    next_states = FAMILIES[family](rng).next_states
    band = find_band(next_states.reshape(1, len(next_states), -1), None)
    assert (band and (band.lower, band.upper, band.complete)) == expected


@jax.jit
def solve_both_ways(band, weights, columns, b):
    inverse = band.invert(weights, columns)
    return inverse(b, False), inverse(b, True)


@given(st.integers(0, 2**32), st.sampled_from([(1, 3), (2, 1), (20, 28)]))
def test_banded_elimination(seed, reach):
    rng, size = np.random.default_rng(seed), 25
    position, b = rng.permutation(size).astype(np.int32), rng.normal(size=size)
    columns, weights = rng.integers(size, size=(size, 4), dtype=np.int32), rng.random((size, 4)) / 4
    offsets = position[columns] - position[:, None]
    inside = weights * ((-reach[0] <= offsets) & (offsets <= reach[1]))
    system = np.eye(size) - np.einsum("sk,skt->st", inside, np.eye(size)[columns])
    found = solve_both_ways(Band(position, *reach, False, None), weights, columns, b)
    assert_allclose(found, [np.linalg.solve(m, b) for m in (system, system.T)], atol=1e-12)


@pytest.mark.slow
def test_krylov_falls_back_on_a_long_cycle_where_it_cannot_help():
    size, discount = 5000, 0.999
    chain = ImplicitChain(lambda x, _: discount * jnp.roll(x, -1), 1)
    b = np.stack([np.eye(1, size)[0], np.zeros(size), np.ones(size)])
    exact = discount ** (-np.arange(size) % size) / (1 - discount**size)
    assert_allclose(converge(chain, jnp.array(b)), [exact, b[1], 1000 * b[2]], rtol=1e-11)
    assert np.isnan(converge(chain, jnp.array(b[0]), limit=100)).all()
