"""Batches and single models that are split over two devices."""

import math
import re

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from numpy.testing import assert_allclose

import jaxmdp as jm
from tests import models, reference, sparse_models
from tests.reference import assert_certified
from tests.test_design import SGD, one_state


def split(arrays, kind):
    mesh = jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu"))
    return jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("x")))


def solve_with_visits(P, R):
    def total(R):
        solution = jm.solve(jm.MDP(P, R, 0.9))
        return solution.values.sum(), solution

    return jax.grad(total, has_aux=True)(R)


def exchanged(compiled):
    """The size of each array that passes between devices."""
    found = re.findall(r"= (.*?) (?:all-[\w-]+|collective-permute)\(", compiled.as_text())
    shapes = re.findall(r"\[([\d,]*)\]", "".join(found))
    return [math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes]


@pytest.mark.smoke
@pytest.mark.slow_except("AxisType.Explicit")
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_batch_stays_sharded_and_devices_never_wait(rng, kind):
    arrays = models.full_rows(rng, 6, 3, (8,))
    P, R = split(arrays, kind)
    compiled = jax.jit(solve_with_visits).lower(P, R).compile()
    visits, traced = compiled(P, R)
    for solution in traced, jm.solve(jm.MDP(P, R, 0.9)):
        assert_certified(solution, reference.optimal_values(*arrays, 0.9))
        assert solution.values.addressable_shards[0].data.shape == (4, 6)
    assert_allclose(np.sum(visits, (1, 2)), 60)
    assert not exchanged(compiled)


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_one_model_is_split_by_states_and_never_gathered(rng, storage):
    if storage == "dense":
        P, R = models.full_rows(rng, 200, 8)
        exact, size = reference.optimal_values(P, R, 0.9), P.size
    else:
        lists = sparse_models.garnet(rng, 20_000, 8, 8)
        P, R, size = jm.Sparse(*lists[:2]), lists.rewards, lists.probs.size
        exact = reference.sparse_optimal_values(lists.matrix(), R, 0.9)
    arrays = split((P, R), AxisType.Explicit)
    compiled = jax.jit(solve_with_visits).lower(*arrays).compile()
    visits, solution = compiled(*arrays)
    assert_certified(solution, exact)
    assert_allclose((np.asarray(visits) * R).sum(), float(exact.sum()))
    assert 0 < max(exchanged(compiled)) <= size / 8


@pytest.mark.slow
def test_sharded_starts_of_a_design():
    starts = split(np.array([1.0, 2.0]), AxisType.Explicit)
    found = jm.design(one_state, lambda _, s: s.values[0], starts, SGD, 2, starts=True)
    assert_allclose(found.params, [0.6, 1.6])
