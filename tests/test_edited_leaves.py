"""A model whose leaves were changed gives the results of the new leaves, or fails."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmdp as jm
from jaxmdp.models.processes import unwrap
from tests import models, reference, sparse_models
from tests.reference import assert_certified
from tests.test_storages import as_function


def map_probabilities(function, mdp):
    return jax.tree.map(lambda x: function(x) if x.ndim == 3 and x.dtype.kind == "f" else x, mdp)


@pytest.mark.slow
def test_halved_probabilities(rng):
    P, R = models.full_rows(rng, 3, 2)
    substochastic = map_probabilities(lambda x: x / 2, jm.MDP(P, R, 0.9, substochastic=True))
    assert_certified(jm.solve(substochastic), reference.optimal_values(P / 2, R, 0.9))
    invalid = map_probabilities(lambda x: x / 2, jm.MDP(P, R, 0.9))
    with pytest.raises(ValueError, match=r"state 0, action 0: .* sum to 0\.5"):
        jm.solve(invalid)

    @jax.jit
    def measure_scaled(mdp, factor):
        edited = map_probabilities(lambda x: x * factor, mdp)
        return check_validity(edited), unwrap(edited).transitions.expect(jnp.ones(3))

    assert not measure_scaled(jm.MDP(P, R, 0.9), 0.5)[0]
    is_valid, row_sums = measure_scaled(jm.MDP(P, R, 0.9), 1 - 1e-6)
    assert is_valid
    assert_allclose(row_sums, 1, rtol=1e-12)


def check_validity(mdp):
    return ~jnp.isnan(unwrap(mdp).leak_range[0])


@pytest.mark.slow
def test_remainders_of_replaced_values_are_dropped(float32):
    mdp = jm.MDP([[[0.3, 0.7]]] * 2, [[1e6 + 0.01]] * 2, 0.9)
    new = {id(mdp.transitions): jnp.array([[[0.0, 1.0]]] * 2), id(mdp.rewards): jnp.ones((2, 1))}
    edited = jax.tree.map(lambda x: new.get(id(x), x), mdp)
    model = unwrap(edited)
    assert not model.reward_remainder.any()
    assert model.transitions.remainder[0, 0, 0] == 0
    assert jax.jit(check_validity)(mdp)
    assert not jax.jit(check_validity)(edited)


@pytest.mark.slow
def test_entry_outside_the_stored_band():
    states = np.arange(41)
    next_states = np.stack([states, states[::-1]], -1)[:, None]
    mdp = jm.MDP(jm.Sparse(next_states, [[[1.0, 0.0]]] * 41), states[:, None], 0.9)
    assert unwrap(mdp).transitions.pattern.offsets == (0,)
    edited = map_probabilities(lambda x: x[..., ::-1], mdp)
    assert unwrap(edited).transitions.pattern.offsets != (0,)
    assert check_validity(edited)
    assert jax.jit(check_validity)(mdp)
    assert not jax.jit(check_validity)(edited)


@pytest.mark.slow
@pytest.mark.usefixtures("never_stored")
def test_function_parameters(float32, rng):
    mdp = as_function(sparse_models.garnet(rng, 5, 2, 3), 0.9, terminal=np.arange(5) == 4)
    for process in mdp, jm.induced_mrp(mdp, rng.dirichlet(np.ones(2), 5)):
        assert check_validity(jax.tree.map(lambda x: x, process))
        # The rewards in `params` are the only leaf with 10 entries on one axis.
        edited = jax.tree.map(lambda x: 2 * x if x.shape == (10,) else x, process)
        with pytest.raises(ValueError, match="state 0, action 0: the expected reward is not"):
            unwrap(edited)


def test_measurement_is_cached_but_keeps_no_tracer():
    mdp = jax.tree.map(lambda x: x, jm.MDP([[[1.0]]], [[1.0]], 0.9))

    def measure(argument):
        assert unwrap(argument) is unwrap(argument)
        return unwrap(mdp).leak_range

    with jax.checking_leaks():
        jax.eval_shape(measure, mdp)
    assert unwrap(mdp).leak_range.tolist() == [0, 0]
