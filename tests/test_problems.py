"""The ready models. Their published results are in test_published.py."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxmdp as jm
from jaxmdp import problems
from jaxmdp.problems.grid import read_layout

MAP = "S.#\n.H.\n..G"
CASES = {
    "gridworld": ((MAP,), {"slip": np.full((3, 3), 0.2), "step_reward": -0.1, "hole_reward": -1.0}),
    "chain": ((), {"slip": 0.2, "small_reward": 2.0, "large_reward": 10.0}),
    "riverswim": ((), {"advance": 0.3, "retreat": 0.1, "large_reward": 100.0}),
    "forest": ((), {"fire": 0.1, "wait_reward": 4.0, "cut_reward": 2.0}),
    "gambler": ((10,), {"heads": 0.4}),
    "car_rental": ((3, 1), {"request_rates": np.array([1.0, 2]), "return_rates": np.ones(2)}),
    "queue": ((8,), {"arrival": 0.15, "service": np.array([0.2, 0.6]), "holding_cost": 2.0}),
    "bus_engine": ((9, 0.9), {"replacement_cost": 0.1, "maintenance_cost": 5.0}),
    "savings": ((7,), {"interest": 0.03, "risk_aversion": 1.0, "incomes": np.array([0.5, 2])}),
    "inventory": ((1,), {"demand_mean": 4.0, "demand_variation": 0.5, "waste_cost": 7.0}),
}


@pytest.mark.slow_except("gridworld", "queue")
@pytest.mark.parametrize("name", CASES)
def test_derivatives_in_the_parameters(rng, name):
    sizes, params = CASES[name]

    def backup(params):
        mdp = getattr(problems, name)(*sizes, **params)
        return jm.bellman_optimality(mdp, np.cos(np.arange(mdp.num_states)))

    direction = jax.tree.map(lambda x: rng.normal(size=np.shape(x)), params)
    value, change = jax.jit(lambda: jax.jvp(backup, (params,), (direction,)))()
    up, down = (
        backup(jax.tree.map(lambda x, d, h=h: x + h * d, params, direction)) for h in (1e-6, -1e-6)
    )
    assert_allclose(value, (up + down) / 2, atol=1e-8)
    assert_allclose(change, (up - down) / 2e-6, atol=1e-7)
    assert np.abs(change).max() > 1e-4


@pytest.mark.slow
def test_garnets_have_distinct_uniform_successors(dtype):
    keys = jax.random.split(jax.random.key(0), 500)
    mdps = jax.jit(jax.vmap(lambda key: problems.garnet(key, 5, 2, 3)))(keys)
    assert jm.solve(mdps).converged.all()
    next_states = np.sort(mdps.transitions.next_states).reshape(-1, 3)
    assert np.all(np.diff(next_states) > 0)
    counts = np.unique(next_states, axis=0, return_counts=True)[1]
    assert len(counts) == 10
    assert stats.chisquare(counts).pvalue > 1e-3


@pytest.mark.slow
def test_dirichlet_rows():
    keys = jax.random.split(jax.random.key(0), 500)
    mdps = jax.vmap(lambda key: problems.dirichlet(key, 4, 2, concentration=0.5))(keys)
    assert stats.kstest(np.ravel(mdps.transitions[..., 0]), stats.beta(0.5, 1.5).cdf).pvalue > 1e-3


def build_rental_arrays(rates):
    mdp = problems.car_rental(2, 0, request_rates=rates[:2], return_rates=rates[2:])
    return mdp.transitions, mdp.rewards


def test_car_rental_derivatives_at_zero_rates():
    rates, direction, step = np.array([0.0, 1, 0, 0]), np.array([1.0, 2, 3, 4]), 1e-7
    tangents = jax.jit(lambda x: jax.jvp(build_rental_arrays, (x,), (direction,))[1])(rates)
    arrays = build_rental_arrays(rates), build_rental_arrays(rates + step * direction)
    for tangent, before, after in zip(tangents, *arrays, strict=True):
        assert_allclose(tangent, (after - before) / step, atol=1e-4)


@pytest.mark.slow
def test_car_rental_hessian_at_zero_rate():
    # With one car, the expected revenue is 10 (1 - exp(-rate)).
    def compute_revenue(rates):
        return problems.car_rental(1, 0, request_rates=rates).rewards[1, 0]

    assert_allclose(jax.jit(jax.hessian(compute_revenue))(np.zeros(2)), [[0, 0], [0, -10]])


@pytest.mark.usefixtures("float32")
def test_car_rental_avoids_tf32():
    traced = jax.jit(build_rental_arrays).trace(np.ones(4))
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


@pytest.mark.parametrize(
    "layout",
    [MAP.encode(), MAP.encode().split(), np.array(MAP.split(), "c"), list(map(list, MAP.split()))],
)
def test_layout_of_bytes_or_characters(layout):
    assert_array_equal(read_layout(layout), read_layout(MAP))


def test_chain_and_riverswim():
    chain = jm.q_values(problems.chain(3, 1), np.array([0.0, 10, 100]))
    assert_allclose(chain, [[8.4, 3.6], [80.4, 21.6], [88.4, 23.6]])
    values = jm.solve(problems.riverswim(), tol=1e-9).values
    assert_allclose(values[::5], [6137.93146422, 16795.55902708], atol=1e-8, rtol=0)


def test_chances_that_add_up_to_one():
    assert problems.riverswim(advance=0.8, retreat=0.2).transitions.probs.min() == 0


def test_queue_and_savings():
    queue = problems.queue(3, 1, arrival=0.25, service=[0.5], service_costs=[7])
    assert_allclose(jm.q_values(queue, np.array([0.0, 4, 8]))[:, 0], [8, 11, 15])
    saver = problems.savings(
        2, max_wealth=1, interest=0, risk_aversion=2, incomes=[0.5], income_law=[[1]]
    )
    assert_array_equal(saver.mask, [[True, False], [True, True]])
    assert_allclose(saver.rewards[1], [1 / 3, -1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: problems.gridworld("..\n."), "row 1 of the map has 1 cells"),
        (lambda: problems.gridworld(".x"), "row 0 of the map has 'X'"),
        (lambda: problems.gridworld(MAP, slip=np.zeros(9)), "slip must be a number or have"),
        (lambda: problems.gridworld(np.zeros((2, 2))), "must be characters, not float64"),
        (lambda: problems.gridworld(MAP, slip=1.5), "is negative"),
        (lambda: problems.garnet(jax.random.key(0), 3, 2, 4), "only 3 states"),
        (lambda: problems.chain(2, slip=np.array([0.1, 0.2])), "slip must be one number"),
        (lambda: problems.forest(1), "at least 2"),
        (lambda: problems.inventory(issue="random"), "'lifo' or 'fifo'"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(ValueError, match=message):
        make()
