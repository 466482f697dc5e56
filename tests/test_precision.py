"""In float32, a discount keeps its precision through sweeps and a model's attributes."""

import gc

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import jaxmdp as jm
from jaxmdp.core import remainders
from jaxmdp.models.processes import unwrap
from tests import models
from tests.test_storages import uneven

pytestmark = pytest.mark.usefixtures("float32")
DISCOUNTS = np.array([0.9999, 0.9999999, 1 - 1e-9])


def build_loop(discount):
    return jm.MDP([[[1.0]]], [[1.0]], discount)


def get_gap(discount):
    return unwrap(build_loop(discount)).gap


@pytest.mark.slow
def test_sweep_solves_the_typed_discount():
    result = jm.sweep(
        lambda p: jm.solve(build_loop(p["discount"])).values[0], jm.grid(discount=DISCOUNTS[:2])
    )
    assert_allclose(result.outputs, [1e4, 1e7], rtol=1e-6)


@pytest.mark.slow
def test_sweep_tracks_the_discount_through_transforms(default_promotion):
    def compute_gaps(params):
        discount, pair = params["discount"], params["pair"]
        return [
            jax.jit(get_gap)(discount),
            jax.value_and_grad(get_gap)(discount)[0],
            jax.vmap(get_gap)(jax.numpy.stack([0.5, discount]))[1],
            jax.lax.map(get_gap, pair)[1],
            jax.lax.cond(discount > 0, lambda: get_gap(pair[1]), lambda: 0.0),
            jax.lax.while_loop(lambda x: x < 0, lambda _: get_gap(discount), -1.0),
        ], get_gap(discount / 2)

    params = {"discount": DISCOUNTS, "pair": np.stack([DISCOUNTS / 2, DISCOUNTS], -1)}
    gaps, computed_gap = jm.sweep(compute_gaps, params).outputs
    assert_allclose(gaps, [1 - DISCOUNTS] * 6, rtol=1e-6)
    assert_array_equal(computed_gap, 1 - DISCOUNTS.astype(np.float32) / 2)


def test_discount_attribute_is_the_typed_number():
    assert_array_equal(build_loop(DISCOUNTS).discount, DISCOUNTS)
    assert build_loop(0.9).discount == 0.9
    assert build_loop(np.float32(0.9)).discount == float(np.float32(0.9))


def rebuild(process):
    arguments = process.transitions, process.rewards, process.discount
    return type(process)(*arguments, substochastic=True)


@pytest.mark.slow_except("dense")
@pytest.mark.parametrize("kind", ["dense", "sparse", "uneven", "mrp", "float32 under x64"])
def test_attributes_rebuild_the_same_model(default_promotion, rng, kind):
    P, R = models.full_rows(rng, 3, 2)
    P, cls = 0.9999 * P, jm.MDP
    if kind == "sparse":
        P = jm.Sparse(np.broadcast_to(np.arange(3), P.shape), P)
    elif kind == "uneven":
        P, R = scipy.sparse.csr_array(uneven(rng).matrix().toarray()), rng.random((41, 3))
    elif kind == "mrp":
        P, R, cls = P[:, 0], R[:, 0], jm.MRP
    elif kind == "float32 under x64":
        jax.config.update("jax_enable_x64", True)
        P, R = P.astype(np.float32), R.astype(np.float32)
    process = cls(P, R, 0.9999, substochastic=True)
    for transform in [rebuild] + [jax.jit(rebuild)] * (kind != "uneven"):
        jax.tree.map(assert_array_equal, transform(process), process)


def test_registry_releases_remainders():
    gc.collect()
    entry_count = len(remainders._registry)
    rewards = build_loop(0.9).rewards
    assert len(remainders._registry) == entry_count + 1
    del rewards
    assert len(remainders._registry) == entry_count
