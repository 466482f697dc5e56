"""What only an accelerator's way of running a batch uses, on whatever device is here."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from jaxmdp.core import lanes
from jaxmdp.core.context import in_wide_operations
from jaxmdp.engine import accelerator
from jaxmdp.engine.target import map_as_on
from jaxmdp.linear.banded import Band
from tests import models, reference, sparse_models
from tests.reference import assert_certified


@pytest.fixture(autouse=True)
def as_on_a_gpu():
    with map_as_on("gpu"):
        yield


@pytest.fixture
def every_batch_is_wide(monkeypatch):
    monkeypatch.setattr(lanes, "_WIDE_BYTES", 0)


def test_finished_members_are_not_worked_on(every_batch_is_wide):
    turns, calls = np.r_[np.full(29, 2), 0, 40, 7], []

    def count_down(turns, step):
        def turn(carry):
            jax.debug.callback(calls.append, carry[0])
            return carry[0] - 1, carry[1] + step

        return lanes.while_each(lambda carry: carry[0] > 0, turn, (turns, 0))[1]

    with in_wide_operations():
        assert_array_equal(jax.vmap(count_down, (0, None))(turns, jnp.array(3)), 3 * turns)
    jax.effects_barrier()
    assert len(calls) == 2 * 32 + 38 * 4


# With `max_steps`, the solver's loop runs in place of a proposer.
@pytest.mark.slow_except("float32-1000")
@pytest.mark.parametrize(
    ("dtype", "max_steps"),
    [("float32", 1000), ("float64", 1000), ("float64", None)],
    indirect=["dtype"],
)
def test_a_batch_with_slow_and_invalid_members(every_batch_is_wide, dtype, rng, max_steps):
    parts = models.full_rows(rng, 16, 4, (17,)), models.assorted(rng)
    P, R = map(np.concatenate, zip(*parts, strict=True))
    discounts = np.array([0.9, 0.9999])[:, None]
    exact = reference.optimal_values(P, R, discounts)
    assert_certified(jm.solve(jm.MDP(P, R, discounts), max_steps=max_steps), exact)
    if dtype == np.float64:
        P[3, 0, 0] = np.nan
        found = jax.jit(lambda P: jm.solve(jm.MDP(P, R, 0.9999), max_steps=max_steps))(P)
        assert np.isnan(found.values[3]).all()
        others = np.arange(len(P)) != 3
        assert_certified(jax.tree.map(lambda x: x[others], found), exact[1, others])


def test_steps_between_checks_change_nothing(rng):
    mdp, limits = jm.MDP(*models.garnet(rng, 9, 2, 3), 0.9), np.array([0, 1, 7, 8, 9, 1000])
    found = jm.solve(mdp, jm.ValueIteration(), max_steps=limits, strict=False)
    with map_as_on("cpu"):
        expected = jm.solve(mdp, jm.ValueIteration(), max_steps=limits, strict=False)
    assert_array_equal(found.steps, expected.steps)
    assert_allclose(found.values, expected.values, rtol=1e-13)


@dataclasses.dataclass(frozen=True)
class Counting(jm.Solver):
    def init(self, problem, backup):
        return 0, 1.0

    def step(self, problem, backup, state):
        return backup.improved, (state[0] + 1, jnp.minimum(state[1] / 2, backup.bound))


def test_python_numbers_in_a_solvers_state_and_two_batch_axes(every_batch_is_wide, float32, rng):
    P, R = models.full_rows(rng, 5, 2, (9, 2))
    assert_certified(jm.solve(jm.MDP(P, R, 0.9), Counting()), reference.optimal_values(P, R, 0.9))


@pytest.mark.slow
@pytest.mark.parametrize("max_steps", [None, 1000])
@pytest.mark.parametrize("shared", [False, True])
def test_large_dense_members_in_groups(monkeypatch, float32, rng, shared, max_steps):
    monkeypatch.setattr(accelerator, "_GROUP_FRACTION", 0)
    monkeypatch.setattr(accelerator, "_GROUP_BYTES", (7 if max_steps else 5) * 10**6)
    P, R = models.garnet(rng, 290, 4, 5, (3,))
    P = P[0] if shared else P
    solution = jm.solve(jm.MDP(P, R, 0.99), max_steps=max_steps)
    assert_certified(solution, reference.optimal_values(P, R, 0.99))


@pytest.mark.parametrize("reach", [(1, 1), (2, 5), (7, 3), (300, 2)])
def test_cyclic_reduction(rng, reach):
    size = 257
    states, b = np.arange(size)[:, None], rng.normal(size=size)
    columns = (states + rng.integers(-8, 9, (size, 4))).clip(0, size - 1).astype(np.int32)
    weights = 0.9999 * rng.dirichlet(np.ones(4), size)
    inside = weights * ((-reach[0] <= columns - states) & (columns - states <= reach[1]))
    system = np.eye(size) - np.einsum("sk,skt->st", inside, np.eye(size)[columns])
    with in_wide_operations():
        inverse = Band(None, *reach, False, None).invert(jnp.array(weights), jnp.array(columns))
    for transposed, matrix in enumerate((system, system.T)):
        exact = np.linalg.solve(matrix, b)
        assert_allclose(inverse(b, transposed), exact, atol=1e-11 * np.abs(exact).max())


@pytest.mark.parametrize("family", ["queue", "wear"])
@pytest.mark.slow
def test_long_bands_and_their_gradients(rng, family):
    lists = sparse_models.wear(rng, 700) if family == "wear" else sparse_models.queue(rng, 700, 3)

    def start_value(rewards):
        solution = jm.solve(lists._replace(rewards=rewards).mdp(0.9999))
        return solution.values[0], solution

    visits, solution = jax.grad(start_value, has_aux=True)(lists.rewards)
    exact = reference.sparse_optimal_values(lists.matrix(), lists.rewards, 0.9999)
    assert_certified(solution, exact)
    assert_allclose((visits * lists.rewards).sum(), float(exact[0]), rtol=1e-9)
