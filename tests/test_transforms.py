"""Composing with JAX, and being a good guest in it."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmdp as jm
from tests import models, reference
from tests.reference import assert_certified


def solve(P, R, discount=0.9):
    return jm.solve(jm.MDP(P, R, discount))


def total(P, R):
    return solve(P, R).values.sum()


@pytest.fixture
def arrays(rng):
    return models.garnet(rng, 5, 3, 2, (4,))


def assert_gradient_of_total(grad, P, R):
    """The values are linear in the rewards of the optimal policy."""
    exact = reference.optimal_values(P, R, 0.9).sum(-1).astype(float)
    assert_allclose((np.asarray(grad) * R).sum((-2, -1)), exact, rtol=1e-5)


@pytest.mark.slow
def test_nested_vmap_over_any_axis(dtype, arrays):
    P, R = (x.astype(dtype) for x in arrays)
    discounts = np.array([0.5, 0.75], dtype)
    nested = jax.vmap(jax.vmap(solve, (2, None, None)), (None, 0, None))
    solution = jax.jit(nested)(np.moveaxis(P, 0, 2), R[:3], discounts)
    assert_certified(solution, reference.optimal_values(P[:, None], R[:3, None, None], discounts))


def test_vmap_over_a_built_model(arrays):
    mdp = jm.MDP(*arrays, 0.9)
    assert_certified(jax.vmap(jm.solve)(mdp), reference.optimal_values(*arrays, 0.9))


def scanned(P, R):
    return jax.lax.scan(lambda sum_, args: (sum_ + total(*args), None), 0.0, (P, R))[0]


@pytest.mark.slow_except("float64-vmap of grad", "float64-grad of vmap", "float64-checkpoint")
@pytest.mark.parametrize(
    "gradient",
    [
        jax.vmap(jax.grad(total, 1)),
        jax.jit(jax.vmap(jax.grad(jax.jit(total), 1))),
        jax.grad(lambda P, R: jax.vmap(total)(P, R).sum(), 1),
        jax.grad(jax.checkpoint(total), 1),
        jax.grad(scanned, 1),
    ],
    ids=["vmap of grad", "jit around and inside", "grad of vmap", "checkpoint", "scan"],
)
def test_gradient_in_any_order(dtype, arrays, gradient):
    assert_gradient_of_total(gradient(*arrays), *arrays)


@pytest.mark.slow
@pytest.mark.parametrize("axis_type", list(jax.sharding.AxisType)[:2], ids=lambda kind: kind.name)
def test_shard_map(dtype, arrays, axis_type):
    mesh = jax.make_mesh((2,), ("members",), (axis_type,), devices=jax.devices("cpu"))
    split = jax.P("members")
    P, R = arrays[0][0], arrays[1]
    local = jax.shard_map(solve, mesh=mesh, in_specs=(jax.P(), split), out_specs=split)
    sharded = jax.device_put(R, jax.NamedSharding(mesh, split))
    with jax.set_mesh(mesh):
        solution = jax.jit(local)(P, sharded)
        grad = jax.jit(jax.grad(lambda R: local(P, R).values.sum()))(sharded)
    assert_allclose(solution.values, reference.optimal_values(P, R, 0.9).astype(float), rtol=1e-5)
    assert_gradient_of_total(grad, P, R)


@pytest.mark.slow
def test_sharded_arrays(arrays):
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("members",))
    sharded = jax.device_put(arrays, jax.NamedSharding(mesh, jax.P("members")))
    assert_certified(solve(*sharded), reference.optimal_values(*arrays, 0.9))


@pytest.mark.core
@pytest.mark.slow
def test_concrete_model_inside_jit_keeps_its_precision(float32, rng):
    P, R = models.assorted(rng)
    solution = jax.jit(lambda: solve(P, R, 0.9999))()
    assert_certified(solution, reference.optimal_values(P, R, 0.9999))


@pytest.mark.slow_except("float32")
def test_new_numbers_compile_nothing(dtype, arrays, caplog):
    def run(discount, tol, max_steps):
        with jax.log_compiles():
            jm.solve(jm.MDP(*arrays, discount), tol=tol, max_steps=max_steps)
        return caplog.text.count("Compiling")

    first = run(0.9, 1e-3, 100)
    assert first > 0
    assert run(0.5, 1e-2, 10**4) == run(np.float64(0.7), 1, 50) == run(0, 0.1, 9) == first


@pytest.mark.parametrize("differentiate", [False, True])
def test_shared_transitions_are_not_copied_for_each_member(differentiate):
    states, actions, members = 200, 16, 1000
    P = jax.ShapeDtypeStruct((states, actions, states), float)
    R = jax.ShapeDtypeStruct((members, states, actions), float)
    function = jax.jit(jax.grad(total, 1) if differentiate else total)
    for platform in "cpu", "cuda":
        program = jax.export.export(function, platforms=[platform])(P, R).mlir_module()
        shapes = set(re.findall(r"tensor<([\dx]+)x", program))
        largest = max(np.prod([int(size) for size in shape.split("x")]) for shape in shapes)
        assert largest <= members * states * states


@pytest.mark.slow_except("float32-5")
@pytest.mark.parametrize(
    ("dtype", "states"), [("float32", 5), ("float64", 300)], indirect=["dtype"]
)
def test_lowers_for_cuda_at_full_precision_and_without_the_host(dtype, states):
    P = jax.ShapeDtypeStruct((8, states, 4, states), dtype)
    R = jax.ShapeDtypeStruct((8, states, 4), dtype)

    def loss(P, R, discount):
        mdp = jm.MDP(P, R, discount)
        values = jm.solve(mdp).values + jm.evaluate(mdp, jax.nn.softmax(R)).values
        return jm.bellman_optimality(mdp, values).sum()

    function = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))
    program = jax.export.export(function, platforms=["cuda"])(P, R, jnp.array(0.9)).mlir_module()
    assert not re.search("callback|infeed|outfeed|stablehlo.send|lapack", program)
    contractions = re.findall("stablehlo.dot_general.*", program)
    assert contractions
    assert all("HIGHEST" in line for line in contractions)


@pytest.mark.slow
def test_import_changes_no_setting_and_starts_no_backend():
    script = """
import jax
from jax._src import xla_bridge
before = dict(jax.config.values)
import jaxmdp
assert all(jax.config.values[name] == value for name, value in before.items())
assert not xla_bridge.backends_are_initialized()
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.core
@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (3, 1)])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_programs_that_the_compiler_can_mostly_fold_away(rng, shape, batch):
    P, R = models.full_rows(rng, *shape, batch)
    value, grad = jax.jit(lambda: jax.value_and_grad(total, 1)(P, R))()
    assert_allclose(value, float(reference.optimal_values(P, R, 0.9).sum()))
    assert_allclose((grad * R).sum(), value)
